"""A shell's cells: from the text as typed to what IPython compiles, and from a code object back."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import itertools
import linecache
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import TYPE_CHECKING, Any

from inplace_magic.report import Source
from inplace_magic.source import lookup, syntax
from inplace_magic.source.lookup import Document, codes_in, split_lines

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

_CELL_FILE = re.compile(r"^<ipython-input-(\d+)-|[\\/]ipykernel_\d+[\\/]|ipython-input-")

MAGIC = "autograd_check"
# Bodies that tell the magic that IPython is running the cell itself.
BEGIN = "the lines below"
END = "the lines above"

Transform = Callable[[str], str]

_CALL = re.compile(r"get_ipython\(\)\.run_(?:cell|line)_magic(\(.*\))\s*$")
_RETURNS_REPORT = re.compile(r"(^|\s)(-q?oq?|--output)(\s|$)")

FILENAMES = {
    "time": ("<timed exec>", "<timed eval>"),
    "timeit": ("<magic-timeit>",),
    "prun": ("<string>",),
    "capture": (),  # it runs its body as a cell of its own, outside the history
}
_FRAGMENT_FILES = {name for names in FILENAMES.values() for name in names}
_TIMEIT_OPTIONS = re.compile(r"^(\s*-[nrp]\s*\d+|\s*-[tcqo]+\b)*\s*")


@dataclass(frozen=True, eq=False)
class Cell:
    """One run of a cell: all its Python, and the parts of it that magics such as `%%time` ran."""

    document: Document
    fragments: tuple[Fragment, ...]


class CellIndex:
    """A resolver for one shell. It reads the history, so it knows cells that ran before it."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell: Any = shell
        self._announced: dict[tuple[int, str], tuple[str, str | None]] = {}
        self._stored: list[Cell] = []  # by their number in the history
        self._newest: dict[str, Cell] = {}  # of each text, the latest last
        self._found: dict[tuple[str, CodeType | None], Document | None] = {}
        # The places of earlier checks hold the documents, whose trees are compared by identity.
        self._cell = functools.cache(self._read_cell)

    def announce(self, typed: str, cell_id: str | None, number: int | None = None) -> None:
        """Note what the history will lack of a cell: its id, and its last blank lines."""
        number = number or len(self._shell.history_manager.input_hist_raw)
        self._announced[number, typed.rstrip()] = typed, cell_id
        self._read_history()

    def remember(self, typed: str, cell_id: str | None = None) -> None:
        """Note a cell that the history will not get. The body of a `%%capture` is no cell."""
        self._read_history()
        latest, text = next(reversed(self._newest), ""), typed.strip()
        if latest == text or (latest.endswith(text) and "%%capture" in latest.removesuffix(text)):
            return
        self._add(self._cell(typed, self._shell.execution_count, cell_id, self._to_python(typed)))

    def __call__(self, code: CodeType) -> Document | None:
        self._read_history()
        name = code.co_filename
        if name in _FRAGMENT_FILES:
            if (name, code) not in self._found:
                self._found[name, code] = self._fragment(code)
            return self._found[name, code]
        if (name, None) not in self._found:
            self._found[name, None] = self._whole_cell(name)
        return self._found[name, None]

    def documents(self) -> list[Document]:
        """Each distinct cell once, newest first."""
        return [cell.document for cell in self._cells()]

    def runs(self) -> list[Cell]:
        """Those in the history, oldest first."""
        self._read_history()
        return self._stored[1:]

    def _cells(self) -> list[Cell]:
        self._read_history()
        return list(self._newest.values())[::-1]

    def _read_history(self) -> None:
        """Only the new entries, so that a long session costs a cell no more than a short one."""
        history = self._shell.history_manager
        raw, compiled = history.input_hist_raw, history.input_hist_parsed
        length = min(len(raw), len(compiled))
        del self._stored[length:]  # after `%reset`
        for number in range(len(self._stored), length):
            text = raw[number]
            typed, cell_id = self._announced.get((number, text.rstrip()), (text, None))
            self._stored.append(self._cell(typed, number, cell_id, compiled[number]))
            self._add(self._stored[number])

    def _add(self, cell: Cell) -> None:
        text = cell.document.source.text.strip()
        if cell.document.compiled:
            self._newest.pop(text, None)
            self._newest[text] = cell
        self._found = {}  # a kernel gives a cell that is run again its old file name

    def _read_cell(self, typed: str, number: int, cell_id: str | None, compiled: str) -> Cell:
        digest = hashlib.sha256(typed.rstrip().encode(errors="replace")).hexdigest()[:8]
        source = Source(f"In[{number}]", typed, cell_id=cell_id)
        document = Document(f"cell-{number}-{digest}", source, compiled, line_map(typed, compiled))
        return Cell(document, tuple(_fragments(document, self._to_python)))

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
        for cell in self._cells():
            whole = cell.document
            if _has_the_python(whole, cached):
                source, number = whole.source, number or whole.number
                return self._cell(source.text, number, source.cell_id, whole.compiled).document
            for part in cell.fragments:
                if part.magic == "capture" and _has_the_python(part.document, cached):
                    return part.document
        return self._cell(cached, number or 0, None, cached).document

    def _fragment(self, code: CodeType) -> Document | None:
        for cell in self._cells():
            for part in cell.fragments:
                if part.made(code, self._shell.compile.flags):
                    return part.document
        return None

    def _to_python(self, typed: str) -> str:
        # Only the static transformations: the others can print, or depend on the variables.
        try:
            python = self._shell.input_transformer_manager.transform_cell(typed)
        except (SyntaxError, RuntimeError):
            return ""
        return unwrap(python, self._to_python)


def _has_the_python(document: Document, python: str) -> bool:
    return (document.compiled or "").rstrip().splitlines() == python.rstrip().splitlines()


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
    typed, cell_id = info.raw_cell or "", getattr(info, "cell_id", None)
    if info.store_history:
        register(shell).announce(typed, cell_id or running_cell_id(shell), number)
    else:  # a nested cell does not have the id of the notebook's
        register(shell).remember(typed, cell_id)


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
    document: Document

    def made(self, code: CodeType, flags: int) -> bool:
        if code.co_filename not in FILENAMES.get(self.magic, ()):
            return False
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            tree = ast.parse(self.document.compiled or "")
            if self.magic == "timeit" and code.co_qualname == "inner":
                return _is_pasted_into(tree, code)
            return any(code in codes_in(whole) for whole in _compilations(tree, flags))
        return False


def _fragments(document: Document, transform: Transform) -> Iterator[Fragment]:
    """The parts of a compiled cell that are handed to magics as text."""
    for text, line in zip(split_lines(document.compiled or ""), document.typed_lines, strict=True):
        call = magic_call(text)
        if len(call) < 2 or call[0] not in FILENAMES:
            continue
        magic, statement = call[:2]
        if magic == "timeit":
            statement = _TIMEIT_OPTIONS.sub("", statement)
        if len(call) == 2:
            python = transform(statement)
            lines = (line,) * len(split_lines(python))
            yield Fragment(magic, replace(document, compiled=python, typed_lines=lines))
        # The set-up statement of `%%timeit` and its body both count their lines from 1.
        elif magic != "timeit" or not statement:
            python = transform(call[2])
            lines = tuple(line + number for number in line_map(call[2], python))
            body = replace(document, compiled=python, typed_lines=lines)
            yield Fragment(magic, body)
            yield from _fragments(body, transform)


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
