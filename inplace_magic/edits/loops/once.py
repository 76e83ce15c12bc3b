"""Delete a backward or a step that the program makes twice."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.edits import repair
from inplace_magic.edits.loops import schedule
from inplace_magic.edits.loops.backward_call import BackwardCall
from inplace_magic.edits.repair import Declined, Proposal, Unfit, known, source_of
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.trace import TorchCall

ONE_BACKWARD = "The loss then counts once. One backward gives every parameter its whole gradient."


def backward(graph: BackwardGraph, earlier: TorchCall) -> Proposal:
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


def step(graph: BackwardGraph, writes: Sequence[TorchCall]) -> Proposal:
    """For an optimizer that steps before the backward, and after it as well."""
    call = BackwardCall.of(graph.backward)
    document, values = call.document, graph.snapshot.values[call.depth]
    block = flow.block_of(document, call.statement)
    position = block.index(call.statement)
    steps = {frames.statement_at(write, call.depth) for write in writes}
    early = steps.pop()
    only_steps = isinstance(early, ast.Expr) and syntax.called(early.value) == "step"
    if steps or early is None or early not in block[:position] or not only_steps:
        raise Unfit("the step is not one line of the backward's own block")
    following = [later for later in block[position + 1 :] if schedule.trains(later)]
    if not following or ast.unparse(following[0]) != ast.unparse(early):
        raise Unfit("the same optimizer does not step again after the backward")
    if any(write.differing_iterations(graph.backward) for write in writes):
        raise Unfit("the step is of another iteration")
    stepped = schedule.action_of(early, values).steps
    for statement in block[block.index(early) + 1 : position]:
        action = schedule.action_of(statement, values)
        if schedule.trains(statement) or not stepped.isdisjoint(action.touches):
            raise Unfit("a line between the step and the backward relies on that step")
    rewrite = Rewrite()
    rewrite.delete(document, early)
    return rewrite.finish(
        "step once, after both backwards",
        "The gradients of the two losses add up, and the one step that is left learns from both. "
        "As written, nothing clears the first gradient, so the second step would use it again.",
    )
