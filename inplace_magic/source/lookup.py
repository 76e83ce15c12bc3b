"""From a code object and an offset to the text that the user typed, if that is what ran."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.machinery
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
import tokenize
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Literal

from inplace_magic.report import Source
from inplace_magic.source import names
from inplace_magic.source.bindings import BindingIndex, Scope

Origin = Literal["user", "library", "torch"]
Span = tuple[int | None, int | None, int | None, int | None]
Position = tuple[int, int]  # a line from 1, and a column in characters
Located = ast.expr | ast.stmt | ast.keyword

_LINE_END = re.compile(r"\r\n|\r|\n")
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_GENERATED = re.compile(r"^<eval_with_key>|^<frozen |[\\/]torchinductor_")

_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree, dis.opmap["BINARY_OP"]}


def split_lines(text: str) -> list[str]:
    """As the compiler does, while `str.splitlines` also breaks at a form feed."""
    return _LINE_END.split(text)


@dataclass(frozen=True, eq=False)
class Document:
    """A cell or a file, with the Python that was compiled from it."""

    key: str
    source: Source
    compiled: str | None = None  # where it differs from the typed text, as IPython's cells do
    typed_lines: tuple[int, ...] = ()  # for each compiled line, the typed line that it came from

    @property
    def number(self) -> int:
        """A cell's execution count, and 0 for a file."""
        found = re.fullmatch(r"In\[(\d+)\]", self.source.label)
        return int(found[1]) if found else 0

    @property
    def is_file(self) -> bool:
        """Whether it is a whole module, as opposed to a cell that others will follow."""
        return self.compiled is None and self.source.path is not None and not self.number

    @functools.cached_property
    def lines(self) -> list[str]:
        return split_lines(self.source.text)

    @functools.cached_property
    def tree(self) -> ast.Module | None:
        """The compiled code's syntax tree, with the line numbers of the typed text."""
        text = self.source.text if self.compiled is None else self.compiled
        try:
            with warnings.catch_warnings(action="ignore"):  # the user has seen them once already
                tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            return None
        if self.typed_lines:
            for node in ast.walk(tree):
                self._renumber(node)
        names.mark(tree, is_cell=self.source.path is None)
        return tree

    def _renumber(self, node: ast.AST) -> None:
        for name in ("lineno", "end_lineno"):
            line = getattr(node, name, None)
            if line:
                setattr(node, name, self.typed_line(line))

    @functools.cached_property
    def index(self) -> BindingIndex:
        """Its scopes, and where each variable is bound and read."""
        return BindingIndex(self.parents)

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        if self.tree is None:
            return {}
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def typed_line(self, compiled_line: int) -> int:
        if not self.typed_lines:
            return compiled_line
        return self.typed_lines[min(compiled_line, len(self.typed_lines)) - 1]

    def line(self, number: int) -> str:
        if not 0 < number <= len(self.lines):
            return ""
        return self.lines[number - 1]

    def is_verbatim(self, line: int) -> bool:
        """Whether this typed line was compiled as it stands, so that its columns can be trusted."""
        return self.compiled is None or self._compiled_lines.get(line) == self.line(line)

    def character_column(self, line: int, byte_column: int) -> int:
        return len(self.line(line).encode()[:byte_column].decode(errors="ignore"))

    def start_of(self, node: Located) -> Position:
        return node.lineno, self.character_column(node.lineno, node.col_offset)

    def end_of(self, node: Located) -> Position:
        line = node.end_lineno or node.lineno
        return line, self.character_column(line, node.end_col_offset or 0)

    def text_between(self, start: Position, end: Position) -> str:
        lines = self.lines[start[0] - 1 : end[0]]
        lines[-1] = lines[-1][: end[1]]
        return "\n".join(lines)[start[1] :]

    def text_of(self, node: Located) -> str:
        """The node as the user typed it."""
        return self.text_between(self.start_of(node), self.end_of(node))

    def scope_of_code(self, code: CodeType) -> Scope | None:
        """The function or the module whose body this code, or this comprehension, is a part of."""
        if code.co_name == "<module>":
            return self.tree
        for line, end_line, column, end_column in reversed(list(code.co_positions())):
            if line is None or end_line is None:
                continue
            node = self._spans.get(
                (self.typed_line(line), self.typed_line(end_line), column, end_column)
            )
            if isinstance(node, ast.Name):
                scope = self.index.scope_of(node)
                is_named = getattr(scope, "name", "") == code.co_name
                return scope if is_named or code.co_name.startswith("<") else None
        return None

    def node_at(self, span: Span) -> ast.expr | ast.stmt | None:
        if span in self._spans:
            return self._spans[span]
        line, end_line, column, end_column = span
        if column is None:
            return None
        # A method call that is spread over lines starts, for Python, at the method's name.
        for (_, last, _, end), node in self._spans.items():
            if (last, end) != (end_line, end_column) or not isinstance(node, ast.Call):
                continue
            if isinstance(node.func, ast.Attribute) and node.func.end_lineno == line != node.lineno:
                return node
        return None

    @functools.cached_property
    def _spans(self) -> dict[Span, ast.expr | ast.stmt]:
        # Parents come first, so that of a statement and its sole expression the latter stays.
        return {
            (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset): node
            for node in self.parents
            if isinstance(node, ast.expr | ast.stmt)
        }

    @functools.cached_property
    def _compiled_lines(self) -> dict[int, str]:
        numbered = list(enumerate(split_lines(self.compiled or ""), 1))
        return {self.typed_line(number): text for number, text in reversed(numbered)}

    def has_the_text_of(self, other: Document) -> bool:
        """Whether they are runs of one cell."""
        return self.source.text.strip() == other.source.text.strip()


