"""Why a backward went into a graph that an earlier backward had been through.

A cause's `carrier` is the variable that held the older result, if one is known to have.
"""

from __future__ import annotations

import ast
import dataclasses
from dataclasses import dataclass

from inplace_magic.diagnose import backward_graph, carriers, frames, loss_targets
from inplace_magic.diagnose.backward_graph import BackwardGraph, Ops, Reuse
from inplace_magic.diagnose.carriers import GrowingLists, StateVariable
from inplace_magic.diagnose.wording import quoted
from inplace_magic.diagnose.write_causes import TypedCause
from inplace_magic.report import Cause
from inplace_magic.source import syntax
from inplace_magic.trace import FreedGraph, OlderGraph, Overwritten, TensorValue, TorchCall


@dataclass(frozen=True)
class CarriedState(TypedCause):
    """A value is made anew for each backward, from the one before, and keeps its history."""

    carrier: str | None
    backward: TorchCall
    retained: bool  # the earlier backward had `retain_graph=True`
    reuse: Reuse | None = None
    variables: tuple[StateVariable, ...] = ()  # all that carry it, in the frame of the loop
    starved: str | None = None  # what would stop learning if it were merely detached

    @property
    def is_store(self) -> bool:
        return self.reuse is not None and self.reuse.is_a_store()

    def reported(self) -> Cause:
        text = (
            f"{quoted(self.carrier, 'A tensor')} carries an earlier iteration's graph into "
            "this one, so backward goes back there."
        )
        if self.is_store:
            text = (
                f"{quoted(self.carrier, 'A tensor')} collects results as a replay buffer does, and "
                "keeps their graphs, so backward goes into an earlier iteration."
            )
        if self.retained:
            text += " `retain_graph=True` hides the error that would have said so."
        return Cause("carried-graph", text)

    def advice(self) -> str:
        if self.starved:
            return (
                f"Compute {quoted(self.carrier, 'the state')} after the step, or call "
                "backward once, on the sum of the losses. Only detaching it would leave "
                f"{self.starved} without a gradient from then on."
            )
        return (
            f"Detach {quoted(self.carrier, 'the state')} where it passes from one iteration "
            "to the next, or call backward once, on the sum of the losses."
        )


@dataclass(frozen=True)
class NeverEmptied(TypedCause):
    """A list collects the terms of each loss, and still has those of the earlier ones."""

    carrier: str | None
    reuse: Reuse
    lists: GrowingLists

    def reported(self) -> Cause:
        text = (
            f"{quoted(self.carrier, 'A list')} is never emptied, so this loss takes in items "
            "that an earlier backward has used."
        )
        return Cause("never-emptied", text)

    def advice(self) -> str:
        return f"Empty {quoted(self.carrier, 'the list')} after each step."


@dataclass(frozen=True)
class ComputedOnce(TypedCause):
    """A result from before a loop is used by each iteration's backward. It is no state."""

    carrier: str | None
    retained: bool
    reuse: Reuse | None = None

    def reported(self) -> Cause:
        name = quoted(self.carrier, "A part of the graph")
        return Cause("computed-once", f"{name} is computed once, and several backwards use it.")

    def advice(self) -> str:
        name = quoted(self.carrier, "the shared part")
        if self.retained:
            return f"Compute {name} again for each step, inside the loop."
        return f"Compute {name} again for each backward."


@dataclass(frozen=True)
class KeptResult(TypedCause):
    """An earlier iteration made a result, and this one used it in place of making its own."""

    carrier: str | None
    graph: BackwardGraph
    made_at: TorchCall
    starved: str | None  # what would stop learning if it were detached

    def reported(self) -> Cause:
        text = (
            f"{quoted(self.carrier, 'A result')} is kept from an earlier iteration, as in a "
            "cache, and the line that made it has not run again."
        )
        return Cause("kept-result", text)

    def advice(self) -> str:
        return f"Compute {quoted(self.carrier, 'the kept result')} again for each backward."


@dataclass(frozen=True)
class StoredGraphs(TypedCause):
    """Results were stored with their graphs, and a loop now runs a backward for each of them."""

    carrier: str | None
    reuse: Reuse

    def reported(self) -> Cause:
        text = (
            f"Each iteration takes its {quoted(self.carrier, 'result')} from forwards that "
            "all ran before the loop."
        )
        return Cause("stored-graphs", text)

    def advice(self) -> str:
        return "Add up the gradients or the losses in the loop, and step once after it."


