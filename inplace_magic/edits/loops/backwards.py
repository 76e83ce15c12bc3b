"""Edits of the backwards alone: `inputs=`, one backward in place of two, and `create_graph`."""

import ast

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.edits import changes, repair
from inplace_magic.edits.loops import backward_call, schedule
from inplace_magic.edits.loops.backward_call import BackwardCall
from inplace_magic.edits.repair import Attempts, Declined, Proposal, Unfit, known, source_of
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.trace import Parameters, TorchCall

_CUTTING = {"data", "detach", "item", "numpy", "sign", "tolist"}

ONE_BACKWARD = "The loss then counts once. One backward gives every parameter its whole gradient."


def limit_this_one(graph: BackwardGraph) -> Proposal:
    """The failing backward needs the broken ops only for parameters that it need not train."""
    wanted = backward_call.trained_by(graph)
    if wanted == graph.reached or not wanted.isdisjoint(graph.parameters_behind(graph.broken)):
        raise Unfit("this backward needs the older part of the graph for what it trains")
    effect = (
        f"It then trains {graph.describe(wanted)} alone, with the gradient of the forward as it "
        f"ran, and sends none to {graph.describe(graph.reached - wanted)}."
    )
    return _limited(graph, BackwardCall(graph.backward), wanted, graph.reached - wanted, effect)


def _beside(graph: BackwardGraph, earlier: TorchCall) -> BackwardCall:
    """The earlier backward, if `inputs=` on it can leave the graph to the failing one."""
    first, failing = BackwardCall(earlier), BackwardCall(graph.backward)
    statement = known(frames.statement_at(graph.backward, first.depth))
    is_beside = statement in flow.statements_in(first.document.index.scope_of(first.statement))
    if not is_beside or frames.fork(earlier, graph.backward) != first.depth:
        raise Unfit("the two backwards are not in one function")
    if failing.has_inputs:
        raise Unfit("with `inputs=`, the graph lacks what the earlier backward needs")
    return first


def limit_earlier_one(graph: BackwardGraph, earlier: TorchCall) -> Proposal:
    """An earlier backward freed the graph only for gradients that were then thrown away."""
    first = _beside(graph, earlier)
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


def limit_to_its_step(graph: BackwardGraph, earlier: TorchCall) -> Proposal:
    """An earlier backward has trained a judge, such as a discriminator, of the shared result.

    Its gradient for the maker of that result is still there, and works against the failing one's.
    """
    first, flows = _beside(graph, earlier), graph.snapshot.flows
    judge = graph.stepped_from(earlier)
    behind = graph.parameters_behind(graph.broken)
    if judge.isdisjoint(graph.reached) or not judge.isdisjoint(behind):
        raise Unfit("the earlier backward does not train a judge of the shared result")
    if (known(flows.of_backward(earlier.site)).reaches & graph.trained) - judge - behind:
        raise Unfit("the earlier backward may be meant to train a third network")
    effect = f"That loss no longer trains {graph.describe(behind)}, as with `detach()` in a GAN."
    return _limited(graph, first, judge, behind, effect)


def _limited(
    graph: BackwardGraph, call: BackwardCall, wanted: Parameters, barred: Parameters, effect: str
) -> Proposal:
    rewrite = Rewrite(call.with_inputs(wanted, barred, graph.snapshot.values[call.depth]))
    code = repair.shortened(f"{ast.unparse(call.node.func)}()")
    return rewrite.finish(f"limit `{code}` to {graph.describe(wanted)} with `inputs=`", effect)


def summed(graph: BackwardGraph, earlier: TorchCall) -> Proposal:
    """For two losses that share a forward, with no step between them: one backward on their sum."""
    first, second = BackwardCall(earlier), BackwardCall(graph.backward)
    document = second.document
    if frames.fork(earlier, graph.backward) != second.depth or first.statement not in second.before:
        raise Declined("the two backwards are not in one block")
    if earlier.differing_iterations(graph.backward) or not syntax.is_variable(first.loss):
        raise Declined("the first loss has no variable, or is from another iteration")
    if any(event.time > earlier.time for event in graph.snapshot.earlier):
        raise Unfit("a step or a backward comes between the two backwards")
    for statement in set(first.after) & set(second.before):
        if schedule.trains(statement) or not _leaves_alone(document, statement, first.loss):
            raise Declined("a line between the two backwards may depend on the first")
    total = f"({document.text_of(first.loss)} + {changes.as_operand(document, second.loss)})"
    arguments = ", ".join(map(document.text_of, second.node.keywords))
    rewrite = Rewrite([changes.replace(document, second.node, f"{total}.backward({arguments})")])
    rewrite.delete(document, first.statement)
    return rewrite.finish(
        "call backward once, on the sum of the losses",
        "Every parameter gets the same gradient as from the two backwards, in one pass.",
    )


