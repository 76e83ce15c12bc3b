"""For each cause in a training loop, the strategies that apply, best first.

Each gives an edit only where it is shown to keep every parameter learning, and to add no loss to
a step. Where none does, the advice is in words and has no code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import assert_never

from inplace_magic.diagnose.causes import (
    CarriedState,
    ComputedOnce,
    ConstantTarget,
    KeptResult,
    NeverEmptied,
    SharedGraph,
    StoredGraphs,
)
from inplace_magic.diagnose.causes.graphs import OlderGraphCause
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.diagnose.wording import quoted
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.strategies import (
    detach_handed,
    detach_state,
    detach_target,
    differentiable_grad,
    empty_lists,
    limit_backward,
    make_property,
    reorder,
    rerun_before_return,
    rerun_forward,
    step_once,
    two_losses,
)
from inplace_magic.trace import TorchCall

MOST_CHOICES = 2

EACH_BACKWARD = "for each backward"
AFTER_STEP = "after the step"


def for_older_graph(cause: OlderGraphCause, *, was_freed: bool) -> list[Choice]:
    match cause:
        case CarriedState():
            cut = detach_handed.repair(cause) or detach_state.repair(cause)
            once = step_once.for_state(cause)
            if cause.starved:
                words = [detach_state.in_words(cause), step_once.in_words()]
                return _best(cut, once) or (words[::-1] if was_freed else words)
            return [cut or detach_state.in_words(cause), once or step_once.in_words()]
        case NeverEmptied():
            return [empty_lists.choice(cause)]
        case ComputedOnce():
            when = "once for each step, inside the loop" if cause.retained else EACH_BACKWARD
            if cause.reuse is None:
                return [rerun_forward.in_words(when, cause.carrier.name)]
            rerun = rerun_forward.each_time(cause.reuse, when)
            edit = rerun or make_property.repair(cause.reuse.graph, cause.reuse.older)
            if edits := _best(detach_target.untrained(cause.reuse), edit):
                return edits
            words = [rerun_forward.in_words(when, cause.carrier.name)]
            if not cause.reuse.graph.starved_without(cause.reuse.older):
                words.append(detach_target.if_constant(cause.carrier.name))
            return words
        case StoredGraphs():
            once = step_once.for_stored(cause.reuse, shares_a_graph=was_freed)
            rerun = rerun_forward.each_time(cause.reuse, EACH_BACKWARD)
            fixed = detach_target.untrained(cause.reuse)
            if cause.reuse.is_one_forward():  # running that again keeps every update
                return _best(fixed, rerun, once) or [step_once.in_words()]
            return _best(fixed, once, rerun) or [step_once.in_words()]
        case ConstantTarget():
            return [detach_target.repair(cause) or detach_target.in_words(cause)]
        case KeptResult():
            return [make_property.uncached(cause.made_at) or _renew(cause)]
        case _:
            assert_never(cause)


def for_early_step(graph: BackwardGraph | None, writes: Sequence[TorchCall]) -> list[Choice]:
    """`writes` are those of every fault in this backward. Empty where no edit is safe."""
    if graph is None:
        return []
    last = max(writes, key=lambda call: call.time)
    rerun = rerun_forward.after(graph, last, AFTER_STEP) or rerun_before_return.repair(graph, last)
    later = reorder.after_backward(graph, writes)
    if reorder.is_swapped(graph, writes) or (rerun and rerun.draws_anew):
        return _best(limit_backward.this_one(graph), later, rerun)
    return _best(limit_backward.this_one(graph), rerun, later)


def for_changed_weight(graph: BackwardGraph | None, writes: Sequence[TorchCall]) -> list[Choice]:
    if graph is None:
        return []
    last = max(writes, key=lambda call: call.time)
    rerun = rerun_forward.after(graph, last, "after the change")
    return _best(reorder.after_backward(graph, writes), rerun)


def for_shared_graph(
    cause: SharedGraph, graph: BackwardGraph | None, earlier: TorchCall | None
) -> list[Choice]:
    edits = []
    if graph is not None and earlier is not None:
        edits = _best(
            differentiable_grad.choice(earlier),
            limit_backward.earlier_one(graph, earlier),
            limit_backward.this_one(graph),
            two_losses.summed(graph, earlier),
            rerun_forward.after(graph, earlier, EACH_BACKWARD),
            make_property.repair(graph, graph.upstream(graph.broken)),
        )
    return edits or [rerun_forward.in_words(EACH_BACKWARD, cause.carrier.name)]


def _best(*choices: Choice | None) -> list[Choice]:
    return [each for each in choices if each is not None][:MOST_CHOICES]


def _renew(kept: KeptResult) -> Choice:
    effect = "Empty the cache after each backward, or keep it for one forward only."
    if kept.starved:
        effect += f" Detaching the result would leave {kept.starved} without a gradient."
    name = quoted(kept.carrier.name, "the kept result")
    return Choice.in_words(f"compute {name} again {EACH_BACKWARD}", effect)
