"""Let a loss treat its target, or its advantage, as a constant."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.causes import ConstantTarget
from inplace_magic.diagnose.training import frames, holders, targets
from inplace_magic.diagnose.training.reuse import Reuse
from inplace_magic.diagnose.wording import quoted
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.strategies.detach_state import detaching
from inplace_magic.fixes.training import backward_call
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.quantities import listed
from inplace_magic.trace import TensorValue, Values

_NO_OPTIMIZER = "No step learns anything else, since none updates the parameters that made it."


def repair(target: ConstantTarget) -> Choice | None:
    rewrite = Rewrite()
    if target.reuse is not None:
        names = _before_the_loop(target.reuse, rewrite)
    else:
        names = _in_the_loss(target, rewrite)
    if not names:
        return None
    spoken = listed([f"`{name}`" for name in names])
    return rewrite.finish(f"detach {spoken}, which this loss should not train", _effect(target))


def in_words(target: ConstantTarget) -> Choice:
    name = quoted(target.carrier.name, "the target")
    return Choice.in_words(f"detach {name} where this loss uses it", _effect(target))


def untrained(reuse: Reuse) -> Choice | None:
    """For a result from before the loop whose makers no step updates, such as fixed features."""
    graph = reuse.graph
    if not graph.trained.isdisjoint(graph.parameters_behind(reuse.older)):
        return None
    rewrite = Rewrite()
    names = _before_the_loop(reuse, rewrite)
    if not names:
        return None
    spoken = listed([f"`{name}`" for name in names])
    return rewrite.finish(f"detach {spoken} before the loop", _NO_OPTIMIZER)


def if_constant(name: str | None) -> Choice:
    """For a result from before a loop, where the run cannot tell what was meant."""
    return Choice.in_words(
        f"detach {quoted(name, 'it')} before the loop, if it is meant to stay as it was",
        "That suits a target, or an earlier output to compare with. No gradient then goes back "
        "through it, and every parameter still learns from another use.",
    )


def _effect(target: ConstantTarget) -> str:
    if target.makers is None:
        return _NO_OPTIMIZER
    return (
        "The loss keeps its value. No gradient goes back through the target, and every other "
        f"use still trains {target.makers}."
    )


def _before_the_loop(reuse: Reuse, rewrite: Rewrite) -> list[str]:
    if reuse.depth is None:
        return []
    graph = reuse.graph
    place = graph.backward.source_frames[reuse.depth]
    document, values = place.document, graph.snapshot.values[reuse.depth]
    if document is None or place.node is None:
        return []
    repeated: ast.AST
    anchor: ast.stmt | None
    if reuse.loop is None:
        repeated = document.index.function_of(place.node)
        anchor = _call_of_closure(reuse, document, repeated)
    else:
        repeated = anchor = _outermost_loop(reuse, document, reuse.loop)
    if anchor is None:
        return []
    statements = list(effects.statements_in(repeated))
    read = effects.reads(repeated)
    changed = set().union(effects.changes(repeated), *map(effects.changes, statements))
    variables = [
        each
        for each in holders.holding(values, lambda value: value.op in reuse.entries)
        if "." in each.name or effects.any_within(read, [effects.root_of(each.name)])
    ]
    # A loop's own variable takes its value from one of the others.
    counters = _counters(statements, anchor)
    variables = [each for each in variables if each.name not in counters]
    names = [each.name for each in variables]
    held = {
        value.op
        for name, value in values.items()
        if isinstance(value, TensorValue) and effects.any_within([name], names)
    }
    if not reuse.entries <= held or graph.starved_without(reuse.older):
        return []
    if effects.any_within(names, changed) or not all(each.assignable for each in variables):
        return []
    rewrite.insert_before(document, anchor, [detaching(each) for each in variables])
    rewrite.change(backward_call.drop_retain(reuse))
    return names


def _outermost_loop(reuse: Reuse, document: Document, loop: ast.stmt) -> ast.stmt:
    """Of those around this one that began after the older graph was made."""
    assert reuse.depth is not None
    made = {frames.statement_at(reuse.graph.ops[each].call, reuse.depth) for each in reuse.older}
    for around in flow.loops_around(document, loop):
        if not isinstance(around, ast.stmt) or not made.isdisjoint(effects.statements_in(around)):
            break
        loop = around
    return loop


def _counters(statements: list[ast.stmt], loop: ast.stmt) -> set[str]:
    loops = [each for each in (loop, *statements) if isinstance(each, ast.For)]
    return set().union(*(effects.binds(each.target) for each in loops))


def _call_of_closure(reuse: Reuse, document: Document, closure: ast.AST) -> ast.stmt | None:
    """The `optimizer.step(closure)` that repeats it, if both have the same variables."""
    if not (reuse.depth and isinstance(closure, ast.FunctionDef)) or syntax.parameters(closure):
        return None
    caller = reuse.graph.backward.source_frames[reuse.depth - 1]
    if caller.document is not document or caller.statement is None:
        return None
    index = document.index
    if index.scope_of(caller.statement) is not index.scope_of(closure):
        return None
    return caller.statement


def _op_of(node: ast.AST, target: ConstantTarget, values: Values, depth: int) -> int | None:
    """The op whose result this variable holds, or which this `torch.stack(…)` is."""
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        value = values.get(ast.unparse(node))
        if isinstance(value, TensorValue) and isinstance(node.ctx, ast.Load):
            return value.op
    if syntax.called(node) in targets.BATCHING:
        for index in target.graph.entries(target.part):
            call = target.graph.ops[index].call
            if call and len(call.source_frames) == depth + 1 and call.node is node:
                return index
    return None


def _in_the_loss(target: ConstantTarget, rewrite: Rewrite) -> list[str]:
    """At each place where the statement that joins the two sides reads the target's side."""
    graph = target.graph
    joins = {user for each in graph.entries(target.part) for user in graph.consumers[each]}
    calls = [graph.ops[each].call for each in joins - target.part]
    forks = {frames.fork(call, graph.backward) if call else None for call in calls}
    depth = forks.pop()
    if forks or depth is None:
        return []
    document = graph.backward.source_frames[depth].document
    values = graph.snapshot.values[depth]
    statements = {frames.statement_at(call, depth) for call in calls}
    cut: dict[str, int] = {}
    for statement in statements:
        if document is None or statement is None or statement not in document.parents:
            return []
        for node in ast.walk(statement):
            op = _op_of(node, target, values, depth)
            if op is not None and op in target.part and isinstance(node, ast.expr):
                rewrite.change(changes.wrap(document, node, "", ".detach()"))
                cut[ast.unparse(node)] = op
    still_needed = graph.upstream(graph.roots, without=set(cut.values()))
    return list(cut) if still_needed.isdisjoint(graph.broken) else []
