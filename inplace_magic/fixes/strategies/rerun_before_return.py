"""For a function that steps, and returns a result from before its step: compute that again."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.fixes.repair import Choice, Declined, Unfit, known, source_of
from inplace_magic.fixes.strategies import rerun_forward
from inplace_magic.fixes.training import repeating
from inplace_magic.fixes.training.forward_slice import Part
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.trace import TorchCall


def repair(graph: BackwardGraph, step: TorchCall) -> Choice:
    """For a function that steps, and returns a result from before its step."""
    calls = [
        known(graph.ops[index].call) for index in sorted(rerun_forward.stale_after(graph, step))
    ]
    depths = {frames.fork(call, step) for call in calls}
    depth = depths.pop() if len(depths) == 1 else None
    if depth is None or known(frames.fork(step, graph.backward)) >= depth:
        raise Unfit("the forward and the step are not in a function of their own")
    document, statement = source_of(step.source_frames[depth])
    function = document.index.function_of(statement)
    parts = _parts(graph, document, function.body, calls, depth)
    if not (isinstance(function, ast.FunctionDef) and _leaves_only_by_return(function, parts)):
        raise Declined("the old result can leave its function by another way than one `return`")
    rewrite = Rewrite()
    lines = [line for part in parts for line in rewrite.lines_of(document, part.statement)]
    rewrite.insert_before(document, function.body[-1], lines)
    words = rerun_forward.effect(parts)
    return rewrite.finish(
        "run the forward again after the step", f"{words} `{function.name}` returns the new value."
    )


def _parts(
    graph: BackwardGraph,
    document: Document,
    body: list[ast.stmt],
    calls: list[TorchCall],
    depth: int,
) -> list[Part]:
    """Declines unless each is a plain assignment, whose inputs are as they were at the end."""
    by_statement: dict[ast.stmt | None, list[TorchCall]] = {}
    for call in calls:
        by_statement.setdefault(frames.statement_at(call, depth), []).append(call)
    parts = []
    for statement, made in by_statement.items():
        if not isinstance(statement, ast.Assign) or statement not in body:
            raise Declined("the forward is not made of plain assignments")
        behaviour = repeating.behaviour_of(graph, document, statement, made, depth, {})
        behaviour.check_is_pure()
        part = Part(statement, (), behaviour)
        if effects.any_within(part.reads, part.changes):
            raise Declined("a line of the forward changes its own input")
        for later in body[body.index(statement) + 1 :]:
            if effects.any_within(part.reads | part.changes, effects.changes(later)):
                raise Declined("a variable of the forward has changed by the end of the function")
        parts.append(part)
    return sorted(parts, key=lambda part: syntax.start(part.statement))


def _leaves_only_by_return(function: ast.FunctionDef, parts: list[Part]) -> bool:
    """Another name for an old result, or an attribute, would hand that on after all."""
    last = function.body[-1]
    returns = [each for each in effects.statements_in(function) if isinstance(each, ast.Return)]
    results = set().union(*(part.changes for part in parts))
    if returns != [last] or any(path.owner for path in results):
        return False
    repeated = [part.statement for part in parts]
    for statement in effects.statements_in(function):
        if statement in repeated or not effects.any_within(effects.reads(statement), results):
            continue
        changed = effects.changes(statement)
        if effects.mutates(statement) or any(path.owner for path in changed):
            return False
        # What it computes is not in this graph, or it would be among the parts.
        computes = isinstance(getattr(statement, "value", None), ast.BinOp | ast.Call | ast.UnaryOp)
        if not computes and not changed.isdisjoint(_returned_whole(last)):
            return False
    return not results.isdisjoint(_returned_whole(last))


def _returned_whole(statement: ast.stmt) -> set[str]:
    """The names that it returns as they are, and not as `loss.item()`."""
    value = statement.value if isinstance(statement, ast.Return) else None
    parts = syntax.flatten(value) if value else []
    return {each.id for each in parts if isinstance(each, ast.Name)}
