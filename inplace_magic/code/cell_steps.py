"""What each top-level statement of a cell binds, reads and may change."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_ONLY_SHOW = ("print", "display")
# What these read is looked up at each pass, so it is no part of an instance.
_RUN_LATER = ("forward", "__call__")


@dataclass(frozen=True, eq=False)
class Step:
    """One top-level statement. It is read from the text, so a branch counts as taken."""

    statement: ast.stmt
    binds: frozenset[str]
    reads: frozenset[str]  # before it binds them itself
    reads_when_called: frozenset[str] = frozenset()  # for a function or a class
    changes_what_it_reads: bool = False

    @property
    def is_definition(self) -> bool:
        return isinstance(self.statement, Definition)


def steps_of(tree: ast.Module | None) -> Iterator[Step]:
    """An import gives the same module each time it runs, so it is no step."""
    for statement in tree.body if tree else ():
        if isinstance(statement, Definition):
            yield _definition(statement)
        elif not isinstance(statement, ast.Import | ast.ImportFrom):
            yield _plain(statement)


def _definition(statement: Definition) -> Step:
    functions: list[ast.stmt] = [statement]
    if isinstance(statement, ast.ClassDef):
        functions = statement.body
    inside: set[ast.AST] = set()
    later: set[str] = set()
    for function in functions:
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        body = [node for each in function.body for node in ast.walk(each)]
        inside.update(body)
        if function is statement or function.name not in _RUN_LATER:
            own = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
            later |= _names(body, ast.Load) - _names(body, ast.Store) - own
    now = _names([node for node in ast.walk(statement) if node not in inside], ast.Load)
    return Step(statement, frozenset({statement.name}), frozenset(now), frozenset(later))


def _plain(statement: ast.stmt) -> Step:
    binds: set[str] = set()
    reads: set[str] = set()
    for name in _in_running_order(statement):
        if isinstance(name.ctx, ast.Store):
            binds.add(name.id)
        elif name.id not in binds:
            reads.add(name.id)
    changes = any(map(_has_an_effect, ast.walk(statement)))
    return Step(statement, frozenset(binds), frozenset(reads), changes_what_it_reads=changes)


def _in_running_order(node: ast.AST) -> Iterator[ast.Name]:
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Name):
        yield node
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield ast.Name(node.target.id, ast.Load())
    if isinstance(node, ast.Assign | ast.AugAssign | ast.NamedExpr):
        children.sort(key=lambda child: child is not node.value)
    own: set[str] = set()
    for generator in getattr(node, "generators", ()):
        own |= _names(list(ast.walk(generator.target)), ast.Store)
    for child in children:
        yield from (name for name in _in_running_order(child) if name.id not in own)


def _has_an_effect(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return getattr(node.value.func, "id", "") not in _ONLY_SHOW
    return False


def _names(nodes: list[ast.AST], context: type[ast.expr_context]) -> set[str]:
    return {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, context)}
