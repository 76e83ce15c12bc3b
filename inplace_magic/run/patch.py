"""`--diff`: the fixes of a report, as one patch of the files on disk."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from inplace_magic.errors import Unpatchable
from inplace_magic.render import diff
from inplace_magic.report import Edit, Report, Source
from inplace_magic.run.terminal import say


@dataclass(frozen=True)
class Overlay:
    """The edited bytes of some files, which stay as they are on disk.

    A patch is made from it, and `--verify` runs the very same bytes.
    """

    program: Path
    cells: dict[str, int]  # of a notebook: the index of each code cell that has run, by its label
    changes: Mapping[Path, FileChange] = field(default_factory=dict)  # resolved, as git needs

    @property
    def files(self) -> dict[Path, bytes]:
        return {path: change.after for path, change in self.changes.items()}

    def with_edits(self, edits: Mapping[Source, Sequence[Edit]]) -> Overlay:
        """The edits are of the text as this overlay has it. Raises `Unpatchable`."""
        changes = dict(self.changes)
        for source, own in edits.items():
            if not source.path and source.label not in self.cells:
                raise Unpatchable(f"the edit is to {source.label}, which is in no file")
            path = Path(source.path or self.program).resolve()
            try:
                before = changes[path].before if path in changes else path.read_bytes()
            except OSError as error:
                raise Unpatchable(f"cannot read {path.name} again: {error.strerror}") from None
            content = changes[path].after if path in changes else before
            if source.path:
                after = diff.edit_file(content, source.text, own)
            else:
                from inplace_magic.run.notebook import edit_notebook  # slow to import

                after = edit_notebook(content, self.cells[source.label], source, own)
            if after is None:
                raise Unpatchable(f"{path.name} has changed, or its encoding cannot hold the fix")
            changes[path] = FileChange(before, after)
        return replace(self, changes=changes)


class FileChange(NamedTuple):
    """The bytes of one file."""

    before: bytes
    after: bytes


def edits_for_patch(report: Report, structural: bool) -> dict[Source, list[Edit]]:
    chosen = diff.chosen_edits(report, structural=structural)
    return {report.sources[key]: edits for key, edits in chosen.items()}


def print_patch(report: Report, as_written: Overlay, folder: Path, *, structural: bool) -> None:
    """To standard output, with paths from `folder`, where the command was given."""
    if report.rank:
        return  # ranks share standard output, and a patch that is given twice does not apply
    edits = edits_for_patch(report, structural)
    if not edits:
        say_why_no_patch(report, structural)
        return
    try:
        print_changes(as_written.with_edits(edits).changes, folder)
    except Unpatchable as reason:
        say(f"no patch: {reason}")


def print_changes(changes: Mapping[Path, FileChange], folder: Path) -> None:
    """As one patch, to standard output."""
    root = folder.resolve()
    if not all(path.is_relative_to(root) for path in changes):
        root = Path(os.path.commonpath([path.parent for path in changes]))
        say(f"apply the patch in {root}")
    parts = [diff.patch(path.relative_to(root).as_posix(), *pair) for path, pair in changes.items()]
    _to_standard_output(b"".join(parts))


def say_why_no_patch(report: Report, structural: bool) -> None:
    if structural:
        say("no patch: there is no edit to apply")
    elif any(finding.has_choice for finding in report.errors):
        say("no patch: only you know which edit you meant. Add --structural for the first")
    elif diff.chosen_edits(report, structural=True) != diff.chosen_edits(report):
        say("no patch: there is no local fix to apply. Add --structural for the structural one")
    else:
        say("no patch: there is no local fix to apply")


def _to_standard_output(patch: bytes) -> None:
    # `git apply` skips what the program printed before, provided that a new line follows it.
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as stream:
        stream.write(b"\n" + patch)