def _leaves_alone(document: Document, statement: ast.stmt, loss: ast.expr) -> bool:
    """It keeps the first loss and its graph as they are, and does not look at the gradients."""
    if not isinstance(statement, ast.Assign | ast.Expr) or flow.mutates(statement):
        return False
    for code in (statement, *schedule.called_by(document, statement)):
        clips = any(syntax.called(call).startswith("clip_grad") for call in flow.calls_in(code))
        if clips or flow.reads_a_gradient(code):
            return False
    return not flow.reads_any(loss, flow.binds(statement))


def only_once(graph: BackwardGraph, earlier: TorchCall) -> Proposal:
    """Both start from one loss. The second goes, unless the first one's gradient is not kept."""
    depth = known(frames.fork(earlier, graph.backward))
    was_cleared = known(graph.snapshot.flows.of_backward(earlier.site)).discarded
    is_own = graph.backward.place is graph.backward.user_place
    if is_own and not was_cleared:
        document, statement = _alone(graph.backward, depth)
    else:
        document, statement = _alone(earlier, max(depth, known(frames.innermost_own(earlier))))
        later = schedule.following(document, statement)
        if any(map(flow.reads_a_gradient, later)):
            raise Declined("a later line may use the gradient of the first backward")
    code = repair.shortened(ast.unparse(statement))
    parent = document.parents[statement]
    if isinstance(parent, ast.With) and parent.body == [statement]:
        statement = parent
    rewrite = Rewrite()
    rewrite.delete(document, statement)
    return rewrite.finish(f"call backward once: delete `{code}`", ONE_BACKWARD)


def _alone(call: TorchCall, depth: int) -> tuple[Document, ast.stmt]:
    """The statement at this depth, if it does nothing but the backward, through any wrappers."""
    for place in call.source_frames[depth:]:
        if place.origin != "user":
            break
        document, statement = source_of(place)
        function = document.index.function_of(statement)
        is_wrapper = place is not call.source_frames[depth]
        if not (isinstance(statement, ast.Expr) and statement.value is place.node):
            raise Declined("the backward is not a statement of its own")
        if is_wrapper and syntax.without_docstring(function) != [statement]:
            raise Declined("the helper that runs the backward does more than that")
    return source_of(call.source_frames[depth])


def differentiable_grad(earlier: TorchCall, attempt: Attempts) -> Proposal:
    """For a `torch.autograd.grad` whose result may be meant to go into a loss."""
    document, _ = source_of(earlier.user_place)
    call = known(earlier.user_place).node
    if not isinstance(call, ast.Call) or syntax.called(call) != "grad":
        raise Unfit("the graph was not freed by `torch.autograd.grad`")
    if _is_used_as_a_constant(document, call):
        raise Unfit("the derivative is used as a constant")
    title = "take the derivative with `create_graph=True`"
    effect = (
        "That keeps the graph, and a loss that uses the derivative then trains the network through "
        "it, as a gradient penalty should. If it is meant as a constant, run the forward again."
    )
    return attempt(_with_a_graph, document, call, title, effect) or Proposal.in_words(title, effect)


def _with_a_graph(document: Document, call: ast.Call, title: str, effect: str) -> Proposal:
    if any(keyword.arg in (None, "create_graph", "retain_graph") for keyword in call.keywords):
        raise Declined("the call of `grad` may already say what to do with the graph")
    if len(call.args) not in (2, 3) or not isinstance(call.args[1], ast.Name):
        raise Declined("a first-order method is as likely to be meant")
    return Rewrite(changes.with_keyword(document, call, "create_graph=True")).finish(title, effect)


def _is_used_as_a_constant(document: Document, call: ast.Call) -> bool:
    statement = document.index.statement_of(call)
    results = flow.binds(statement)
    for node in syntax.nodes_in(document.index.function_of(call), ast.Attribute):
        is_of_it = syntax.contains(node, call) or flow.owner_of(node.value) in results
        if is_of_it and node.attr in _CUTTING:
            return True
    return False
