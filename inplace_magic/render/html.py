"""A report as HTML: the static copy for a notebook, and the page that `--html` writes."""

from __future__ import annotations

import base64

from inplace_magic.render import assets
from inplace_magic.render.graph.dot import layout_dot
from inplace_magic.render.graph.layout import LayoutError, lay_out
from inplace_magic.render.graph.svg import draw
from inplace_magic.render.graph.view import Request, Viewer
from inplace_magic.render.payload import offline
from inplace_magic.render.payload.builder import PayloadBuilder, pack
from inplace_magic.render.text import render_text
from inplace_magic.report import Report

_STATIC_BOXES = 16  # an image cannot be panned, so it has fewer than the widget


def mime_bundle(report: Report) -> dict[str, str]:
    """The report for a notebook, with no script and no widget."""
    return static_bundle(PayloadBuilder(report))


def static_bundle(
    payloads: PayloadBuilder, name: str = "", problem: str | None = None
) -> dict[str, str]:
    """`name` is a class for the root. `problem` says why the caller already got no picture."""
    picture = None
    text = _text(payloads)
    if payloads.viewer and not problem:
        try:
            picture = _picture(payloads.viewer)
        except LayoutError as error:
            problem = f"The graph is not drawn: {error}."
    if payloads.viewer and problem:
        text += f"\n\nnote: {problem}"
    html = assets.template("static.html").render(name=name, text=text, picture=picture)
    return {"text/plain": text, "text/html": html}


def render_page(report: Report) -> str:
    """One self-contained file, which needs neither a kernel nor the network."""
    payloads = PayloadBuilder(report)
    scenes = offline.scenes(payloads)
    data = {
        "summary": payloads.summary(),
        "scene": scenes[0],
        "packedScenes": pack(scenes),
        "listings": [payloads.listing(index) for index in range(len(report.sources))],
        "index": payloads.index(),
        "packedJson": pack(report.to_dict()),
        "pictureStyle": assets.picture_style(),
        "mostFolds": offline.MOST_FOLDS,
    }
    return assets.template("page.html").render(
        text=render_text(report), data=data, style=assets.style(), script=assets.script("page.js")
    )


def _text(payloads: PayloadBuilder) -> str:
    if payloads.viewer and not payloads.report.findings:
        return payloads.headline()
    return render_text(payloads.report)


def _picture(viewer: Viewer) -> str:
    view = viewer.view(Request(budget=_STATIC_BOXES))
    (layout,) = lay_out([layout_dot(view)])
    return base64.b64encode(draw(view, layout, standalone=True).encode()).decode()
