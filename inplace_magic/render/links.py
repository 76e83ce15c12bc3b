"""The links that VS Code follows from a notebook's output to a line."""

from __future__ import annotations

import re
from urllib.parse import quote

from inplace_magic.report import Source

_CELL = re.compile(r"In\[([1-9][0-9]*)\]")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\\/]")


def editor_link(source: Source) -> str | None:
    """The link up to the line's number, which is to be appended.

    A stored report can hold any text as a path, so only an absolute one becomes a link.
    """
    if source.path is None:
        if cell := _CELL.fullmatch(source.label):
            return f"vscode-notebook-cell:?execution_count={cell[1]}&line="
    elif _WINDOWS_PATH.match(source.path):
        return f"{source.path}:"
    elif source.path.startswith("/") and not source.path.startswith("//"):
        return f"{quote(source.path, errors='replace')}:"
    return None