@dataclass(frozen=True)
class ConstantTarget(TypedCause):
    """A loss takes a target or an advantage with its graph, though only its values matter."""

    carrier: str | None
    graph: BackwardGraph
    part: frozenset[int]  # the ops that work it out
    makers: str | None  # the trained parameters behind it, which learn from another loss
    reuse: Reuse | None

    def reported(self) -> Cause:
        text = (
            f"{quoted(self.carrier, 'A tensor')} serves as a target or an advantage in this "
            "loss, and still has the graph that made it."
        )
        return Cause("target-with-graph", text)

    def advice(self) -> str:
        return f"Detach {quoted(self.carrier, 'the target')} where this loss uses it."


@dataclass(frozen=True)
class SharedGraph(TypedCause):
    """Two backwards share a part of one forward, and the first has freed it."""

    carrier: str | None
    same_loss: bool = False  # both start from one loss, and no step lies between them

    def reported(self) -> Cause | None:
        if not self.same_loss:
            return None
        return Cause("same-loss", "Backward is called twice on the same loss.")

    def advice(self) -> str:
        if self.same_loss:
            return "Call backward once. A helper or a trainer may do so already."
        return (
            f"Compute {quoted(self.carrier, 'the shared part')} again for each backward, or "
            "add the losses and call backward once if no step lies between them."
        )


OlderGraphCause = (
    CarriedState | NeverEmptied | ComputedOnce | KeptResult | StoredGraphs | ConstantTarget
)


def carrier_of(fault: FreedGraph | Overwritten) -> str | None:
    """The variable that took an older graph into a newer one. For a part of a tuple, the whole."""
    older = fault.older_graph or OlderGraph()
    assigned: list[str] = []  # by the lines that made the older result, innermost first
    if older.made_at:
        for place in reversed(older.made_at.stack):
            assigned += syntax.assigned_names(place.statement)
    used: set[str] = set()
    if user := older.joined_at or fault.needed:
        for node in filter(None, (place.node for place in user.stack)):
            used.update(map(ast.unparse, filter(syntax.is_variable, ast.walk(node))))
    wholes = [x.owner if x.is_item and x.step.isdigit() else x for x in older.holders]
    names = [name for name in (*wholes, *assigned) if name in used]
    return next(map(str, (*names, *older.holders)), None)


def is_called_twice(fault: FreedGraph, graph: BackwardGraph) -> bool:
    """Whether two lines run one backward. With other arguments or a step between, they differ."""
    earlier, needed = fault.freed_by, graph.backward
    if not (fault.same_loss and earlier) or earlier.differing_iterations(needed):
        return False
    depth = frames.parting(earlier, needed)
    if depth is None:
        return False
    # Whoever runs a cell again wants its gradient again.
    first, second = earlier.source_frames[depth], needed.source_frames[depth]
    if first.filename != second.filename:
        return False
    if any(event.time > earlier.time for event in graph.snapshot.earlier):
        return False
    return all(map(_is_plain_backward, (earlier, needed)))


def _is_plain_backward(call: TorchCall) -> bool:
    node = call.node
    if call.op != "backward" or not isinstance(node, ast.Call):
        return False
    if call.place is not call.user_place:
        return True  # a trainer's, which passes on what it is given
    return not node.args and syntax.keyword_of(node, "gradient") is None


def _repeated_backward(
    fault: FreedGraph | Overwritten, earlier: TorchCall, carrier: str | None
) -> CarriedState | ComputedOnce | None:
    """What led one line's backward into the graph that the same code went through before."""
    older, needed = fault.older_graph, fault.needed
    if not (needed and older and older.joined_at and _read_alike(earlier, needed)):
        return None
    made, retained = older.made_at, older.retained_by is not None
    fork = frames.parting(earlier, needed)
    if needed.loops and (fork is None or earlier.differing_iterations(needed)):
        if made is not None and not made.loops & needed.loops:
            return ComputedOnce(carrier, retained)
        return CarriedState(carrier, needed, retained)
    # No loop says that the value is made anew. Detaching one that is not would starve its maker.
    depth = fork or 0
    if (
        _made_in_earlier_call(made, earlier, depth)
        or _rebound_between(earlier, needed, depth, carrier)
        or _rebound_by_callee(older, depth, carrier)
    ):
        return CarriedState(carrier, needed, retained)
    return None


def _read_alike(first: TorchCall, second: TorchCall) -> bool:
    one, other = first.place, second.place
    if one is None or other is None:
        return False
    return (one.code, one.function) == (other.code, other.function)


def _made_in_earlier_call(made: TorchCall | None, earlier: TorchCall, depth: int) -> bool:
    """As when `train(h)` computes the next `h` and calls backward, and is called twice."""
    if made is None or len(made.source_frames) <= depth:
        return False
    fork = frames.parting(made, earlier)
    return fork is not None and fork > depth


