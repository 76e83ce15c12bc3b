"""Files that a `%%writefile` cell wrote. An edit of one lasts only if it is made in the cell."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from inplace_magic.errors import Unpatchable
from inplace_magic.report import Edit, Source
from inplace_magic.source.lookup import split_lines

_HEAD = re.compile(r"\s*%%(?:writefile|file)[ \t]+(?:(?:-a|--append)[ \t]+)?(.+)\n")


def writer_of(file: Source, cells: Sequence[Source]) -> Source | None:
    """The last of these cells that wrote to it. The folder that it ran in is not known."""
    for cell in reversed(cells):
        head = _HEAD.match(cell.text)
        if head is None:
            continue
        named = [part for part in Path(head[1].strip(" \t\r'\"")).parts if part not in ("..", "~")]
        is_named = list(Path(file.path or "").parts[-len(named) :]) == named
        body = _lines(cell.text[head.end() :])
        if body == _lines(file.text) or (is_named and set(body) <= set(_lines(file.text))):
            return cell
    return None


def in_cell(cell: Source, file: Source, edits: Sequence[Edit]) -> tuple[Source, list[Edit]]:
    """The file's edits as edits of the cell that wrote it. Raises `Unpatchable`."""
    head = _HEAD.match(cell.text)
    if head is None or _lines(cell.text[head.end() :]) != _lines(file.text):
        raise Unpatchable(f"several cells write {file.label}, so make the edit in them")
    above = head[0].count("\n")
    return cell, [replace(x, line=x.line + above, end_line=x.end_line + above) for x in edits]


def _lines(text: str) -> list[str]:
    return split_lines(text.rstrip())
