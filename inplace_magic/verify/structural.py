"""Judges an edit of a training loop by its flows, since its values rightly differ.

Parameters are matched by name, since each run has its own copies.
"""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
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
    Trace,
)
from inplace_magic.verify import losses
from inplace_magic.verify.matching import Verdict, lines_with_role, require_same_ending
from inplace_magic.verify.origins import Counterparts, Edits, TextLine, is_written_by, line_of
from inplace_magic.verify.rerunner import Rerunner
from inplace_magic.verify.runs import RunResult, Unverifiable

_KEPT = "every parameter that learned still does, and none learns from a loss that it did not use"
_WHOLE = "compared with the {} as written under --keep-going"
_PARTIAL = "compared with what the {} as written did until it stopped"


def training_faults(finding: Finding, report: Report, reference: RunResult) -> list[Fault]:
    """The reference run's faults at the finding's backward, if they concern weights or graphs."""
    lines = lines_with_role("needed", finding, report)
    snapshots = reference.trace.snapshots
    faults = []
    for fault in _errors(reference.trace):
        place = _place(fault.needed)
        is_its_own = fault.kind == finding.kind and place is not None and line_of(place) in lines
        if is_its_own and fault.needed and (finding.loop or fault.needed.time in snapshots):
            faults.append(fault)
    return faults


@dataclass(frozen=True)
class FlowJudge:
    """Judges the structural edits for the faults of one finding."""

    rerunner: Rerunner
    reference: RunResult
    faults: list[Fault]

    def judge(self, edits: Edits, *, tells_losses: bool) -> Verdict:
        """Raises `Unverifiable` where neither verdict would be certain."""
        before, needed = self.reference.trace, self.faults[0].needed
        if needed is None or needed.time not in before.snapshots:
            raise Unverifiable("the state of the loop at this fault was not recorded")
        result = self.rerunner.checked(edits)
        origins = Counterparts(edits, _trees(before))
        stopped = bool(self.reference.failure or self.reference.effect)
        snapshot = before.snapshots[needed.time]
        harm = self._fault_in(result, edits, origins)
        if harm is None:
            harm = Comparison(before.flows, result.trace.flows, snapshot, origins, stopped).harm()
            if harm and result.effect:  # the step that seems to be missing may come after it
                raise Unverifiable.at_effect(result.effect)
        if harm is not None:
            return Verdict("failed", harm)
        self.rerunner.require_reached(edits, result)
        subject = self.rerunner.subject
        against = (_PARTIAL if stopped else _WHOLE).format(subject)
        reason = f"the edited {subject} {result.runs_clean}, {_KEPT}, {against}"
        if sources := learning.losses_of_steps(result.report):
            reason += f". Now {sources}"
        if tells_losses:
            reason = losses.added_to(reason, result)
        return Verdict("verified", learning.with_caveats(reason, result.report))

    def _fault_in(self, result: RunResult, edits: Edits, origins: Counterparts) -> str | None:
        """What the edit left or broke. A run stops at one fault, so it may show a further one."""
        subject = self.rerunner.subject
        if result.report.errors and (errors := _errors(result.trace)):
            message = result.report.errors[0].message
            if any(self._is_at_hand(fault, origins) for fault in errors):
                return f"with this edit the same backward still fails: {message}"
            known = {fault.kind for fault in _errors(self.reference.trace)}
            if self.reference.failure or {fault.kind for fault in errors} <= known:
                raise Unverifiable(
                    f"this fault is gone, but the {subject} has a further one, to be repaired "
                    f"next: {message}"
                )
            return f"with this edit the {subject} has a new fault: {message}"
        if result.failure is None:
            return None
        if str(result.failure) == str(self.reference.failure):
            raise Unverifiable(f"with this edit or without, the {subject} raises {result.failure}")
        if not (result.failure.line and is_written_by(result.failure.line, edits)):
            if self.reference.failure or self.reference.stopped:
                raise Unverifiable(
                    f"with this edit the {subject} raises {result.failure}, and as written it "
                    "may not have got that far"
                )
            require_same_ending(self.rerunner)
        return f"with this edit the {subject} raises {result.failure}"

    def _is_at_hand(self, fault: Fault, origins: Counterparts) -> bool:
        place = _place(fault.needed)
        own = _lines([each.needed for each in self.faults])
        if place is None or not origins.of(place) & own:
            return False
        blamed = _lines([call for each in self.faults for call in _culprits(each)])
        culprits = [place for place in map(_place, _culprits(fault)) if place]
        if fault.kind != self.faults[0].kind:
            # A weight that was stepped as well shows only once the graph is no longer freed.
            return isinstance(fault, FreedGraph)
        return not culprits or any(origins.of(culprit) & blamed for culprit in culprits)


def _errors(trace: Trace) -> list[Fault]:
    return [fault for fault in trace.faults if fault.severity == "error"]


def _culprits(fault: Fault) -> list[TorchCall | None]:
    if isinstance(fault, Overwritten):
        return [write.call for write in fault.writes]
    return [fault.freed_by] if isinstance(fault, FreedGraph) else []


