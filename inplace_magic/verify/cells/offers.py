"""Begins and ends the verification of one cell, for the magic and for the widget's button."""

from __future__ import annotations

import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from inplace_magic.options import Options
from inplace_magic.report import Finding, Report, Source
from inplace_magic.reporting import UnprovenFixes
from inplace_magic.verify.cells.control import RunControl
from inplace_magic.verify.cells.rerun import CellRerunner
from inplace_magic.verify.cells.snapshot import Snapshot
from inplace_magic.verify.runs import Unverifiable
from inplace_magic.verify.verdicts import INTERRUPTED, FixJudge, not_run
from inplace_magic.watcher import VerifiableWatcher

OFFERED_REPORTS = 64
_NOTE = "Verification ran the cell"


class PendingVerification:
    """Holds a copy of what the cell can reach, from its start until `finish`."""

    def __init__(self, shell: Any, typed: str, options: Options, origin: str) -> None:
        self._shell, self._typed, self._options, self._origin = shell, typed, options, origin
        self._start: Snapshot | str
        try:
            self._start = Snapshot(shell.user_ns, typed)
        except Unverifiable as reason:
            self._start = str(reason)
        except Exception as error:  # such as too little memory. The cell must run all the same
            self._start = f"the starting state cannot be copied: {error}"

    def finish(
        self, report: Report, unproven: UnprovenFixes, control: RunControl | None = None
    ) -> Report:
        """The report with verdicts. The user's own objects are not touched."""
        start, self._start = self._start, "the starting state has been used already"
        if not report.findings:
            return report
        if isinstance(start, str):
            return not_run(report, start)
        try:
            with tempfile.TemporaryDirectory(prefix="autograd-check-") as folder:
                rerunner = CellRerunner(
                    self._shell,
                    self._typed,
                    self._options,
                    start,
                    report.backwards,
                    Path(folder),
                    control or RunControl(),
                )
                judged = FixJudge(report, unproven, rerunner).judged()
        except (Unverifiable, KeyboardInterrupt) as reason:
            return not_run(report, str(reason) or INTERRUPTED)
        notes = [note for note in report.notes if not note.startswith(_NOTE)]
        return replace(judged, notes=(*notes, *self._notes(rerunner.runs)))

    def _notes(self, runs: int) -> list[str]:
        if not runs:
            return []
        times = "once more" if runs == 1 else f"{runs} more times"
        return [
            f"{_NOTE} {times}, on copies of {self._origin}. Your variables are untouched, but the "
            "cell's outside effects, such as writing a file, happened again."
        ]


class _Offer(NamedTuple):
    """The cell behind a report, kept so that the widget's Verify button can run it again."""

    sources: dict[str, Source]  # a report keeps this very dict when it is given verdicts
    findings: tuple[Finding, ...]  # before any verdict, since an earlier one may no longer hold
    shell: weakref.ref[Any]
    typed: str
    options: Options


class Judged(NamedTuple):
    """What came of verifying one fix."""

    report: Report
    remark: str  # why the fix still has its earlier verdict, if so


_offers: deque[_Offer] = deque(maxlen=OFFERED_REPORTS)


def prepare(shell: Any, raw_cell: str, options: Options) -> PendingVerification:
    """Call this before the cell runs."""
    return PendingVerification(shell, raw_cell, options, "the state that it started in")


def offer(
    shell: Any, raw_cell: str, options: Options, report: Report, watcher: VerifiableWatcher
) -> None:
    """Remember which cell made this report, for `verifier_for`. No tensor is kept."""
    findings = watcher.report.findings
    _offers.append(_Offer(report.sources, findings, weakref.ref(shell), raw_cell, options))


def verifier_for(report: Report) -> Callable[[int, int, RunControl], Judged] | None:
    """A function that judges one fix of one finding. None unless a live shell's cell made it.

    It starts from the variables as they are when it is called, as running the repaired cell
    would. So a check that is never verified pays for no copy. It raises `Cancelled`.
    """
    found = next((each for each in _offers if each.sources is report.sources), None)
    if found is None:
        return None
    shell = found.shell()
    if shell is None:
        return None

    def verify(finding: int, fix: int, control: RunControl) -> Judged:
        # Given the others, the judge would choose among the fixes, and put them in its own order.
        findings = [replace(each, fixes=()) for each in found.findings]
        findings[finding] = replace(findings[finding], fixes=(report.findings[finding].fixes[fix],))
        origin = "the variables as they are now"
        pending = PendingVerification(shell, found.typed, found.options, origin)
        asked = replace(report, findings=tuple(findings))
        judged = pending.finish(asked, UnprovenFixes(), control)
        return _with_verdict(report, finding, fix, judged)

    return verify


def _with_verdict(report: Report, finding: int, fix: int, judged: Report) -> Judged:
    """Every fix stays in its place, so that Apply still makes the edit that the user is reading."""
    findings = list(report.findings)
    fixes = list(findings[finding].fixes)
    (told,) = judged.findings[finding].fixes
    if told.verdict == "not-run" and fixes[fix].verdict != "not-run":
        # Or a fix that has failed would get its Apply button back.
        remark = f"This time there is no verdict: {told.verdict_reason}."
        return Judged(replace(report, notes=judged.notes), remark)
    fixes[fix] = told
    notes = judged.findings[finding].notes
    findings[finding] = replace(findings[finding], fixes=tuple(fixes), notes=notes)
    return Judged(replace(report, findings=tuple(findings), notes=judged.notes), "")
