"""What the syntax tree says about a variable: where it is bound, kept and read.

Each answer errs towards "somebody else may see this tensor".
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.code.source import Document
from inplace_magic.code.syntax import (
    Function,
    called,
    chain,
    flatten,
    is_variable,
    parameters,
    shared_with,
    targets_of,
)

Scope = Function | ast.Lambda | ast.ClassDef | ast.Module
Loop = ast.For | ast.AsyncFor | ast.While
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

EMPTY_LAYER = r"Identity\(|Sequential\(\)|lambda (?P<x>\w+): (?P=x)\s*(?:[,)\]]|$)"
_KEEPERS = {"append", "appendleft", "extend", "insert", "update", "setdefault", "put", "push"}
_KEEPERS |= {"setattr", "register_buffer", "save_for_backward", "dict", "list", "tuple", "zip"}
_KEEPERS |= {"enumerate", "iter", "reversed", "partial"}
_TIES = {"retain_grad", "register_hook"}  # these follow a write, and do not follow a new tensor
_METADATA = {"shape", "size", "dim", "ndim", "dtype", "device", "numel", "requires_grad"}


def span(node: ast.AST) -> tuple[tuple[int, int], tuple[int, int]]:
    start = getattr(node, "lineno", 0), getattr(node, "col_offset", 0)
    return start, (getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0))


def contains(outer: ast.AST, inner: ast.AST) -> bool:
    return span(outer)[0] <= span(inner)[0] and span(inner)[1] <= span(outer)[1]


def scope_of(document: Document, node: ast.AST) -> Scope:
    return next(n for n in document.ancestors(document.parents[node]) if isinstance(n, Scope))


def statement_of(document: Document, node: ast.AST) -> ast.stmt:
    return next(each for each in document.ancestors(node) if isinstance(each, ast.stmt))


def loops_around(document: Document, node: ast.AST) -> list[ast.AST]:
    """Innermost first, within its function."""
    found: list[ast.AST] = []
    for each in document.ancestors(node):
        if isinstance(each, Scope) and each is not node:
            break
        if isinstance(each, Loop | Comprehension):
            found.append(each)
    return found


def block_of(document: Document, statement: ast.AST) -> list[ast.stmt]:
    parent = document.parents.get(statement)
    blocks = (getattr(parent, name, None) for name in ("body", "orelse", "finalbody"))
    return next((each for each in blocks if isinstance(each, list) and statement in each), [])


def uses(tree: ast.AST, text: str) -> list[ast.expr]:
    """Each place that reads the variable. An augmented assignment reads its target."""
    updated = {each.target for each in ast.walk(tree) if isinstance(each, ast.AugAssign)}
    variables = (
        n for n in ast.walk(tree) if isinstance(n, ast.Name | ast.Attribute | ast.Subscript)
    )
    read = (each for each in variables if isinstance(each.ctx, ast.Load) or each in updated)
    last = text.rpartition(".")[2]
    likely = (n for n in read if getattr(n, "id", getattr(n, "attr", last)) == last)
    return [each for each in likely if ast.unparse(each) == text]


def reads_values(document: Document, use: ast.expr) -> bool:
    parent = document.parents[use]
    is_metadata = isinstance(parent, ast.Attribute) and parent.attr in _METADATA
    return not is_metadata and called(parent) != "len"


def binds(statement: ast.AST, text: str) -> bool:
    return any(ast.unparse(each) == text for each in targets_of(statement))


def bindings(document: Document, scope: ast.AST, text: str) -> list[ast.AST]:
    found = (each for each in ast.walk(scope) if binds(each, text))
    return sorted((each for each in found if scope_of(document, each) is scope), key=span)


def value_of(binding: ast.AST, text: str) -> ast.expr | None:
    """What the variable is bound to, or is bound to a part of."""
    value: ast.expr | None = getattr(binding, "value", None) or getattr(binding, "iter", None)
    targets = targets_of(binding)
    if isinstance(binding, ast.Assign) and value and len(flatten(value)) == len(targets):
        return next(
            v for t, v in zip(targets, flatten(value), strict=True) if ast.unparse(t) == text
        )
    return value


def origins(value: ast.expr) -> list[ast.expr]:
    """The variables whose tensor this expression can hand on without a copy."""
    end = chain(value)[-1]
    if is_variable(end):
        return [end]
    parts: list[ast.expr] = []
    if isinstance(end, ast.IfExp):
        parts = [end.body, end.orelse]
    elif isinstance(end, ast.BoolOp):
        parts = end.values
    elif isinstance(end, ast.Tuple | ast.List):
        parts = end.elts
    elif isinstance(end, ast.Call) and called(end) in _KEEPERS:
        parts = end.args
    return [origin for part in parts for origin in origins(part)]


def handed_through(document: Document, value: ast.expr) -> list[ast.expr]:
    """The arguments of a call that may give back its input on passes that were not seen."""
    call = chain(value)[-1]
    if not isinstance(call, ast.Call):
        return []
    callee, scope = ast.unparse(call.func), scope_of(document, call)
    varies = (
        (not isinstance(scope, ast.Module) and is_local(document, scope, callee))
        or isinstance(call.func, ast.Subscript)
        or any(binds(each, callee) for each in loops_around(document, call))
    )
    empty = re.search(rf"{re.escape(callee)} *=.*({EMPTY_LAYER})", document.source.text, re.M)
    return [each for given in call.args for each in origins(given)] if varies or empty else []


def earlier(document: Document, node: ast.AST) -> Iterator[ast.stmt]:
    """The statements that run before this node whenever it runs, nearest first."""
    for around in document.ancestors(node):
        if isinstance(around, Scope) and around is not node:
            return
        if isinstance(around, ast.For) and not contains(around.iter, node) and around is not node:
            yield around
        if isinstance(around, ast.stmt) and (block := block_of(document, around)):
            yield from reversed(block[: block.index(around)])


def birth(document: Document, node: ast.AST, text: str) -> ast.stmt | None:
    """The last binding that is sure to precede `node` and owes nothing to the former value."""
    for statement in earlier(document, node):
        if isinstance(statement, ast.For) and not contains(statement, node):
            continue  # it may not have run at all
        value = value_of(statement, text) if binds(statement, text) else None
        if value is not None and not uses(value, text):
            return statement
    return None


def lifetime(document: Document, node: ast.AST, text: str) -> tuple[tuple[int, int], ...]:
    """The stretch of text that can run between the variable's birth and `node`."""
    born = birth(document, node, text)
    loops = [each for each in loops_around(document, node) if not (born and contains(each, born))]
    last = loops[-1] if loops else statement_of(document, node)
    return span(born)[0] if born else (0, 0), span(last)[1]


