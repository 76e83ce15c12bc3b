"""The live explorer. It holds a report, and so no tensor, and answers the front end's questions."""

from __future__ import annotations

import threading
import uuid
from typing import Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import display

from inplace_magic.render import assets
from inplace_magic.render.excerpts import for_storing
from inplace_magic.render.graph.view import Request
from inplace_magic.render.html import static_bundle
from inplace_magic.render.payload.builder import PayloadBuilder, pack
from inplace_magic.render.payload.findings import Payload
from inplace_magic.report import Report, ReportError
from inplace_magic.reporting.older_runs import OlderRuns
from inplace_magic.source.cells import running_cell_id

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

# By the notebook's id of a cell: the request that last ran it, and the widgets shown in that run.
_shown: dict[str, tuple[str, list[Explorer]]] = {}


class Explorer(anywidget.AnyWidget):
    """The widget for one report."""

    _esm = assets.script("widget.js")
    _css = assets.style()
    # All that each finding's first view needs, so that it shows while the kernel is busy or gone.
    opening = traitlets.Dict().tag(sync=True)

    def __init__(self, report: Report, older_runs: OlderRuns | None = None) -> None:
        self._payloads = payloads = PayloadBuilder(report)
        findings = payloads.findings
        scene, *others = payloads.scenes([Request(index) for index in range(len(findings) or 1)])
        cited = [label.source for finding in findings for label in finding.labels]
        cited += [key for key, source in report.sources.items() if source.path is None]
        cited += [key for key, source in report.sources.items() if not source.library][:1]
        indices = {payloads.places.index[key] for key in cited}
        reruns = []
        if older_runs:
            reruns = [payloads.reruns(older_runs.after_an_edit(finding)) for finding in findings]
        model_id = uuid.uuid4().hex
        opening = {
            "summary": payloads.summary(),
            "scene": scene,
            "otherScenes": pack(others),
            "listings": {str(index): payloads.listing(index) for index in indices},
            "reruns": reruns,
            "pictureStyle": assets.picture_style(),
            "staticClass": f"inplace-magic-{model_id}",
            "modelId": model_id,
        }
        super().__init__(opening=opening, model_id=model_id)
        self.on_msg(self._hear)

    def replace_earlier_runs(self) -> None:
        """Close what this cell showed before. ipywidgets would keep every report for ever."""
        shell: Any = get_ipython()
        cell = running_cell_id(shell)
        if cell is None:
            return
        run = shell.parent_header.get("msg_id", "")
        earlier_run, widgets = _shown.get(cell, (run, []))
        while widgets and earlier_run != run:
            widgets.pop().close()
        _shown[cell] = run, [*widgets, self]

    def _ipython_display_(self, **_: object) -> None:
        """Two outputs, since a saved notebook can show only the static one."""
        name, problem = self.opening["staticClass"], self.opening["scene"]["problem"]
        display(static_bundle(self._payloads, name, problem), raw=True)
        if _kernel() is not None:
            view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
            display({_WIDGET_VIEW: view, "text/plain": ""}, raw=True)

    def _hear(self, _widget: object, message: Payload, _buffers: object) -> None:
        # Over a subshell, ipykernel 7 hears the widget on a thread of its own, even while a cell
        # runs. Verifying runs the user's code, so it waits its turn on the main thread.
        aside = threading.current_thread() is not threading.main_thread()
        loop = getattr(_kernel(), "io_loop", None)
        if aside and loop and message.get("method") in ("wait", "verify"):
            loop.add_callback(self._reply, message)
        else:
            self._reply(message)

    def _reply(self, message: Payload) -> None:
        try:
            reply = {"result": self._answer(message)}
        except ReportError as error:
            reply = {"error": str(error)}
        except (Exception, KeyboardInterrupt) as error:  # the front end would wait for ever
            reply = {"error": f"The kernel could not answer: {error!r}"}
        self.send({"id": message.get("id"), **reply})

    def _answer(self, message: Payload) -> Any:
        match message:
            case {"method": "scene", "finding": finding, "scope": scope, "opened": opened}:
                spans = tuple((start, end) for start, end in opened)
                return self._payloads.scenes([Request(finding, scope, spans)])[0]
            case {"method": "listing", "source": source}:
                return self._payloads.listing(source, whole=True)  # a reply is never saved
            case {"method": "index"}:
                return self._payloads.index()
            case {"method": "json"}:
                return pack(for_storing(self._payloads.report).to_dict())
            case {"method": "wait"}:  # the reply itself says that the kernel is free
                return None
            case {"method": "verify", "finding": finding, "fix": fix}:
                return self._verify(message.get("id"), finding, fix)
        raise ValueError(f"unknown request {message.get('method')!r}")

    def _verify(self, request: str | None, finding: int, fix: int) -> Payload:
        from inplace_magic.verify.cells.offers import verify_fix  # this imports torch

        def tell(progress: str) -> None:
            self.send({"id": request, "progress": progress})

        report, remark = verify_fix(self._payloads.report, finding, fix, tell)
        self._payloads = PayloadBuilder(report)
        summary = self._payloads.summary()
        self.opening = {**self.opening, "summary": summary}
        return {"summary": summary, "remark": remark}


def _kernel() -> object:
    return getattr(get_ipython(), "kernel", None)
