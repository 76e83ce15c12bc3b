"""Keep a backward out of a part of the graph, with `inputs=`, where no step wants that gradient."""

from __future__ import annotations

import ast

from inplace_magic.code import effects
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.fixes import examples
from inplace_magic.fixes.repair import Choice, Unfit, known
from inplace_magic.fixes.training import rest_of_iteration
from inplace_magic.fixes.training.backward_call import BackwardCall
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.trace import Parameters, TorchCall


def this_one(graph: BackwardGraph) -> Choice:
    """The failing backward needs the broken ops only for parameters that it need not train."""
    wanted = rest_of_iteration.trained_by(graph)
    if not wanted.isdisjoint(graph.parameters_behind(graph.broken)):
        raise Unfit("this backward needs the older part of the graph for what it trains")
    effect = (
        f"It then trains {graph.describe(wanted)} alone, with the gradient of the forward as it "
        f"ran, and sends none to {graph.describe(graph.reached - wanted)}."
    )
    return _limited(graph, BackwardCall.of(graph.backward), wanted, graph.reached - wanted, effect)


def earlier_one(graph: BackwardGraph, earlier: TorchCall) -> Choice:
    """An earlier backward freed the graph only for gradients that were then thrown away."""
    first, failing = BackwardCall.of(earlier), BackwardCall.of(graph.backward)
    statement = known(frames.statement_at(graph.backward, first.depth))
    index = first.document.index
    is_beside = statement in effects.statements_in(index.scope_of(first.statement))
    if not is_beside or frames.fork(earlier, graph.backward) != first.depth:
        raise Unfit("the two backwards are not in one function")
    if failing.has_inputs:
        raise Unfit("with `inputs=`, the graph lacks what the earlier backward needs")
    gradients = known(graph.snapshot.flows.of_backward(earlier.site))
    behind = graph.parameters_behind(graph.broken)
    wanted = (gradients.reaches & graph.trained) - gradients.discarded
    if not wanted or not wanted.isdisjoint(behind):
        raise Unfit("the earlier backward needs the shared part of the graph too")
    effect = (
        f"No step learns anything else: what it gave {graph.describe(behind)} was cleared before "
        "any step could use it. It now leaves that part of the graph alone."
    )
    return _limited(graph, first, wanted, behind, effect)


def _limited(
    graph: BackwardGraph,
    backward: BackwardCall,
    wanted: Parameters,
    barred: Parameters,
    effect: str,
) -> Choice:
    rewrite = Rewrite()
    rewrite.change(backward.with_inputs(wanted, barred, graph.snapshot.values[backward.depth]))
    code = examples.shortened(f"{ast.unparse(backward.node.func)}()")
    return rewrite.finish(f"limit `{code}` to {graph.describe(wanted)} with `inputs=`", effect)
