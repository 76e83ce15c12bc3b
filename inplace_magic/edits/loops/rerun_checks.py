"""Whether a slice would compute the same thing in its new place, and what of it can move there."""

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
    statement = frames.statement_at(found.culprit, found.origin_depth)
    if statement in found.origin.parents and found.part_with(known(statement)):
        raise Declined("the helper that runs the forward also spoils it")


def _check_visible(found: ForwardSlice) -> None:
    """In a function or in another cell, each name must still mean the same variable."""
    if not found.changes_scope:
        return
    names = {each.root for part in found.parts for each in part.reads | part.changes}
    index = found.document.index
    scope = index.scope_of(found.before)
    in_cells = found.origin.source.path is None and found.document.source.path is None
    if not (found.holds_the_place(found.scope) or (in_cells and found.scope is found.origin.tree)):
        raise Declined("the forward's variables are out of sight at the backward")
    while scope is not found.scope and not isinstance(scope, ast.Module):
        if any(index.is_own(scope, name) or index.is_declared(scope, name) for name in names):
            raise Declined("a name in the forward means another variable at the backward")
        scope = index.scope_of(scope)
    for cell in lookup.known_cells() if found.origin is not found.document else []:
        is_later = cell.key != found.origin.key and cell.number >= found.origin.number
        if is_later and cell.tree and not names.isdisjoint(flow.changes(cell.tree)):
            raise Declined("another cell changes a variable that the forward uses")


def _check_results_arrive(found: ForwardSlice) -> None:
    """Whoever took a stale result must get the new one, through a variable that is set anew."""
    makers = {index: known(found.part_with(maker)) for index, maker in found.makers.items()}
    between = set(found.parts) - set(makers.values())  # they make no op, and may hand a result on
    for index, maker in makers.items():
        later = found.parts[found.parts.index(maker) :]
        renewed = maker.changes.union(*(part.changes for part in later if part in between))
        takers = [found.graph.ops[each].call for each in found.graph.consumers[index]]
        for taker in takers or [found.graph.backward]:
            _check_taker(found, known(taker), maker, renewed)


def _check_taker(
    found: ForwardSlice, taker: TorchCall, maker: Part, renewed: set[AccessPath]
) -> None:
    depth = found.origin_depth if taker in found.calls.values() else found.depth
    statement = known(frames.statement_at(taker, depth))
    if depth == found.origin_depth and found.part_with(statement) is maker:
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
            later = found.changers(variable, part.statement)
            if not all(map(found.part_with, later)):
                raise Declined(f"`{variable}` has been given another value since the forward")


def _check_draws_stay_paired(found: ForwardSlice) -> None:
    """A new sample must not meet what came of the old one, as an action meets its reward."""
    random = [part for part in found.parts if part.draws]
    if not random:
        return
    drawn = set().union(*(part.changes for part in random))
    of_the_old_draw: set[AccessPath] = set()
    for statement in found.between(random[0].statement):
        header = flow.header_of(statement)
        if not flow.reads_any(header, drawn | of_the_old_draw):
            continue
        if found.part_with(statement):
            drawn |= flow.changes(header)
        elif statement not in found.users and not schedule.has_backward(header):
            of_the_old_draw |= flow.changes(header)
    if flow.any_within(found.wanted(), of_the_old_draw):
        raise Declined("a new random sample would meet what came of the old one")


def movable(found: ForwardSlice) -> set[ast.stmt]:
    """Those whose results nothing reads where they stand now."""
    if found.origin is not found.document:
        return set()
    moved = {part.statement for part in found.parts if _stands_alone(found, part)}
    block = flow.block_of(found.document, found.before)
    served = block[block.index(found.before) :]
    while True:
        staying = {each for each in moved if _is_read_elsewhere(found, each, [*moved, *served])}
        if not staying:
            return moved
        moved -= staying


def _stands_alone(found: ForwardSlice, part: Part) -> bool:
    """Whether it only sets plain names, and stands outside any block that would miss it."""
    if part.contexts or part.stores or any(path.owner for path in part.changes):
        return False
    parent = found.origin.parents[part.statement]
    return parent is found.scope or found.holds_the_place(parent)


def _is_read_elsewhere(found: ForwardSlice, statement: ast.stmt, served: list[ast.stmt]) -> bool:
    index = found.document.index
    for name in flow.changes(statement):
        for use in index.uses(found.scope, name):
            if not any(index.is_inside(use, each) for each in served):
                return True
        if found.scope is found.origin.tree and _other_cells_read(found, name):
            return True
    return False


def _other_cells_read(found: ForwardSlice, name: str) -> bool:
    others = (cell for cell in lookup.known_cells() if not cell.has_the_text_of(found.origin))
    return any(flow.reads_global(cell, name) for cell in others)
