"""Judges the user's own fix: compares who learns in a run with the run that failed."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from inplace_magic.diagnose import wording
from inplace_magic.kinds.no_gradient import LOST_GRADIENT
from inplace_magic.quantities import in_backticks
from inplace_magic.render import learning
from inplace_magic.report import Finding, Report
from inplace_magic.source.lookup import split_lines

SHARED_LINES = 0.5  # of the shorter of two texts, for one to count as an edit of the other
MOST_QUOTED = 3  # lines that an edit has taken out
_UNNAMED = "<"  # `<parameter 3>` means nothing in another run

MAX_CELLS = 20


@dataclass(frozen=True)
class Baseline:
    """What is kept of a report to compare a later run with."""

    parameters: frozenset[str]  # that any backward reached
    backwards: tuple[tuple[str, frozenset[str]], ...]  # each line's code, and what it was to train
    texts: tuple[set[str], ...]  # the telling lines of the user's own cells and files

    @classmethod
    def of(cls, report: Report) -> Baseline | None:
        """None if no backward reached a parameter that has a name."""
        reached = _reached(report)
        backwards = tuple(
            (learning.code_at(report, line.source, line.line), _trained_by(report, index))
            for index, line in enumerate(report.flows.backwards)
        )
        return cls(reached, backwards, _own_texts(report)) if reached else None

    def is_of_the_model(self, report: Report) -> bool:
        """Whether any of its parameters has a part in this run."""
        if self.parameters & _reached(report):
            return True
        found = report.warnings + report.accepted
        return any(label.role == "cut" for finding in found for label in finding.labels)

    def is_of_the_program(self, report: Report) -> bool:
        """The files may have been edited, renamed or copied, so their lines are compared."""
        return bool(self.lines_behind(report))

    def lines_behind(self, report: Report) -> set[str]:
        """The lines of those of its texts of which this run has an edit."""
        pairs = itertools.product(self.texts, _own_texts(report))
        return set().union(*(old for old, new in pairs if _is_an_edit_of(old, new)))


def _is_an_edit_of(first: set[str], second: set[str]) -> bool:
    shared = len(first & second)
    return shared > 0 and shared >= SHARED_LINES * min(len(first), len(second))


def compared(report: Report, baseline: Baseline, not_found: Collection[str]) -> Report:
    """For a run that came to its end. Capture has made a warning of each lost parameter."""
    reached = _reached(report)
    learners = {name for row in report.learning if row.state == "learns" for name in row.parameters}
    notes = list(_changed_losses(report, baseline, learners))
    idle = baseline.parameters - learners - set(not_found)
    if idle and not any(map(_is_lost, report.warnings)):
        who = wording.among(idle, baseline.parameters)
        notes.append(f"The run that failed reached {who}, and nothing trains that in this run.")
    if unknown := set(not_found) - reached:
        who = wording.among(unknown, baseline.parameters)
        notes.append(f"The run that failed reached {who}, which this run has under no such name.")
    if notes or report.warnings or not baseline.parameters <= learners:
        warnings = tuple(_with_the_edit(warning, report, baseline) for warning in report.warnings)
        return replace(report, warnings=warnings, notes=(*report.notes, *notes))
    if reached == baseline.parameters:
        return replace(report, comparison="the same parameters get gradients as before")
    return replace(report, comparison="every parameter that got a gradient before still gets one")


def not_compared(report: Report) -> Report:
    """For a run that was cut short, or is of another program: a later backward may be missing."""
    warnings = tuple(warning for warning in report.warnings if not _is_lost(warning))
    accepted = tuple(each for each in report.accepted if not _is_lost(each))
    graph = report.graph if report.findings or warnings or accepted else None
    return replace(report, warnings=warnings, accepted=accepted, graph=graph)


def _changed_losses(report: Report, baseline: Baseline, learners: set[str]) -> Iterator[str]:
    """A backward is known again by its code, or else by its place among the backwards."""
    now = report.flows.backwards
    codes = [learning.code_at(report, backward.source, backward.line) for backward in now]
    for position, (code, before) in enumerate(baseline.backwards):
        same = [at for at, other in enumerate(codes) if other == code]
        if len(same) != 1 and len(now) == len(baseline.backwards):
            same = [position]
        if len(same) == 1 and (gone := (before & learners) - _named(now[same[0]].parameters)):
            where = learning.where(report, now[same[0]].source, now[same[0]].line)
            who = wording.among(gone, baseline.parameters)
            yield f"The backward at {where} no longer reaches {who}, which another loss trains."


def _with_the_edit(warning: Finding, report: Report, baseline: Baseline) -> Finding:
    """Where the line that used a parameter is gone, no line of this run can be blamed."""
    if not _is_lost(warning) or any(label.role == "cut" for label in warning.labels):
        return warning
    gone = baseline.lines_behind(report).difference(*_own_texts(report))
    if not 0 < len(gone) <= MOST_QUOTED:
        return warning
    note = f"The run that failed had {in_backticks(sorted(gone))}."
    return replace(warning, notes=(*warning.notes, note))


def _is_lost(finding: Finding) -> bool:
    return any(cause.name == LOST_GRADIENT.name for cause in finding.causes)


def _named(parameters: Iterable[str]) -> frozenset[str]:
    return frozenset(name for name in parameters if not name.startswith(_UNNAMED))


def _reached(report: Report) -> frozenset[str]:
    return _named(name for backward in report.flows.backwards for name in backward.parameters)


def _trained_by(report: Report, index: int) -> frozenset[str]:
    """A backward that has fed a step was for that step's parameters, whatever else it reached."""
    reached = _named(report.flows.backwards[index].parameters)
    steps = [step for step in report.flows.steps if index in step.backwards]
    return reached & {name for step in steps for name in step.parameters} if steps else reached


def _own_texts(report: Report) -> tuple[set[str], ...]:
    return tuple(_telling_lines(each.text) for each in report.sources.values() if not each.library)


def _telling_lines(text: str) -> set[str]:
    """Any two programs share their imports."""
    lines = {line.strip() for line in split_lines(text)}
    return {line for line in lines if line and not line.startswith(("import ", "from ", "#", "%"))}


class FailedCells:
    """A cell is known again by the notebook's id, or else by its lines: people fix a copy."""

    def __init__(self) -> None:
        # Of each cell's latest run that failed after a backward, by its id and its text.
        self._baselines: dict[tuple[str | None, str], Baseline] = {}

    def baseline_for(self, cell_id: str | None, typed: str) -> Baseline | None:
        earlier = self._find(cell_id, typed)
        return None if earlier is None else self._baselines[earlier]

    def after_run(self, cell_id: str | None, typed: str, report: Report, *, judged: bool) -> None:
        """An edit that has lost a gradient is not the last, so the next is compared too."""
        earlier = self._find(cell_id, typed)
        baseline = Baseline.of(report) if report.errors else None
        if earlier and (baseline or (judged and not report.warnings)):
            del self._baselines[earlier]
        if baseline:
            self._baselines[cell_id, typed] = baseline
        if len(self._baselines) > MAX_CELLS:
            del self._baselines[next(iter(self._baselines))]

    def _find(self, cell_id: str | None, typed: str) -> tuple[str | None, str] | None:
        for other_id, text in self._baselines:
            if cell_id and cell_id == other_id:
                return other_id, text
        for other_id, text in reversed(self._baselines):
            old, new = _telling_lines(text), _telling_lines(typed)
            is_another_cell = cell_id and other_id
            if is_another_cell and len(old - new) > MOST_QUOTED:
                continue
            if _is_an_edit_of(old, new):
                return other_id, text
        return None
