"""Decides, from a snapshot, why a backward went into a graph that is older than it should be."""

from __future__ import annotations

from inplace_magic.diagnose.causes import graphs
from inplace_magic.diagnose.causes.graphs import (
    CarriedState,
    ComputedOnce,
    ConstantTarget,
    KeptResult,
    NeverEmptied,
    OlderGraphCause,
    StoredGraphs,
)
from inplace_magic.diagnose.training import frames, holders, lists, reuse, targets
from inplace_magic.diagnose.training.graph import BackwardGraph, Ops
from inplace_magic.diagnose.training.reuse import Reuse
from inplace_magic.trace import OlderGraph, TensorValue, TorchCall


def older_graph_cause(
    graph: BackwardGraph | None,
    earlier: TorchCall | None,
    needed: TorchCall | None,
    older: OlderGraph | None,
) -> OlderGraphCause | None:
    """`earlier` is the backward that freed or retained the graph, if one is known to have."""
    carrier = graphs.carrier_of(older, needed)
    retained = older is not None and older.retained_by is not None
    repeated = reuse.find(graph) if graph else None
    if repeated is not None:
        return _of_repeated(repeated, carrier, retained)
    # The lines alone still tell something, where the backward is written out twice.
    cause = graphs.repeated_backward(earlier, needed, older, carrier)
    if graph is None:
        return cause
    if isinstance(cause, CarriedState) and earlier is not None:
        starved = graph.starved_without(graph.older_than(earlier.time))
        return cause.starving(graph.describe(starved)) if starved else cause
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
        return KeptResult(carrier, graph, made_at, graph.describe(makers) if makers else None)
    target = _target(graph, repeated, carrier)
    if target is not None:
        return target
    if repeated.is_taken_piece_by_piece() and not repeated.steps_another_optimizer_each_time():
        return StoredGraphs(carrier, repeated)
    return ComputedOnce(carrier, made_at, retained, repeated)


def _carried(repeated: Reuse, carrier: str | None, retained: bool) -> OlderGraphCause:
    growing = lists.find(repeated)
    if growing is not None:
        return NeverEmptied(str(growing.names[0]), repeated, growing)
    graph = repeated.graph
    entries = set(filter(repeated.is_from_the_loop, repeated.entries))
    variables = holders.of_carried(graph, entries, repeated.depth, repeated.loop)
    if variables:
        carrier = str(variables[0].name)
    if not variables and (target := _target(graph, None, carrier)):
        return target  # as from a replay buffer, which no line of the loop could detach
    cause = CarriedState(carrier, graph.backward, retained, True, repeated, variables)
    starved = repeated.starved_by_detaching()
    return cause.starving(graph.describe(starved)) if starved else cause


def _target(
    graph: BackwardGraph, repeated: Reuse | None, carrier: str | None
) -> ConstantTarget | None:
    part = targets.constant_part(graph, repeated.older if repeated else frozenset())
    if not part:
        return None
    depth = repeated.depth if repeated else frames.innermost_own(graph.backward)
    carrier = _named(graph, part, depth) or carrier
    makers = graph.parameters_behind(part) & graph.trained
    return ConstantTarget(
        carrier, graph, part, graph.describe(makers) if makers else None, repeated
    )


def _named(graph: BackwardGraph, ops: Ops, depth: int | None) -> str | None:
    """The variable that holds the newest of these ops' results."""
    if depth is None:
        return None
    values = graph.snapshot.values[depth].items()
    held = [
        (name, each) for name, each in values if isinstance(each, TensorValue) and each.op in ops
    ]
    if not held:
        return None
    return str(max(held, key=lambda pair: pair[1].time)[0])