def _place(call: TorchCall | None) -> Place | None:
    return shown_place(call) if call else None


def _lines(calls: list[TorchCall | None]) -> set[TextLine]:
    return {line_of(place) for place in map(_place, calls) if place}


def _trees(trace: Trace) -> dict[str, ast.Module]:
    documents = trace.documents.values()
    return {document.source.text.strip(): document.tree for document in documents if document.tree}


@dataclass(frozen=True)
class Comparison:
    """The flows of both runs. `stopped` is whether the code as written ended at a fault."""

    before: Flows
    after: Flows
    at_fault: Snapshot
    origins: Counterparts
    stopped: bool

    def harm(self) -> str | None:
        """What the edit does to training. Raises `Unverifiable` where the flows cannot tell."""
        gains = itertools.chain(self._gains(), self._further_callers(), self._kept_gradients())
        harm = self._starved() or next(gains, None)
        if harm is None:
            self._require_known_updates()
        return harm

    def _starved(self) -> str | None:
        trained, waiting = _trained(self.before), self._waiting()
        if not trained | waiting:
            raise Unverifiable("the code as written stops before any optimizer is seen to learn")
        fed: set[int] = set()
        for backward in self.after.backwards:
            fed |= backward.reaches - backward.discarded if self.after.steps else backward.reaches
        learning, fed_names = _names(self.after, _trained(self.after)), _names(self.after, fed)
        lost = {each for each in trained if self.before.names.get(each) not in learning}
        lost |= {each for each in waiting if self.before.names.get(each) not in fed_names}
        known = set(self.after.names.values())
        starved = {each for each in lost if self.before.names.get(each) in known}
        if starved:
            return f"with this edit no loss trains {by_module(self.before, starved)}"
        if lost:
            raise Unverifiable(f"{by_module(self.before, lost)} cannot be found in the edited run")
        return None

    def _waiting(self) -> set[int]:
        """The parameters that the failing backward was to train."""
        reached = {number for op in self.at_fault.ops for number in op.parameters}
        held = {number for optimizer in self.at_fault.optimizers for number in optimizer}
        wanted: set[int] = set()
        for backward in self.before.backwards:
            wanted |= backward.reaches - backward.discarded
        return (reached & held or reached) & wanted

    def _gains(self) -> Iterator[str]:
        for step in self.after.steps:
            for site in step.uses:
                backward = self.after.of_backward(site)
                if backward is None or step.place is None or backward.place is None:
                    continue
                shared = step.updates & backward.reaches
                if shared and (line := self._gained(step.place, backward.place, shared)):
                    modules = by_module(self.after, shared)
                    yield f"with this edit the step of {modules} also takes the gradient of {line}"

    def _gained(self, step: Place, backward: Place, shared: frozenset[int]) -> str | None:
        """A backward, in words, whose gradient this step takes now and did not take before."""
        lines, step_lines = self.origins.of(backward), self.origins.of(step)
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
            after = Counter(line for place in places for line in self.origins.of(place))
            for line, count in after.items():
                if not 0 < before[line] < count:
                    continue
                gain = (
                    f"with this edit the step of {by_module(self.after, step.updates)} takes the "
                    f"gradient of line {line[1]} from one more caller"
                )
                if self.stopped:
                    raise Unverifiable(f"{gain}, which the code as written stops too soon to show")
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
            lines = self.origins.of(backward.place) if backward.place else frozenset()
            for old in self.before.backwards:
                cleared = {each for each in old.discarded if self.before.names.get(each) in kept}
                if cleared and old.place and line_of(old.place) in lines:
                    yield (
                        f"with this edit the gradient of {_spoken(old.place)} stays in "
                        f"{by_module(self.before, cleared)}, where it used to be cleared"
                    )

    def _kept_by_hand(self, backward: BackwardFlow) -> set[int]:
        """The spoiled weights that no optimizer holds, and that keep this backward's gradient."""
        spoiled = {number for op in self.at_fault.ops if op.broken for number in op.parameters}
        names = _names(self.before, spoiled.difference(*self.at_fault.optimizers))
        kept = backward.reaches - backward.discarded
        return {each for each in kept if self.after.names.get(each) in names}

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


def _places_used_by(flows: Flows, step: StepFlow) -> list[Place]:
    return [each.place for each in map(flows.of_backward, step.uses) if each and each.place]


def _trained(flows: Flows) -> set[int]:
    """A `.grad` that was only zeroed is stepped too, and trains nothing."""
    trained: set[int] = set()
    for step in flows.steps:
        for backward in filter(None, map(flows.of_backward, step.uses)):
            trained |= step.updates & (backward.reaches - backward.discarded)
    return trained


def _names(flows: Flows, parameters: Iterable[int]) -> set[str]:
    return {flows.names[parameter] for parameter in parameters if parameter in flows.names}


def _spoken(place: Place) -> str:
    return f"line {line_of(place)[1]}"
