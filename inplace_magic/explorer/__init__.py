"""The graph explorer in a notebook: `explore()`, and the widget that shows `render/`'s payloads."""

from __future__ import annotations

import dataclasses
import dis
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from inplace_magic.render.html import learning_bundle, mime_bundle
from inplace_magic.report import Report, ReportError
from inplace_magic.run import terminal
from inplace_magic.run.files import read_report

if TYPE_CHECKING:
    from torch import Tensor

    from inplace_magic.explorer.widget import Explorer
    from inplace_magic.reporting.older_runs import OlderRuns


def explore(subject: Report | Tensor | Mapping[str, Any] | str | os.PathLike[str]) -> Explorer:
    """The widget for a report, for a tensor's graph, or for a report's JSON file or data.

    Raises `ReportError` for a file or data that is damaged, or from a newer version.
    """
    from IPython.core.getipython import get_ipython
    from IPython.display import display

    from inplace_magic.explorer.widget import Explorer

    widget = Explorer(_as_report(subject))
    if get_ipython() is not None and _drops_the_result(sys._getframe(1)):
        display(widget)
    return widget


def _drops_the_result(caller: FrameType) -> bool:
    """IPython shows only the value of a cell's last line."""
    following = (x for x in dis.get_instructions(caller.f_code) if x.offset > caller.f_lasti)
    return next(following).opname == "POP_TOP"


def show(report: Report, *, static: bool = False, older_runs: OlderRuns | None = None) -> None:
    """Display a report in a notebook. A clean one gets no script, so it costs a notebook little."""
    from IPython.display import display

    if not (report.findings or report.warnings):
        terminal.write(str(report), sys.stdout)
        if bundle := learning_bundle(report):
            display(bundle, raw=True)
        return
    from inplace_magic.explorer.widget import Explorer

    try:
        if static:
            display(mime_bundle(report), raw=True)
            return
        widget = Explorer(report, older_runs)
    except Exception:
        # A fault in the drawing must not cost the user the diagnosis.
        display(mime_bundle(dataclasses.replace(report, graph=None)), raw=True)
        raise
    widget.replace_earlier_runs()
    display(widget)


def _as_report(subject: object) -> Report:
    if isinstance(subject, Report):
        return subject
    if isinstance(subject, Mapping):
        return Report.from_dict(subject)
    if isinstance(subject, str | os.PathLike):
        try:
            return read_report(Path(subject), largest=None)
        except ReportError as error:
            raise ReportError(f"cannot open {Path(subject)}: {error}") from None
    # Whoever has a tensor has imported torch, and opening a saved report should not have to.
    if "torch" in sys.modules and isinstance(subject, sys.modules["torch"].Tensor):
        from inplace_magic.run.watcher import report_of

        if not subject.requires_grad:
            raise ValueError("this tensor has no graph to explore, since it does not require grad")
        return report_of(subject)
    raise TypeError(
        "explore() takes a report, a tensor, or a report's JSON file or data, "
        f"not {type(subject).__name__}"
    )
