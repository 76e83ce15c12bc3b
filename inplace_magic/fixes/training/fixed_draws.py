"""Keeps a `torch.randn(…)` where it was, when the rest of its statement moves into a loop.

It was drawn once, and the author may rely on that, as for a random projection.
"""

from __future__ import annotations

import ast

from inplace_magic.code import effects, syntax
from inplace_magic.code.source import Document
from inplace_magic.fixes.training.rewrite import Rewrite, unused_name


def draws_in(statement: ast.stmt) -> list[ast.Call]:
    calls = effects.calls_in(statement)
    return [each for each in calls if syntax.called(each).startswith("rand")]


def left_in_place(rewrite: Rewrite, document: Document, statement: ast.stmt) -> list[str]:
    """Gives the draw a name where the statement stands, and returns the line that is to move."""
    draws = draws_in(statement)
    in_an_inner_scope = any(
        document.index.scope_of(each) is not document.index.scope_of(statement) for each in draws
    )
    if len(draws) > 1 or in_an_inner_scope or statement.lineno != statement.end_lineno:
        rewrite.rule_out()
        return []
    name = unused_name(document, "fixed_noise", "more")
    while rewrite.mentions(name):
        name = f"more_{name}"
    rewrite.insert_before(document, statement, [f"{name} = {document.text_of(draws[0])}"])
    line = document.line(statement.lineno)
    start, end = document.start_of(draws[0])[1], document.end_of(draws[0])[1]
    return [f"{line[:start]}{name}{line[end:]}".lstrip()]
