"""What each top-level statement of a cell binds, reads and may change."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.code import effects, syntax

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
        return isinstance(self.statement, effects.Definition)


def steps_of(tree: ast.Module | None) -> Iterator[Step]:
    """An import gives the same module each time it runs, so it is no step."""
    for statement in tree.body if tree else ():
        if isinstance(statement, effects.Definition):
            yield _definition(statement)
        elif not isinstance(statement, ast.Import | ast.ImportFrom):
            yield _plain(statement)


def _definition(statement: effects.Definition) -> Step:
    members = statement.body if isinstance(statement, ast.ClassDef) else [statement]
    now = [*statement.decorator_list, *getattr(statement, "bases", ())]
    later: set[str] = set()
    for member in members:
        if not isinstance(member, syntax.Function):
            now.append(member)
            continue
        now += (member.args, *member.decorator_list)
        if member is statement or member.name not in _RUN_LATER:
            body = ast.Module(member.body, [])
            own = {*syntax.every_parameter(member), *effects.binds(body)}
            later |= {path.root for path in effects.reads(body) | effects.binds(body)} - own
    reads = frozenset(path.root for node in now for path in effects.reads(node))
    return Step(statement, frozenset({statement.name}), reads, frozenset(later))


def _plain(statement: ast.stmt) -> Step:
    binds = frozenset(path for path in effects.binds(statement) if path.owner is None)
    taken = effects.read_before_bound([statement, *effects.statements_in(statement)])
    changes = any(map(_has_an_effect, ast.walk(statement)))
    return Step(
        statement, binds, frozenset(path.root for path in taken), changes_what_it_reads=changes
    )


def _has_an_effect(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return getattr(node.value.func, "id", "") not in _ONLY_SHOW
    return False