@dataclass(frozen=True, eq=False)
class Place:
    """One frame of a call stack, resolved to the expression that it was running."""

    filename: str
    function: str
    origin: Origin
    line: int
    document: Document | None = None  # None in torch, and for code whose text is gone
    node: ast.expr | ast.stmt | None = None
    edited: bool = False  # its file has changed since this code was compiled

    @property
    def label(self) -> str:
        if self.document:
            return self.document.source.label
        return short_path(self.filename)

    @property
    def code(self) -> str:
        if self.document:
            return self.document.line(self.line).strip()
        if self.edited:
            return ""
        return linecache.getline(self.filename, self.line).strip()

    @property
    def statement(self) -> ast.stmt | None:
        if self.document is None or self.node is None:
            return None
        return self.document.index.statement_of(self.node)

    def __str__(self) -> str:
        return f"{self.label}, line {self.line}"


Resolver = Callable[[CodeType], Document | None]
resolvers: list[Resolver] = []  # asked before the file system; a shell adds one for its cells


def known_cells() -> list[Document]:
    """The cells that the running shell has been given, newest first."""
    return [cell for resolver in resolvers for cell in getattr(resolver, "documents", list)()]


def documents_near(stack: Sequence[Place], *more: Document) -> list[Document]:
    """Where to look for a definition: the stack's documents, innermost first, then the cells.

    Of several runs of one cell, it has only the first that it meets.
    """
    on_stack = filter(None, (place.document for place in reversed(stack)))
    by_text: dict[str, Document] = {}
    for document in (*on_stack, *known_cells(), *more):
        by_text.setdefault(document.source.text.strip(), document)
    return list(by_text.values())


