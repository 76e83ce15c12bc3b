"""Finds the cell, as it was typed, that a code object was compiled from."""

from __future__ import annotations

import collections
import functools
import hashlib
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Any

from inplace_magic.report import Source
from inplace_magic.source import lookup
from inplace_magic.source.cell_text import FILENAMES, Fragment, fragments, line_map, unwrap
from inplace_magic.source.lookup import Document

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

REMEMBERED_CELLS = 1000  # older ones are still found in IPython's history, without their ids

_CELL_FILE = re.compile(r"^<ipython-input-(\d+)-|[\\/]ipykernel_\d+[\\/]|ipython-input-")
_FRAGMENT_FILES = {name for names in FILENAMES.values() for name in names}


@dataclass(frozen=True)
class Cell:
    """One run of a cell, with its execution count."""

    typed: str
    number: int
    cell_id: str | None = None
    compiled: str | None = None  # known for a cell from the history


class CellIndex:
    """A resolver for one shell. It reads the history, so it knows cells that ran before it."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell: Any = shell
        self._seen: collections.deque[Cell] = collections.deque(maxlen=REMEMBERED_CELLS)
        self._documents: dict[object, Document | None] = {}
        self._history_length = 0
        self._transform = functools.lru_cache(REMEMBERED_CELLS)(self._to_python)

    def remember(self, typed: str, cell_id: str | None = None, number: int | None = None) -> None:
        """Note a cell that is about to run. The history lacks ids, and cells that ask it to."""
        cell = Cell(typed, number or len(self._history("raw")), cell_id)
        if not self._seen or self._seen[-1] != cell:
            self._seen.append(cell)
            self._documents.clear()

    def is_captured(self, typed: str) -> bool:
        """Whether this is the body of the `%%capture` in the latest cell."""
        if not self._seen:
            return False
        head = self._seen[-1].typed.rstrip()
        return head.endswith(typed.rstrip()) and "%%capture" in head.removesuffix(typed.rstrip())

    def __call__(self, code: CodeType) -> Document | None:
        # A kernel gives a cell that is run again its old file name, and a new number.
        if self._history_length != len(self._history("raw")):
            self._history_length = len(self._history("raw"))
            self._documents.clear()
        name = code.co_filename
        if name in _FRAGMENT_FILES:
            if (name, code) not in self._documents:
                self._documents[name, code] = self._fragment(code)
            return self._documents[name, code]
        if name not in self._documents:
            self._documents[name] = self._whole_cell(name)
        return self._documents[name]

    def documents(self) -> list[Document]:
        """Each distinct cell once, newest first."""
        newest: dict[str, tuple[Cell, str]] = {}
        for cell, compiled in self._cells():
            newest.setdefault(cell.typed.strip(), (cell, compiled))
        return [
            _document(cell, cell.number, compiled, line_map(cell.typed, compiled))
            for cell, compiled in newest.values()
            if compiled.strip()
        ]

    def runs(self) -> list[list[Document]]:
        """The latest runs in the history, oldest first: the cell, and the parts that magics ran."""
        ids = {cell.number: cell.cell_id for cell in self._seen}
        typed, compiled = self._history("raw"), self._history("parsed")
        found = []
        for number in range(1, min(len(typed), len(compiled)))[-REMEMBERED_CELLS:]:
            cell, python = Cell(typed[number], number, ids.get(number)), compiled[number]
            found.append([_document(cell, number, python, line_map(cell.typed, python))])
            for part in self._parts(cell, python):
                found[-1].append(_document(cell, number, part.compiled, part.typed_lines))
        return found

    def _whole_cell(self, filename: str) -> Document | None:
        named = _CELL_FILE.search(filename)
        number = getattr(self._shell.compile, "_filename_map", {}).get(filename)
        if not named and number is None:
            return None
        cached = "".join(linecache.getlines(filename))
        if not cached:
            return None
        if named and named[1]:
            number = int(named[1])
        wanted = cached.rstrip().splitlines()
        for cell, compiled in self._cells():
            if compiled.rstrip().splitlines() == wanted:
                lines = line_map(cell.typed, compiled)
                return _document(cell, number or cell.number, compiled, lines)
            for part in self._parts(cell, compiled):
                if part.magic == "capture" and part.compiled.rstrip().splitlines() == wanted:
                    return _document(cell, cell.number, part.compiled, part.typed_lines)
        return _document(Cell(cached, 0), number or 0, cached, ())

    def _fragment(self, code: CodeType) -> Document | None:
        for cell, compiled in self._cells():
            for part in self._parts(cell, compiled):
                if part.made(code, self._shell.compile.flags):
                    return _document(cell, cell.number, part.compiled, part.typed_lines)
        return None

    def _parts(self, cell: Cell, compiled: str) -> Iterable[Fragment]:
        if "get_ipython()" not in compiled:
            return ()
        return fragments(compiled, line_map(cell.typed, compiled), self._transform)

    def _cells(self) -> Iterator[tuple[Cell, str]]:
        """Every known cell with its Python, newest first."""
        history = enumerate(zip(self._history("raw"), self._history("parsed"), strict=False))
        stored = [Cell(typed, number, None, compiled) for number, (typed, compiled) in history]
        for cell in sorted([*reversed(self._seen), *stored], key=lambda cell: -cell.number):
            yield cell, cell.compiled or self._transform(cell.typed)

    def _history(self, form: str) -> list[str]:
        return getattr(self._shell.history_manager, f"input_hist_{form}", [])

    def _to_python(self, typed: str) -> str:
        # Only the static transformations: the others can print, or depend on the variables.
        try:
            python = self._shell.input_transformer_manager.transform_cell(typed)
        except (SyntaxError, RuntimeError):
            return ""
        return unwrap(python, self._transform)


def _document(cell: Cell, number: int, compiled: str, typed_lines: tuple[int, ...]) -> Document:
    digest = hashlib.sha256(cell.typed.rstrip().encode(errors="replace")).hexdigest()[:8]
    text = Source(f"In[{number}]", cell.typed, cell_id=cell.cell_id)
    return Document(f"cell-{number}-{digest}", text, compiled, typed_lines)


def register(shell: InteractiveShell) -> CellIndex:
    """The shell's resolver, which takes the place of any other shell's."""
    for resolver in lookup.resolvers:
        if isinstance(resolver, CellIndex) and resolver._shell is shell:
            return resolver
    unregister()
    index = CellIndex(shell)
    lookup.resolvers.append(index)
    return index


def unregister() -> None:
    lookup.resolvers[:] = [each for each in lookup.resolvers if not isinstance(each, CellIndex)]


def remember_cell(shell: InteractiveShell, info: ExecutionInfo, number: int | None = None) -> None:
    index, typed = register(shell), info.raw_cell or ""
    if info.store_history or not index.is_captured(typed):
        cell_id = getattr(info, "cell_id", None)
        if cell_id is None and info.store_history:  # a nested cell is not the notebook's
            cell_id = running_cell_id(shell)
        index.remember(typed, cell_id, number)


def running_cell_id(shell: Any) -> str | None:
    """The notebook's id of the cell that the kernel is running, where the front end sent one."""
    request = getattr(shell, "parent_header", None) or {}
    metadata = request.get("metadata") or {}
    cell_id: str | None = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return cell_id


def running_shell() -> Any:
    """None outside IPython, which is not imported for this."""
    module = sys.modules.get("IPython.core.interactiveshell")
    if module is None or not module.InteractiveShell.initialized():
        return None
    return module.InteractiveShell.instance()


def register_running_shell() -> None:
    """Let a check name cells also where the extension was never loaded."""
    shell = running_shell()
    if shell is None:
        return
    register(shell)
    if running := shell.displayhook.exec_result:
        remember_cell(shell, running.info, running.execution_count)
