"""For each cause in a training loop, the strategies that apply, best first.

Each gives an edit only where it is shown to keep every parameter learning, and to add no loss to
a step. Where none does, the advice is in words and has no code.
"""

from collections.abc import Sequence

from inplace_magic.diagnose import loss_targets
from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.diagnose.graph_causes import (
    CarriedState,
    ComputedOnce,
    ConstantTarget,
    KeptResult,
    NeverEmptied,
    OlderGraphCause,
    SharedGraph,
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
    reset_state,
    step_once,
)
from inplace_magic.edits.repair import Attempts, Proposal, as_choice
from inplace_magic.trace import TorchCall

MOST_PROPOSALS = 2

AFTER_STEP = "after the step"


def for_older_graph(
    cause: OlderGraphCause, attempt: Attempts, *, was_freed: bool
) -> list[Proposal]:
    match cause:
        case CarriedState():
            return _for_carried(cause, attempt, was_freed=was_freed)
        case NeverEmptied():
            return [detach_state.empty_lists(cause, attempt)]
        case ComputedOnce():
            return _for_computed_once(cause, attempt)
        case StoredGraphs():
            summed = attempt(step_once.for_stored, cause.reuse, shares_a_graph=was_freed)
            again = attempt(rerun.each_time, cause.reuse)
            fixed = attempt(detach_target.untrained, cause.reuse)
            if cause.reuse.is_one_forward():  # running that again keeps every update
                return _best(fixed, again, summed) or [step_once.in_words()]
            return _best(fixed, summed, again) or [step_once.in_words()]
        case ConstantTarget():
            return _for_target(cause, attempt)
        case KeptResult():
            uncached = attempt(make_property.uncached, cause.reuse.graph, cause.made_at)
            return [uncached or attempt(reset_state.empty_cache, cause) or _renew(cause)]


def _for_carried(state: CarriedState, attempt: Attempts, *, was_freed: bool) -> list[Proposal]:
    cut = attempt(detach_state.where_handed_on, state)
    cut = cut or attempt(detach_state.after_the_step, state)
    cut = cut or attempt(detach_state.before_return, state)
    summed = attempt(step_once.for_state, state)
    copy = attempt(reset_state.write_to_a_copy, state)
    reset = copy or attempt(reset_state.each_iteration, state)
    if cut and reset and (reuse := state.reuse):
        # A first state that is learned would get a gradient in the first iteration alone.
        is_likelier = copy or reuse.only_adds_up() or reuse.graph.starved_without(reuse.older)
        return (as_choice(reset, cut) if is_likelier else as_choice(cut, reset)) + _best(summed)
    if state.starved:
        words = [detach_state.in_words(state), step_once.in_words()]
        return _best(reset, cut, summed) or (words[::-1] if was_freed else words)
    if state.is_store:
        return [cut or detach_state.in_words(state), detach_state.store_inputs(state)]
    cut = cut and detach_state.or_reset(cut)
    return [cut or detach_state.in_words(state), summed or step_once.in_words()]


def _for_target(target: ConstantTarget, attempt: Attempts) -> list[Proposal]:
    fixed, reuse = attempt(detach_target.repair, target), target.reuse
    if fixed is None:
        return [detach_target.in_words(target)]
    if not (reuse and target.makers) or reuse.repeats_a_forward():
        return [fixed]
    if not loss_targets.is_only_compared(target.graph, target.part):
        return [fixed]
    again = attempt(rerun.following_the_weights, reuse, target.carrier)
    return as_choice(fixed, again) if again else [fixed]


