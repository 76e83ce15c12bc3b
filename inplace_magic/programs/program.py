"""What the command line needs of a script, a module or a notebook."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any, Protocol

from inplace_magic.programs.failure import Failure
from inplace_magic.render.diff import FileChange
from inplace_magic.report import Edit, Source

IsExplained = Callable[[BaseException], bool]


class Program(Protocol):
    """Code that is ready to run under a check."""

    boundary: CodeType  # of the frame just outside the program's own
    namespace: dict[str, Any]
    failure: Failure | None  # what ended the run early, once it has ended
    cells: dict[str, int]  # for a notebook, the index of each code cell that ran, by its label

    def run(self, is_explained: IsExplained) -> object:
        """Run to the end, show any traceback, and return what `sys.exit` would be given.

        The traceback of an explained error is short. Raises `KeyboardInterrupt` after Ctrl-C.
        """

    def edit_cells(self, edited: list[tuple[Source, list[Edit]]]) -> list[FileChange]:
        """What these edits of cells would do to the program's file."""