def keepers(document: Document, use: ast.expr) -> list[str] | None:
    """The plain names that this use hands the tensor to. None if it goes out of sight."""
    node: ast.AST = use
    for parent in list(document.ancestors(use))[1:]:
        if isinstance(parent, ast.Attribute) and parent.attr in _TIES:
            return None
        if _hands_on(document, parent, node, use):
            node = parent
        elif isinstance(parent, ast.Yield | ast.Dict | ast.Set | ast.Lambda | Comprehension):
            return None
        elif isinstance(parent, ast.Call) and called(parent) in _KEEPERS:
            is_loop = called(parent) in ("zip", "enumerate", "reversed")
            if not is_loop:
                return None
            node = parent
        elif (targets := targets_of(parent)) and not any(contains(t, use) for t in targets):
            plain = all(isinstance(each, ast.Name) for each in targets)
            return [ast.unparse(each) for each in targets] if plain else None
        else:
            break
    return []


def _hands_on(document: Document, parent: ast.AST, child: ast.AST, use: ast.expr) -> bool:
    if isinstance(parent, ast.Tuple | ast.List | ast.IfExp | ast.BoolOp | ast.keyword):
        return True
    call = document.parents.get(parent)
    if isinstance(parent, ast.Attribute) and isinstance(call, ast.Call) and call.func is parent:
        return shared_with(call) is child
    if isinstance(parent, ast.Call) and parent.func is child:
        return child is not use
    return isinstance(parent, ast.expr) and shared_with(parent) is child


def later_reads(document: Document, node: ast.AST, text: str) -> list[ast.expr]:
    """Reads that can get what the variable holds as `node` ends."""
    scope, statement = scope_of(document, node), statement_of(document, node)
    rebound = isinstance(statement, ast.Assign) and binds(statement, text)
    born = birth(document, node, text)
    found = []
    for use in uses(scope, text):
        inner = scope_of(document, use)
        if not reads_values(document, use) or (
            inner is not scope and _is_own(document, inner, text)
        ):
            continue
        beside = contains(statement, use) and not contains(node, use)
        follows = not rebound and _can_follow(document, node, use, born, text)
        if inner is not scope or beside or follows:
            found.append(use)
    return found


def _can_follow(
    document: Document, node: ast.AST, use: ast.expr, born: ast.stmt | None, text: str
) -> bool:
    if span(use)[0] >= span(node)[1]:
        renewed = birth(document, use, text)
        return renewed is None or span(renewed)[0] < span(node)[1]
    for loop in loops_around(document, node):
        is_header = isinstance(loop, ast.For) and contains(loop.iter, use)
        renewed_first = born and contains(loop, born) and span(born)[0] < span(use)[0]
        if contains(loop, use) and not is_header and not renewed_first:
            return True
    return False


def is_local(document: Document, scope: ast.AST, name: str) -> bool:
    """Whether an assignment in this scope binds the very variable that the scope reads."""
    return isinstance(scope, ast.Module) or _is_own(document, scope, name)


def _is_own(document: Document, scope: ast.AST, name: str) -> bool:
    declared = (n for n in ast.walk(scope) if isinstance(n, ast.Global | ast.Nonlocal))
    if any(name in each.names for each in declared):
        return False
    return name.isidentifier() and (
        name in parameters(scope) or bool(bindings(document, scope, name))
    )


def reads_global(document: Document, name: str) -> bool:
    """Whether this document can read a global that another one has set."""
    for use in uses(document.tree, name) if document.tree and name in document.source.text else ():
        scope = scope_of(document, use)
        at_top = isinstance(scope, ast.Module)
        if not (birth(document, use, name) if at_top else _is_own(document, scope, name)):
            return True
    return False
