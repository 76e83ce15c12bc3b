"""Tries a finding's fixes in turn against the true gradient, or against the flows."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from dataclasses import replace

from inplace_magic.render.diff import chosen_edits
from inplace_magic.report import Edit, Finding, Fix, Report, Source
from inplace_magic.verify import outcome, structural
from inplace_magic.verify.origins import Edits, TextLine
from inplace_magic.verify.outcome import Difference
from inplace_magic.verify.reachable import Unverifiable
from inplace_magic.verify.rerun import Rerunner, RunResult


def not_run(finding: Finding, reason: str) -> Finding:
    fixes = []
    for fix in finding.fixes:
        if fix.edits:
            fix = _without_verdict(fix, reason)
        fixes.append(fix)
    return replace(finding, fixes=tuple(fixes))


def _without_verdict(fix: Fix, reason: str) -> Fix:
    return replace(fix, verdict="not-run", verdict_reason=reason, largest_difference=None)


class FixJudge:
    """Gives the fixes of one report their verdicts."""

    def __init__(self, report: Report, rerunner: Rerunner) -> None:
        self._report, self._rerunner = report, rerunner
        self._unsteady: set[str] | None = None

    def examine(self, finding: Finding) -> Finding:
        if not (finding.kind == "silent" or any(fix.edits for fix in finding.fixes)):
            return finding
        with contextlib.suppress(Unverifiable):  # each fix gives the reason
            finding = self._with_harm(finding)
        return self._with_verdicts(finding)

    @functools.cached_property
    def _attempt(self) -> RunResult | Unverifiable:
        try:
            return self._rerunner.reference()
        except Unverifiable as reason:
            return reason.with_traceback(None)

    @property
    def _true(self) -> RunResult:
        if isinstance(self._attempt, Unverifiable):
            raise Unverifiable(str(self._attempt))
        return self._attempt

    @property
    def _true_report(self) -> Report:
        assert self._true.report is not None
        return self._true.report

    def _require_reference(self, finding: Finding) -> None:
        if finding.kind in ("leaf-write", "view-write"):
            raise Unverifiable("PyTorch refuses the write, so the cell has no gradient to compare")
        if finding.severity == "latent":
            raise Unverifiable("no backward has needed this tensor")
        if self._true.error:
            raise Unverifiable(
                f"even with saved tensors cloned, the cell raises {self._true.error}"
            )
        if len(self._others(finding)) == len(self._true_report.errors):
            raise Unverifiable("the fault did not come back when the cell ran again")
        if not all(each.true_gradient for each in self._true_report.errors):
            raise Unverifiable(
                "cloning saved tensors cannot give the true gradient here: backward reads a tensor "
                "that autograd did not save, such as an attribute of `ctx`"
            )
        if not self._true.outcome.gradients:
            raise Unverifiable("the cell computes no gradient")

    def _others(self, finding: Finding) -> list[Finding]:
        """The errors of the reference run that are not this one."""
        own = _blamed_lines(finding, self._report)
        return [
            each
            for each in self._true_report.errors
            if not own & _blamed_lines(each, self._true_report)
        ]

    def _with_harm(self, finding: Finding) -> Finding:
        """A silent finding, with a note of how wrong its gradients are."""
        if finding.kind != "silent":
            return finding
        self._require_reference(finding)
        plain = self._rerunner.plain({})
        if plain.error:
            return finding
        worst = next(
            (each for each in self._compare(plain) if each.matters and each.is_gradient), None
        )
        if worst is None:
            harm = "the gradients are within rounding of the true ones"
        else:
            harm = _describe(worst)
            if math.isfinite(worst.relative):
                harm += f", which is {worst.relative:.0%} of its largest true value"
        return replace(
            finding, notes=tuple(dict.fromkeys((*finding.notes, f"As written, {harm}.")))
        )

    def _with_verdicts(self, finding: Finding) -> Finding:
        fixes: list[Fix] = []
        for fix in finding.fixes:
            # Local fixes all give the same values. The reader chooses among structural ones.
            is_proven = any(each.verdict == "verified" and each.scope == "local" for each in fixes)
            settled = is_proven and fix.scope == "local"
            if settled or not fix.edits:
                fixes.append(fix)
                continue
            try:
                fixes.append(self._judge(fix, finding))
            except Unverifiable as reason:
                fixes.append(_without_verdict(fix, str(reason)))
        return replace(finding, fixes=_best_first(fixes))

    def _judge(self, fix: Fix, finding: Finding) -> Fix:
        edits: dict[Source, list[Edit]] = {}
        for edit in fix.edits:
            edits.setdefault(self._report.sources[edit.source], []).append(edit)
        if fix.scope == "structural" and any(each.role == "needed" for each in finding.labels):
            faults = structural.training_faults(finding, self._report, self._true)
            if faults:
                return structural.FlowJudge(self._rerunner, self._true, faults).judge(fix, edits)
        self._require_reference(finding)
        judged = self._verdict(fix, self._rerunner.plain(edits))
        if judged.verdict == "verified" or not self._others(finding):
            return judged
        # The cell cannot come out right until its other faults are repaired too.
        judged = self._verdict(fix, self._rerunner.plain(self._with_other_fixes(fix, finding)))
        if judged.verdict != "verified":
            raise Unverifiable("the cell has another fault, which may be why the result differs")
        return replace(
            judged, verdict_reason=f"with the other faults fixed too, {judged.verdict_reason}"
        )

    def _with_other_fixes(self, fix: Fix, finding: Finding) -> Edits:
        # The reference run has its own key for the same cell.
        keys = {text.text.strip(): key for key, text in self._true_report.sources.items()}
        edits = []
        for edit in fix.edits:
            text = self._report.sources[edit.source].text.strip()
            edits.append(replace(edit, source=keys.get(text, edit.source)))
        first = replace(finding, fixes=(Fix(fix.title, "local", edits=tuple(edits)),))
        sources = self._report.sources | self._true_report.sources
        both = Report(sources, (first, *self._others(finding)))
        return {sources[key]: found for key, found in chosen_edits(both).items()}

    def _verdict(self, fix: Fix, result: RunResult) -> Fix:
        if result.error:
            reason = f"with this edit the cell raises {result.error}"
            return replace(_without_verdict(fix, reason), verdict="failed")
        found = self._compare(result)
        largest = max((each.size for each in found), default=0.0)
        size = largest if math.isfinite(largest) else None
        if not (found and found[0].matters):
            reason = f"values and gradients match the true ones, largest difference {largest:.2g}"
            return replace(fix, verdict="verified", verdict_reason=reason, largest_difference=size)
        if self._true_report.accepted:
            raise Unverifiable("the cell has deliberate silent writes, which cloning undoes too")
        return replace(
            fix, verdict="failed", verdict_reason=_describe(found[0]), largest_difference=size
        )

    def _compare(self, result: RunResult) -> list[Difference]:
        found = outcome.compare(self._true.outcome, result.outcome)
        if not (found and found[0].matters):
            return found
        # Before blaming the edit, see whether the cell even agrees with itself.
        if self._unsteady is None:
            again = outcome.compare(self._true.outcome, self._rerunner.reference().outcome)
            self._unsteady = {each.what for each in again if each.matters}
        if self._unsteady & self._true.outcome.gradients.keys():
            raise Unverifiable("the cell gives other gradients each time, even from the same state")
        return outcome.compare(self._true.outcome, result.outcome, self._unsteady)


def _best_first(fixes: list[Fix]) -> tuple[Fix, ...]:
    """Advice that came before every edit stays there, and a failed edit goes last."""
    lead = len(list(itertools.takewhile(lambda fix: not fix.edits, fixes)))
    order = ("verified", "not-run", "failed")
    return (*fixes[:lead], *sorted(fixes[lead:], key=lambda fix: order.index(fix.verdict)))


def _describe(difference: Difference) -> str:
    if math.isinf(difference.size):
        return f"{difference.what} is missing, or has another shape, dtype or range"
    return f"{difference.what} is off by up to {difference.size:.2g}"


def _blamed_lines(finding: Finding, report: Report) -> frozenset[TextLine]:
    labels = [label for label in finding.labels if label.role == "write"]
    if not labels:
        labels = [label for label in finding.labels if label.role == "saved"]
    return frozenset((report.sources[each.source].text.strip(), each.line) for each in labels)
