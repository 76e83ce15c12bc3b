"""Refuses a slice that would not compute the same thing again in its new place."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, source
from inplace_magic.code.paths import AccessPath
from inplace_magic.diagnose.training import frames
from inplace_magic.fixes.repair import Declined, known
from inplace_magic.fixes.training import schedule
from inplace_magic.fixes.training.forward_slice import ForwardSlice, Part
from inplace_magic.trace import TorchCall


def check(found: ForwardSlice) -> None:
    _check_culprit_stays_out(found)
    _check_visible(found)
    _check_results_arrive(found)
    _check_nothing_is_overwritten(found)
    _check_draws_stay_paired(found)


def _check_culprit_stays_out(found: ForwardSlice) -> None:
    """A helper that spoils its own forward would do so again."""
    place = found.place
    statement = frames.statement_at(place.culprit, place.origin_depth)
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
    for cell in source.known_cells() if place.origin is not place.document else []:
        is_later = cell.key != place.origin.key and cell.number >= place.origin.number
        if is_later and cell.tree and not names.isdisjoint(effects.changes(cell.tree)):
            raise Declined("another cell changes a variable that the forward uses")


def _check_results_arrive(found: ForwardSlice) -> None:
    """Whoever took a stale result must get the new one, through a variable that is set anew."""
    place = found.place
    for index, call in place.calls.items():
        maker = known(found.part_with(known(frames.statement_at(call, place.origin_depth))))
        later = found.parts[found.parts.index(maker) :]
        renewed = set().union(
            *(each.changes for each in later if each is maker or not _made_ops(found, each))
        )
        takers = [place.graph.ops[each].call for each in place.graph.consumers[index]]
        for taker in takers or [place.graph.backward]:
            _check_taker(found, known(taker), maker, renewed)


def _made_ops(found: ForwardSlice, part: Part) -> bool:
    place = found.place
    statements = (frames.statement_at(call, place.origin_depth) for call in place.calls.values())
    return any(each and found.part_with(each) is part for each in statements)


def _check_taker(
    found: ForwardSlice, taker: TorchCall, maker: Part, renewed: set[AccessPath]
) -> None:
    place = found.place
    depth = place.origin_depth if taker in place.calls.values() else place.depth
    statement = known(frames.statement_at(taker, depth))
    if depth == place.origin_depth and found.part_with(statement) is maker:
        return
    if effects.any_within(effects.reads(effects.header_of(statement)), renewed):
        return
    attributes = maker.behaviour.stores | {path.last_name for path in renewed if path.owner}
    trees = [statement, *frames.functions_below([taker], depth)]
    if not any(attributes & effects.attributes_read(tree) for tree in trees):
        raise Declined("no variable would hand a new result on to the loss")


def _check_nothing_is_overwritten(found: ForwardSlice) -> None:
    """A name that has been given another meaning since must keep it."""
    for part in found.parts:
        for variable in part.changes:
            later = found.place.changers(variable, part.statement)
            if not all(map(found.part_with, later)):
                raise Declined(f"`{variable}` has been given another value since the forward")


def _check_draws_stay_paired(found: ForwardSlice) -> None:
    """A new sample must not meet what came of the old one, as an action meets its reward."""
    place = found.place
    random = [part for part in found.parts if part.behaviour.is_random]
    if not random:
        return
    drawn = set().union(*(part.changes for part in random))
    of_the_old_draw: set[AccessPath] = set()
    for statement in place.between(random[0].statement):
        header = effects.header_of(statement)
        if not effects.any_within(effects.reads(header), drawn | of_the_old_draw):
            continue
        if found.part_with(statement):
            drawn |= effects.changes(header)
        elif statement not in place.users.values() and not schedule.has_backward(header):
            of_the_old_draw |= effects.changes(header)
    for reads in [*(part.reads for part in found.parts), *place.reads_of_users()]:
        if effects.any_within(reads, of_the_old_draw):
            raise Declined("a new random sample would meet what came of the old one")
