"""Judges an edit of a training loop by its flows, since its values rightly differ."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from inplace_magic.code.source import Place
from inplace_magic.diagnose.places import shown_place
from inplace_magic.quantities import counted
from inplace_magic.report import Finding, Report
from inplace_magic.trace import Fault, FreedGraph, Overwritten, TorchCall, Trace
from inplace_magic.verify.learning import Comparison
from inplace_magic.verify.matching import Verdict, require_same_ending
from inplace_magic.verify.origins import Edits, Origins, TextLine, is_written_by, line_of
from inplace_magic.verify.rerunner import Rerunner
from inplace_magic.verify.runs import RunResult, Unverifiable

_KEPT = "every parameter that learned still does, and no step gains a loss"
_WHOLE = "compared with the {} as written under --keep-going"
_PARTIAL = "compared with what the {} as written did until it stopped"


def training_faults(finding: Finding, report: Report, reference: RunResult) -> list[Fault]:
    """The reference run's faults at the finding's backward, if they concern weights or graphs."""
    lines = set()
    for label in finding.labels:
        if label.role == "needed":
            text = report.sources[label.source].text.strip()
            lines.add((text, label.line))
    snapshots = reference.trace.snapshots if reference.trace else {}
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

    def judge(self, edits: Edits) -> Verdict:
        """Raises `Unverifiable` where neither verdict would be certain."""
        before, needed = self.reference.trace, self.faults[0].needed
        if before is None or needed is None or needed.time not in before.snapshots:
            raise Unverifiable("the state of the loop at this fault was not recorded")
        result = self.rerunner.checked(edits)
        assert result.trace is not None
        origins = Origins(edits, _trees(before))
        stopped = bool(self.reference.failure or self.reference.effect)
        snapshot = before.snapshots[needed.time]
        harm = self._fault_in(result, edits, origins)
        if harm is None:
            harm = Comparison(before.flows, result.trace.flows, snapshot, origins, stopped).harm()
            if harm and result.effect:  # the step that seems to be missing may come after it
                raise Unverifiable.at_effect(result.effect)
        if harm is not None:
            return Verdict("failed", harm)
        missed = self.rerunner.unreached(edits)
        subject = self.rerunner.subject
        if missed and result.effect:
            raise Unverifiable.at_effect(result.effect)
        if missed:
            raise Unverifiable(f"the {subject} does not reach the edit of {missed}")
        clean = f"the edited {subject} runs clean"
        if result.stopped:
            clean += f" for {counted(result.backwards, 'backward')}"
        against = (_PARTIAL if stopped else _WHOLE).format(subject)
        return Verdict("verified", f"{clean}, {_KEPT}, {against}")

    def _fault_in(self, result: RunResult, edits: Edits, origins: Origins) -> str | None:
        """What the edit left or broke. A run stops at one fault, so it may show a further one."""
        assert result.report is not None
        subject = self.rerunner.subject
        errors = _errors(result.trace) if result.report.errors else []
        if any(self._is_at_hand(fault, origins) for fault in errors):
            return (
                f"with this edit the same backward still fails: {result.report.errors[0].message}"
            )
        known = {fault.kind for fault in _errors(self.reference.trace)}
        if errors and (self.reference.failure or {fault.kind for fault in errors} <= known):
            raise Unverifiable(
                f"this fault is gone, but the {subject} has a further one, to be repaired next: "
                f"{result.report.errors[0].message}"
            )
        if errors:
            return (
                f"with this edit the {subject} has a new fault: {result.report.errors[0].message}"
            )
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

    def _is_at_hand(self, fault: Fault, origins: Origins) -> bool:
        place = _place(fault.needed)
        own = _lines([each.needed for each in self.faults])
        if place is None or not origins.of(place) & own:
            return False
        blamed = _lines([call for each in self.faults for call in _culprits(each)])
        culprits = [place for place in map(_place, _culprits(fault)) if place]
        if fault.kind != self.faults[0].kind:
            # A weight that was stepped as well shows only once the graph is no longer freed.
            return isinstance(fault, FreedGraph)
        return not culprits or any(origins.of(each) & blamed for each in culprits)


def _errors(trace: Trace | None) -> list[Fault]:
    if trace is None:
        return []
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
    return {each.source.text.strip(): each.tree for each in documents if each.tree}
