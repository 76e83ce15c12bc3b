"""Tries a finding's fixes in turn against the true gradient, or against the flows."""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import replace

from inplace_magic.quantities import counted, first
from inplace_magic.render import learning
from inplace_magic.report import Edit, Finding, Fix, Report, Source
from inplace_magic.reporting import UnprovenFixes
from inplace_magic.verify import losses, structural
from inplace_magic.verify.matching import (
    BlamedLines,
    Verdict,
    describe,
    differences_in,
    require_same_side_values,
    require_same_values,
    verdict_on,
)
from inplace_magic.verify.origins import Edits, is_written_by
from inplace_magic.verify.rerunner import Rerunner
from inplace_magic.verify.runs import RunResult, Unverifiable

INTERRUPTED = "verification was interrupted"
_LATENT = "no backward has needed this tensor"


def not_run(report: Report, reason: str) -> Report:
    """The report, with this reason on each of its edits."""
    verdict, findings = Verdict("not-run", reason), []
    for finding in report.findings:
        told = tuple(verdict.given_to(fix) if fix.edits else fix for fix in finding.fixes)
        findings.append(replace(finding, fixes=told))
    return replace(report, findings=tuple(findings))


def why_no_true_gradient(reference: RunResult) -> str | None:
    """Why this run's gradients cannot stand for the true ones, if so."""
    spoiled = (error for error in reference.report.errors if error.traits.has_true_gradient)
    if not all(each.true_gradient for each in spoiled):
        return (
            "cloning saved tensors cannot give the true gradient here: backward relies on a "
            "tensor that autograd did not save, such as an attribute of `ctx` or a gradient"
        )
    if reference.fault_unread and reference.failure:
        return f"even with saved tensors cloned, backward raises {reference.failure}"
    if reference.fault_unread:
        return "the backward that meets the fault leaves no gradient that can be compared"
    if reference.overflowed:
        return (
            "each backward that meets the fault has infinite or NaN gradients, which no edit would "
            "change. Under a GradScaler, run more steps, so that it lowers its scale"
        )
    return None


