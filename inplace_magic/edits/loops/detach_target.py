"""Let a loss treat its target, or its advantage, as a constant."""

import ast

from inplace_magic.diagnose import carriers, frames, loss_targets
from inplace_magic.diagnose.backward_graph import Reuse
from inplace_magic.diagnose.graph_causes import ConstantTarget
from inplace_magic.diagnose.wording import quoted
from inplace_magic.edits import changes
from inplace_magic.edits.loops import backward_call, schedule
from inplace_magic.edits.loops.detach_state import detaching
from inplace_magic.edits.repair import Declined, Proposal, Unfit, known, source_of
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.quantities import in_backticks
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.trace import TensorValue, Values

_NO_OPTIMIZER = "Training is the same, since no optimizer has the parameters that made it."


def repair(target: ConstantTarget) -> Proposal:
    rewrite, names = _before_the_loop(target.reuse) if target.reuse else _in_the_loss(target)
    return rewrite.finish(f"detach {names}, which this loss should not train", _effect(target))


def in_words(target: ConstantTarget) -> Proposal:
    name = quoted(target.carrier, "the target")
    return Proposal.in_words(f"detach {name} where this loss uses it", _effect(target))


def untrained(reuse: Reuse) -> Proposal:
    """For a result from before the loop whose makers no step updates, such as fixed features."""
    if not reuse.graph.trained.isdisjoint(reuse.graph.parameters_behind(reuse.older)):
        raise Unfit("the result comes from parameters that are trained")
    rewrite, names = _detached(reuse)
    return rewrite.finish(f"detach {names} before the loop", _NO_OPTIMIZER)


def snapshot(reuse: Reuse) -> Proposal:
    """For a result from before the loop whose makers also learn in another way."""
    rewrite, names = _detached(reuse)
    effect = f"{names} stays as it was before the loop, and no gradient goes back through it."
    return rewrite.finish(f"keep {names} as a snapshot", effect)


def _detached(reuse: Reuse) -> tuple[Rewrite, str]:
    """The edit, and the names that it detaches."""
    try:
        return _before_the_loop(reuse)
    except Declined as refusal:
        return known(_where_made(reuse), str(refusal))


def _where_made(reuse: Reuse) -> tuple[Rewrite, str] | None:
    """For a loop that has no variable for the result, as when a `DataLoader` hands it out."""
    graph = reuse.graph
    made = graph.ops[min(reuse.entries)].call
    if len(reuse.entries) > 1 or made is None or graph.starved_without(reuse.older):
        return None
    depth = known(frames.fork(made, graph.backward))
    place = made.source_frames[depth]
    document, statement = source_of(place)
    if not (isinstance(statement, ast.Assign) and statement.value is place.node):
        return None
    value = schedule.value_of(statement.targets[0], graph.snapshot.values[depth])
    if not (isinstance(value, TensorValue) and value.op in reuse.entries):
        return None
    found = changes.with_method(document, statement.value, "detach")
    rewrite = Rewrite(found + backward_call.drop_retain(reuse))
    return rewrite, in_backticks(syntax.target_names(statement))


def keep_the_parameter(reuse: Reuse) -> Proposal | None:
    """For `self.width = nn.Parameter(…).exp()`, where a detach would hide that nothing learns."""
    for index in sorted(reuse.older):
        op = reuse.graph.ops[index]
        place = op.call.user_place if op.call else None
        if place is None or place.node is None or not op.parameters:
            continue
        if any(syntax.called(call) == "Parameter" for call in flow.calls_in(place.node)):
            return Proposal.in_words(
                f"keep the `Parameter` of line {place.line}, and compute from it in `forward`",
                "That line keeps only a result of it, so no module and no optimizer has the "
                "parameter, and it cannot learn. If it is not meant to, make it a plain tensor.",
            )
    return None


def if_constant(name: str | None) -> Proposal:
    """For a result from before a loop, where the run cannot tell what was meant."""
    return Proposal.in_words(
        f"detach {quoted(name, 'it')} before the loop, if it is meant to stay as it was",
        "That suits a target, or an earlier output to compare with. No gradient then goes back "
        "through it, and every parameter still learns from another use.",
    )


def _effect(target: ConstantTarget) -> str:
    if not target.makers:
        return _NO_OPTIMIZER
    return (
        "The target stays as it was computed, and no gradient goes back through it. Every other "
        f"use still trains {target.makers}."
    )


