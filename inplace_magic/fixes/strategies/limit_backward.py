"""Keep a backward out of a part of the graph, with `inputs=`, where no step wants that gradient."""

from __future__ import annotations

import ast

from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.fixes import examples
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.training import rest_of_iteration
from inplace_magic.fixes.training.backward_call import BackwardCall
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.trace import Parameters, TorchCall


def this_one(graph: BackwardGraph) -> Choice | None:
    """The failing backward needs the broken ops only for parameters that it need not train."""
    backward = BackwardCall.of(graph.backward)
    wanted = rest_of_iteration.trained_by(graph)
    if backward is None or wanted is None:
        return None
    behind = graph.parameters_behind(graph.broken)
    if not wanted.isdisjoint(behind):
        return None
    effect = (
        f"It then trains {graph.describe(wanted)} alone, with the gradient of the forward as it "
        f"ran, and sends none to {graph.describe(graph.reached - wanted)}."
    )
    return _limited(graph, backward, wanted, graph.reached - wanted, effect)


def earlier_one(graph: BackwardGraph, earlier: TorchCall) -> Choice | None:
    """An earlier backward freed the graph only for gradients that were then thrown away."""
    backward = BackwardCall.of(earlier)
    flow = graph.snapshot.flows.of_backward(earlier.site)
    if backward is None or flow is None or frames.fork(earlier, graph.backward) != backward.depth:
        return None
    failing = BackwardCall.of(graph.backward)
    # With `inputs=`, the graph at hand lacks the parameters that the earlier one still needs.
    if failing is None or failing.has_inputs or not _in_one_function(backward, graph.backward):
        return None
    behind = graph.parameters_behind(graph.broken)
    wanted = (flow.reaches & graph.trained) - flow.discarded
    if not wanted or not wanted.isdisjoint(behind):
        return None
    effect = (
        f"No step learns anything else: what it gave {graph.describe(behind)} was cleared before "
        "any step could use it. It now leaves that part of the graph alone."
    )
    return _limited(graph, backward, wanted, behind, effect)


def _in_one_function(backward: BackwardCall, other: TorchCall) -> bool:
    statement = frames.statement_at(other, backward.depth)
    if statement is None or other.source_frames[backward.depth].document is not backward.document:
        return False
    index = backward.document.index
    return index.scope_of(statement) is index.scope_of(backward.statement)


def _limited(
    graph: BackwardGraph,
    backward: BackwardCall,
    wanted: Parameters,
    barred: Parameters,
    effect: str,
) -> Choice | None:
    inputs = backward.inputs_for(wanted, barred, graph.snapshot.values[backward.depth])
    if inputs is None or backward.has_inputs:
        return None
    rewrite = Rewrite()
    rewrite.change(backward.with_inputs(inputs))
    trained = graph.describe(wanted)
    code = examples.shortened(f"{ast.unparse(backward.node.func)}()")
    return rewrite.finish(f"limit `{code}` to {trained} with `inputs=`", effect)
