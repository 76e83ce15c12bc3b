"""Begins and ends the verification of one cell, for the magic and for the widget's button."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from inplace_magic.options import Options
from inplace_magic.report import Finding, Report, ReportError
from inplace_magic.reporting import UnprovenFixes
from inplace_magic.verify.cells.rerun import CellRerunner, stop_rule_for
from inplace_magic.verify.cells.sealed import Cancelled, RunControl
from inplace_magic.verify.cells.snapshot import StartingState
from inplace_magic.verify.runs import Unverifiable
from inplace_magic.verify.sandbox.workspace import OwnRun, Workspace
from inplace_magic.verify.verdicts import INTERRUPTED, FixJudge, not_run

OFFERED_REPORTS = 64
_NOTE = "Verification ran the cell"
_NOT_OFFERED = (
    "This report has no cell here that can be run again. To verify the fix, run its code "
    "under `%%autograd_check --verify`."
)


class Judged(NamedTuple):
    """What came of verifying one fix."""

    report: Report
    remark: str  # why the fix still has its earlier verdict, if so


class CellVerification:
    """One checked cell. From `begin` to `finish` it holds a copy of what the cell can reach."""

    def __init__(self, shell: Any, typed: str, options: Options, allows_effects: bool) -> None:
        self._shell, self._typed, self._options = shell, typed, options
        self._allows_effects = allows_effects

    def begin(self, *, before_own_run: bool) -> None:
        self._own_run = OwnRun() if before_own_run else None
        self._start: StartingState | str
        try:
            self._start = StartingState(self._shell, self._typed)
        except Unverifiable as reason:
            self._start = str(reason)
        except Exception as error:  # such as too little memory. The cell must run all the same
            self._start = f"the starting state cannot be copied: {error}"

    def finish(
        self,
        report: Report,
        unproven: UnprovenFixes,
        control: RunControl | None = None,
        *,
        ran_through: bool = False,
    ) -> Report:
        """The report with verdicts. The user's own objects are not touched."""
        start, self._start = self._start, "the starting state has been used already"
        if isinstance(start, str):
            return not_run(report, start) if report.findings else report
        with contextlib.closing(start):
            if not report.findings:
                return report
            stop, control = stop_rule_for(report, ran_through), control or RunControl()
            try:
                with Workspace.made(self._allows_effects, self._own_run) as workspace:
                    rerunner = CellRerunner(start, self._options, stop, workspace, control)
                    judged = FixJudge(report, unproven, rerunner).judged()
            except (Unverifiable, KeyboardInterrupt) as reason:
                return not_run(report, str(reason) or INTERRUPTED)
        origin = "the variables as they are now"
        if self._own_run:
            origin = "the state that it started in"
        notes = [note for note in report.notes if not note.startswith(_NOTE)]
        notes += workspace.notes("cell", f" on copies of {origin}")
        return replace(judged, notes=tuple(notes))

    def offer(self, report: Report, findings: tuple[Finding, ...]) -> None:
        """For `verify_fix`. `findings` have no verdicts, since those may no longer hold."""
        # A report keeps this very dict when it is given verdicts.
        self.sources, self._findings = report.sources, findings
        _offers.append(self)

    def verify(self, report: Report, finding: int, fix: int, control: RunControl) -> Judged:
        """From the variables as they are now, as running the repaired cell would start.

        So a check that is never verified pays for no copy. Raises `Cancelled`.
        """
        # Given the other edits, the judge would choose among them. It still needs the other
        # fixes, since what one side of a choice claims depends on the other.
        offered = report.findings[finding].fixes
        only_one = tuple(
            other if index == fix else replace(other, edits=())
            for index, other in enumerate(offered)
        )
        findings = [replace(each, fixes=()) for each in self._findings]
        findings[finding] = replace(findings[finding], fixes=only_one)
        self.begin(before_own_run=False)
        judged = self.finish(replace(report, findings=tuple(findings)), UnprovenFixes(), control)
        return _with_verdict(report, finding, fix, judged)


_offers: deque[CellVerification] = deque(maxlen=OFFERED_REPORTS)


def verify_fix(report: Report, finding: int, fix: int, tell: Callable[[str], None]) -> Judged:
    """One press of the button. `tell` gets the progress. Raises `ReportError`, for the user."""
    cell = next((cell for cell in _offers if cell.sources is report.sources), None)
    if cell is None:
        raise ReportError(_NOT_OFFERED)
    control = RunControl()
    try:
        with control.attended(tell):
            return cell.verify(report, finding, fix, control)
    except Cancelled:
        raise ReportError("Cancelled. Your variables are as they were.") from None


def _with_verdict(report: Report, finding: int, fix: int, judged: Report) -> Judged:
    """Every fix stays in its place, so that Apply still makes the edit that the user is reading."""
    findings = list(report.findings)
    fixes = list(findings[finding].fixes)
    (told,) = (tried for tried in judged.findings[finding].fixes if tried.edits)
    if told.verdict == "not-run" and fixes[fix].verdict != "not-run":
        # Or a fix that has failed would get its Apply button back.
        remark = f"This time there is no verdict: {told.verdict_reason}."
        return Judged(replace(report, notes=judged.notes), remark)
    fixes[fix] = told
    notes = judged.findings[finding].notes
    findings[finding] = replace(findings[finding], fixes=tuple(fixes), notes=notes)
    return Judged(replace(report, findings=tuple(findings), notes=judged.notes), "")
