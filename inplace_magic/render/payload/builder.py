"""Everything that the front end can ask about one report."""

from __future__ import annotations

import base64
import functools
import gzip
import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from inplace_magic.quantities import counted, format_bytes
from inplace_magic.render import assets, learning
from inplace_magic.render.excerpts import needed_lines
from inplace_magic.render.graph.layout import LayoutError, export_dot, lay_out
from inplace_magic.render.graph.memory import shade
from inplace_magic.render.graph.svg import draw
from inplace_magic.render.graph.view import Node, Request, Scope, Viewer
from inplace_magic.render.payload.details import checksum, listed_lines, node_data, search_index
from inplace_magic.render.payload.findings import Payload, Places, editor_link, finding_data
from inplace_magic.render.text import clean_line
from inplace_magic.report import Box, Graph, Report, Source

MOST_FINDINGS = 40

# How much a page draws for its folds, in boxes, beyond as many as the graph has.
FOLD_BUDGET = 1500
_LINKS_PER_BOX = 12  # an edge costs Graphviz as much as a box for each so many that it passes
_BATCH = 40
_SCOPES: tuple[Scope, ...] = ("path", "all")


class PayloadBuilder:
    """Makes the summary, the scenes, the listings and the search index of one report."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.places = Places(report.sources)
        # Warnings come last, so that a finding has the same index here as in the report.
        self.findings = (report.findings + report.warnings)[:MOST_FINDINGS]
        self._rows = learning.in_order(report)
        self._row_of = {name: at for at, row in enumerate(self._rows) for name in row.parameters}
        graph = report.graph or Graph(())
        self.has_graph = bool(graph.boxes)
        # A report can have lost its graph, and kept its findings' ids of boxes.
        self.viewer = Viewer(graph, self.findings if self.has_graph else ())

    def summary(self) -> Payload:
        """All that is shown outside the picture and the source pane."""
        report = self.report
        why = _freed(self.viewer) or " Shared storage counts once, and parameters not at all."
        if any(finding.traits.culprit == "cut" for finding in self.findings):
            why += " What the ops around a missing gradient saved was not recorded."
        return {
            "headline": self.headline(),
            "boxes": len(self.viewer.outline.boxes),
            "memory": f"{format_bytes(self.viewer.memory.total)} kept for backward.{why}",
            "findings": [finding_data(finding, self.places) for finding in self.findings],
            "sources": [_source_name(source) for source in report.sources.values()],
            "notes": _notes(report),
            "learning": {
                "html": self.learning_view(live=True),
                "open": not report.findings,  # else the picture of the fault comes first
            },
        }

    def headline(self) -> str:
        """For a report without findings."""
        if not self.has_graph:
            clean = clean_line(self.report)
            return f"{clean[0].upper()}{clean[1:]}. To draw a graph, call `explore(loss)`."
        boxes, kept = self.viewer.outline.boxes, format_bytes(self.viewer.memory.total)
        ops = counted(sum(box.kind == "op" for box in boxes), "op")
        return f"A graph of {ops}, keeping {kept} for backward.{_freed(self.viewer)}"

    def learning_view(self, *, live: bool) -> str:
        """As HTML, or empty if the run has met no parameter. A live one has buttons."""
        report = self.report
        if not report.learning:
            return ""
        fed = {index for step in report.flows.steps for index in step.backwards}
        raised = (error for error in report.errors if error.traits.raises)
        return assets.template("learning.html").render(
            live=live,
            report=report,
            has_error=any(not error.true_gradient for error in raised),
            rows=self._rows,
            drawn=self._rows_in(self.viewer.outline.boxes),
            unfed=[line for index, line in enumerate(report.flows.backwards) if index not in fed],
            learning=learning,
            place=self.places.place,
            counted=counted,
        )

    def scenes(self, requests: Sequence[Request]) -> list[Payload]:
        """The picture for each request, or the reason why there is none."""
        if not self.has_graph:
            problem = None if self.report.learning else "No graph was recorded."
            return [_scene(request, problem=problem) for request in requests]
        views = [self.viewer.view(request) for request in requests]
        try:
            layouts = lay_out(views)
        except LayoutError as error:
            return [_scene(request, problem=str(error)) for request in requests]
        outline = self.viewer.outline

        def data_of(node: Node) -> Payload:
            rows = self._rows_in(outline.boxes[slice(*node.span)])
            return {**node_data(node, outline, self.places), "rows": rows}

        return [
            _scene(
                request,
                svg=draw(view, layout),
                dot=export_dot(view),
                nodes=[data_of(node) for node in view.nodes],
            )
            for request, view, layout in zip(requests, views, layouts, strict=True)
        ]

    def listing(self, index: int, *, whole: bool = False) -> Payload:
        """A whole one must not be stored."""
        key = self.places.keys[index]
        source = self.report.sources[key]
        sizes = self.viewer.memory.by_line[key]
        largest = max(sizes.values(), default=0)
        return {
            "lines": listed_lines(source, None if whole else self._needed_lines[key]),
            "checksum": checksum(source.text) if source.path is None else None,
            "memory": {
                str(n): [format_bytes(size), shade(size, largest)] for n, size in sizes.items()
            },
        }

    def reruns(self, by_source: Mapping[str, Sequence[Source]]) -> Payload:
        """The cells to run again once a source is edited, by that source's index."""
        return {
            str(self.places.index[key]): [_source_name(cell) for cell in cells]
            for key, cells in by_source.items()
        }

    def index(self) -> list[Payload]:
        return search_index(self.viewer, self.places)

    def _rows_in(self, boxes: Iterable[Box]) -> list[int]:
        """The positions of the Learning view's rows whose parameters these boxes use."""
        names = {name for box in boxes for name in box.parameters}
        return sorted({self._row_of[name] for name in names & self._row_of.keys()})

    @functools.cached_property
    def _needed_lines(self) -> dict[str | None, set[int]]:
        return needed_lines(self.report)


