"""The shapes in a picture: boxes, curves and arrowheads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.render.graph.layout import Point

_STRIDE = 8  # pixels between the samples of a curve, to see what it crosses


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
