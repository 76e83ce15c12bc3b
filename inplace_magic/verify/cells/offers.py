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

    def finish(self, report: Report, unproven: UnprovenFixes) -> Report:
        """The report with verdicts. The user's own objects are not touched."""
        start, self._start = self._start, "the starting state has been used already"
        if not report.findings:
            return report
        if isinstance(start, str):
            return not_run(report, start)
        try:
            with tempfile.TemporaryDirectory(prefix="autograd-check-") as folder:
                rerunner = CellRerunner(
                    self._shell, self._typed, self._options, start, report.backwards, Path(folder)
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
    unproven: UnprovenFixes
    shell: weakref.ref[Any]
    typed: str
    options: Options


_offers: deque[_Offer] = deque(maxlen=OFFERED_REPORTS)


def prepare(shell: Any, raw_cell: str, options: Options) -> PendingVerification:
    """Call this before the cell runs."""
    return PendingVerification(shell, raw_cell, options, "the state that it started in")


def offer(
    shell: Any, raw_cell: str, options: Options, report: Report, watcher: VerifiableWatcher
) -> None:
    """Remember which cell made this report, for `verifier_for`. No tensor is kept."""
    findings, unproven = watcher.report.findings, watcher.unproven
    _offers.append(
        _Offer(report.sources, findings, unproven, weakref.ref(shell), raw_cell, options)
    )


def verifier_for(report: Report) -> Callable[[], Report] | None:
    """A function that gives this report verdicts. None unless a cell of a live shell made it.

    It starts from the variables as they are when it is called, as running the repaired cell
    would. So a check that is never verified pays for no copy.
    """
    found = next((each for each in _offers if each.sources is report.sources), None)
    if found is None:
        return None
    shell = found.shell()
    if shell is None:
        return None

    def verify() -> Report:
        origin = "the variables as they are now"
        pending = PendingVerification(shell, found.typed, found.options, origin)
        judged = pending.finish(replace(report, findings=found.findings), found.unproven)
        if judged.sources is not report.sources:  # a newly proven edit has brought its file
            _offers.append(found._replace(sources=judged.sources))
        return judged

    return verify