def _before_the_loop(reuse: Reuse) -> tuple[Rewrite, str]:
    document, backward = source_of(reuse.place)
    repeated: ast.AST
    if reuse.loop is None:
        repeated = document.index.function_of(backward)
        anchor = _call_of_closure(reuse, document, repeated)
    else:
        repeated = anchor = _outermost_loop(reuse, document, reuse.loop)
    statements = list(flow.statements_in(repeated))
    read = flow.reads(repeated)
    changed = set().union(flow.changes(repeated), *map(flow.changes, statements))
    # A loop's own variable takes its value from one of the others.
    counters = flow.counters_of([anchor, *statements])
    variables = []
    for variable in carriers.holding(reuse.values, lambda value: value.op in reuse.entries):
        is_read = variable.name.has_attribute or flow.any_within(read, [variable.name.root])
        if is_read and variable.name not in counters:
            variables.append(variable)
    names = [variable.name for variable in variables]
    if reuse.graph.starved_without(reuse.older):
        raise Declined("detaching the result would leave a trained parameter without a gradient")
    if reuse.entries - reuse.ops_held_by(names) or not all(each.assignable for each in variables):
        raise Declined("no variable that can be assigned to holds the whole result")
    if flow.any_within(names, changed):
        raise Declined("the loop changes the variable that holds the result")
    rewrite = Rewrite(backward_call.drop_retain(reuse))
    rewrite.insert_before(document, anchor, [detaching(variable) for variable in variables])
    return rewrite, in_backticks(names)


def _outermost_loop(reuse: Reuse, document: Document, loop: ast.stmt) -> ast.stmt:
    """Of those around this one that began after the older graph was made."""
    made = {frames.statement_at(reuse.graph.ops[each].call, reuse.depth) for each in reuse.older}
    for around in flow.loops_around(document, loop):
        if not isinstance(around, ast.stmt) or not made.isdisjoint(flow.statements_in(around)):
            break
        loop = around
    return loop


def _call_of_closure(reuse: Reuse, document: Document, closure: ast.AST) -> ast.stmt:
    """The `optimizer.step(closure)` that repeats it, if both have the same variables."""
    if reuse.depth and isinstance(closure, ast.FunctionDef) and not syntax.parameters(closure):
        _, caller = source_of(reuse.graph.backward.source_frames[reuse.depth - 1])
        if caller in flow.statements_in(document.index.scope_of(closure)):
            return caller
    raise Declined("the loop that repeats the backward is not in your code")


def _op_of(node: ast.AST, target: ConstantTarget, values: Values, depth: int) -> int | None:
    """The op whose result this variable holds, or which this `torch.stack(…)` is."""
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        value = schedule.value_of(node, values)
        if isinstance(value, TensorValue) and isinstance(node.ctx, ast.Load):
            return value.op
    if syntax.called(node) in loss_targets.BATCHING:
        for index in target.graph.entries(target.part):
            call = target.graph.ops[index].call
            if call and len(call.source_frames) == depth + 1 and call.node is node:
                return index
    return None


def _in_the_loss(target: ConstantTarget) -> tuple[Rewrite, str]:
    """At each place where the statement that joins the two sides reads the target's side."""
    graph, rewrite = target.graph, Rewrite()
    calls = [known(graph.ops[join].call) for _, join in graph.joins(target.part)]
    forks = {frames.fork(call, graph.backward) for call in calls}
    depth = known(forks.pop())
    document, _ = source_of(graph.backward.source_frames[depth])
    statements = {known(frames.statement_at(call, depth)) for call in calls}
    if forks or not statements <= document.parents.keys():
        raise Declined("the target enters the loss in another function or cell")
    cut: dict[str, int] = {}
    for node in (node for statement in statements for node in ast.walk(statement)):
        op = _op_of(node, target, graph.snapshot.values[depth], depth)
        if op is not None and op in target.part and isinstance(node, ast.expr):
            rewrite.change(changes.wrap(document, node, "", ".detach()"))
            cut[ast.unparse(node)] = op
    if not graph.upstream(graph.roots, without=set(cut.values())).isdisjoint(graph.broken):
        raise Declined("no variable in the loss holds the whole target")
    return rewrite, in_backticks(cut)
