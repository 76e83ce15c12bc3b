"""A view and its layout, as SVG."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.quantities import format_bytes
from inplace_magic.render import assets
from inplace_magic.render.graph.layout import Layout, Point
from inplace_magic.render.graph.memory import shade
from inplace_magic.render.graph.view import View

_MARGIN = 22

LABEL_WIDTH = 76.0
_LABEL_HEIGHT = 12.0
_BULGE = 26.0
_CLEARANCE = 9.0  # half of the gap that Graphviz leaves between rows, and between neighbours
_MOST_LANES = 6

_STRIDE = 8  # pixels between the samples of a curve, to see what it crosses


def draw(view: View, layout: Layout, *, standalone: bool = False) -> str:
    """A standalone picture carries its own styles. Any other takes those of its page."""
    boxes = [Rectangle(*layout.centres[i], *node.size) for i, node in enumerate(view.nodes)]
    arrows = [(x, overwrite_curve(boxes[x.write], boxes[x.saved], boxes)) for x in view.arrows]
    labels = [curve.label for _, curve in arrows]
    left = min([0, *(x - LABEL_WIDTH / 2 for x, _ in labels)]) - _MARGIN
    right = max([layout.width, *(x + LABEL_WIDTH / 2 for x, _ in labels)]) + _MARGIN
    bottom = max([layout.height, *(y for _, y in labels)]) + _MARGIN
    edges = [
        (Curve(layout.splines[tail, head]), "cut-off" in view.nodes[tail].classes)
        for tail, head in view.edges
        if (tail, head) in layout.splines
    ]
    sizes = [node.contents.kept_bytes for node in view.nodes]
    return assets.template("graph.svg").render(
        frame=[round(length) for length in (left, -_MARGIN, right - left, bottom + _MARGIN)],
        nodes=zip(view.nodes, boxes, [shade(size, max(sizes)) for size in sizes], strict=True),
        edges=edges,
        arrows=arrows,
        style=assets.picture_style() + assets.dark_picture_style() if standalone else None,
        format_bytes=format_bytes,
    )


def width_of(svg: str) -> int:
    """In pixels, of a picture from `draw`."""
    return int(re.findall(r' width="(\d+)"', svg)[0])


def overwrite_curve(write: Rectangle, saved: Rectangle, boxes: Sequence[Rectangle]) -> Curve:
    """The shortest plain way that touches no box, or else a way through the gaps between them."""
    top, bottom = sorted((write.y, saved.y))
    between = [box for box in boxes if top - 1 <= box.y <= bottom + 1]
    ways = [_arch(write, saved)]
    if bottom - top > 1:
        ways = [
            _round_the_side(write, saved, beside, direction)
            for beside in ([write, saved], between)
            for direction in (-1, 1)
        ]
        ways += _elbows(write, saved)
    near = [box for box in boxes if top - 4 * _BULGE <= box.y <= bottom + 4 * _BULGE]
    clear = [way for way in ways if not _boxes_hit(way, near)]
    if clear:
        return min(clear, key=_length)
    ways += _through_the_gaps(write, saved, between)
    return min(ways, key=lambda way: (_boxes_hit(way, near), _length(way)))


def _boxes_hit(way: Curve, boxes: Sequence[Rectangle]) -> int:
    points = list(way.samples())
    label = Rectangle(*way.label, LABEL_WIDTH - 8, _LABEL_HEIGHT)
    hit = 0
    for box in boxes:
        hit += box.meets(label) or any(map(box.holds, points))
    return hit


def _length(way: Curve) -> int:
    """Rounded, so that the left, where the step numbers are, wins a near tie."""
    return round(sum(itertools.starmap(math.dist, itertools.pairwise(way.samples()))) / 20)


def _round_the_side(
    write: Rectangle, saved: Rectangle, beside: Sequence[Rectangle], direction: int
) -> Curve:
    apex = direction * (max(direction * box.side(direction) for box in beside) + _BULGE)
    middle = (write.y + saved.y) / 2
    out = [(write.side(direction), write.y), (apex, write.y), (apex, write.y), (apex, middle)]
    back = [(apex, saved.y), (apex, saved.y), (saved.side(direction), saved.y)]
    return Curve(out + back, (apex + direction * (LABEL_WIDTH / 2 + 2), middle))


def _elbows(write: Rectangle, saved: Rectangle) -> list[Curve]:
    """Out of the write's top or bottom and into the side, for a write in another column."""
    direction = 1 if write.x > saved.x else -1
    x, end = write.x + direction * write.width / 5, (saved.side(direction), saved.y)
    if direction * (x - end[0]) < _BULGE:
        return []
    start = (x, write.y + math.copysign(write.height / 2, saved.y - write.y))
    label = (x + direction * (LABEL_WIDTH / 2 - 2), (start[1] + saved.y) / 2 - 4)
    return [Curve([start, (x, saved.y), (x, saved.y), end], label)]


