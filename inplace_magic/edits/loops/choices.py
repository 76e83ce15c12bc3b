"""For each cause in a training loop, the strategies that apply, best first.

Each gives an edit only where it is shown to keep every parameter learning, and to add no loss to
a step. Where none does, the advice is in words and has no code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import assert_never

from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.diagnose.graph_causes import (
    CarriedState,
    ComputedOnce,
    ConstantTarget,
    KeptResult,
    NeverEmptied,
    OlderGraphCause,
    StoredGraphs,
)
from inplace_magic.diagnose.wording import quoted
from inplace_magic.edits.loops import (
    backwards,
    detach_state,
    detach_target,
    make_property,
    reorder,
    rerun,
    step_once,
)
from inplace_magic.edits.repair import Attempts, Choice
from inplace_magic.trace import TorchCall

MOST_CHOICES = 2

EACH_BACKWARD = "for each backward"
AFTER_STEP = "after the step"


def for_older_graph(cause: OlderGraphCause, attempt: Attempts, *, was_freed: bool) -> list[Choice]:
    match cause:
        case CarriedState():
            cut = attempt(detach_state.where_handed_on, cause) or attempt(
                detach_state.after_the_step, cause
            )
            once = attempt(step_once.for_state, cause)
            if cause.starved:
                words = [detach_state.in_words(cause), step_once.in_words()]
                return _best(cut, once) or (words[::-1] if was_freed else words)
            return [cut or detach_state.in_words(cause), once or step_once.in_words()]
        case NeverEmptied():
            return [detach_state.empty_lists(cause, attempt)]
        case ComputedOnce():
            return _for_computed_once(cause, attempt)
        case StoredGraphs():
            once = attempt(step_once.for_stored, cause.reuse, shares_a_graph=was_freed)
            again = attempt(rerun.each_time, cause.reuse, EACH_BACKWARD)
            fixed = attempt(detach_target.untrained, cause.reuse)
            if cause.reuse.is_one_forward():  # running that again keeps every update
                return _best(fixed, again, once) or [step_once.in_words()]
            return _best(fixed, once, again) or [step_once.in_words()]
        case ConstantTarget():
            return [attempt(detach_target.repair, cause) or detach_target.in_words(cause)]
        case KeptResult():
            return [attempt(make_property.uncached, cause.graph, cause.made_at) or _renew(cause)]
        case _:
            assert_never(cause)


def _for_computed_once(cause: ComputedOnce, attempt: Attempts) -> list[Choice]:
    when = "once for each step, inside the loop" if cause.retained else EACH_BACKWARD
    reuse, words = cause.reuse, [rerun.in_words(when, cause.carrier)]
    if reuse is None:
        return words
    again = attempt(rerun.each_time, reuse, when)
    again = again or attempt(make_property.repair, reuse.graph, reuse.older)
    if not reuse.graph.starved_without(reuse.older):
        words.append(detach_target.if_constant(cause.carrier))
    return _best(attempt(detach_target.untrained, reuse), again) or words


def for_early_step(
    graph: BackwardGraph, writes: Sequence[TorchCall], attempt: Attempts
) -> list[Choice]:
    """`writes` are those of every fault in this backward. Empty where no edit is safe."""
    last = max(writes, key=lambda call: call.time)
    again = attempt(rerun.after, graph, last, AFTER_STEP)
    again = again or attempt(rerun.before_return, graph, last)
    later = attempt(reorder.after_backward, graph, writes)
    limited = attempt(backwards.limit_this_one, graph)
    if reorder.is_swapped(graph, writes) or (again and again.draws_anew):
        return _best(limited, later, again)
    return _best(limited, again, later)


def for_changed_weight(
    graph: BackwardGraph, writes: Sequence[TorchCall], attempt: Attempts
) -> list[Choice]:
    last = max(writes, key=lambda call: call.time)
    later = attempt(reorder.after_backward, graph, writes)
    return _best(later, attempt(rerun.after, graph, last, "after the change"))


def for_shared_graph(graph: BackwardGraph, earlier: TorchCall, attempt: Attempts) -> list[Choice]:
    again = attempt(rerun.after, graph, earlier, EACH_BACKWARD)  # its reason tells most
    return _best(
        attempt(backwards.differentiable_grad, earlier, attempt),
        attempt(backwards.limit_earlier_one, graph, earlier),
        attempt(backwards.limit_this_one, graph),
        attempt(backwards.summed, graph, earlier),
        again,
        attempt(make_property.repair, graph, graph.upstream(graph.broken)),
    )


def _best(*choices: Choice | None) -> list[Choice]:
    return [choice for choice in choices if choice is not None][:MOST_CHOICES]


def _renew(kept: KeptResult) -> Choice:
    effect = "Empty the cache after each backward, or keep it for one forward only."
    if kept.starved:
        effect += f" Detaching the result would leave {kept.starved} without a gradient."
    name = quoted(kept.carrier, "the kept result")
    return Choice.in_words(f"compute {name} again {EACH_BACKWARD}", effect)
