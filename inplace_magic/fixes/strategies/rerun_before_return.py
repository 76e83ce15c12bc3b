"""For a function that steps, and returns a result from before its step: compute that again."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.strategies import rerun_forward
from inplace_magic.fixes.training import repeating
from inplace_magic.fixes.training.forward_slice import Part
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.trace import TorchCall


def repair(graph: BackwardGraph, step: TorchCall) -> Choice | None:
    stale = [graph.ops[index].call for index in sorted(rerun_forward.stale_after(graph, step))]
    calls = [call for call in stale if call is not None]
    depths = {frames.fork(call, step) for call in calls}
    if len(calls) != len(stale) or len(depths) != 1 or (depth := depths.pop()) is None:
        return None
    parting = frames.fork(step, graph.backward)
    place = step.source_frames[depth]
    if parting is None or parting >= depth or place.document is None or place.statement is None:
        return None
    document = place.document
    function = document.index.function_of(place.statement)
    if not isinstance(function, ast.FunctionDef):
        return None
    parts = _parts(document, function, calls, depth)
    if not parts or not _leaves_only_by_return(function, parts):
        return None
    rewrite = Rewrite()
    lines = [line for part in parts for line in rewrite.lines_of(document, part.statement)]
    rewrite.insert_before(document, function.body[-1], lines)
    effect = rerun_forward.effect(parts)
    return rewrite.finish(
        "run the forward again after the step", f"{effect} `{function.name}` returns the new value."
    )


def _parts(
    document: Document, function: ast.FunctionDef, calls: list[TorchCall], depth: int
) -> list[Part]:
    """Empty unless each is a plain assignment, whose inputs are as they were at the end."""
    by_statement: dict[ast.stmt | None, list[TorchCall]] = {}
    for call in calls:
        by_statement.setdefault(frames.statement_at(call, depth), []).append(call)
    parts = []
    for statement, made in by_statement.items():
        if not isinstance(statement, ast.Assign) or statement not in function.body:
            return []
        behaviour = repeating.behaviour_of(document, statement, made, depth, {})
        if behaviour is None or not behaviour.is_pure:
            return []
        part = Part(statement, (), behaviour)
        if effects.any_within(part.reads, part.changes):
            return []
        for later in function.body[function.body.index(statement) + 1 :]:
            if effects.any_within(part.reads | part.changes, effects.changes(later)):
                return []
        parts.append(part)
    return sorted(parts, key=lambda part: syntax.start(part.statement))


def _leaves_only_by_return(function: ast.FunctionDef, parts: list[Part]) -> bool:
    """Another name for an old result, or an attribute, would hand that on after all."""
    last = function.body[-1]
    returns = [each for each in effects.statements_in(function) if isinstance(each, ast.Return)]
    results = set().union(*(part.changes for part in parts))
    if returns != [last] or any("." in each for each in results):
        return False
    repeated = [part.statement for part in parts]
    for statement in effects.statements_in(function):
        if statement in repeated or not effects.any_within(effects.reads(statement), results):
            continue
        changed = effects.changes(statement)
        if effects.mutates(statement) or any("." in each for each in changed):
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
