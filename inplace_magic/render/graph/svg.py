"""A view and its layout, as SVG."""

import math
from collections.abc import Sequence

from inplace_magic.quantities import format_bytes
from inplace_magic.render import assets
from inplace_magic.render.graph.layout import Layout, Point
from inplace_magic.render.graph.memory import shade
from inplace_magic.render.graph.view import View


def draw(view: View, layout: Layout, *, standalone: bool = False) -> str:
    """A standalone picture carries its own styles. Any other takes those of its page."""
    largest = max(node.contents.kept_bytes for node in view.nodes)
    nodes = [
        (node, layout.centres[index], shade(node.contents.kept_bytes, largest))
        for index, node in enumerate(view.nodes)
    ]
    edges = []
    for tail, head in view.edges:
        if spline := layout.edges.get((tail, head)):  # Graphviz drops one that it cannot route
            edges.append((_path(spline), _head(spline, 7), "cut-off" in view.nodes[tail].classes))
    arrows = []
    for text, arrow in enumerate(view.arrows, len(view.nodes)):
        halves = (text, arrow.write), (arrow.saved, text)
        if splines := [layout.edges[half][::-1] for half in halves if half in layout.edges]:
            path = "".join(map(_path, splines))
            arrows.append((arrow, path, _head(splines[-1], 10), layout.centres[text]))
    return assets.template("graph.svg").render(
        size=(round(layout.width), round(layout.height)),
        nodes=nodes,
        edges=edges,
        arrows=arrows,
        style=assets.picture_style() + assets.dark_picture_style() if standalone else None,
        format_bytes=format_bytes,
    )


def _path(spline: Sequence[Point]) -> str:
    first, *rest = (f"{x:.0f},{y:.0f}" for x, y in spline)
    return f"M{first}C{' '.join(rest)}"


def _head(spline: Sequence[Point], length: float) -> str:
    """The corners of an arrowhead whose tip is the spline's end."""
    x, y = spline[-1]
    before = next((p for p in reversed(spline) if math.dist(p, (x, y)) > 3), (x, y - 1))
    angle = math.atan2(before[1] - y, before[0] - x)
    wings = [angle - 0.42, angle + 0.42]
    corners = [(x, y), *((x + length * math.cos(a), y + length * math.sin(a)) for a in wings)]
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
