"""The trace's flows by line, by name and by module, for the report."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from inplace_magic.quantities import counted, listed
from inplace_magic.report import BackwardLine, LineFlows, StepLine
from inplace_magic.source.lookup import Document, Place
from inplace_magic.trace import Flows

SourceLine = tuple[str, int]  # a document's key, and a line in it

MAX_MODULES = 3
_NAME_PART = re.compile(r"\[[^\]]*\]|[^.\[]+")


def by_line(flows: Flows, documents: dict[str, Document]) -> LineFlows:
    """A line that runs under several callers counts once. Its document joins `documents`."""
    reached: dict[SourceLine, set[int]] = {}
    lines_of_sites: dict[int, SourceLine] = {}
    for backward in flows.backwards:
        if line := cite(backward.place, documents):
            reached.setdefault(line, set()).update(backward.reaches)
            lines_of_sites[backward.site] = line
    order = list(reached)
    updated: dict[SourceLine, set[int]] = {}
    used: dict[SourceLine, set[int]] = {}
    for step in flows.steps:
        if line := cite(step.place, documents):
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


def modules_of(names: Collection[str], others: Iterable[str]) -> list[str]:
    """The paths of these parameters. A module stands for them if none of the others is in it."""
    partial = {path for name in others for path in _paths(name)}
    wholes = set()
    for name in names:
        wholes.add(next((path for path in _paths(name) if path not in partial), name))
    return sorted(wholes)


def by_module(flows: Flows, parameters: Collection[int]) -> str:
    """These parameters in a few words."""
    names = {flows.names[each] for each in parameters if each in flows.names}
    unnamed = sum(each not in flows.names for each in parameters)
    return in_words(modules_of(names, set(flows.names.values()) - names), unnamed)


def in_words(paths: Iterable[str], unnamed: int = 0) -> str:
    words = [f"`{path}`" for path in paths]
    if len(words) > MAX_MODULES + 1:
        words[MAX_MODULES:] = [f"{len(words) - MAX_MODULES} more"]
    if unnamed:
        words.append(counted(unnamed, "unnamed tensor"))
    return listed(words)


def _paths(name: str) -> list[str]:
    """`net`, `net.0` and `net.0.bias`, for the last of these."""
    return [name[: part.end()] for part in _NAME_PART.finditer(name)]


def cite(place: Place | None, documents: dict[str, Document]) -> SourceLine | None:
    if place is None or place.document is None:
        return None
    documents.setdefault(place.document.key, place.document)
    return place.document.key, place.line


def _names(flows: Flows, parameters: Iterable[int]) -> tuple[str, ...]:
    return tuple(sorted({flows.names.get(each, f"<parameter {each}>") for each in parameters}))
