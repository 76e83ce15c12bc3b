"""Put a step, or another write, off until after the backward."""

import ast
from collections.abc import Sequence, Set

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.edits import repair
from inplace_magic.edits.loops import backward_call, schedule
from inplace_magic.edits.loops.backward_call import BackwardCall
from inplace_magic.edits.repair import Declined, Proposal, Unfit, known, source_of
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Place
from inplace_magic.trace import Overwritten, Parameters, TorchCall


def after_backward(graph: BackwardGraph, writes: Sequence[TorchCall]) -> Proposal:
    """With `inputs=` where the step would otherwise take in this backward's gradient too."""
    backward = BackwardCall(graph.backward)
    document, values = backward.document, graph.snapshot.values[backward.depth]
    moved = _statements_of(writes, graph, backward)
    action = schedule.action_of(ast.Module(moved, []), values)
    is_its_own = is_swapped(graph, writes)
    if not action.touches or action.has_backward or action.is_unclear:
        raise Declined("it is not clear which parameters the line that writes changes")
    if not _can_pass(graph, backward, moved, clears_are_wanted=is_its_own):
        raise Declined("a line before the backward may depend on the write coming first")

    rewrite = Rewrite()
    effect = "The backward then gets the values that the forward used"
    title = f"move {_spoken(moved)} after the backward"
    if is_its_own:
        effect += ", and the step uses this iteration's gradient in place of the last one's."
    elif action.steps & graph.reached:
        wanted = backward_call.trained_by(graph)
        if not wanted.isdisjoint(action.steps):
            raise Declined("the step would then take in this backward's gradient too")
        rewrite.change(backward.with_inputs(wanted, graph.reached - wanted, values))
        title += ", and limit that with `inputs=`"
        effect += (
            f", and trains {graph.describe(wanted)} alone. `inputs=` keeps its loss out of the "
            f"step of {graph.describe(action.steps)}."
        )
    else:
        effect += ", and the change takes effect from the next forward on."
    rewrite.insert_after(document, backward.statement, rewrite.take(document, *moved))
    return rewrite.finish(title, effect)


def only_the_later_step(graph: BackwardGraph, writes: Sequence[TorchCall]) -> Proposal:
    """For an optimizer that steps before the backward, and after it as well."""
    backward = BackwardCall(graph.backward)
    values = graph.snapshot.values[backward.depth]
    steps = {frames.statement_at(write, backward.depth) for write in writes}
    early, late = steps.pop(), next(filter(schedule.trains, backward.after), None)
    only_steps = isinstance(early, ast.Expr) and syntax.called(early.value) == "step"
    if steps or early is None or early not in backward.before or not only_steps:
        raise Unfit("the step is not one line of the backward's own block")
    if late is None or ast.unparse(late) != ast.unparse(early):
        raise Unfit("the same optimizer does not step again after the backward")
    if any(write.differing_iterations(graph.backward) for write in writes):
        raise Unfit("the step is of another iteration")
    stepped = schedule.action_of(early, values).steps
    for statement in backward.before[backward.before.index(early) + 1 :]:
        action = schedule.action_of(statement, values)
        if schedule.trains(statement) or not stepped.isdisjoint(action.touches):
            raise Unfit("a line between the step and the backward relies on that step")
    rewrite = Rewrite()
    rewrite.delete(backward.document, early)
    return rewrite.finish(
        "step once, after both backwards",
        "The gradients of the two losses add up, and the one step that is left learns from both. "
        "As written, nothing clears the first gradient, so the second step would use it again.",
    )


def swap_calls(graph: BackwardGraph, writes: Sequence[TorchCall]) -> Proposal:
    """For one helper that takes a backward and a step, and is called for two losses in a row."""
    depth = known(frames.fork(writes[0], graph.backward))
    document, second = source_of(graph.backward.source_frames[depth])
    first = known(frames.statement_at(writes[0], depth))
    block = flow.block_of(document, second)
    calls = [each.value for each in (first, second) if isinstance(each, ast.Expr)]
    is_adjacent = first in block and block.index(first) + 1 == block.index(second)
    helpers = frames.functions_below([graph.backward], depth)
    if not (is_adjacent and len(calls) == 2 and helpers == frames.functions_below(writes, depth)):
        raise Unfit("the step and the backward are not in two calls of one helper")
    if len(helpers) != 1 or any(len(flow.calls_in(call)) > 1 for call in calls):
        raise Declined("the calls of the helper compute their own arguments")
    trainers = [each for each in helpers[0].body if schedule.trains(each)]
    if not any(syntax.called(call) == "zero_grad" for call in flow.calls_in(trainers[0])):
        raise Declined("the other step would then take in this backward's gradient too")
    stepped = schedule.parameters_named(flow.reads(second), graph.snapshot.values[depth])
    if not stepped or not _stays_out_of(graph, depth, first, stepped):
        raise Declined("each of the two steps changes a weight that the other loss needs")
    rewrite = Rewrite()
    rewrite.insert_after(document, second, rewrite.take(document, first))
    return rewrite.finish(
        f"move {_spoken([first])} after the other call",
        "Each backward then gets the weights that its forward used, and each step learns from its "
        "own loss alone.",
    )


