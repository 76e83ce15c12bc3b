"""Whether a slice would compute the same thing in its new place, and what of it can move there."""

from __future__ import annotations

import ast

from inplace_magic.diagnose import frames
from inplace_magic.edits.loops import schedule
from inplace_magic.edits.loops.forward_slice import ForwardSlice
from inplace_magic.edits.loops.repeating import Part
from inplace_magic.edits.repair import Declined, known
from inplace_magic.source import flow, lookup
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import TorchCall


def check(found: ForwardSlice) -> None:
    """Refuses a slice that would not compute the same thing again in its new place."""
    _check_culprit_stays_out(found)
    _check_visible(found)
    _check_results_arrive(found)
    _check_nothing_is_overwritten(found)
    _check_draws_stay_paired(found)


def _check_culprit_stays_out(found: ForwardSlice) -> None:
    """A helper that spoils its own forward would do so again."""
    place = found.place
    statement = place.statement_of(place.culprit)
    if statement in place.origin.parents and found.part_with(known(statement)):
        raise Declined("the helper that runs the forward also spoils it")


def _check_visible(found: ForwardSlice) -> None:
    """In a function or in another cell, each name must still mean the same variable."""
    place = found.place
    if not place.changes_scope:
        return
    names = {each.root for part in found.parts for each in part.reads | part.changes}
    index = place.document.index
    scope = index.scope_of(place.before)
    in_cells = place.origin.source.path is None and place.document.source.path is None
    if not (place.holds_the_place(place.scope) or (in_cells and place.scope is place.origin.tree)):
        raise Declined("the forward's variables are out of sight at the backward")
    while scope is not place.scope and not isinstance(scope, ast.Module):
        if any(index.is_own(scope, name) or index.is_declared(scope, name) for name in names):
            raise Declined("a name in the forward means another variable at the backward")
        scope = index.scope_of(scope)
    for cell in lookup.known_cells() if place.origin is not place.document else []:
        is_later = cell.key != place.origin.key and cell.number >= place.origin.number
        if is_later and cell.tree and not names.isdisjoint(flow.changes(cell.tree)):
            raise Declined("another cell changes a variable that the forward uses")


def _check_results_arrive(found: ForwardSlice) -> None:
    """Whoever took a stale result must get the new one, through a variable that is set anew."""
    place = found.place
    makers = {
        index: known(found.part_with(known(place.statement_of(call))))
        for index, call in place.calls.items()
    }
    between = set(found.parts) - set(makers.values())  # they make no op, and may hand a result on
    for index, maker in makers.items():
        later = found.parts[found.parts.index(maker) :]
        renewed = maker.changes.union(*(part.changes for part in later if part in between))
        takers = [place.graph.ops[each].call for each in place.graph.consumers[index]]
        for taker in takers or [place.graph.backward]:
            _check_taker(found, known(taker), maker, renewed)


def _check_taker(
    found: ForwardSlice, taker: TorchCall, maker: Part, renewed: set[AccessPath]
) -> None:
    place = found.place
    depth = place.origin_depth if taker in place.calls.values() else place.depth
    statement = known(frames.statement_at(taker, depth))
    if depth == place.origin_depth and found.part_with(statement) is maker:
        return
    if flow.reads_any(flow.header_of(statement), renewed):
        return
    attributes = maker.stores | {path.last_name for path in renewed if path.owner}
    trees = [statement, *frames.functions_below([taker], depth)]
    if not any(attributes & flow.attributes_read(tree) for tree in trees):
        raise Declined("no variable would hand a new result on to the loss")


def _check_nothing_is_overwritten(found: ForwardSlice) -> None:
    """A name that has been given another meaning since must keep it."""
    for part in found.parts:
        for variable in part.changes - found.clashes(part):
            later = found.place.changers(variable, part.statement)
            if not all(map(found.part_with, later)):
                raise Declined(f"`{variable}` has been given another value since the forward")


def _check_draws_stay_paired(found: ForwardSlice) -> None:
    """A new sample must not meet what came of the old one, as an action meets its reward."""
    place = found.place
    random = [part for part in found.parts if part.draws]
    if not random:
        return
    drawn = set().union(*(part.changes for part in random))
    of_the_old_draw: set[AccessPath] = set()
    for statement in place.between(random[0].statement):
        header = flow.header_of(statement)
        if not flow.reads_any(header, drawn | of_the_old_draw):
            continue
        if found.part_with(statement):
            drawn |= flow.changes(header)
        elif statement not in place.users and not schedule.has_backward(header):
            of_the_old_draw |= flow.changes(header)
    if flow.any_within(found.wanted(), of_the_old_draw):
        raise Declined("a new random sample would meet what came of the old one")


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
    if part.contexts or part.stores or any(path.owner for path in part.changes):
        return False
    parent = place.origin.parents[part.statement]
    return parent is place.scope or place.holds_the_place(parent)


def _is_read_elsewhere(found: ForwardSlice, statement: ast.stmt, served: list[ast.stmt]) -> bool:
    place = found.place
    index = place.document.index
    for name in flow.changes(statement):
        for use in index.uses(place.scope, name):
            if not any(index.is_inside(use, each) for each in served):
                return True
        if place.scope is place.origin.tree and _other_cells_read(found, name):
            return True
    return False


def _other_cells_read(found: ForwardSlice, name: str) -> bool:
    others = (cell for cell in lookup.known_cells() if not cell.has_the_text_of(found.place.origin))
    return any(flow.reads_global(cell, name) for cell in others)
