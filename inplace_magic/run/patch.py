"""`--diff`: the fixes of a report, as one patch of the files on disk."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from inplace_magic.render import diff
from inplace_magic.render.diff import FileChange
from inplace_magic.report import Edit, Report, Source
from inplace_magic.run.terminal import say

# Only the program that ran knows which file its cells came from.
CellEditor = Callable[[list[tuple[Source, list[Edit]]]], list[FileChange]]


def print_patch(report: Report, edit_cells: CellEditor, folder: Path, *, structural: bool) -> None:
    """To standard output, with paths from `folder`, where the command was given."""
    if report.rank:
        return  # ranks share standard output, and a patch that is given twice does not apply
    changes = []
    edits = diff.chosen_edits(report, structural=structural)
    for change in _changes(report, edits, edit_cells):
        if change.after is None:
            say(f"no patch for {change.path}: it has changed, or its encoding cannot hold the fix")
        else:
            changes.append(change)
    if changes:
        print_changes(changes, folder)
    else:
        say_why_no_patch(report, structural)


def print_changes(edited: Iterable[FileChange], folder: Path) -> None:
    """As one patch, to standard output."""
    # git does not patch through a link.
    changes = {path.resolve(): (before, after or b"") for path, before, after in edited}
    root = folder.resolve()
    if not all(path.is_relative_to(root) for path in changes):
        root = Path(os.path.commonpath([path.parent for path in changes]))
        say(f"apply the patch in {root}")
    parts = [diff.patch(path.relative_to(root).as_posix(), *pair) for path, pair in changes.items()]
    _to_standard_output(b"".join(parts))


def say_why_no_patch(report: Report, structural: bool) -> None:
    say(f"no patch: {_why_none(report, structural)}")


def _why_none(report: Report, structural: bool) -> str:
    if structural:
        return "there is no edit to apply"
    if diff.chosen_edits(report, structural=True) != diff.chosen_edits(report):
        return "there is no local fix to apply. Add --structural for the structural one"
    return "there is no local fix to apply"


def _changes(
    report: Report, chosen: dict[str, list[Edit]], edit_cells: CellEditor
) -> Iterator[FileChange]:
    cells = []
    for key, edits in chosen.items():
        source = report.sources[key]
        if source.path:
            path = Path(source.path)
            before = _content(path)
            yield FileChange(path, before, diff.edit_file(before, source.text, edits))
        else:
            cells.append((source, edits))
    yield from edit_cells(cells)


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _to_standard_output(patch: bytes) -> None:
    # `git apply` skips what the program printed before, provided that a new line follows it.
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as stream:
        stream.write(b"\n" + patch)
