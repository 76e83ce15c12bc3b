"""Runs a notebook's cells, magics included, in an IPython shell inside this process."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from inplace_magic.code import cells
from inplace_magic.output import terminal
from inplace_magic.programs.failure import Failure
from inplace_magic.programs.notebook_file import CodeCell, code_cells, notebook_changes
from inplace_magic.programs.program import IsExplained
from inplace_magic.render.diff import FileChange
from inplace_magic.report import Edit, Source
from inplace_magic.tracebacks.shell import ShortTracebacks


class BatchShell(InteractiveShell):
    """A shell with no screen and no prompt."""

    is_checked = True  # tells the magic not to suggest a check

    def enable_gui(self, gui: object = None) -> None:
        """`%matplotlib inline` asks for an event loop, which nothing here needs."""

    def ask_exit(self) -> None:
        raise SystemExit

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        terminal.write(self.InteractiveTB.stb2text(stb), sys.stderr)


class Notebook:
    """A notebook file, with the shell that will run its code cells."""

    def __init__(self, name: str, content: bytes, arguments: list[str]) -> None:
        self._name, self._content, self._arguments = name, content, arguments
        self._code_cells = code_cells(name, content)
        self._path = Path(name).absolute()
        self.cells: dict[str, int] = {}
        self.failure: Failure | None = None
        self.boundary = InteractiveShell.run_code.__code__
        config = Config(HistoryManager={"enabled": False})
        self._shell: Any = BatchShell.instance(config=config, colors="nocolor")
        self.namespace: dict[str, Any] = self._shell.user_ns

    def run(self, is_explained: IsExplained) -> object:
        """In the notebook's folder, as Jupyter does, and up to the first cell that fails."""
        ShortTracebacks(self._shell, is_explained, "library frames are left out")
        os.chdir(self._path.parent)
        os.environ.setdefault("MPLBACKEND", "agg")  # or `plt.show()` would wait on a window
        sys.argv = [self._name, *self._arguments]
        if not sys.flags.safe_path:
            del sys.path[:1]  # the folder of our own command
        sys.path.insert(0, "")
        runnable = [
            (index, cell) for index, cell in enumerate(self._code_cells) if _is_runnable(cell)
        ]
        for count, (index, cell) in enumerate(runnable, 1):
            if sys.stderr.isatty():
                terminal.say(f"cell {count} of {len(runnable)}")
            error = self._run_cell(index, cell)
            if isinstance(error, KeyboardInterrupt):
                raise error
            if isinstance(error, SystemExit):
                self.failure = Failure.of(error)
                return error.code
            if error and "raises-exception" not in cell.tags:
                self.failure = Failure.of(error)
                terminal.say(f"{self._name} stopped at code cell {count} of {len(runnable)}")
                return 1
        return 0

    def edit_cells(self, edited: list[tuple[Source, list[Edit]]]) -> list[FileChange]:
        return notebook_changes(self._path, self._content, self.cells, edited)

    def _run_cell(self, index: int, cell: CodeCell) -> BaseException | None:
        self.cells[f"In[{self._shell.execution_count}]"] = index
        cells.register(self._shell).remember(cell.text, cell.cell_id)
        result = self._shell.run_cell(cell.text, store_history=True, cell_id=cell.cell_id)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        return error


def _is_runnable(cell: CodeCell) -> bool:
    return bool(cell.text.strip()) and "skip-execution" not in cell.tags
