"""Writes to a terminal or a pipe, which may be closed, or unable to encode the text."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from inplace_magic.own_faults import is_strict
from inplace_magic.render.text import render_text
from inplace_magic.render.text.style import visible
from inplace_magic.report import Report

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
