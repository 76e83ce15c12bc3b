"""A report as HTML: the static copy for a notebook, and the page that `--html` writes."""

import base64

from inplace_magic.render import assets
from inplace_magic.render.graph.layout import LayoutError, lay_out
from inplace_magic.render.graph.svg import draw
from inplace_magic.render.graph.view import Request, Viewer
from inplace_magic.render.payload.builder import PayloadBuilder, pack, page_scenes
from inplace_magic.render.payload.findings import editor_link
from inplace_magic.render.text import render_text
from inplace_magic.report import STEP_ROLES, Report

_STATIC_BOXES = 16  # an image cannot be panned, so it has fewer than the widget
_STATIC_COLUMNS = 72  # which fit beside JupyterLab's side bar at 900 px, in type of 10 px
_LEGIBLE_ZOOM = 0.84  # at which the picture's smallest type is 9 px high


def mime_bundle(report: Report) -> dict[str, str]:
    """The report for a notebook, with no script and no widget."""
    return static_bundle(PayloadBuilder(report))


def static_bundle(
    payloads: PayloadBuilder, name: str = "", problem: str | None = None
) -> dict[str, str]:
    """`name` is a class for the root, by which a widget hides its static copy.

    `problem` says why the caller already got no picture.
    """
    picture, note = None, ""
    if payloads.has_graph and not problem:
        try:
            picture = _picture(payloads.viewer)
        except LayoutError as error:
            problem = str(error)
    if payloads.has_graph and problem:
        note = f"\n\nnote: {problem}"
    html = assets.template("static.html").render(
        name=name,
        text=_text(payloads, width=_STATIC_COLUMNS) + note,
        picture=picture,
        links=_links(payloads),
        learning=payloads.learning_view(live=False),
    )
    return {"text/plain": _text(payloads) + note, "text/html": html}


def learning_bundle(report: Report) -> dict[str, str] | None:
    """The Learning view alone, to go under a clean line. None if there is nothing to show."""
    learning = PayloadBuilder(report).learning_view(live=False)
    if not learning:
        return None
    html = assets.template("static.html").render(
        name="", text="", picture=None, links=[], learning=learning
    )
    return {"text/plain": "", "text/html": html}


def render_page(report: Report) -> str:
    """One self-contained file, which needs neither a kernel nor the network."""
    payloads = PayloadBuilder(report)
    scenes = page_scenes(payloads)
    data = {
        "summary": payloads.summary(),
        "scene": scenes[0],
        "packedScenes": pack(scenes),
        "listings": [payloads.listing(index) for index in range(len(report.sources))],
        "index": payloads.index(),
        "packedJson": pack(report.to_dict()),
        "pictureStyle": assets.picture_style(),
    }
    return assets.template("page.html").render(
        text=render_text(report), data=data, style=assets.style(), script=assets.script("page.js")
    )


def _text(payloads: PayloadBuilder, width: int = 88) -> str:
    if payloads.has_graph and not payloads.findings:
        return payloads.headline()
    return render_text(payloads.report, width=width)


def _picture(viewer: Viewer) -> dict[str, object]:
    """The graph as an image, and the width below which it is scrolled and not shrunk."""
    view = viewer.view(Request(budget=_STATIC_BOXES, is_static=True))
    (layout,) = lay_out([view])
    image = base64.b64encode(draw(view, layout, standalone=True).encode()).decode()
    return {"base64": image, "least_width": round(layout.width * _LEGIBLE_ZOOM)}


def _links(payloads: PayloadBuilder) -> list[tuple[str, str]]:
    """The text and the target of a link to each line that saved, wrote, cut or needed a tensor."""
    links = {}
    for finding in payloads.findings:
        for label in finding.labels:
            source = payloads.report.sources[label.source]
            if label.role in STEP_ROLES and (link := editor_link(source)):
                links[f"{source.label}, line {label.line} ({label.role})"] = f"{link}{label.line}"
    return list(links.items())