def _rebound_between(
    earlier: TorchCall, needed: TorchCall, depth: int, carrier: str | None
) -> bool:
    """As when `h = cell(h)` and its backward are written out twice."""
    first, second = earlier.source_frames[depth], needed.source_frames[depth]
    if not (first.node and second.node and second.document and carrier):
        return False
    since = (0, 0)
    if first.document is second.document:
        since = syntax.end(first.node)
    index = second.document.index
    bindings = index.bindings(index.scope_of(second.node), carrier)
    return any(since <= syntax.start(binding) <= syntax.start(second.node) for binding in bindings)


def _rebound_by_callee(older: OlderGraph, depth: int, carrier: str | None) -> bool:
    """As when a module keeps `self.h`: the function that assigned it runs again, and reads it."""
    if older.made_at is None or older.joined_at is None:
        return False
    running = {(place.filename, place.function) for place in older.joined_at.source_frames}
    for place in older.made_at.source_frames[depth + 1 :]:
        assigns = carrier in syntax.assigned_names(place.statement)
        if assigns and (place.filename, place.function) in running:
            return True
    return False


def older_graph_cause(
    fault: FreedGraph | Overwritten, graph: BackwardGraph | None
) -> OlderGraphCause | None:
    carrier = carrier_of(fault)
    # The earlier backward is the one that freed or retained the graph, if one is known to have.
    retained_by = fault.older_graph.retained_by if fault.older_graph else None
    earlier = fault.freed_by if isinstance(fault, FreedGraph) else retained_by
    repeated = backward_graph.reuse_in(graph) if graph else None
    if repeated is not None:
        return _of_repeated(repeated, carrier, retained=retained_by is not None)
    # The lines alone still tell something, where the backward is written out twice.
    cause = _repeated_backward(fault, earlier, carrier) if earlier else None
    if graph is None:
        return cause
    if isinstance(cause, CarriedState) and earlier is not None:
        starved = graph.starved_without(graph.older_than(earlier.time))
        return dataclasses.replace(cause, starved=_described(graph, starved))
    return cause or _target(graph, None, carrier)


def _of_repeated(repeated: Reuse, carrier: str | None, retained: bool) -> OlderGraphCause:
    graph = repeated.graph
    harmful = repeated.entries & graph.downstream(graph.broken)
    from_the_loop = sorted(filter(repeated.is_from_the_loop, harmful))
    if any(map(repeated.is_made_anew, from_the_loop)):
        return _carried(repeated, carrier, retained)
    made_at = graph.ops[max(harmful)].call
    carrier = _named(graph, harmful, repeated.depth) or carrier
    if from_the_loop and made_at:
        makers = graph.starved_without(repeated.older)
        return KeptResult(carrier, graph, made_at, _described(graph, makers))
    target = _target(graph, repeated, carrier)
    if target is not None:
        return target
    if repeated.is_taken_piece_by_piece() and not repeated.steps_another_optimizer_each_time():
        return StoredGraphs(carrier, repeated)
    return ComputedOnce(carrier, retained, repeated)


def _carried(repeated: Reuse, carrier: str | None, retained: bool) -> OlderGraphCause:
    growing = carriers.growing_lists(repeated)
    if growing is not None:
        return NeverEmptied(str(growing.names[0]), repeated, growing)
    graph = repeated.graph
    entries = set(filter(repeated.is_from_the_loop, repeated.entries))
    variables = carriers.of_carried(graph, entries, repeated.depth, repeated.loop, repeated.values)
    if variables:
        carrier = str(variables[0].name)
    elif target := _target(graph, None, carrier):
        return target  # as from a replay buffer, which no line of the loop could detach
    starved = _described(graph, repeated.starved_by_detaching())
    return CarriedState(carrier, graph.backward, retained, repeated, variables, starved)


def _target(
    graph: BackwardGraph, repeated: Reuse | None, carrier: str | None
) -> ConstantTarget | None:
    part = loss_targets.constant_part(graph, repeated.older if repeated else frozenset())
    if not part:
        return None
    depth = repeated.depth if repeated else frames.innermost_own(graph.backward)
    carrier = _named(graph, part, depth) or carrier
    makers = graph.parameters_behind(part) & graph.trained
    return ConstantTarget(carrier, graph, part, _described(graph, makers), repeated)


def _described(graph: BackwardGraph, parameters: frozenset[int]) -> str | None:
    return graph.describe(parameters) if parameters else None


def _named(graph: BackwardGraph, ops: Ops, depth: int | None) -> str | None:
    """The variable that holds the newest of these ops' results."""
    if depth is None:
        return None
    times = {}
    for name, value in graph.snapshot.values[depth].items():
        if isinstance(value, TensorValue) and value.op in ops:
            times[str(name)] = value.time
    return max(times, key=times.__getitem__, default=None)
