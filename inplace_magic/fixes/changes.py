"""Changes to the text, finer than lines, so that comments and formatting survive them."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from inplace_magic.code.source import Document
from inplace_magic.report import Edit

Position = tuple[int, int]  # a line from 1, and a column in characters
Located = ast.expr | ast.stmt | ast.keyword

_TAKES_A_SUFFIX = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


@dataclass(frozen=True, order=True)
class Change:
    key: str
    start: Position
    end: Position
    order: tuple[int, int]  # among insertions at one position, so that brackets nest
    text: str
    document: Document = field(compare=False)


def start_of(document: Document, node: Located) -> Position:
    return node.lineno, document.character_column(node.lineno, node.col_offset)


def end_of(document: Document, node: Located) -> Position:
    line = node.end_lineno or node.lineno
    return line, document.character_column(line, node.end_col_offset or 0)


def between(document: Document, start: Position, end: Position) -> str:
    lines = document.lines[start[0] - 1 : end[0]]
    lines[-1] = lines[-1][: end[1]]
    return "\n".join(lines)[start[1] :]


def text_of(document: Document, node: Located) -> str:
    return between(document, start_of(document, node), end_of(document, node))


def splice(document: Document, start: Position, end: Position, text: str) -> Change:
    return Change(document.key, start, end, (0, 0), text, document)


def replace(document: Document, node: Located, text: str) -> Change:
    return splice(document, start_of(document, node), end_of(document, node), text)


def wrap(document: Document, node: Located, before: str, after: str) -> tuple[Change, ...]:
    start, end = start_of(document, node), end_of(document, node)
    size = len(text_of(document, node))
    ends = ((start, (1, -size), before), (end, (-1, size), after))
    return tuple(
        Change(document.key, at, at, key, text, document) for at, key, text in ends if text
    )


def cloned(document: Document, node: ast.expr) -> tuple[Change, ...]:
    bare = isinstance(node, _TAKES_A_SUFFIX)
    return wrap(document, node, *(("", ".clone()") if bare else ("(", ").clone()")))


def indent_of(document: Document, statement: ast.stmt) -> str | None:
    """None if something else stands before it on its line."""
    line, column = start_of(document, statement)
    lead = document.line(line)[:column]
    return None if lead.strip() else lead


def before(document: Document, statement: ast.stmt, *lines: str) -> tuple[Change, ...]:
    """Nothing for an `elif` or a decorated definition, where no statement can go."""
    at, indent = start_of(document, statement), indent_of(document, statement)
    if text_of(document, statement).startswith("elif") or hasattr(statement, "decorator_list"):
        return ()
    text = "".join(f"{code}; " if indent is None else f"{code}\n{indent}" for code in lines)
    return (Change(document.key, at, at, (0, -1), text, document),)


def after(document: Document, statement: ast.stmt, code: str) -> Change:
    """For a simple statement, whose comment stays with it."""
    (line, column), indent = end_of(document, statement), indent_of(document, statement)
    rest = document.line(line)[column:].strip()
    if indent is None or (rest and not rest.startswith("#")):
        at, text = (line, column), f"; {code}"
    else:
        at, text = (line, len(document.line(line))), f"\n{indent}{code}"
    return Change(document.key, at, at, (2, 0), text, document)


def in_block(document: Document, statements: list[ast.stmt], head: str) -> tuple[Change, ...]:
    """Indent consecutive statements under `head`. Nothing if that would change their meaning."""
    first, (last, column) = statements[0].lineno, end_of(document, statements[-1])
    indent, rest = indent_of(document, statements[0]), document.line(last)[column:].strip()
    parts = (part for statement in statements for part in ast.walk(statement))
    strings = (each for each in parts if isinstance(each, ast.Constant | ast.JoinedStr))
    if (
        indent is None
        or rest[:1] not in ("", "#")
        or any(s.lineno != s.end_lineno for s in strings)
    ):
        return ()
    step = "\t" if "\t" in indent else "    "
    head = "".join(f"{indent}{line}\n" for line in head.split("\n"))
    return tuple(
        Change(document.key, (n, 0), (n, 0), (-2, 0), (head if n == first else "") + step, document)
        for n in range(first, last + 1)
        if document.line(n).strip()
    )


def lines_of(changes: Iterable[Change]) -> set[tuple[str, int]]:
    return {(c.key, line) for c in changes for line in range(c.start[0], c.end[0] + 1)}


def are_sound(changes: Iterable[Change]) -> bool:
    """Whether none overlaps another, and each lies in a line that was compiled as typed."""
    ordered = sorted(set(changes))
    apart = all(a.key != b.key or a.end <= b.start for a, b in itertools.pairwise(ordered))
    spans = ((c.document, line) for c in ordered for line in range(c.start[0], c.end[0] + 1))
    return bool(ordered) and apart and all(document.is_verbatim(line) for document, line in spans)


def to_edits(changes: Iterable[Change]) -> tuple[Edit, ...]:
    edits = []
    for run in _sharing_lines(sorted(set(changes))):
        document, first, last = run[0].document, run[0].start[0], run[-1].end[0]
        at, text = (first, 0), ""
        for change in run:
            text += between(document, at, change.start) + change.text
            at = change.end
        edits.append(Edit(document.key, first, last, text + document.line(last)[at[1] :]))
    return tuple(edits)


def _sharing_lines(changes: list[Change]) -> Iterator[list[Change]]:
    run: list[Change] = []
    for change in changes:
        if run and (run[-1].key, run[-1].end[0]) != (change.key, change.start[0]):
            yield run
            run = []
        run.append(change)
    if run:
        yield run
