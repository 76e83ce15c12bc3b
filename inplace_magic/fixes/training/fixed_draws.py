"""Keeps the numbers of a `torch.randn(…)`, when the rest of its statement runs again.

They were drawn once, and the author may rely on that, as for a random projection.
"""

from __future__ import annotations

import ast

from inplace_magic.code import effects
from inplace_magic.code.imports import path_of
from inplace_magic.fixes import changes
from inplace_magic.fixes.training import repeating
from inplace_magic.fixes.training.forward_slice import ForwardSlice, Part
from inplace_magic.fixes.training.rewrite import Rewrite, unused_name


def draw_in(found: ForwardSlice, part: Part) -> ast.Call | None:
    """Its only random call, if that owes nothing to the results that are made anew."""
    place, statement = found.place, part.statement
    draws = repeating.draws_in(place.graph, place.origin, statement)
    if len(draws) != 1 or not path_of(draws[0].func) or statement.lineno != statement.end_lineno:
        return None
    (draw,) = draws
    renewed = set().union(*(each.changes for each in found.parts))
    if not isinstance(statement, ast.Assign) or effects.any_within(effects.reads(draw), renewed):
        return None
    for op in place.graph.ops:
        if op.call and any(each.node is draw for each in op.call.source_frames):
            return None
    index = place.origin.index
    return draw if index.scope_of(draw) is index.scope_of(statement) else None


def name_it(rewrite: Rewrite, found: ForwardSlice, draw: ast.Call, *, moves: bool) -> list[str]:
    """Gives the draw a name where its statement stands, and returns the line to run again."""
    document = found.place.origin
    statement = document.index.statement_of(draw)
    name = unused_name(document, "drawn", "also")
    while rewrite.mentions(name):
        name = f"also_{name}"
    rewrite.insert_before(document, statement, [f"{name} = {document.text_of(draw)}"])
    if not moves:
        rewrite.change([changes.replace(document, draw, name)])
    line = document.line(statement.lineno)
    start, end = document.start_of(draw)[1], document.end_of(draw)[1]
    return [f"{line[:start]}{name}{line[end:]}".lstrip()]
