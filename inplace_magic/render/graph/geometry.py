"""The shapes that Graphviz does not give us: arrowheads, and the "overwrites" arrow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.render.graph.layout import Point

LABEL_WIDTH = 76.0
_BULGE = 26.0
_SAMPLES = 24  # along each piece of a curve, to see what it crosses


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
            for t in (step / _SAMPLES for step in range(_SAMPLES + 1)):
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


def overwrite_curve(write: Rectangle, saved: Rectangle, boxes: Sequence[Rectangle]) -> Curve:
    """From the write to the box that it spoiled: the shortest way that crosses the fewest boxes."""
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

    def cost(way: Curve) -> tuple[int, int]:
        points = list(way.samples())
        x, y = way.label
        label = [(x + shift * LABEL_WIDTH, y) for shift in (-0.4, 0, 0.4)]
        crossed = sum(any(map(box.holds, points + label)) for box in between)
        # Rounded, so that the left, where the step numbers are, wins a near tie.
        return crossed, round(sum(itertools.starmap(math.dist, itertools.pairwise(points))) / 20)

    return min(ways, key=cost)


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
