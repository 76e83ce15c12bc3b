"""Why a backward went into a graph that an earlier backward had been through."""

import ast
from dataclasses import dataclass
from typing import ClassVar

from inplace_magic.diagnose import backward_graph, carriers, frames, loss_targets
from inplace_magic.diagnose.backward_graph import BackwardGraph, Ops, Reuse
from inplace_magic.diagnose.carriers import StateVariable
from inplace_magic.diagnose.wording import quoted
from inplace_magic.diagnose.write_causes import TypedCause
from inplace_magic.report import Cause
from inplace_magic.source import syntax
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import FreedGraph, OlderGraph, Overwritten, TorchCall


@dataclass(frozen=True)
class ReusedGraph(TypedCause):
    """One way into the graph of an earlier iteration. In its words, `{}` is the carrier."""

    name: ClassVar[str]
    story: ClassVar[str]
    remedy: ClassVar[str]
    carrier: str | None  # the variable that held the older result, if one is known to have

    def reported(self) -> Cause:
        return Cause(self.name, self.story.format(quoted(self.carrier, "A result")))

    def advice(self) -> str:
        return self.remedy.format(quoted(self.carrier, "the result"))


@dataclass(frozen=True)
class CarriedState(ReusedGraph):
    """A value is made anew for each backward, from the one before, and keeps its history."""

    older: OlderGraph
    reuse: Reuse | None = None
    variables: tuple[StateVariable, ...] = ()  # all that carry it, in the frame of the loop
    starved: str = ""  # what would stop learning if it were merely detached
    is_store: bool = False  # as `Reuse.is_a_store` tells

    def reported(self) -> Cause:
        name = quoted(self.carrier, "A tensor")
        text = (
            f"{name} carries an earlier iteration's graph into this one, so backward goes back "
            "there."
        )
        if self.is_store:
            text = (
                f"{name} collects results as a replay buffer does, and keeps their graphs, so "
                "backward goes into an earlier iteration."
            )
        if self.older.retained_by:
            text += " `retain_graph=True` hides the error that would have said so."
        return Cause("carried-graph", text)

    def advice(self) -> str:
        name = quoted(self.carrier, "the state")
        if self.starved:
            return (
                f"Compute {name} after the step, or call backward once, on the sum of the losses. "
                f"Only detaching it would leave {self.starved} without a gradient from then on."
            )
        return (
            f"Detach {name} where it passes from one iteration to the next, or call backward "
            "once, on the sum of the losses."
        )


@dataclass(frozen=True)
class NeverEmptied(ReusedGraph):
    """A list collects the terms of each loss, and still has those of the earlier ones."""

    name = "never-emptied"
    story = "{} is never emptied, so this loss takes in items that an earlier backward has used."
    remedy = "Empty {} after each step."
    reuse: Reuse
    lists: list[AccessPath | None]  # as `carriers.growing_lists` gives them


@dataclass(frozen=True)
class ComputedOnce(ReusedGraph):
    """A result from before a loop is used by each iteration's backward. It is no state."""

    name = "computed-once"
    story = "{} is computed once, and several backwards use it."
    remedy = "Compute {} again for each backward."
    reuse: Reuse | None = None


@dataclass(frozen=True)
class KeptResult(ReusedGraph):
    """An earlier iteration made a result, and this one used it in place of making its own."""

    name = "kept-result"
    story = (
        "{} is kept from an earlier iteration, as in a cache, and the line that made it has not "
        "run again."
    )
    remedy = "Compute {} again for each backward."
    reuse: Reuse
    made_at: TorchCall


@dataclass(frozen=True)
class StoredGraphs(ReusedGraph):
    """Results were stored with their graphs, and a loop now runs a backward for each of them."""

    name = "stored-graphs"
    story = "{} comes from forwards that all ran before the loop."
    remedy = "Add up the gradients or the losses in the loop, and step once after it."
    reuse: Reuse


@dataclass(frozen=True)
class ConstantTarget(ReusedGraph):
    """A loss takes a target or an advantage with its graph, though only its values matter."""

    name = "target-with-graph"
    story = (
        "{} serves as a target or an advantage in this loss, and still has the graph that made it."
    )
    remedy = "Detach {} where this loss uses it."
    graph: BackwardGraph
    part: frozenset[int]  # the ops that work it out
    makers: str  # the trained parameters behind it, which learn from another loss
    reuse: Reuse | None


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


