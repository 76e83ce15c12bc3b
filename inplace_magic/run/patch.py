"""`--diff` and `--fix`: the fixes of a report, as one patch of the files on disk."""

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
from inplace_magic.run.files import replace_file
from inplace_magic.run.terminal import flush, say
from inplace_magic.source import written_files
from inplace_magic.source.lookup import short_path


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
        overlay = self
        for source, own in edits.items():
            overlay = overlay._edited(source, own)
            if source.path and (cell := overlay._cell_that_writes(source)):
                overlay = overlay._edited(*written_files.in_cell(cell, source, own))
        return overlay

    def _edited(self, source: Source, edits: Sequence[Edit]) -> Overlay:
        if not source.path and source.label not in self.cells:
            raise Unpatchable(f"the edit is to {source.label}, which is in no file")
        path = Path(source.path or self.program).resolve()
        before, content = _so_far(self.changes, path)
        if source.path:
            after = diff.edit_file(content, source.text, edits)
        else:
            from inplace_magic.run.notebook import edit_notebook  # slow to import

            after = edit_notebook(content, self.cells[source.label], source, edits)
        if after is None:
            raise Unpatchable(f"{path.name} has changed, or its encoding cannot hold the fix")
        return replace(self, changes={**self.changes, path: FileChange(before, after)})

    def _cell_that_writes(self, file: Source) -> Source | None:
        """The notebook's next run would write the file again, without the edit."""
        if not self.cells:
            return None
        from inplace_magic.run.notebook import code_cells

        now = code_cells(self.program.name, _so_far(self.changes, self.program.resolve()).after)
        ran = [Source(label, now[at].source) for label, at in self.cells.items() if at < len(now)]
        return written_files.writer_of(file, ran)


def _so_far(changes: Mapping[Path, FileChange], path: Path) -> FileChange:
    if path in changes:
        return changes[path]
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Unpatchable(f"cannot read {path.name} again: {error.strerror}") from None
    return FileChange(content, content)


class FileChange(NamedTuple):
    """The bytes of one file."""

    before: bytes
    after: bytes


def edits_for_patch(report: Report, structural: bool) -> dict[Source, list[Edit]]:
    chosen = diff.chosen_edits(report, structural=structural)
    return {report.sources[key]: edits for key, edits in chosen.items()}


def patch_for(report: Report, as_written: Overlay, *, structural: bool) -> Overlay:
    """Raises `Unpatchable`."""
    if edits := edits_for_patch(report, structural):
        return as_written.with_edits(edits)
    if structural:
        raise Unpatchable("there is no edit to apply")
    if any(finding.has_choice for finding in report.errors):
        raise Unpatchable("only you know which edit you meant. Add --structural for the first")
    if diff.chosen_edits(report, structural=True):
        raise Unpatchable("there is no local fix to apply. Add --structural for the structural one")
    raise Unpatchable("there is no local fix to apply")


def print_changes(changes: Mapping[Path, FileChange], folder: Path) -> None:
    """As one patch to standard output, for `git apply` in `folder`."""
    folder = folder.resolve()
    if not all(path.is_relative_to(folder) for path in changes):  # git would skip those
        folder = Path(os.path.commonpath([path.parent for path in changes]))
        say(f"apply the patch in {folder}, or use --fix")
    # In a repository, git takes the paths from its top.
    root = next((top for top in (folder, *folder.parents) if (top / ".git").exists()), folder)
    parts = [diff.patch(path.relative_to(root).as_posix(), *pair) for path, pair in changes.items()]
    # `git apply` skips what the program printed before, provided that a new line follows it.
    flush(sys.stdout)
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as stream:
        stream.write(b"\n" + b"".join(parts))


def write_changes(changes: Mapping[Path, FileChange]) -> None:
    """Raises `Unpatchable`. Half a patch can be a wrong one, so every file is looked at first."""
    try:
        for path, change in changes.items():
            if path.read_bytes() != change.before:
                raise Unpatchable(f"{path.name} has changed since the run")
            if not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
                raise Unpatchable(f"{path.name} cannot be written to")
        for path, change in changes.items():
            replace_file(path, change.after)
            say(f"edited {short_path(str(path))}")
    except OSError as error:
        raise Unpatchable(f"cannot edit {path.name}: {error.strerror}") from None
