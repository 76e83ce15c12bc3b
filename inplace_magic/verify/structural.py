"""Judges an edit of a training loop by its flows, since its values rightly differ.

Parameters are matched by name, since each run has its own copies.
"""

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
        gains = itertools.chain(self._gains(), self._further_callers(), self._kept_gradients())
        harm = self._starved() or next(gains, None)
        if harm is None:
            self._require_known_updates()
        return harm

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

    def _gains(self) -> Iterator[str]:
        for step in self.after.steps:
            for backward in _used_by(self.after, step):
                if step.place is None or backward.place is None:
                    continue
                shared = step.updates & backward.reaches
                if shared and (line := self._gained(step.place, backward.place, shared)):
                    modules = by_module(self.after, shared)
                    yield f"the step of {modules} also takes the gradient of {line}"

    def _gained(self, step: Place, backward: Place, shared: frozenset[int]) -> str | None:
        """A backward, in words, whose gradient this step takes now and did not take before."""
        lines, step_lines = self.as_written(backward), self.as_written(step)
        if not lines:
            return "a new backward"
        names = _names(self.after, shared)
        steps = [x for x in self.before.steps if x.place and line_of(x.place) in step_lines]
        steps = [x for x in steps if names & _names(self.before, x.updates)]
        if not steps and not self.stopped:  # the edit has written the step in another way
            steps = [x for x in self.before.steps if names & _names(self.before, x.updates)]
        ran = [x for x in self.before.backwards if x.place and line_of(x.place) in lines]
        used = self._lines_used_by(steps)
        for old in ran:
            assert old.place is not None
            reached = names & _names(self.before, old.reaches)
            if not steps:  # the run stopped before it, so only a cleared gradient is known
                if reached & _names(self.before, old.discarded):
                    return _spoken(old.place)
            elif line_of(old.place) not in used and (reached or len(lines) == 1):
                self._require_new_order(step, backward, steps, line_of(old.place))
                return _spoken(old.place)
        unknown = lines - {line_of(x.place) for x in ran if x.place}
        if steps and unknown and not lines & used:
            self._require_new_order(step, backward, steps, min(unknown))
            return f"line {min(unknown)[1]}"
        if steps and len(ran) == len(lines):
            reached_before = _names(self.before, (n for old in ran for n in old.reaches))
            if names - reached_before and ran[0].place:
                return _spoken(ran[0].place)
        return None

    def _further_callers(self) -> Iterator[str]:
        """One line in a helper can run the backwards of several losses, one for each caller."""
        for step in self.after.steps:
            names = _names(self.after, step.updates)
            steps = [x for x in self.before.steps if names & _names(self.before, x.updates)]
            before: Counter[TextLine] = Counter()
            for old in steps:
                before |= Counter(map(line_of, _places_used_by(self.before, old)))
            places = _places_used_by(self.after, step)
            after = Counter(line for place in places for line in self.as_written(place))
            for line, count in after.items():
                if not 0 < before[line] < count:
                    continue
                gain = (
                    f"the step of {by_module(self.after, step.updates)} takes the "
                    f"gradient of line {line[1]} from one more caller"
                )
                if self.stopped:
                    raise Unverifiable(
                        f"with this edit {gain}, which the code as written stops too soon to show"
                    )
                yield gain

    def _lines_used_by(self, steps: list[StepFlow]) -> set[TextLine]:
        return {line_of(place) for step in steps for place in _places_used_by(self.before, step)}

    def _require_new_order(
        self, step: Place, backward: Place, steps: list[StepFlow], old: TextLine
    ) -> None:
        """A gradient that nothing clears would have reached the step of the next iteration."""
        if not self.stopped:
            return
        old_steps = [line_of(each.place) for each in steps if each.place]
        was_ahead = any(text == old[0] and line < old[1] for text, line in old_steps)
        is_behind = step.document is backward.document and step.line > backward.line
        if not (was_ahead and is_behind):
            raise Unverifiable(
                f"a step takes the gradient of line {old[1]}, and the code as written stops before "
                "it shows whether that is meant"
            )

    def _kept_gradients(self) -> Iterator[str]:
        """For a weight that is updated by hand: a gradient that used to be cleared unused."""
        for backward in self.after.backwards:
            kept = _names(self.after, self._kept_by_hand(backward))
            lines = self.as_written(backward.place) if backward.place else frozenset()
            for old in self.before.backwards:
                cleared = {each for each in old.discarded if self.before.names.get(each) in kept}
                if cleared and old.place and line_of(old.place) in lines:
                    yield (
                        f"the gradient of {_spoken(old.place)} stays in "
                        f"{by_module(self.before, cleared)}, where it used to be cleared"
                    )

    def _kept_by_hand(self, backward: BackwardFlow) -> set[int]:
        """The spoiled weights that no optimizer holds, and that keep this backward's gradient."""
        spoiled = {number for op in self.at_fault.ops if op.broken for number in op.parameters}
        names = _names(self.before, spoiled.difference(*self.at_fault.optimizers))
        return {each for each in _kept([backward]) if self.after.names.get(each) in names}

    def _require_known_updates(self) -> None:
        if self.after.steps:
            return
        seen: set[int] = set()
        for backward in self.after.backwards:
            kept = self._kept_by_hand(backward)
            if kept & seen:
                raise Unverifiable(
                    f"no optimizer steps {by_module(self.after, kept & seen)}, so which of its "
                    "losses it learns from is not recorded"
                )
            seen |= kept


def _used_by(flows: Flows, step: StepFlow) -> list[BackwardFlow]:
    return list(filter(None, map(flows.of_backward, step.uses)))


def _kept(backwards: Iterable[BackwardFlow]) -> set[int]:
    """The parameters that got a gradient which was not cleared unused."""
    return set().union(*(backward.reaches - backward.discarded for backward in backwards))


def _trained(flows: Flows) -> set[int]:
    """A `.grad` that was only zeroed is stepped too, and trains nothing."""
    return set().union(*(step.updates & _kept(_used_by(flows, step)) for step in flows.steps))


def _places_used_by(flows: Flows, step: StepFlow) -> list[Place]:
    return [backward.place for backward in _used_by(flows, step) if backward.place]


def _names(flows: Flows, parameters: Iterable[int]) -> set[str]:
    return {flows.names[parameter] for parameter in parameters if parameter in flows.names}


def _spoken(place: Place) -> str:
    return f"line {line_of(place)[1]}"