def _by_the_lines(
    fault: FreedGraph | Overwritten, graph: BackwardGraph | None, carrier: str | None
) -> CarriedState | ComputedOnce | None:
    """What the lines alone tell, as where one backward is written out twice."""
    older, needed = fault.older_graph or OlderGraph(), fault.needed
    earlier = fault.freed_by if isinstance(fault, FreedGraph) else older.retained_by
    if not (earlier and needed and older.joined_at and _read_alike(earlier, needed)):
        return None
    made, fork = older.made_at, frames.parting(earlier, needed)
    depth = fork or 0
    if needed.loops and (fork is None or earlier.differing_iterations(needed)):
        if made is not None and not made.loops & needed.loops:
            return ComputedOnce(carrier)
    elif not (
        _rebound_between(earlier, needed, depth, carrier)
        or _is_renewed_by_a_call(older, earlier, depth, carrier)
    ):
        return None  # to detach a value that is not made anew would starve its maker
    starved = ""
    if graph is not None:
        starved = graph.describe(graph.starved_without(graph.older_than(earlier.time)))
    return CarriedState(carrier, older, starved=starved)


def _read_alike(first: TorchCall, second: TorchCall) -> bool:
    one, other = first.place, second.place
    if one is None or other is None:
        return False
    return (one.code, one.function) == (other.code, other.function)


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


def _is_renewed_by_a_call(
    older: OlderGraph, earlier: TorchCall, depth: int, carrier: str | None
) -> bool:
    """As when `train(h)` is called twice, or the function that assigned `self.h` runs again."""
    if older.made_at is None or older.joined_at is None:
        return False
    if (frames.parting(older.made_at, earlier) or 0) > depth:
        return True  # the call that ran the earlier backward has made it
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
    if graph is None:
        return _by_the_lines(fault, None, carrier)
    repeated = backward_graph.reuse_in(graph)
    if repeated is None:
        return _by_the_lines(fault, graph, carrier) or _target(graph, None, carrier)
    harmful = repeated.entries & graph.downstream(graph.broken)
    from_the_loop = sorted(filter(repeated.is_from_the_loop, harmful))
    if any(map(repeated.is_made_anew, from_the_loop)):
        return _carried(repeated, fault.older_graph or OlderGraph(), carrier)
    made_at = graph.ops[max(harmful)].call
    carrier = _named(graph, harmful, repeated.depth) or carrier
    if from_the_loop and made_at:
        return KeptResult(carrier, repeated, made_at)
    target = _target(graph, repeated, carrier)
    if target is not None:
        return target
    if repeated.is_taken_piece_by_piece() and not repeated.steps_another_optimizer_each_time():
        return StoredGraphs(carrier, repeated)
    return ComputedOnce(carrier, repeated)


def _carried(repeated: Reuse, older: OlderGraph, carrier: str | None) -> OlderGraphCause:
    growing = carriers.growing_lists(repeated)
    if growing:
        return NeverEmptied(str(growing[0]), repeated, growing)
    graph = repeated.graph
    entries = set(filter(repeated.is_from_the_loop, repeated.entries))
    variables = carriers.of_carried(graph, entries, repeated.depth, repeated.loop, repeated.values)
    if variables:
        carrier = str(variables[0].name)
    elif target := _target(graph, None, carrier):
        return target  # as from a replay buffer, which no line of the loop could detach
    starved = graph.describe(repeated.starved_by_detaching())
    return CarriedState(carrier, older, repeated, variables, starved, repeated.is_a_store())


def _target(
    graph: BackwardGraph, repeated: Reuse | None, carrier: str | None
) -> ConstantTarget | None:
    part = loss_targets.constant_part(graph, repeated.older if repeated else frozenset())
    if not part:
        return None
    depth = repeated.depth if repeated else frames.innermost_own(graph.backward)
    carrier = _named(graph, part, depth) or carrier
    makers = graph.parameters_behind(part) & graph.trained
    return ConstantTarget(carrier, graph, part, graph.describe(makers), repeated)


def _named(graph: BackwardGraph, ops: Ops, depth: int | None) -> str | None:
    """The variable that holds the newest of these ops' results."""
    if depth is None:
        return None
    holders = carriers.holding(graph.snapshot.values[depth], lambda value: value.op in ops)
    newest = max(holders, key=lambda holder: holder.time, default=None)
    return str(newest.name) if newest else None
