"""The edited bytes of some files, which stay as they are on disk."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from inplace_magic.render.diff import FileChange, edit_file
from inplace_magic.verify.origins import Edits
from inplace_magic.verify.runs import Unverifiable


@dataclass
class NotebookCells:
    """The program's file, and the index in it of each code cell that has run, by its label."""

    path: Path
    indices: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Overlay:
    """A run gets the very bytes that the patch would leave."""

    cells: NotebookCells | None = None
    changes: Mapping[Path, FileChange] = field(default_factory=dict)  # by their resolved paths

    @property
    def files(self) -> dict[Path, bytes]:
        return {path: change.after or b"" for path, change in self.changes.items()}

    def with_edits(self, edits: Edits) -> Overlay:
        """The edits are of the text as this overlay has it. Raises `Unverifiable`."""
        changes = dict(self.changes)
        for path, before, after in self._changes(edits):
            if after is None:
                raise Unverifiable(f"{path.name} has changed, or its encoding cannot hold the fix")
            if path in changes:
                before = changes[path].before
            changes[path] = FileChange(path, before, after)
        return Overlay(self.cells, changes)

    def _changes(self, edits: Edits) -> Iterator[FileChange]:
        of_cells = []
        for text, changes in edits.items():
            if text.path:
                path = Path(text.path).resolve()
                content = self._content(path)
                yield FileChange(path, content, edit_file(content, text.text, changes))
            elif self.cells and text.label in self.cells.indices:
                of_cells.append((text, list(changes)))
            else:
                raise Unverifiable(f"the edit is to {text.label}, which is in no file")
        if self.cells and of_cells:
            from inplace_magic.programs.notebook_file import notebook_changes  # slow to import

            path = self.cells.path
            yield from notebook_changes(path, self._content(path), self.cells.indices, of_cells)

    def _content(self, path: Path) -> bytes:
        if path in self.changes:
            return self.files[path]
        try:
            return path.read_bytes()
        except OSError as error:
            raise Unverifiable(f"cannot read {path.name} again: {error.strerror}") from None