def is_swapped(graph: BackwardGraph, writes: Sequence[TorchCall]) -> bool:
    """Whether the step and its own backward merely stand in the wrong order."""
    lines = {write.user_place.node for write in writes if write.user_place}
    steps = [step for step in graph.snapshot.flows.steps if step.place and step.place.node in lines]
    return bool(steps) and all(step.uses == (graph.backward.site,) for step in steps)


def _statements_of(
    writes: Sequence[TorchCall], graph: BackwardGraph, backward: BackwardCall
) -> list[ast.stmt]:
    """The statements of the backward's block that hold these writes."""
    found = set()
    for write in writes:
        statement = frames.statement_at(write, backward.depth)
        if statement is None or frames.fork(write, graph.backward) != backward.depth:
            raise Declined("the write and the backward are not in one function")
        whole = schedule.sibling(backward.document, statement, backward.before)
        is_direct = frames.innermost_own(write) == backward.depth
        if whole is None or not is_direct or write.differing_iterations(graph.backward):
            raise Declined("the write is not a line of the backward's own block and iteration")
        found.add(whole)
    if graph.made_in(found, backward.depth):
        raise Declined("the statement that writes is a part of the forward too")
    return sorted(found, key=syntax.start)


def _can_pass(
    graph: BackwardGraph, backward: BackwardCall, moved: list[ast.stmt], *, clears_are_wanted: bool
) -> bool:
    """Whether nothing in between sees the new weights, or changes the gradients of the step."""
    depth, values = backward.depth, graph.snapshot.values[backward.depth]
    # Such as `criterion(…)`: they made an op, with no code of the user's inside.
    made_ops = {call.node for call in graph.calls if len(call.source_frames) == depth + 1}
    earlier = ast.Module([], [])  # those that would be moved past the statement
    for statement in backward.before[backward.before.index(moved[0]) :]:
        if statement in moved:
            earlier = ast.Module([*earlier.body, statement], [])
            continue
        touched = schedule.action_of(earlier, values).touches
        action = schedule.action_of(statement, values)
        if clears_are_wanted and action.clears and not (action.steps or action.has_backward):
            continue
        if action.is_unclear or not touched.isdisjoint(action.touches):
            return False
        if action.has_backward and not _stays_out_of(graph, depth, statement, touched):
            return False
        if not (action.clears or action.has_backward or _only_computes(statement, made_ops)):
            return False
        if flow.reads_any(statement, flow.changes(earlier)):
            return False
        if flow.reads_any(earlier, flow.changes(statement)):
            return False
    return True


def _stays_out_of(
    graph: BackwardGraph, depth: int, statement: ast.stmt, touched: Parameters
) -> bool:
    """Whether the backwards of this statement were seen to reach none of these parameters."""
    flows, earlier = graph.snapshot.flows, graph.snapshot.earlier
    sites = {event.site for event in earlier if frames.statement_at(event, depth) is statement}
    runs = list(filter(None, map(flows.of_backward, sites)))
    return bool(runs) and all(touched.isdisjoint(run.reaches) for run in runs)


def _only_computes(statement: ast.stmt, made_ops: Set[ast.AST | None]) -> bool:
    """A scheduler's step or a call of the user's may depend on the order."""
    for call in flow.calls_in(statement):
        if isinstance(call.func, ast.Name) and call.func.id != "print" and call not in made_ops:
            return False
        if syntax.called(call) in ("step", "update"):
            return False
    jumps = isinstance(statement, ast.Return | ast.Continue | ast.Break)
    return syntax.is_simple(statement) and not jumps


def _spoken(moved: list[ast.stmt]) -> str:
    if len(moved) > 1:
        return "the steps"
    simple = [each for each in (moved[0], *flow.statements_in(moved[0])) if syntax.is_simple(each)]
    return f"`{repair.shortened(ast.unparse(simple[-1]))}`"


def can_wait(fault: Overwritten) -> bool:
    """A write that is a part of the forward pass cannot be put off until after the backward."""
    write = fault.writes[0]
    if write.recorded or fault.needed is None:
        return False
    own = _beside(write.call, fault.needed)
    if own is None:
        return False
    if write.call.iterations:
        return True
    saving = _beside(fault.saving.call, fault.needed)
    backward = _beside(fault.needed, write.call)
    return all(each is None or each.statement is not own.statement for each in (saving, backward))


def _beside(call: TorchCall | None, other: TorchCall | None) -> Place | None:
    """The call's line in the innermost function that it shares with the other call."""
    if call is None:
        return None
    depth = frames.parting(call, other) if other else None
    return call.user_place if depth is None else call.source_frames[depth]


def in_words(write: TorchCall, fault: Overwritten) -> Proposal:
    writing = repair.code_at(_beside(write, fault.needed))
    if write.modules:  # it is a later forward that writes
        return Proposal.in_words(
            f"call backward on the earlier loss before `{writing}`",
            "Each forward's gradient is then that of the values which it used. The gradients add "
            "up in `.grad`, so one step after both backwards learns from the sum as before.",
        )
    return Proposal.in_words(
        f"take this forward's gradient before `{writing}` runs",
        "The gradient is then that of the values which the forward used. If a step would take it "
        "in and is not meant to, limit the backward with `inputs=`, or use `torch.autograd.grad`.",
    )
