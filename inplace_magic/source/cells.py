"""A shell's cells: from the text as typed to what IPython compiles, and from a code object back."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import hashlib
import heapq
import itertools
import linecache
import operator
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from inplace_magic.report import Source
from inplace_magic.source import lookup, syntax
from inplace_magic.source.lookup import Document, codes_in, split_lines

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

REMEMBERED_CELLS = 1000  # older ones are still found in IPython's history, without their ids

_CELL_FILE = re.compile(r"^<ipython-input-(\d+)-|[\\/]ipykernel_\d+[\\/]|ipython-input-")

MAGIC = "autograd_check"
# Bodies that tell the magic that IPython is running the cell itself.
BEGIN = "the lines below"
END = "the lines above"

Transform = Callable[[str], str]

_CALL = re.compile(r"get_ipython\(\)\.run_(?:cell|line)_magic(\(.*\))\s*$")
_RETURNS_REPORT = re.compile(r"(^|\s)(-q?oq?|--output)(\s|$)")
_number_of = operator.attrgetter("number")

FILENAMES = {
    "time": ("<timed exec>", "<timed eval>"),
    "timeit": ("<magic-timeit>",),
    "prun": ("<string>",),
    "capture": (),  # it runs its body as a cell of its own, outside the history
}
_FRAGMENT_FILES = {name for names in FILENAMES.values() for name in names}
_TIMEIT_OPTIONS = re.compile(r"^(\s*-[nrp]\s*\d+|\s*-[tcqo]+\b)*\s*")


@dataclass(frozen=True)
class Cell:
    """One run of a cell, with its execution count."""

    typed: str
    number: int
    cell_id: str | None = None
    compiled: str = ""  # known at first only for a cell from the history

    def document(self, part: Fragment | None = None) -> Document:
        """Of all its Python, or of a part that a magic ran."""
        digest = hashlib.sha256(self.typed.rstrip().encode(errors="replace")).hexdigest()[:8]
        key = f"cell-{self.number}-{digest}"
        text = Source(f"In[{self.number}]", self.typed, cell_id=self.cell_id)
        if part is None:
            return Document(key, text, self.compiled, line_map(self.typed, self.compiled))
        return Document(key, text, part.compiled, part.typed_lines)


class CellIndex:
    """A resolver for one shell. It reads the history, so it knows cells that ran before it."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell: Any = shell
        self._seen: collections.deque[Cell] = collections.deque(maxlen=REMEMBERED_CELLS)
        self._documents: dict[object, Document | None] = {}
        # The places of earlier checks hold these, and syntax trees are compared by identity.
        self._in_use: WeakValueDictionary[object, Document] = WeakValueDictionary()
        self._history_length = 0
        self._transform = functools.lru_cache(REMEMBERED_CELLS)(self._to_python)
        self._run_of = functools.lru_cache(REMEMBERED_CELLS)(self._read_run)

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
            found = self._whole_cell(name)
            self._documents[name] = found and self._in_use.setdefault((name, found.source), found)
        return self._documents[name]

    def documents(self) -> list[Document]:
        """Each distinct cell once, newest first."""
        newest: dict[str, Cell] = {}
        for cell in self._cells():
            newest.setdefault(cell.typed.strip(), cell)
        return [cell.document() for cell in newest.values() if cell.compiled.strip()]

    def runs(self) -> list[list[Document]]:
        """The latest runs in the history, oldest first: the cell, and the parts that magics ran."""
        ids = {cell.number: cell.cell_id for cell in self._seen}
        typed, compiled = self._history("raw"), self._history("parsed")
        numbers = range(1, min(len(typed), len(compiled)))[-REMEMBERED_CELLS:]
        return [self._run_of(Cell(typed[at], at, ids.get(at), compiled[at])) for at in numbers]

    def _read_run(self, cell: Cell) -> list[Document]:
        return [cell.document(), *map(cell.document, self._parts(cell))]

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
        for cell in self._cells():
            if cell.compiled.rstrip().splitlines() == wanted:
                return replace(cell, number=number or cell.number).document()
            for part in self._parts(cell):
                if part.magic == "capture" and part.compiled.rstrip().splitlines() == wanted:
                    return cell.document(part)
        return Cell(cached, number or 0, None, cached).document()

    def _fragment(self, code: CodeType) -> Document | None:
        for cell in self._cells():
            for part in self._parts(cell):
                if part.made(code, self._shell.compile.flags):
                    return cell.document(part)
        return None

    def _parts(self, cell: Cell) -> Iterable[Fragment]:
        if "get_ipython()" not in cell.compiled:
            return ()
        return fragments(cell.compiled, line_map(cell.typed, cell.compiled), self._transform)

    def _cells(self) -> Iterator[Cell]:
        """Every known cell with its Python, newest first."""
        typed, compiled = self._history("raw"), self._history("parsed")
        numbers = reversed(range(min(len(typed), len(compiled))))
        stored = (Cell(typed[number], number, None, compiled[number]) for number in numbers)
        seen = sorted(self._seen, key=_number_of)[::-1]
        for cell in heapq.merge(seen, stored, key=_number_of, reverse=True):
            yield cell if cell.compiled else replace(cell, compiled=self._transform(cell.typed))

    def _history(self, form: str) -> list[str]:
        return getattr(self._shell.history_manager, f"input_hist_{form}", [])

    def _to_python(self, typed: str) -> str:
        # Only the static transformations: the others can print, or depend on the variables.
        try:
            python = self._shell.input_transformer_manager.transform_cell(typed)
        except (SyntaxError, RuntimeError):
            return ""
        return unwrap(python, self._transform)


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


