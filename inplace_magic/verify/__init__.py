"""`--verify`: runs a cell again with a fix, and compares gradients, or who learns from what.

verdicts.py   tries each fix, and says whether it is right
structural.py judges an edit of a training loop by its flows
learning.py   compares the flows of two runs
origins.py    which line as written an edited backward or step was
coverage.py   whether the edited lines ran
rerun.py      one more run of the cell, plain, checked, or with its saved tensors cloned
outcome.py    the values and gradients of a run, and their comparison
patching.py   an edit of another cell or of a file, for one run
snapshot.py   a copy of the state that the cell started from
reachable.py  which variables and objects that copy needs
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from inplace_magic.options import Options
from inplace_magic.report import Report, Source
from inplace_magic.verify.reachable import Unverifiable
from inplace_magic.verify.rerun import Rerunner
from inplace_magic.verify.snapshot import Snapshot
from inplace_magic.verify.verdicts import FixJudge, not_run

__all__ = ["PendingVerification", "offer", "prepare", "verifier_for"]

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

    def finish(self, report: Report) -> Report:
        """The report with verdicts. The user's own objects are not touched."""
        start, self._start = self._start, "the starting state has been used already"
        if not report.findings:
            return report
        try:
            if isinstance(start, str):
                raise Unverifiable(start)
            rerunner = Rerunner(self._shell, self._typed, self._options, start)
            judge = FixJudge(report, rerunner)
            findings = tuple(map(judge.examine, report.findings))
        except (Unverifiable, KeyboardInterrupt) as reason:
            why = str(reason) or "verification was interrupted"
            return replace(report, findings=tuple(not_run(each, why) for each in report.findings))
        notes = [note for note in report.notes if not note.startswith(_NOTE)]
        return replace(report, findings=findings, notes=(*notes, *self._notes(rerunner.runs)))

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
    shell: weakref.ref[Any]
    typed: str
    options: Options


_offers: deque[_Offer] = deque(maxlen=OFFERED_REPORTS)


def prepare(shell: Any, raw_cell: str, options: Options) -> PendingVerification:
    """Call this before the cell runs."""
    return PendingVerification(shell, raw_cell, options, "the state that it started in")


def offer(shell: Any, raw_cell: str, options: Options, report: Report) -> None:
    """Remember which cell made this report, for `verifier_for`. No tensor is kept."""
    _offers.append(_Offer(report.sources, weakref.ref(shell), raw_cell, options))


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
    origin = "the variables as they are now"
    return lambda: PendingVerification(shell, found.typed, found.options, origin).finish(report)
