"""Shows a report, or a silent fault as it is met, on a stream that may be closed or not Unicode."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from inplace_magic.errors import is_strict
from inplace_magic.render.text import render_text
from inplace_magic.render.text.style import visible
from inplace_magic.report import Finding, Report

WIDEST = 100


def print_report(report: Report, stream: TextIO) -> None:
    # Rich knows the conventions: NO_COLOR, FORCE_COLOR, dumb terminals and COLUMNS.
    console = Console(file=stream, force_jupyter=False)
    color = console.color_system is not None and not console.no_color
    width = WIDEST
    if console.is_terminal:
        width = min(console.width, WIDEST)
    text = render_text(report, width=width, color=color)
    if color and console.legacy_windows:
        # Such a console shows an escape sequence as text. Rich colours it through Windows' API.
        with contextlib.suppress(OSError, ValueError):
            console.print(Text.from_ansi(_encodable(text, stream)), soft_wrap=True)
    else:
        write(text, stream)


def say(message: str, stream: TextIO | None = None) -> None:
    """One line of our own, on standard error unless another stream is given."""
    write(f"autograd-check: {visible(message)}", stream or sys.stderr)


def write(text: str, stream: TextIO) -> None:
    """In a single call, so that ranks that share a terminal do not interleave."""
    with contextlib.suppress(OSError, ValueError):  # the reader has gone, or the stream is closed
        stream.write(_encodable(text, stream) + "\n")
        stream.flush()


def flush(*streams: Any) -> None:
    for stream in streams:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, or None
            stream.flush()


def _encodable(text: str, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextlib.contextmanager
def never_fatal(task: str) -> Iterator[None]:
    """A fault of ours must not end the user's run. In the project's tests it must."""
    try:
        yield
    except Exception as error:
        if is_strict():
            raise
        say(f"could not {task}, by a fault in inplace-magic: {error!r}")


class Announcer:
    """Prints each finding in full once. The final report only recalls those already shown."""

    def __init__(self) -> None:
        self._shown: set[object] = set()
        self._stream = sys.stderr  # the program may have redirected it at that moment

    def early(self, report: Report) -> None:
        fresh = set(map(_identity, report.findings)) - self._shown
        if fresh:
            self._shown |= fresh
            self._print(report)

    def final(self, report: Report) -> None:
        findings = []
        for finding in report.findings:
            if _identity(finding) in self._shown:
                finding = _recap(finding)
            findings.append(finding)
        self._print(replace(report, findings=tuple(findings)))

    def _print(self, report: Report) -> None:
        with never_fatal("show the report"):
            print_report(report, self._stream)


def announce_silent_fault(report: Report, stream: TextIO | None = None) -> None:
    """Under `--verify`, which shows the rest with the verdicts."""
    for finding in report.errors:
        say(f"found a silent fault: {finding.message}", stream)
        say(
            "the verdict comes when this run ends. Interrupt it (Ctrl-C) to go straight there",
            stream,
        )


def _identity(finding: Finding) -> object:
    events = (label for label in finding.labels if label.role in ("saved", "write"))
    return finding.kind, frozenset((label.role, label.source, label.line) for label in events)


def _recap(finding: Finding) -> Finding:
    writes = tuple(label for label in finding.labels if label.role == "write")
    notes = ("shown in full above, when it was first seen",)
    return Finding(
        finding.kind, finding.severity, finding.message, writes, (), finding.count, notes=notes
    )
