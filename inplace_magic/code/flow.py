"""What runs before and after a node: which binding a variable has there, and who reads it next.

Each answer errs towards "somebody else may see this tensor".
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.code import syntax
from inplace_magic.code.bindings import Scope
from inplace_magic.code.source import Document
from inplace_magic.code.syntax import Point, contains, end, start

Loop = ast.For | ast.AsyncFor | ast.While
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

METADATA = {"shape", "size", "dim", "ndim", "dtype", "device", "numel", "requires_grad"}


@dataclass(frozen=True)
class Stretch:
    """A stretch of a document's text, both ends included."""

    first: Point
    last: Point

    def __contains__(self, node: ast.AST) -> bool:
        return self.first <= start(node) <= self.last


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
    for name in ("body", "orelse", "finalbody"):
        block = getattr(parent, name, None)
        if isinstance(block, list) and statement in block:
            return block
    return []


def earlier(document: Document, node: ast.AST) -> Iterator[ast.stmt]:
    """The statements that run before this node whenever it runs, nearest first."""
    for around in document.ancestors(node):
        if isinstance(around, Scope) and around is not node:
            return
        if isinstance(around, ast.For) and not contains(around.iter, node) and around is not node:
            yield around
        if isinstance(around, ast.stmt):
            block = block_of(document, around)
            if block:
                yield from reversed(block[: block.index(around)])


def birth(document: Document, node: ast.AST, name: str) -> ast.stmt | None:
    """The last binding that is sure to precede `node` and owes nothing to the former value."""
    for statement in earlier(document, node):
        if isinstance(statement, ast.For) and not contains(statement, node):
            continue  # it may not have run at all
        if not syntax.binds(statement, name):
            continue
        value = syntax.value_of(statement, name)
        if value is not None and not document.index.uses(value, name):
            return statement
    return None


def lifetime(document: Document, node: ast.AST, name: str) -> Stretch:
    """The text that can run between the variable's birth and `node`."""
    born = birth(document, node, name)
    last: ast.AST = document.index.statement_of(node)
    for loop in loops_around(document, node):
        if born is None or not contains(loop, born):
            last = loop
    if born is None:
        return Stretch((0, 0), end(last))
    return Stretch(start(born), end(last))


def live_bindings(document: Document, node: ast.AST, name: str) -> list[ast.AST]:
    """The bindings that can have given the variable what it holds at `node`."""
    alive = lifetime(document, node, name)
    every = document.index.bindings(document.index.scope_of(node), name)
    # A `with` item or a comprehension's `for` has no position, so it always counts.
    return [each for each in every if each in alive or start(each) == (0, 0)]


def later_reads(document: Document, node: ast.AST, name: str) -> list[ast.expr]:
    """Reads that can get what the variable holds as `node` ends."""
    index = document.index
    scope, statement = index.scope_of(node), index.statement_of(node)
    rebound = isinstance(statement, ast.Assign) and syntax.binds(statement, name)
    born = birth(document, node, name)
    found = []
    for use in index.uses(scope, name):
        if not _reads_values(document, use):
            continue
        inner = index.scope_of(use)
        if inner is not scope:
            if not index.is_own(inner, name):
                found.append(use)
            continue
        beside = contains(statement, use) and not contains(node, use)
        if beside or (not rebound and _can_follow(document, node, use, born, name)):
            found.append(use)
    return found


def reads_global(document: Document, name: str) -> bool:
    """Whether this document can read a global that another one has set."""
    if name not in document.source.text or document.tree is None:
        return False
    for use in document.index.uses(document.tree, name):
        scope = document.index.scope_of(use)
        if isinstance(scope, ast.Module):
            if birth(document, use, name) is None:
                return True
        elif not document.index.is_own(scope, name):
            return True
    return False


def _reads_values(document: Document, use: ast.expr) -> bool:
    parent = document.parents[use]
    is_metadata = isinstance(parent, ast.Attribute) and parent.attr in METADATA
    return not is_metadata and syntax.called(parent) != "len"


def _can_follow(
    document: Document, node: ast.AST, use: ast.expr, born: ast.stmt | None, name: str
) -> bool:
    if start(use) >= end(node):
        renewed = birth(document, use, name)
        return renewed is None or start(renewed) < end(node)
    for loop in loops_around(document, node):
        is_header = isinstance(loop, ast.For) and contains(loop.iter, use)
        renewed_first = born and contains(loop, born) and start(born) < start(use)
        if contains(loop, use) and not is_header and not renewed_first:
            return True
    return False


def handed_to(document: Document, use: ast.expr) -> list[str] | None:
    """The plain names that this use hands the tensor to. None if it goes out of sight."""
    node: ast.AST = use
    for parent in list(document.ancestors(use))[1:]:
        if isinstance(parent, ast.Attribute) and parent.attr in syntax.FOLLOW_WRITES:
            return None
        is_iterated = syntax.called(parent) in ("zip", "enumerate", "reversed")
        if is_iterated or _hands_on(document, parent, node, use):
            node = parent
            continue
        if isinstance(parent, ast.Yield | ast.Dict | ast.Set | ast.Lambda | Comprehension):
            return None
        if syntax.called(parent) in syntax.HOLDING:
            return None
        targets = syntax.targets_of(parent)
        if any(contains(target, use) for target in targets):
            return []
        if not all(isinstance(target, ast.Name) for target in targets):
            return None
        return syntax.target_names(parent)
    return []


def _hands_on(document: Document, parent: ast.AST, child: ast.AST, use: ast.expr) -> bool:
    if isinstance(parent, ast.Tuple | ast.List | ast.IfExp | ast.BoolOp | ast.keyword):
        return True
    call = document.parents.get(parent)
    if isinstance(parent, ast.Attribute) and isinstance(call, ast.Call) and call.func is parent:
        return syntax.shared_with(call) is child
    if isinstance(parent, ast.Call) and parent.func is child:
        return child is not use
    return isinstance(parent, ast.expr) and syntax.shared_with(parent) is child


def is_carried(document: Document, loop: ast.AST, use: ast.expr, name: str) -> bool:
    """Whether this read can get what an earlier iteration of the loop has left in the variable."""
    born = birth(document, use, name)
    return contains(loop, use) and (born is None or not contains(loop, born))
