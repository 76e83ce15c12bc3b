"""One picture's boxes, folds and edges, with their text and size but no place yet."""

from __future__ import annotations

import functools
import unicodedata
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from inplace_magic.quantities import counted
from inplace_magic.render.graph import captions
from inplace_magic.render.graph.captions import SourceLine
from inplace_magic.render.graph.folding import (
    MOST_BOXES,
    Arrow,
    Folding,
    Highlight,
    arrows,
    marks_by_position,
    neighbours,
    path_to_damage,
    story,
)
from inplace_magic.render.graph.memory import Memory
from inplace_magic.render.graph.outline import Outline, Span
from inplace_magic.report import Box, Finding, Graph

Scope = Literal["path", "all"]

FIRST_VIEW = 30
ROW_GAP = 18  # pixels
_ALL_VIEW = 60
_AT_A_GLANCE = 14  # a chain of more boxes than this is not legible without panning
_LEGIBLE_HEIGHT = 660  # pixels, which with an arrow's text fit the stage at a legible zoom
_CONTEXT = 3  # edges from the fault, within which boxes are shown while they fit at a glance
_LONGEST_TEXT = 42
_LONGEST_TITLE = 24  # of a box. One wide box pushes the others out of the first view


@dataclass(frozen=True, slots=True)
class Request:
    """Which view is wanted: of which finding, how much of the graph, and what is open."""

    finding: int = 0
    scope: Scope = "path"
    opened: tuple[Span, ...] = ()  # folds to open and boxes to show, earliest first
    budget: int = FIRST_VIEW
    is_static: bool = False  # an image, whose folds do not open


@dataclass(frozen=True, slots=True)
class Contents:
    """What a span holds. It takes a pass over the boxes, so it is worked out once."""

    count: int
    kept_bytes: int
    inputs: frozenset[int]
    lines: frozenset[SourceLine]


@dataclass(frozen=True, slots=True)
class Node:
    """One box or one fold, as it is drawn."""

    span: Span
    box: Box | None  # None for a fold
    title: str
    aside: str  # in light type beside the title
    rows: tuple[tuple[str, str], ...]  # under the title: a CSS class, and the text
    classes: tuple[str, ...]
    marks: tuple[Highlight, ...]
    contents: Contents

    @property
    def size(self) -> tuple[float, float]:
        """Generous for any sans-serif font, since the browser's is not known here."""
        widths = [_columns(self.title) * 7.6 + _columns(self.aside) * 6.4]
        widths += [
            _columns(text) * (5.7 if style == "detail" else 6.1) for style, text in self.rows
        ]
        return max(104.0, max(widths) + 22), 27.0 + 14 * len(self.rows)


@dataclass(frozen=True, slots=True)
class View:
    """All that one picture shows."""

    nodes: tuple[Node, ...]
    edges: tuple[tuple[int, int], ...]  # indices into `nodes`
    arrows: tuple[Arrow, ...]


class Viewer:
    """Makes the views of one graph."""

    def __init__(self, graph: Graph, findings: Sequence[Finding]) -> None:
        self.findings = findings
        self.outline = outline = Outline(graph.boxes)
        self.memory = Memory(outline.boxes)
        self.foldings: dict[Scope, Folding] = {
            "all": Folding(outline, range(len(outline.boxes))),
            "path": Folding(outline, path_to_damage(findings, outline)),
        }
        self._contents = functools.cache(self._read)

    def view(self, request: Request) -> View:
        folding = self.foldings[request.scope]
        marks = marks_by_position(self.findings, request.finding, self.outline)
        spans = folding.spans(folding.opened(self._first_cuts(request, marks), request.opened))
        nodes = tuple(self._node(request, span, marks) for span in spans)
        alone = {node.box.id: index for index, node in enumerate(nodes) if node.box}
        shown_first = [*self.findings[request.finding :], *self.findings[: request.finding]]
        drawn = (arrow for finding in shown_first for arrow in arrows(finding, alone))
        return View(nodes, _edges(nodes), tuple(dict.fromkeys(drawn)))

    def _first_cuts(self, request: Request, marks: Mapping[int, list[Highlight]]) -> set[int]:
        folding = self.foldings[request.scope]
        if not self.findings:
            return folding.overview(set(), request.budget)
        if request.scope == "path":
            return self._cuts_around_the_fault(request, marks)
        if len(folding.members) <= MOST_BOXES:
            return folding.unfolded()
        return folding.overview(self._cuts_around_the_fault(request, marks), _ALL_VIEW)

    def _cuts_around_the_fault(
        self, request: Request, marks: Mapping[int, list[Highlight]]
    ) -> set[int]:
        """The finding's steps, and as much around them as can be read without panning."""
        folding, outline = self.foldings[request.scope], self.outline
        stories = [story(finding, outline) for finding in self.findings]
        own = stories[request.finding]
        steps = folding.around(own[:3], lambda spans: len(spans) <= _ALL_VIEW)
        node_at = functools.cache(lambda span: self._node(request, span, marks))

        def height(spans: Sequence[Span]) -> float:
            if len(folding.members) > MOST_BOXES:  # each try would take a pass over all the boxes
                return 0
            return _height(list(map(node_at, spans)))

        tallest = max(_LEGIBLE_HEIGHT, height(folding.spans(steps)))

        def fits(spans: Sequence[Span]) -> bool:
            return len(spans) <= request.budget and height(spans) <= tallest

        if len(folding.members) <= request.budget and fits(folding.spans(folding.unfolded())):
            return folding.unfolded()
        if not own:
            return folding.overview(set(), request.budget)
        loss = neighbours(outline, own[2:3], 1)
        others = [at for other in stories for at in other[:2]]
        wanted = [*own[3:], *loss, *neighbours(outline, own[:2], 1), *others]
        cuts = folding.around(wanted, fits, steps)
        farther = neighbours(outline, own[:2], _CONTEXT)
        return folding.around(farther, lambda x: len(x) <= _AT_A_GLANCE and fits(x), cuts)

    def _node(self, request: Request, span: Span, marks: Mapping[int, list[Highlight]]) -> Node:
        contents = self._contents(self.foldings[request.scope], span)
        if contents.count == 1:
            return _box_node(span, self.outline, marks.get(span[0], []), contents)
        hidden = [mark for at, some in marks.items() if span[0] <= at < span[1] for mark in some]
        return _fold_node(span, self.outline, hidden, contents, opens=not request.is_static)

    def _read(self, folding: Folding, span: Span) -> Contents:
        outline, (start, end), members = self.outline, span, folding.inside(span)
        inputs = {i for at in members for i in outline.inputs[at] if not start <= i < end}
        stacks = {captions.stack_of(outline.boxes[at]) for at in members}
        return Contents(
            count=len(members),
            kept_bytes=sum(self.memory.by_box[at] for at in members),
            inputs=frozenset(at for at in inputs if at in folding),
            lines=frozenset(line for stack in stacks for line in stack),
        )