def _for_computed_once(cause: ComputedOnce, attempt: Attempts) -> list[Proposal]:
    reuse, words = cause.reuse, [rerun.in_words(rerun.EACH_BACKWARD, cause.carrier)]
    if reuse is None:
        return words
    if lost := detach_target.keep_the_parameter(reuse):
        attempt.decline("the parameter needs a name, and each line that uses it has to change")
        return [lost]
    fixed = attempt(detach_target.untrained, reuse)
    if fixed is None and not reuse.graph.starved_without(reuse.older):
        snapshot = attempt(detach_target.snapshot, reuse)
        following = attempt(rerun.following_the_weights, reuse, cause.carrier)
        if snapshot and following and reuse.repeats_a_forward():
            return as_choice(snapshot, following)
        if snapshot and following:
            return as_choice(following, snapshot)
        words.append(detach_target.if_constant(cause.carrier))
    again = attempt(rerun.each_time, reuse)
    again = again or attempt(make_property.repair, reuse.graph, reuse.older)
    return _best(fixed, again) or words


def for_early_step(
    graph: BackwardGraph, writes: Sequence[TorchCall], attempt: Attempts
) -> list[Proposal]:
    """`writes` are those of every fault in this backward. Empty where no edit is safe."""
    last = max(writes, key=lambda call: call.time)
    again = attempt(rerun.after, graph, last, AFTER_STEP)
    again = again or attempt(rerun.before_return, graph, last)
    later = attempt(reorder.after_backward, graph, writes)
    later = later or attempt(reorder.swap_calls, graph, writes)
    limited = attempt(backwards.limit_this_one, graph)
    if single := attempt(reorder.only_the_later_step, graph, writes):
        return _best(single, limited, again)
    if reorder.is_swapped(graph, writes) or (again and again.draws_anew):
        return _best(limited, later, again)
    return _best(limited, again, later)


def for_changed_weight(
    graph: BackwardGraph, writes: Sequence[TorchCall], attempt: Attempts
) -> list[Proposal]:
    last = max(writes, key=lambda call: call.time)
    later = attempt(reorder.after_backward, graph, writes)
    return _best(later, attempt(rerun.after, graph, last, "after the change"))


def for_shared_graph(
    cause: SharedGraph, graph: BackwardGraph | None, earlier: TorchCall | None, attempt: Attempts
) -> list[Proposal]:
    """`earlier` is the backward that has freed it."""
    words = [rerun.in_words(rerun.EACH_BACKWARD, cause.carrier)]
    if graph is None or earlier is None:
        return words
    if cause.same_loss:
        single = attempt(backwards.only_once, graph, earlier)
        return [single or Proposal.in_words("call backward once", backwards.ONE_BACKWARD)]
    again = attempt(rerun.after, graph, earlier, rerun.EACH_BACKWARD)  # its reason tells most
    harmless = _best(
        attempt(backwards.differentiable_grad, earlier, attempt),
        attempt(backwards.limit_earlier_one, graph, earlier),
        attempt(backwards.limit_this_one, graph),
    )
    if not harmless and (apart := attempt(backwards.limit_to_its_step, graph, earlier)):
        shared = graph.describe(graph.parameters_behind(graph.broken))
        meaning = f"Both losses train {shared}, and can cancel each other there."
        both = attempt(rerun.after, graph, earlier, rerun.EACH_BACKWARD, meaning)
        return as_choice(apart, both) if both else [apart]
    summed = attempt(backwards.summed, graph, earlier)
    renewed = attempt(make_property.repair, graph, graph.upstream(graph.broken))
    return _best(*harmless, summed, again, renewed) or words


def _best(*proposals: Proposal | None) -> list[Proposal]:
    return [proposal for proposal in proposals if proposal is not None][:MOST_PROPOSALS]


def _renew(kept: KeptResult) -> Proposal:
    effect = "Empty the cache after each backward, or keep it for one forward only."
    graph = kept.reuse.graph
    if starved := graph.describe(graph.starved_without(kept.reuse.older)):
        effect += f" Detaching the result would leave {starved} without a gradient."
    name = quoted(kept.carrier, "the kept result")
    return Proposal.in_words(f"compute {name} again {rerun.EACH_BACKWARD}", effect)
