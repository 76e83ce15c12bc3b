"""Which statements of a slice can be moved to their new place, and need not be copied."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow, source
from inplace_magic.fixes.training.forward_slice import ForwardSlice, Part


def movable(found: ForwardSlice) -> set[ast.stmt]:
    """Those whose results nothing reads where they stand now."""
    place = found.place
    if place.origin is not place.document:
        return set()
    moved = {part.statement for part in found.parts if _stands_alone(found, part)}
    block = flow.block_of(place.document, place.before)
    served = block[block.index(place.before) :]
    while True:
        staying = {each for each in moved if _is_read_elsewhere(found, each, [*moved, *served])}
        if not staying:
            return moved
        moved -= staying


def _stands_alone(found: ForwardSlice, part: Part) -> bool:
    """Whether it only sets plain names, and stands outside any block that would miss it."""
    place = found.place
    if part.contexts or part.behaviour.stores or any(path.owner for path in part.changes):
        return False
    parent = place.origin.parents[part.statement]
    return parent is place.scope or place.holds_the_place(parent)


def _is_read_elsewhere(found: ForwardSlice, statement: ast.stmt, served: list[ast.stmt]) -> bool:
    place = found.place
    index = place.document.index
    for name in effects.changes(statement):
        for use in index.uses(place.scope, name):
            if not any(index.is_inside(use, each) for each in served):
                return True
        if place.scope is place.origin.tree and _other_cells_read(found, name):
            return True
    return False


def _other_cells_read(found: ForwardSlice, name: str) -> bool:
    others = (cell for cell in source.known_cells() if not cell.has_the_text_of(found.place.origin))
    return any(flow.reads_global(cell, name) for cell in others)
