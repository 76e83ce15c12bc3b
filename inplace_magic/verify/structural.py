"""Judges an edit of a training loop by its flows, since its values rightly differ.

Parameters are matched by name, since each run has its own copies.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.frames import shown_place
from inplace_magic.diagnose.wording import by_module
from inplace_magic.render import learning
from inplace_magic.report import Finding, Report
from inplace_magic.source.lookup import Place
from inplace_magic.trace import (
    BackwardFlow,
    Fault,
    Flows,
    FreedGraph,
    Overwritten,
    Snapshot,
    StepFlow,
    TorchCall,
)
from inplace_magic.verify.matching import Verdict, lines_with_role, require_same_ending
from inplace_magic.verify.origins import Edits, TextLine, counterparts, line_of
from inplace_magic.verify.rerunner import Rerunner
from inplace_magic.verify.runs import RunResult, Unverifiable

_KEPT = "every parameter that learned still does, and none learns from a loss that it did not use"

Gradient = tuple[TextLine, str]  # of the backward in that line as written, for that parameter


def training_faults(finding: Finding, report: Report, reference: RunResult) -> list[Fault]:
    """The reference run's faults at the finding's backward, if they concern weights or graphs."""
    lines = lines_with_role("needed", finding, report)
    faults = []
    for fault in _errors(reference):
        is_its_own = fault.kind == finding.kind and _lines([fault.needed]) & lines
        if is_its_own and (finding.loop or _snapshot_at(fault, reference)):
            faults.append(fault)
    return faults


class FlowJudge:
    """Judges one structural edit for the faults of one finding."""

    def __init__(self, rerunner: Rerunner, edits: Edits, faults: list[Fault]) -> None:
        self._rerunner, self._edits, self._faults = rerunner, edits, faults
        self._true, self._subject = rerunner.reference, rerunner.subject
        documents = self._true.trace.documents.values()
        trees = {document.source.text.strip(): document.tree for document in documents}
        self._as_written = functools.partial(counterparts, edits=edits, trees=trees)

    def judge(self) -> Verdict:
        """Raises `Unverifiable` where neither verdict would be certain."""
        snapshot = _snapshot_at(self._faults[0], self._true)
        if snapshot is None:
            raise Unverifiable("the state of the loop at this fault was not recorded")
        result, subject = self._rerunner.checked(self._edits), self._subject
        stopped = bool(self._true.failure or self._true.effect)
        harm = self._fault_in(result)
        if harm is None:
            before, after = self._true.trace.flows, result.trace.flows
            harm = Comparison(before, after, snapshot, self._as_written, stopped).harm()
            if harm and result.effect:  # the step that seems to be missing may come after it
                raise Unverifiable.at_effect(result.effect)
        if harm is not None:
            return Verdict("failed", f"with this edit {harm}")
        self._rerunner.require_reached(self._edits, result)
        against = f"the {subject} as written under --keep-going"
        if stopped:
            against = f"what the {subject} as written did until it stopped"
        reason = f"the edited {subject} {result.ending}, {_KEPT}, compared with {against}"
        if sources := learning.losses_of_steps(result.report):
            reason += f". Now {sources}"
        return Verdict("verified", reason, clean_run=result)

    def _fault_in(self, result: RunResult) -> str | None:
        """What the edit left or broke. A run stops at one fault, so it may show a further one."""
        true, subject, failure = self._true, self._subject, result.failure
        if result.report.errors and (errors := _errors(result)):
            message = result.report.errors[0].message
            if any(map(self._is_at_hand, errors)):
                return f"the same backward still fails: {message}"
            known = {fault.kind for fault in _errors(true)}
            if true.failure or {fault.kind for fault in errors} <= known:
                raise Unverifiable(
                    f"this fault is gone, but the {subject} has a further one, to be repaired "
                    f"next: {message}"
                )
            return f"the {subject} has a new fault: {message}"
        if failure is None:
            return None
        if str(failure) == str(true.failure):
            raise Unverifiable(f"with this edit or without, the {subject} raises {failure}")
        if not (failure.line and self._edits.wrote(failure.line)):
            if not true.ran_to_its_end:
                raise Unverifiable(
                    f"with this edit the {subject} raises {failure}, and as written it "
                    "may not have got that far"
                )
            require_same_ending(self._rerunner)
        return f"the {subject} raises {failure}"

    def _is_at_hand(self, fault: Fault) -> bool:
        needed = _lines(own.needed for own in self._faults)
        if not any(self._as_written(place) & needed for place in _places([fault.needed])):
            return False
        if fault.kind != self._faults[0].kind:
            # A weight that was stepped as well shows only once the graph is no longer freed.
            return isinstance(fault, FreedGraph)
        blamed = _lines(call for own in self._faults for call in _culprits(own))
        culprits = _places(_culprits(fault))
        return not culprits or any(self._as_written(culprit) & blamed for culprit in culprits)


def _errors(result: RunResult) -> list[Fault]:
    return [fault for fault in result.trace.faults if fault.severity == "error"]


def _snapshot_at(fault: Fault, result: RunResult) -> Snapshot | None:
    return result.trace.snapshots.get(fault.needed.time) if fault.needed else None


def _culprits(fault: Fault) -> list[TorchCall | None]:
    if isinstance(fault, Overwritten):
        return [write.call for write in fault.writes]
    return [fault.freed_by] if isinstance(fault, FreedGraph) else []


def _places(calls: Iterable[TorchCall | None]) -> list[Place]:
    return list(filter(None, map(shown_place, filter(None, calls))))


def _lines(calls: Iterable[TorchCall | None]) -> set[TextLine]:
    return set(map(line_of, _places(calls)))


@dataclass(frozen=True)
class Comparison:
    """The flows of both runs. `stopped` is whether the code as written ended at a fault."""

    before: Flows
    after: Flows
    at_fault: Snapshot
    as_written: Callable[[Place | None], frozenset[TextLine]]
    stopped: bool

    def harm(self) -> str | None:
        """What the edit does to training. Raises `Unverifiable` where the flows cannot tell."""
        gains = itertools.chain(*map(self._gains, self.after.steps), self._gains_by_hand())
        return self._starved() or next(gains, None)

    def _starved(self) -> str | None:
        before, after = self.before, self.after
        # The parameters that the failing backward was to train.
        reached = {number for op in self.at_fault.ops for number in op.parameters}
        held = {number for optimizer in self.at_fault.optimizers for number in optimizer}
        trained, waiting = _trained(before), (reached & held or reached) & _kept(before.backwards)
        if not trained | waiting:
            raise Unverifiable("the code as written stops before any optimizer is seen to learn")
        fed = _kept(after.backwards)
        if not after.steps:
            fed = fed.union(*(backward.reaches for backward in after.backwards))
        lost = (trained - self._in_before(_trained(after))) | (waiting - self._in_before(fed))
        if starved := lost & self._in_before(after.names):
            return f"no loss trains {by_module(before, starved)}"
        if lost:
            raise Unverifiable(f"{by_module(before, lost)} cannot be found in the edited run")
        return None

    def _in_before(self, parameters: Iterable[int]) -> set[int]:
        """The numbers that these parameters of the edited run have in the other."""
        names = _names(self.after, parameters)
        return {number for number, name in self.before.names.items() if name in names}

    def _gains(self, step: StepFlow) -> Iterator[str]:
        """Each gradient that this step takes more often than it did as written.

        One line in a helper can run the backwards of several losses, one for each caller.
        """
        earlier = self._steps_as_written(step)
        known: Counter[Gradient] = Counter()
        for old in earlier:
            known |= Counter(self._as_recorded(_used_by(self.before, old)))
        taken: Counter[Gradient] = Counter()
        for backward in _used_by(self.after, step):
            shared = step.updates & backward.reaches
            if not (shared and backward.place):
                continue
            gain = f"the step of {by_module(self.after, shared)} also takes the gradient of"
            lines = self.as_written(backward.place)
            if not lines:
                yield f"{gain} a new backward"
            # Wherever the code as written stopped, it has shown what a used backward reaches.
            if lines & {line for line, _ in known} and self._reaches_further(lines, shared):
                yield f"{gain} line {min(lines)[1]}"
            taken.update(self._gradients(backward, shared))
            for line, name in sorted(taken - known):
                if earlier:
                    self._require_new_order(step, backward.place, earlier, line)
                    caller = " from one more caller" if known[line, name] else ""
                    yield f"{gain} line {line[1]}{caller}"
                elif self._was_cleared(line, name):  # the run stopped before the step
                    yield f"{gain} line {line[1]}"

    def _reaches_further(self, lines: frozenset[TextLine], parameters: Iterable[int]) -> bool:
        """Whether all these backwards ran as written, and one of the parameters got nothing."""
        ran = [old for old in self._as_recorded(self.before.backwards) if old[0] in lines]
        if lines - {line for line, _ in ran}:
            return False
        return not _names(self.after, parameters) <= {name for _, name in ran}

    def _steps_as_written(self, step: StepFlow) -> list[StepFlow]:
        updates, lines = self._in_before(step.updates), self.as_written(step.place)
        alike = [old for old in self.before.steps if old.updates & updates]
        same = [old for old in alike if old.place and line_of(old.place) in lines]
        return same if same or self.stopped else alike  # the edit can write it in another way

    def _as_recorded(self, backwards: Iterable[BackwardFlow]) -> Iterator[Gradient]:
        """The gradients of these backwards of the code as written."""
        for backward in backwards:
            if backward.place:
                for name in _names(self.before, backward.reaches):
                    yield line_of(backward.place), name

    def _gradients(self, backward: BackwardFlow, parameters: Iterable[int]) -> set[Gradient]:
        """Of losses that the edit has summed, a parameter takes those that used to reach it."""
        lines, names = self.as_written(backward.place), _names(self.after, parameters)
        recorded = set(self._as_recorded(self.before.backwards))
        known = recorded.intersection(itertools.product(lines, names))
        return known.union(itertools.product(lines, names - {name for _, name in known}))

    def _was_cleared(self, line: TextLine, name: str) -> bool:
        """Whether the code as written discards this gradient unused."""
        alike = (old for old in self.before.backwards if old.place and line_of(old.place) == line)
        return any(name in _names(self.before, old.discarded) for old in alike)

    def _require_new_order(
        self, step: StepFlow, backward: Place, earlier: list[StepFlow], old: TextLine
    ) -> None:
        """A gradient that nothing clears would have reached the step of the next iteration."""
        if not self.stopped:
            return
        old_steps = [line_of(each.place) for each in earlier if each.place]
        was_ahead = any(text == old[0] and line < old[1] for text, line in old_steps)
        new = step.place
        is_behind = new and new.document is backward.document and new.line > backward.line
        if not (was_ahead and is_behind):
            raise Unverifiable(
                f"a step takes the gradient of line {old[1]}, and the code as written stops before "
                "it shows whether that is meant"
            )

    def _gains_by_hand(self) -> Iterator[str]:
        """For the spoiled weights that no optimizer holds: a gradient that used to be cleared."""
        spoiled = {number for op in self.at_fault.ops if op.broken for number in op.parameters}
        names = _names(self.before, spoiled.difference(*self.at_fault.optimizers))
        by_hand = {number for number, name in self.after.names.items() if name in names}
        losses: Counter[int] = Counter()
        for backward in self.after.backwards:
            kept = _kept([backward]) & by_hand
            losses.update(kept)
            for line, name in sorted(self._gradients(backward, kept)):
                if self._was_cleared(line, name):
                    yield (
                        f"the gradient of line {line[1]} stays in `{name}`, where it used to be "
                        "cleared"
                    )
        several = [number for number, count in losses.items() if count > 1]
        if several and not self.after.steps:
            raise Unverifiable(
                f"no optimizer steps {by_module(self.after, several)}, so which of its losses it "
                "learns from is not recorded"
            )


def _used_by(flows: Flows, step: StepFlow) -> list[BackwardFlow]:
    return list(filter(None, map(flows.of_backward, step.uses)))


def _kept(backwards: Iterable[BackwardFlow]) -> set[int]:
    """The parameters that got a gradient which was not cleared unused."""
    return set().union(*(backward.reaches - backward.discarded for backward in backwards))


def _trained(flows: Flows) -> set[int]:
    """A `.grad` that was only zeroed is stepped too, and trains nothing."""
    return set().union(*(step.updates & _kept(_used_by(flows, step)) for step in flows.steps))


def _names(flows: Flows, parameters: Iterable[int]) -> set[str]:
    return {flows.names[parameter] for parameter in parameters if parameter in flows.names}