def magic_call(line: str) -> tuple[str, ...]:
    """The name, the arguments and any body of the magic that this compiled line calls."""
    found = _CALL.search(line)
    if found is None:
        return ()
    try:
        parts = ast.literal_eval(found[1])
    except (SyntaxError, ValueError):
        return ()
    if isinstance(parts, tuple) and all(type(part) is str for part in parts):
        return parts
    return ()


def unwrap(compiled: str, transform: Transform) -> str:
    """Put the body of a `%%autograd_check` cell after the call, for IPython to run as any other.

    That keeps `await`, the last expression, tracebacks and `%debug`. Each line keeps its number.
    """
    if not compiled.startswith("get_ipython().run_cell_magic("):
        return compiled
    call = magic_call(compiled)
    if len(call) != 3 or call[0] != MAGIC or call[2] in (BEGIN, END):
        return compiled
    _, flags, body = call
    unwrapped = _call(flags, BEGIN)
    if body.strip() and (python := transform(body)):
        padding = "\n" * (_leading_blanks(body) - _leading_blanks(python))
        unwrapped += padding + python
    if _RETURNS_REPORT.search(flags):
        unwrapped += _call(flags, END)
    return unwrapped


def line_map(typed: str, compiled: str) -> tuple[int, ...]:
    """For each compiled line, the number of the typed line that it came from."""
    lines, numbers = split_lines(typed), []
    index = max(_leading_blanks(typed) - _leading_blanks(compiled), 0)
    for text in split_lines(compiled):
        numbers.append(min(index + 1, len(lines)))
        # IPython joins a `!command` or a `%magic` that is continued with a backslash.
        rewritten = "get_ipython()" in text and not text.endswith("\\")
        while rewritten and index < len(lines) and lines[index].rstrip().endswith("\\"):
            index += 1
        index += 1
    return tuple(numbers)


def _call(flags: str, body: str) -> str:
    return f"get_ipython().run_cell_magic({MAGIC!r}, {flags!r}, {body!r})\n"


def _leading_blanks(text: str) -> int:
    return len(list(itertools.takewhile(lambda line: not line.strip(), split_lines(text))))


@dataclass(frozen=True)
class Fragment:
    """The Python that a magic compiles, and the line of the cell behind each of its lines.

    All such code shares a few file names, like `<timed exec>`, and none of it is in `linecache`. So
    a code object is traced to its cell by compiling the candidates again and comparing.
    """

    magic: str
    compiled: str
    typed_lines: tuple[int, ...]

    def made(self, code: CodeType, flags: int) -> bool:
        if code.co_filename not in FILENAMES.get(self.magic, ()):
            return False
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            tree = ast.parse(self.compiled)
            if self.magic == "timeit" and code.co_qualname == "inner":
                return _is_pasted_into(tree, code)
            return any(code in codes_in(whole) for whole in _compilations(tree, flags))
        return False


def fragments(
    compiled: str, typed_lines: tuple[int, ...], transform: Transform
) -> Iterator[Fragment]:
    """The parts of a compiled cell that are handed to magics as text."""
    for text, line in zip(split_lines(compiled), typed_lines, strict=True):
        call = magic_call(text)
        if not call or call[0] not in FILENAMES:
            continue
        magic, statement = call[:2]
        if magic == "timeit":
            statement = _TIMEIT_OPTIONS.sub("", statement)
        if len(call) == 2:
            python = transform(statement)
            yield Fragment(magic, python, (line,) * len(split_lines(python)))
        # The set-up statement of `%%timeit` and its body both count their lines from 1.
        elif magic != "timeit" or not statement:
            python = transform(call[2])
            lines = tuple(line + number for number in line_map(call[2], python))
            yield Fragment(magic, python, lines)
            yield from fragments(python, lines, transform)


def _compilations(tree: ast.Module, flags: int) -> Iterator[CodeType]:
    """`%%time` compiles a last expression apart from the statements before it."""
    yield compile(tree, "", "exec", flags, dont_inherit=True)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        yield compile(ast.Module(tree.body[:-1], []), "", "exec", flags, dont_inherit=True)
        yield compile(ast.Expression(last.value), "", "eval", flags, dont_inherit=True)


def _is_pasted_into(tree: ast.Module, code: CodeType) -> bool:
    """`%timeit` pastes the statements into a function of its own, and they keep their positions."""
    positions = {position for inner in codes_in(code) for position in inner.co_positions()}
    names: set[str] = set()
    for inner in codes_in(code):
        names.update(inner.co_names, inner.co_varnames, inner.co_cellvars)
    for node in syntax.nodes_in(tree, ast.Name):
        span = node.lineno, node.end_lineno, node.col_offset, node.end_col_offset
        if isinstance(node.ctx, ast.Load) and not (node.id in names and span in positions):
            return False
    return True
