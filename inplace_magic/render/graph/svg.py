"""A view and its layout, as SVG."""

from __future__ import annotations

import re

from inplace_magic.quantities import format_bytes
from inplace_magic.render import assets
from inplace_magic.render.graph.arrows import LABEL_WIDTH, overwrite_curve
from inplace_magic.render.graph.geometry import Curve, Rectangle
from inplace_magic.render.graph.layout import Layout
from inplace_magic.render.graph.memory import shade
from inplace_magic.render.graph.view import View

_MARGIN = 22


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
