"""Tries a finding's fixes in turn against the true gradient, or against the flows."""

import itertools
import math
from dataclasses import replace

from inplace_magic.quantities import counted, first
from inplace_magic.report import Finding, Fix, Report
from inplace_magic.reporting import UnprovenFixes
from inplace_magic.verify import matching, structural
from inplace_magic.verify.matching import Blame, Verdict, blamed_lines
from inplace_magic.verify.origins import AS_WRITTEN, Edits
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
                if not finding.traits.raises:
                    finding = self._with_harm(finding, self._rerunner.reference)
                unproven = self._unproven.by_finding.get(index, ())
                findings[index] = self._with_verdicts(finding, unproven)
        except Unverifiable as reason:  # there is no reference run
            return not_run(self._report, str(reason))
        except KeyboardInterrupt:
            self.interrupted = True
        # An edit that has only now been proven can be in a file that the report did not hold.
        edits = (edit for finding in findings for fix in finding.fixes for edit in fix.edits)
        sources = self._report.sources
        for key in sorted({edit.source for edit in edits} - sources.keys()):
            sources = sources | {key: self._sources[key]}
        return replace(self._report, findings=tuple(findings), sources=sources)

    def _with_harm(self, finding: Finding, true: RunResult) -> Finding:
        """A silent finding, with a note of how wrong its gradients are."""
        if why_no_true_gradient(true):
            return finding
        try:
            self._blame(finding)
            plain = self._rerunner.compared(AS_WRITTEN, cloning=False)
            if plain.has_own_check or str(plain.failure) != str(true.failure):
                return finding
            differences = matching.differences_in(plain, self._rerunner)
        except Unverifiable:  # each fix gives the reason
            return finding
        wrong = next((gap for gap in differences if gap.is_gradient), None)
        if wrong:
            harm = matching.describe(wrong)
            if math.isfinite(wrong.relative):
                measure = "true norm" if wrong.is_estimate else "largest true value"
                harm += f", which is {wrong.relative:.0%} of its {measure}"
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
        found = list(finding.fixes)
        if not any(fix.edits for fix in (*found, *unproven)):
            return finding
        is_whole = self._rerunner.reference.ran_to_its_end
        if is_whole and not finding.has_choice and finding.traits.has_true_gradient:
            found += unproven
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
        offered = len(finding.fixes)
        shown = found[:offered] + [fix for fix in found[offered:] if fix.verdict == "verified"]
        if any(fix.edits for fix in shown):
            finding = replace(finding, why_no_edit="")
        return replace(finding, fixes=_best_first(shown))

    def _turn_of(self, fix: Fix, is_whole: bool) -> tuple[bool, bool]:
        """A removal of the write is tried first, but never a package's before the user's edit."""
        is_installed = any(self._sources[edit.source].library for edit in fix.edits)
        return is_installed, not (is_whole and fix.removes_write)

    def _judge(self, fix: Fix, finding: Finding) -> Verdict:
        edits, true = Edits(fix.edits, self._sources), self._rerunner.reference
        if fix.scope != "local" and not fix.keeps_values:
            if any(other.keeps_values for other in finding.fixes):  # a choice of two forwards
                return self._by_a_check(edits, self._blame(finding))
            if faults := structural.training_faults(finding, self._report, true):
                return structural.FlowJudge(self._rerunner, edits, faults).judge()
        blame, why = self._blame(finding), why_no_true_gradient(true)
        if cause := finding.traits.why_no_true_gradient:  # the kind of fault alone shows it
            why = f"{cause}, so the {self._subject} has no gradient to compare"
        if not why:
            return self._by_values(edits, blame)
        if true.overflowed and true.effect:
            raise Unverifiable.at_effect(true.effect)
        return self._by_a_check(edits, blame, why)

    def _blame(self, finding: Finding) -> Blame:
        """Raises `Unverifiable` unless the reference run has met this fault."""
        true = self._rerunner.reference
        blame = Blame(finding, self._report, true.report)
        if blame.messages:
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

    def _by_values(self, edits: Edits, blame: Blame) -> Verdict:
        rerunner = self._rerunner
        if rerunner.has_repeated:  # or each further edit would cost a run that says nothing
            matching.require_same_values(rerunner)
        # Plain PyTorch would stumble over the other writes.
        cloning = blame.has_other_writes or bool(rerunner.reference.report.accepted)
        if not cloning:
            cloning = rerunner.compared(edits, cloning=False).has_own_check
        result = rerunner.compared(edits, cloning=cloning)
        # Cloning hides this fault as well, so the run's check has to show that it is gone.
        for error in result.report.errors:
            lines = blamed_lines(error, result.report, edits)
            if lines & blame.own_lines and lines & blame.other_lines:
                raise Unverifiable(f"a fault remains that may be this one: {error.message}")
            if lines & blame.own_lines:
                return Verdict("failed", f"with this edit the fault remains: {error.message}")
            if not lines & blame.other_lines:
                reason = f"with this edit the {self._subject} has a new fault: {error.message}"
                return Verdict("failed", reason)
        verdict = matching.verdict_on(result, rerunner)
        if verdict.answer == "verified":
            matching.require_same_side_values(result, edits, rerunner)
            if cloning:
                lead = "this fault is gone, and with saved tensors cloned against any other write"
                return replace(verdict, reason=f"{lead}, {verdict.reason}")
        return verdict

    def _by_a_check(self, edits: Edits, blame: Blame, why_no_values: str = "") -> Verdict:
        """No values are compared, but the edit can still be seen to fail, or to run.

        That verifies one which claims only that the write leaves the first tensor alone.
        """
        try:
            result, subject = self._rerunner.checked(edits), self._subject
        except Unverifiable as obstacle:  # to remove that may still give no verdict
            raise Unverifiable(why_no_values or str(obstacle)) from None
        errors, failure = result.report.errors, result.failure
        for error in errors:
            lines = blamed_lines(error, result.report, edits)
            if lines & blame.own_lines and error.message in blame.messages:
                return Verdict("failed", f"with this edit the fault remains: {error.message}")
        if not errors and failure and failure.line and edits.wrote(failure.line):
            return Verdict("failed", f"with this edit the {subject} raises {failure}")
        clean_run = None if errors or failure else result
        if why_no_values:
            reason = f"{why_no_values}. With this edit the {subject} {result.ending}"
            return Verdict("not-run", reason, clean_run=clean_run)
        if not clean_run or result.effect:
            raise Unverifiable(f"with this edit the {subject} {result.ending}")
        self._rerunner.require_reached(edits, result)
        reason = f"the edited {subject} {result.ending}, and the write spoils nothing"
        return Verdict("verified", reason, clean_run=result)


def _best_first(found: list[Fix]) -> tuple[Fix, ...]:
    """Advice that came before every edit stays there, and a failed edit goes last.

    So do the sides of a choice, of which no run can tell the likelier.
    """
    if found and found[0].scope == "choice":
        return (*sorted(found[:2], key=lambda fix: fix.verdict == "failed"), *found[2:])
    lead = len(list(itertools.takewhile(lambda fix: not fix.edits, found)))
    order = ("verified", "not-run", "failed")
    return (*found[:lead], *sorted(found[lead:], key=lambda fix: order.index(fix.verdict)))
