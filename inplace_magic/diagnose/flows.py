"""The trace's flows, by line and by name, for the report."""

from __future__ import annotations

from collections.abc import Iterable

from inplace_magic.code.source import Document, Place
from inplace_magic.report import BackwardLine, LineFlows, StepLine
from inplace_magic.trace import Flows

SourceLine = tuple[str, int]  # a document's key, and a line in it


def by_line(flows: Flows, documents: dict[str, Document]) -> LineFlows:
    """A line that runs under several callers counts once. Its document joins `documents`."""
    reached: dict[SourceLine, set[int]] = {}
    lines_of_sites: dict[int, SourceLine] = {}
    for backward in flows.backwards:
        if line := _cite(backward.place, documents):
            reached.setdefault(line, set()).update(backward.reaches)
            lines_of_sites[backward.site] = line
    order = list(reached)
    updated: dict[SourceLine, set[int]] = {}
    used: dict[SourceLine, set[int]] = {}
    for step in flows.steps:
        if line := _cite(step.place, documents):
            updated.setdefault(line, set()).update(step.updates)
            known = (site for site in step.uses if site in lines_of_sites)
            used.setdefault(line, set()).update(order.index(lines_of_sites[site]) for site in known)
    return LineFlows(
        tuple(BackwardLine(*line, _names(flows, found)) for line, found in reached.items()),
        tuple(
            StepLine(*line, _names(flows, found), tuple(sorted(used[line])))
            for line, found in updated.items()
        ),
    )


def _cite(place: Place | None, documents: dict[str, Document]) -> SourceLine | None:
    if place is None or place.document is None:
        return None
    documents.setdefault(place.document.key, place.document)
    return place.document.key, place.line


def _names(flows: Flows, parameters: Iterable[int]) -> tuple[str, ...]:
    return tuple(sorted({flows.names.get(each, f"<parameter {each}>") for each in parameters}))