def locate(code: CodeType, offset: int) -> Place:
    """The place of the instruction at `offset`, a frame's `f_lasti`."""
    origin = origin_of(code.co_filename)
    line, end_line, column, end_column = _positions(code, id(code))[max(offset, 0) // 2]
    line = line or code.co_firstlineno
    if origin == "torch":
        return Place(code.co_filename, code.co_qualname, origin, line)
    document = document_of(code)
    if document is None:
        edited = _on_disk(code.co_filename) is not None
        return Place(code.co_filename, code.co_qualname, origin, line, edited=edited)
    line, end_line = document.typed_line(line), document.typed_line(end_line or line)
    node = document.node_at((line, end_line, column, end_column))
    return Place(code.co_filename, code.co_qualname, origin, line, document, node)


@functools.lru_cache(maxsize=128)
def _positions(code: CodeType, identity: int) -> list[Span]:
    """Code objects can compare equal and stand at other columns, so the identity is in the key."""
    return list(code.co_positions())


def document_of(code: CodeType) -> Document | None:
    """The text that this code was compiled from, if it can still be had."""
    for resolver in reversed(resolvers):
        if document := resolver(code):
            return document
    filename = code.co_filename
    if document := _on_disk(filename):
        return None if _is_outdated(code, id(code), document.source.text) else document
    text = "".join(linecache.getlines(filename))
    if not text:
        return None
    return _from_text(filename, text)


def _on_disk(filename: str) -> Document | None:
    with contextlib.suppress(OSError, ValueError, SyntaxError):
        status = os.stat(filename)
        return _read_file(os.path.abspath(filename), status.st_mtime_ns, status.st_size)
    return None


@functools.lru_cache(maxsize=4096)
def origin_of(filename: str) -> Origin:
    """Whose code this is. Ours and generated code count as torch's: neither is ever blamed."""
    if filename.startswith(_hidden_folders()) or _GENERATED.search(filename):
        return "torch"
    if filename.endswith((".pyx", ".pxi")):  # Cython's frames have only a relative path
        return "library"
    if _INSTALLED.search(filename) or filename.startswith(sysconfig.get_path("stdlib")):
        return "library"
    return "user"


def short_path(filename: str) -> str:
    """A path as a reader wants it: from its package's root, or from the working folder."""
    if installed := list(_INSTALLED.finditer(filename)):
        return filename[installed[-1].end() :]
    with contextlib.suppress(OSError):
        return filename.removeprefix(os.getcwd() + os.sep)
    return filename


def module_of(filename: str) -> str:
    """The name under which this file was imported, if it was."""
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == filename:
            return name
    return ""


@functools.cache
def _hidden_folders() -> tuple[str, ...]:
    folders = [os.path.dirname(os.path.dirname(__file__))]  # this package
    torch = importlib.util.find_spec("torch")
    if torch:
        folders += torch.submodule_search_locations or ()
    return tuple(folder + os.sep for folder in folders)


@functools.lru_cache(maxsize=256)
def _read_file(path: str, modified: int, size: int) -> Document:
    """The time and the size are there to miss the cache once the file has changed."""
    with tokenize.open(path) as file:
        text = file.read()
    return Document(path, Source(short_path(path), text, path, origin_of(path) == "library"))


@functools.lru_cache(maxsize=256)
def _from_text(filename: str, text: str) -> Document:
    return Document(filename, Source(short_path(filename), text))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of every function within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=1024)
def _is_outdated(code: CodeType, identity: int, text: str) -> bool:
    """Whether the code is known not to come from this text. `identity` is as in `_positions`."""
    running = _facts(code)
    for other in _functions_in(text):
        is_its = other.co_firstlineno == code.co_firstlineno and other.co_name == code.co_name
        if is_its and running <= _facts(other):
            return False
    return not _was_rewritten(code)


def _facts(code: CodeType) -> set[Hashable]:
    """Each name, operator and number, with where it stands."""
    facts: set[Hashable] = set()
    for each in dis.get_instructions(code):
        is_number = each.opname.startswith("LOAD_") and type(each.argval) in (bool, int, float)
        if each.opcode in _NAMING or is_number:
            facts.add((each.positions, repr(each.argval)))
    return facts


@functools.lru_cache(maxsize=64)
def _functions_in(text: str) -> list[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):  # the user has seen them once already
            return list(codes_in(compile(text, "<text>", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _was_rewritten(code: CodeType) -> bool:
    """pytest, `torch.compile` and type checkers change the code, and keep its positions."""
    for name in (*code.co_names, *code.co_varnames):
        if name.startswith("@") or (name.startswith("__") and not name.endswith("__")):
            return True
    if code.co_name.startswith("torch_dynamo_"):
        return True
    module = sys.modules.get(module_of(code.co_filename))
    loader = getattr(module, "__dict__", {}).get("__loader__")
    return loader is not None and type(loader) is not importlib.machinery.SourceFileLoader