def _box_node(span: Span, outline: Outline, marks: Sequence[Highlight], contents: Contents) -> Node:
    box = outline.boxes[span[0]]
    rows = [("detail", captions.parameter_names(box, outline))]
    if any(mark.role != "cut-off" for mark in marks):
        rows.append(("detail", captions.whereabouts(box)))
    rows += [(mark.role, mark.text) for mark in marks]
    classes = [mark.role for mark in marks]
    if box.kind in ("input", "backward"):
        classes.append(box.kind)
    if marks and all(mark.latent for mark in marks):
        classes.append("latent")
    shape = captions.shape(box.tensor)
    if any(mark.is_cut for mark in marks):  # it is of what went in, and would read as the result's
        shape = ""
    return Node(
        span,
        box,
        _fit(captions.box_title(box, _LONGEST_TITLE)),
        _fit(shape),
        tuple((style, _fit(text)) for style, text in rows if text),
        tuple(classes),
        tuple(marks),
        contents,
    )


def _fold_node(
    span: Span, outline: Outline, hidden: Sequence[Highlight], contents: Contents, *, opens: bool
) -> Node:
    title, home = captions.fold_title(outline, span), captions.fold_home(outline, span)
    hint = f"in {home}" if home else ""
    if opens:
        hint = f"{hint} · double-click" if home else "double-click to open"
    rows = [("detail", hint)] if hint else []
    classes, sign = ["folded"], "✕"
    if hidden and all(mark.latent for mark in hidden):
        classes.append("latent")
        sign = "▲"
    if spoiled := sum(mark.role == "saved" for mark in hidden):
        rows.append(("saved", f"{sign} {spoiled:,} damaged inside"))
    if writes := sum(mark.role == "write" for mark in hidden):
        rows.append(("write", f"✎ {counted(writes, 'write')} inside"))
    if sum(mark.role == "cut-off" for mark in hidden) == contents.count:
        classes.append("cut-off")
        rows.append(("cut-off", "✕ cut off"))
    aside = counted(contents.count, "op")
    return Node(span, None, _fit(f"⊞ {title}"), aside, tuple(rows), tuple(classes), (), contents)


def _edges(nodes: Sequence[Node]) -> tuple[tuple[int, int], ...]:
    starts = [node.span[0] for node in nodes]
    edges = set()
    for head, node in enumerate(nodes):
        for source in node.contents.inputs:
            edges.add((bisect_right(starts, source) - 1, head))
    return tuple(sorted(edges))


def _height(nodes: Sequence[Node]) -> float:
    """About what Graphviz will make of these: each box in the row below its lowest input."""
    rows = [0] * len(nodes)
    for tail, head in _edges(nodes):
        rows[head] = max(rows[head], rows[tail] + 1)
    heights: dict[int, float] = {}
    for node, row in zip(nodes, rows, strict=True):
        heights[row] = max(heights.get(row, 0), node.size[1])
    return sum(heights.values()) + ROW_GAP * (len(heights) - 1)


def _fit(text: str) -> str:
    """Short enough for a box, and free of the control characters that XML forbids."""
    if len(text) > _LONGEST_TEXT:
        text = text[: _LONGEST_TEXT - 1] + "…"
    return "".join(letter if letter.isprintable() else " " for letter in text)


@functools.lru_cache(maxsize=1024)
def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
