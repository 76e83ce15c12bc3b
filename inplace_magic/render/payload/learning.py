"""The Learning view: the modules by state, and which losses feed each step."""

from __future__ import annotations

from collections.abc import Iterable

from inplace_magic.quantities import counted
from inplace_magic.render import assets, learning
from inplace_magic.render.payload.findings import Payload, Places
from inplace_magic.report import Box, Report


class LearningView:
    """One piece of HTML, for the explorer and for an output that has no script."""

    def __init__(self, report: Report, places: Places) -> None:
        self._report, self._places = report, places
        self._rows = learning.in_order(report)
        self._row_of = {name: at for at, row in enumerate(self._rows) for name in row.parameters}

    def rows_in(self, boxes: Iterable[Box]) -> list[int]:
        """The positions of the rows whose parameters these boxes use."""
        names = {name for box in boxes for name in box.parameters}
        return sorted({self._row_of[name] for name in names & self._row_of.keys()})

    def html(self, *, live: bool) -> str:
        """Empty if the run has met no parameter. A live one has buttons for the explorer."""
        report = self._report
        if not self._rows:
            return ""
        drawn = self.rows_in(report.graph.boxes) if report.graph else []
        rows = [
            {
                "row": row,
                "words": learning.words_for(row, report),
                "size": f"{counted(len(row.parameters), 'tensor')}, {row.size:,} values",
                "line": self._line(row.source, row.line),
                "is_drawn": position in drawn,
            }
            for position, row in enumerate(self._rows)
        ]
        fed = {index for step in report.flows.steps for index in step.backwards}
        backwards = [self._line(line.source, line.line) for line in report.flows.backwards]
        steps = [
            {
                "line": self._line(step.source, step.line),
                "updates": learning.names_of(step.parameters, report),
                "backwards": [backwards[index] for index in step.backwards],
            }
            for step in report.flows.steps
        ]
        return assets.template("learning.html").render(
            live=live,
            summary=learning.summary(report),
            has_error=any(
                error.traits.raises and not error.true_gradient for error in report.errors
            ),
            rows=rows,
            steps=steps,
            unfed=[line for index, line in enumerate(backwards) if index not in fed],
        )

    def _line(self, source: str | None, line: int | None) -> Payload | None:
        """A line of the user's, as the view cites it."""
        place = self._places.place(source, line)
        if place is None:
            return None
        cited = self._report, source, line
        return {"place": place, "where": learning.where(*cited), "code": learning.code_at(*cited)}
