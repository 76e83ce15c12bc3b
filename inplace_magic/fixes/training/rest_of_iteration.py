"""What becomes of the failing backward's gradients, in the lines that have not run yet."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.fixes.repair import Declined
from inplace_magic.fixes.training import schedule
from inplace_magic.fixes.training.schedule import Action
from inplace_magic.trace import Parameters


def trained_by(graph: BackwardGraph) -> Parameters:
    """The parameters that the following steps update from this backward.

    Declines unless every other trained parameter that it reaches is known to learn elsewhere.
    """
    live = set(graph.reached)
    wanted: set[int] = set()
    cleared: set[int] = set()
    has_stepped = False
    for action in _actions(graph):
        if action.is_unclear:
            raise Declined("a later line steps or clears an optimizer that is not known")
        wanted |= live & action.steps
        cleared |= (live - wanted) & action.clears
        live -= action.clears
        has_stepped |= bool(action.steps)
    if not has_stepped:
        wanted = live - _stepped_from_others(graph)  # its caller is to look at their gradients
    others = (graph.reached & graph.trained) - wanted - cleared - _stepped_from_others(graph)
    if others or not wanted:
        raise Declined(
            "a parameter that this backward reaches may have no other loss to learn from"
        )
    return frozenset(wanted)


def _stepped_from_others(graph: BackwardGraph) -> Parameters:
    """Those that an optimizer has updated, from other backwards alone."""
    steps = graph.snapshot.flows.steps
    from_others = [each for each in steps if each.uses and graph.backward.site not in each.uses]
    from_this = [each for each in steps if graph.backward.site in each.uses]
    found = frozenset().union(*(each.updates for each in from_others))
    return found.difference(*(each.updates for each in from_this))


def _actions(graph: BackwardGraph) -> Iterator[Action]:
    """From the backward's own frame outward, up to the first loop."""
    places = graph.backward.source_frames
    for place, values in reversed(list(zip(places, graph.snapshot.values, strict=False))):
        if place.origin != "user" or place.document is None or place.statement is None:
            continue
        loops = flow.loops_around(place.document, place.statement)
        varying = set().union(
            *(effects.binds(each.target) for each in loops if isinstance(each, ast.For))
        )
        for statement in schedule.following(place.document, place.statement):
            # Another iteration would step another optimizer than the one that the name has now.
            if _steps_one_of(statement, varying):
                yield Action(is_unclear=True)
            yield schedule.action_of(statement, values)
        if loops:
            return


def _steps_one_of(statement: ast.stmt, variables: set[AccessPath]) -> bool:
    steps = (call for call in effects.calls_in(statement) if syntax.called(call) == "step")
    return any(effects.any_within(effects.reads(call.func), variables) for call in steps)