def pack(data: object) -> str:
    """JSON, gzipped and in base64. Graphs repeat themselves, and shrink to a small part."""
    return base64.b64encode(gzip.compress(json.dumps(data).encode(), 4, mtime=0)).decode()


def _freed(viewer: Viewer) -> str:
    """Why the graph keeps less than its reader expects, if so."""
    if not viewer.memory.freed_ops:
        return ""
    return (
        f" A backward has already freed what {counted(viewer.memory.freed_ops, 'op')} saved. "
        "To count that, call `explore(loss)` before the backward."
    )


def _scene(request: Request, **parts: object) -> Payload:
    asked = {"finding": request.finding, "scope": request.scope, "opened": request.opened}
    return {**asked, "svg": "", "dot": "", "nodes": [], "problem": None, **parts}


def _source_name(source: Source) -> Payload:
    return {
        "label": source.label,
        "cell": source.path is None,
        "cellId": source.cell_id,
        "library": source.library,
        "editorLink": editor_link(source),
    }


def _notes(report: Report) -> list[str]:
    notes = [*report.notes, *(f"Accepted: {finding.message}" for finding in report.accepted)]
    count = len(report.findings + report.warnings)
    if count > MOST_FINDINGS:
        notes.append(
            f"These are the first {MOST_FINDINGS} of {count:,} findings. The JSON has them all."
        )
    if report.graph and report.graph.truncated:
        notes.append("The graph was too large to record whole, so a part of it is missing.")
    return notes


def page_scenes(payloads: PayloadBuilder) -> list[Payload]:
    """Each finding's first views, then a view for each fold, outermost first, up to the limit.

    Views for every combination of open folds would be too many, so a fold's view has only that
    fold open, with those that hold it.
    """
    findings = range(len(payloads.findings) or 1)
    scopes = _SCOPES if payloads.findings else _SCOPES[:1]
    made = payloads.scenes([Request(finding, scope) for scope in scopes for finding in findings])
    seen: set[Request] = set()
    queue = deque(request for scene in made for request in _folds(scene, seen))
    budget = FOLD_BUDGET + len(payloads.viewer.outline.boxes)
    while queue and budget > 0:
        batch: list[Request] = []
        while queue and budget > 0 and len(batch) < _BATCH:
            batch.append(queue.popleft())
            view = payloads.viewer.view(batch[-1])
            links = sum(head - tail for tail, head in view.edges)
            budget -= len(view.nodes) + links // _LINKS_PER_BOX
        for scene in payloads.scenes(batch):
            if scene["problem"]:
                return made
            queue += _folds(scene, seen)
            made.append(scene)
    return made


def _folds(scene: Payload, seen: set[Request]) -> Iterator[Request]:
    for span in (node["span"] for node in scene["nodes"] if node["folded"]):
        key = Request(scene["finding"], scene["scope"], (span,))
        if key not in seen:
            seen.add(key)
            yield replace(key, opened=(*scene["opened"], span))