class FixJudge:
    """Gives the fixes of one report their verdicts."""

    def __init__(self, report: Report, unproven: UnprovenFixes, rerunner: Rerunner) -> None:
        self._report, self._unproven, self._rerunner = report, unproven, rerunner
        self._sources = {**unproven.sources, **report.sources}
        self._subject = rerunner.subject
        self.interrupted = False

    def judged(self) -> Report:
        """After Ctrl-C, the verdicts that were reached stay, and `interrupted` is set."""
        if not self._report.errors:
            return not_run(self._report, _LATENT)
        findings = list(not_run(self._report, INTERRUPTED).findings)
        try:
            for index, finding in enumerate(self._report.findings):
                with contextlib.suppress(Unverifiable):  # each fix gives the reason
                    finding = self._with_harm(finding)
                unproven = self._unproven.by_finding.get(index, ())
                findings[index] = self._with_verdicts(finding, unproven)
        except KeyboardInterrupt:
            self.interrupted = True
        return self._with_sources(replace(self._report, findings=tuple(findings)))

    def _with_sources(self, report: Report) -> Report:
        """An edit that has only now been proven can be in a file that the report did not hold."""
        edits = (edit for finding in report.findings for fix in finding.fixes for edit in fix.edits)
        lacking = {edit.source for edit in edits} - report.sources.keys()
        if not lacking:
            return report
        added = {key: self._sources[key] for key in sorted(lacking)}
        return replace(report, sources=report.sources | added)

    def _with_harm(self, finding: Finding) -> Finding:
        """A silent finding, with a note of how wrong its gradients are."""
        if finding.traits.raises:
            return finding
        self._blame(finding)
        true = self._rerunner.reference
        if why_no_true_gradient(true):
            return finding
        plain = self._rerunner.as_written
        if plain.has_own_check or str(plain.failure) != str(true.failure):
            return finding
        wrong = [each for each in differences_in(plain, self._rerunner) if each.is_gradient]
        if wrong:
            harm = describe(wrong[0])
            if math.isfinite(wrong[0].relative):
                measure = "true norm" if wrong[0].is_estimate else "largest true value"
                harm += f", which is {wrong[0].relative:.0%} of its {measure}"
        else:
            harm = "the gradients are within rounding of the true ones"
            if true.stopped:
                harm += f" in {first(true.backwards, 'backward')}"
        notes = dict.fromkeys((*finding.notes, f"As written, {harm}."))
        return replace(finding, notes=tuple(notes))

    def _with_verdicts(self, finding: Finding, unproven: tuple[Fix, ...]) -> Finding:
        """Of the `unproven` fixes, it gains only one that is verified.

        A line that relies on the write can come after a run has been stopped. So only a whole run
        can put a removal of the write before what the source shows to be safe.
        """
        offered = {fix.edits for fix in finding.fixes}
        found = list(finding.fixes)
        is_whole = any(fix.edits for fix in (*found, *unproven)) and self._has_whole_run()
        if is_whole and not finding.has_choice and finding.traits.has_true_gradient:
            found += (fix for fix in unproven if fix.edits not in offered)
        is_proven = False
        turns = [self._turn_of(fix, is_whole) for fix in found]
        for index in sorted(range(len(found)), key=turns.__getitem__):
            fix = found[index]
            # Local fixes all give the same values. The reader chooses among structural ones.
            if not fix.edits or (is_proven and fix.scope == "local"):
                continue
            try:
                verdict = self._judge(fix, finding)
            except Unverifiable as reason:
                verdict = Verdict("not-run", str(reason))
            found[index] = verdict.given_to(fix)
            if verdict.answer == "verified":
                is_proven |= fix.scope == "local"
                if is_whole:
                    found[index] = found[index].proven()
        shown = [fix for fix in found if fix.edits in offered or fix.verdict == "verified"]
        if any(fix.edits for fix in shown):
            finding = replace(finding, why_no_edit="")
        return replace(finding, fixes=_best_first(shown))

    def _has_whole_run(self) -> bool:
        try:
            return self._rerunner.reference.ran_to_its_end
        except Unverifiable:
            return False

    def _turn_of(self, fix: Fix, is_whole: bool) -> tuple[bool, bool]:
        """A removal of the write is tried first, but never a package's before the user's edit."""
        is_installed = any(self._sources[edit.source].library for edit in fix.edits)
        return is_installed, not (is_whole and fix.removes_write)

    def _judge(self, fix: Fix, finding: Finding) -> Verdict:
        edits: dict[Source, list[Edit]] = {}
        for edit in fix.edits:
            edits.setdefault(self._sources[edit.source], []).append(edit)
        true = self._rerunner.reference
        is_needed = any(label.role == "needed" for label in finding.labels)
        if fix.scope != "local" and is_needed and not _is_choice_of_forwards(finding):
            faults = structural.training_faults(finding, self._report, true)
            if faults:
                judge = structural.FlowJudge(self._rerunner, true, faults)
                return judge.judge(edits, tells_losses=fix.scope == "choice")
        blame = self._blame(finding)
        if fix.scope != "local" and not fix.keeps_values and _is_choice_of_forwards(finding):
            return self._with_other_values(edits, blame)
        why = why_no_true_gradient(true)
        if cause := finding.traits.why_no_true_gradient:  # the kind of fault alone shows it
            why = f"{cause}, so the {self._subject} has no gradient to compare"
        if why:
            if true.overflowed and true.effect:
                raise Unverifiable.at_effect(true.effect)
            return self._without_reference(why, fix, edits, blame)
        verdict, result = self._by_values(edits, blame)
        if verdict.answer != "verified":
            return verdict
        require_same_side_values(result, edits, self._rerunner)
        reason = verdict.reason
        if fix.scope == "choice":
            reason = losses.added_to(reason.replace("the true ones", "the code as written"), true)
        return replace(verdict, reason=learning.with_caveats(reason, true.report))

    def _with_other_values(self, edits: Edits, blame: BlamedLines) -> Verdict:
        """The edit claims that the write leaves the first tensor alone, which a check sees."""
        result, subject = self._rerunner.checked(edits), self._subject
        if failed := self._failure_of(result, edits, blame):
            return failed
        if result.report.errors or result.failure or result.effect:
            return Verdict("not-run", f"with this edit the {subject} {_ending(result)}")
        self._rerunner.require_reached(edits, result)
        reason = f"the edited {subject} {result.runs_clean}, and the write spoils nothing"
        reason = losses.added_to(reason, result)
        return Verdict("verified", learning.with_caveats(reason, result.report))

    def _blame(self, finding: Finding) -> BlamedLines:
        """Raises `Unverifiable` unless the reference run has met this fault."""
        true = self._rerunner.reference
        blame = BlamedLines.of(finding, self._report, true.report)
        if blame.same:
            return blame
        if finding.severity == "latent":
            raise Unverifiable(_LATENT)
        if true.effect:
            raise Unverifiable.at_effect(true.effect)
        reason = f"the fault did not come back when the {self._subject} ran again"
        if true.failure:
            reason += f": it raised {true.failure}"
        elif true.stopped:
            reason += f", for {counted(true.backwards, 'backward')}"
        raise Unverifiable(reason)

    def _by_values(self, edits: Edits, blame: BlamedLines) -> tuple[Verdict, RunResult]:
        """The verdict, and the edited run that it rests on."""
        true = self._rerunner.reference
        if self._rerunner.has_repeated:  # or each further edit would cost a run that says nothing
            require_same_values(self._rerunner)
        has_other_writes = any(error.traits.has_true_gradient for error in blame.others)
        if not (true.report.accepted or has_other_writes):
            result = self._rerunner.plain(edits)
            if not result.has_own_check:
                return verdict_on(result, self._rerunner), result
        result = self._rerunner.cloning(edits)
        return self._beside_other_writes(result, edits, blame), result

    def _beside_other_writes(self, result: RunResult, edits: Edits, blame: BlamedLines) -> Verdict:
        """Plain PyTorch would stumble over them.

        Cloning hides this fault as well, so the run's check has to show that it is gone.
        """
        for error, lines in blame.lines_of(result.report, edits):
            if lines & blame.own_lines and lines & blame.other_lines:
                raise Unverifiable(f"a fault remains that may be this one: {error.message}")
            if lines & blame.own_lines:
                return Verdict("failed", f"with this edit the fault remains: {error.message}")
            if not lines & blame.other_lines:
                reason = f"with this edit the {self._subject} has a new fault: {error.message}"
                return Verdict("failed", reason)
        verdict = verdict_on(result, self._rerunner)
        if verdict.answer == "verified":
            lead = "this fault is gone, and with saved tensors cloned against any other write"
            return replace(verdict, reason=f"{lead}, {verdict.reason}")
        return verdict

    def _without_reference(self, why: str, fix: Fix, edits: Edits, blame: BlamedLines) -> Verdict:
        """No values can be compared, but the edit can still be seen to fail, or to run."""
        try:
            result = self._rerunner.checked(edits)
        except Unverifiable:
            return Verdict("not-run", why)
        if failed := self._failure_of(result, edits, blame):
            return failed
        seen = _ending(result)
        if not (result.report.errors or result.failure):
            if fix.scope == "choice":
                seen = losses.added_to(seen, result)
            seen = learning.with_caveats(seen, result.report)
        return Verdict("not-run", f"{why}. With this edit the {self._subject} {seen}")

    def _failure_of(self, result: RunResult, edits: Edits, blame: BlamedLines) -> Verdict | None:
        """For a checked run in which the fault is still there, or the edited line raises."""
        errors, failure = blame.lines_of(result.report, edits), result.failure
        for error, lines in errors:
            if lines & blame.own_lines and error.message in {each.message for each in blame.same}:
                return Verdict("failed", f"with this edit the fault remains: {error.message}")
        if not errors and failure and failure.line and is_written_by(failure.line, edits):
            return Verdict("failed", f"with this edit the {self._subject} raises {failure}")
        return None


def _is_choice_of_forwards(finding: Finding) -> bool:
    """Whether its choice is between two forwards, and not between two training loops."""
    return any(fix.keeps_values for fix in finding.fixes)


def _ending(result: RunResult) -> str:
    if result.report.errors:
        return f"has a further fault: {result.report.errors[0].message}"
    if result.failure:
        return f"raises {result.failure}"
    if result.effect:
        return f"runs clean until it is stopped, {result.effect}"
    return result.runs_clean


def _best_first(found: list[Fix]) -> tuple[Fix, ...]:
    """Advice that came before every edit stays there, and a failed edit goes last.

    So do the sides of a choice, of which no run can tell the likelier.
    """
    if found and found[0].scope == "choice":
        return (*sorted(found[:2], key=lambda fix: fix.verdict == "failed"), *found[2:])
    lead = len(list(itertools.takewhile(lambda fix: not fix.edits, found)))
    order = ("verified", "not-run", "failed")
    return (*found[:lead], *sorted(found[lead:], key=lambda fix: order.index(fix.verdict)))