def _arch(write: Rectangle, saved: Rectangle) -> Curve:
    start, end = ((box.x, box.y + box.height / 2) for box in (write, saved))
    low = max(start[1], end[1]) + _BULGE
    return Curve([start, (start[0], low), (end[0], low), end], ((start[0] + end[0]) / 2, low + 4))


def _through_the_gaps(
    write: Rectangle, saved: Rectangle, between: Sequence[Rectangle]
) -> Iterator[Curve]:
    """Along the gap beside the write's row, a free lane, and the gap beside the other's row.

    No box lies between two rows, and the outermost lanes are always free, with room for the label.
    """
    downward = 1 if saved.y >= write.y else -1
    start, first_gap = _way_out(write, downward, between)
    end, last_gap = _way_out(saved, -downward if abs(saved.y - write.y) > 1 else 1, between)
    inner = [box for box in between if min(first_gap, last_gap) < box.y < max(first_gap, last_gap)]
    lanes = {box.side(side) + side * _CLEARANCE for box in inner for side in (-1, 1)}
    lanes = {lane for lane in lanes if not any(box.holds((lane, box.y)) for box in inner)}
    nearest = sorted(lanes, key=lambda x: (abs(x - start[0]) + abs(x - end[0]), x))[:_MOST_LANES]
    left = min(box.side(-1) for box in between) - _CLEARANCE
    right = max(box.side(1) for box in between) + _CLEARANCE
    for x in (start[0], end[0], *nearest, left, right):
        corners = [(start[0], first_gap), (x, first_gap), (x, last_gap), (end[0], last_gap)]
        points = _rounded([start, *corners, end])
        labels = [
            (x + side * (LABEL_WIDTH / 2 + 2), (first_gap + last_gap) / 2) for side in (-1, 1)
        ]
        labels += [((start[0] + x) / 2, first_gap), ((end[0] + x) / 2, last_gap)]
        yield from (Curve(points, label) for label in labels)


def _way_out(box: Rectangle, downward: int, boxes: Sequence[Rectangle]) -> tuple[Point, float]:
    """Where the arrow meets the box, clear of its edges and its number, and the gap beyond that."""
    row_height = max(each.height for each in boxes if abs(each.y - box.y) <= 1)
    port = (box.x + box.width / 4, box.y + downward * box.height / 2)
    return port, box.y + downward * (row_height / 2 + _CLEARANCE)


def _rounded(corners: Sequence[Point]) -> list[Point]:
    """A spline of straight pieces with round corners."""
    path = [complex(*corners[0])]
    for corner in itertools.starmap(complex, corners):
        if abs(corner - path[-1]) > 1:
            path.append(corner)
    points = [path[0]]
    for before, corner, after in zip(path, path[1:], path[2:], strict=False):
        radius = min(_CLEARANCE, abs(before - corner) / 2, abs(after - corner) / 2)
        enter, leave = (corner + radius * (x - corner) / abs(x - corner) for x in (before, after))
        points += [points[-1], enter, enter, corner, corner, leave]
    points += [points[-1], path[-1], path[-1]]
    return [(point.real, point.imag) for point in points]


@dataclass(frozen=True, slots=True)
class Rectangle:
    """Where a box is in the picture."""

    x: float  # of the centre
    y: float
    width: float
    height: float

    def side(self, direction: int) -> float:
        return self.x + direction * self.width / 2

    def holds(self, point: Point) -> bool:
        x, y = point
        return abs(x - self.x) < self.width / 2 - 1 and abs(y - self.y) < self.height / 2 - 1

    def meets(self, other: Rectangle) -> bool:
        across = abs(other.x - self.x) < (self.width + other.width) / 2
        return across and abs(other.y - self.y) < (self.height + other.height) / 2


@dataclass(frozen=True, slots=True)
class Curve:
    """An edge or an arrow in the picture."""

    points: Sequence[Point]  # a cubic spline
    label: Point = (0, 0)  # the centre of its text

    @property
    def path(self) -> str:
        first, *rest = (f"{x:.0f},{y:.0f}" for x, y in self.points)
        return f"M{first}C{' '.join(rest)}"

    def samples(self) -> Iterator[Point]:
        for first in range(0, len(self.points) - 1, 3):
            a, b, c, d = (complex(*point) for point in self.points[first : first + 4])
            steps = math.ceil((abs(b - a) + abs(c - b) + abs(d - c)) / _STRIDE) + 1
            for t in (step / steps for step in range(steps + 1)):
                point = a * (1 - t) ** 3 + 3 * t * (1 - t) * (b * (1 - t) + c * t) + d * t**3
                yield point.real, point.imag

    def head(self, length: float) -> str:
        """The corners of an arrowhead whose tip is the curve's end."""
        x, y = self.points[-1]
        before = next((p for p in reversed(self.points) if math.dist(p, (x, y)) > 3), (x, y - 1))
        angle = math.atan2(before[1] - y, before[0] - x)
        wings = [angle - 0.42, angle + 0.42]
        corners = [(x, y), *((x + length * math.cos(a), y + length * math.sin(a)) for a in wings)]
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
