"""Remembers the checked cells that have failed, until an edit of each has been judged."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from inplace_magic.diagnose.comparison import Baseline, is_an_edit_of
from inplace_magic.report import Report

MAX_CELLS = 20


class _Failure(NamedTuple):
    """One cell's latest run that failed after a backward had reached some parameter."""

    cell_id: str | None
    typed: str
    baseline: Baseline


class FailedCells:
    """A cell is known again by the notebook's id. Where there is none, by most of its lines."""

    def __init__(self) -> None:
        self._failures: deque[_Failure] = deque(maxlen=MAX_CELLS)

    def baseline_for(self, cell_id: str | None, typed: str) -> Baseline | None:
        failure = self._find(cell_id, typed)
        return None if failure is None else failure.baseline

    def after_run(self, cell_id: str | None, typed: str, report: Report, *, judged: bool) -> None:
        """An edit that has lost a gradient is not the last, so the next is compared too."""
        earlier = self._find(cell_id, typed)
        baseline = Baseline.of(report) if report.errors else None
        if earlier and (baseline or (judged and not report.warnings)):
            self._failures.remove(earlier)
        if baseline:
            self._failures.append(_Failure(cell_id, typed, baseline))

    def _find(self, cell_id: str | None, typed: str) -> _Failure | None:
        for failure in reversed(self._failures):
            if cell_id and failure.cell_id:
                if cell_id == failure.cell_id:
                    return failure
            elif is_an_edit_of(failure.typed, typed):
                return failure
        return None
