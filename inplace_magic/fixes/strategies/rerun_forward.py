"""Run the forward again, so that the backward has a graph of its own.

Every backward then reaches the parameters that it reached before, so each step keeps its losses.
"""

from __future__ import annotations

import ast
from dataclasses import replace

from inplace_magic.code.source import Document
from inplace_magic.diagnose.training.graph import BackwardGraph, Ops
from inplace_magic.diagnose.training.reuse import Reuse
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.repair import Choice, Unfit
from inplace_magic.fixes.training import backward_call, fixed_draws, moving, rerun_checks
from inplace_magic.fixes.training.forward_slice import ForwardSlice, Part
from inplace_magic.fixes.training.rerun_place import RerunPlace
from inplace_magic.fixes.training.rewrite import Rewrite, one_level
from inplace_magic.trace import TorchCall

_SAME_LOSSES = "Each step learns from the same losses as before"


def after(graph: BackwardGraph, culprit: TorchCall, when: str) -> Choice:
    """Once, after the last step or backward that made the graph unusable."""
    return _rerun(graph, stale_after(graph, culprit), culprit, when, ())


def stale_after(graph: BackwardGraph, culprit: TorchCall) -> Ops:
    """The ops from before this call that have to be made anew."""
    outdated = set(graph.broken)
    if not outdated:
        return outdated
    # A layer that saved no weight raises nothing, and its result is as much out of date.
    for event in graph.snapshot.earlier:
        step = graph.snapshot.flows.of_step(event.site)
        if step is not None:
            for index in graph.older_than(event.time):
                if not step.updates.isdisjoint(graph.ops[index].parameters):
                    outdated.add(index)
    return graph.downstream(outdated) & graph.older_than(culprit.time)


def each_time(reuse: Reuse, when: str) -> Choice:
    """Inside the loop or the closure that repeats the backward."""
    retain = backward_call.drop_retain(reuse)
    return _rerun(reuse.graph, reuse.older, reuse.previous, when, retain)


def in_words(when: str, result: str | None = None) -> Choice:
    what = f"`{result}`" if result else "the loss"
    return Choice.in_words(
        f"run the forward again {when}",
        f"Compute {what} anew from the same parameters and inputs, and take it from no cache. "
        "Repeat only that arithmetic: a line that builds, prunes or otherwise changes a model must "
        f"run once. {_SAME_LOSSES}.",
    )


def if_needed() -> Choice:
    """For a graph that a step has outdated, and that may have had its backward already."""
    return Choice.in_words(
        "run the forward again after the step, before any further backward through it",
        "If no backward is to go through this graph, nothing needs to change.",
    )


def _rerun(
    graph: BackwardGraph, stale: Ops, culprit: TorchCall, when: str, retain: Changes
) -> Choice:
    if not stale:
        raise Unfit("no part of the forward is older than the write")
    place = RerunPlace(graph, stale, culprit)
    found = ForwardSlice(place)
    rerun_checks.check(found)
    rewrite = Rewrite()
    moved = moving.movable(found)
    texts: dict[Part, list[str]] = {}
    for part in found.parts:
        draw = fixed_draws.draw_in(found, part)
        if draw is None:
            texts[part] = rewrite.lines_of(place.origin, part.statement)
        else:
            rest = replace(part, behaviour=replace(part.behaviour, draws=part.behaviour.draws - 1))
            texts[rest] = fixed_draws.name_it(rewrite, found, draw, moves=part.statement in moved)
    rewrite.insert_before(place.document, place.before, _lines(place.origin, texts))
    for statement in moved:
        rewrite.delete(place.origin, statement)
    rewrite.change(retain)
    copied = [part for part in texts if part.statement not in moved]
    repeated = list(texts) if found.runs_more_often else copied
    choice = rewrite.finish(f"run the forward again {when}", effect(repeated))
    return replace(choice, draws_anew=any(part.behaviour.is_random for part in copied))


def _lines(document: Document, texts: dict[Part, list[str]]) -> list[str]:
    lines = []
    open_contexts: tuple[ast.With, ...] = ()
    for part, text in texts.items():
        if part.contexts[: len(open_contexts)] != open_contexts:
            open_contexts = ()
        indent = ""
        for context in part.contexts:
            if context not in open_contexts:
                lines.append(f"{indent}with {', '.join(map(ast.unparse, context.items))}:")
            indent += one_level(document, context)
        open_contexts = part.contexts
        lines += [indent + line for line in text]
    return lines


def effect(repeated: list[Part]) -> str:
    text = f"{_SAME_LOSSES}. This loss is now computed from the weights as they are by then."
    if repeated:
        text += " It costs another forward."
    if any(part.behaviour.is_random for part in repeated):
        text += " Its random numbers are drawn anew."
    if any(part.behaviour.updates_statistics for part in repeated):
        text += " BatchNorm in training updates its running statistics once more."
    return text
