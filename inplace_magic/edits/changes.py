"""Changes to the text, finer than lines, so that comments and formatting survive them."""

import ast
import itertools
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field

from inplace_magic.report import Edit
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document, Located, Position

_TAKES_A_SUFFIX = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
_DELETED = "\0"  # marks a line that is to go. No source can have this character


@dataclass(frozen=True, order=True)
class Change:
    """Puts `text` in place of what stands between two positions of a document."""

    key: str
    start: Position
    end: Position
    order: tuple[int, int]  # among insertions at one position, so that brackets nest
    text: str
    document: Document = field(compare=False)

    @property
    def lines(self) -> range:
        return range(self.start[0], self.end[0] + 1)


Changes = tuple[Change, ...]  # empty where the edit cannot be made


def splice(document: Document, start: Position, end: Position, text: str) -> Change:
    return Change(document.key, start, end, (0, 0), text, document)


def _insert(document: Document, at: Position, order: tuple[int, int], text: str) -> Change:
    return Change(document.key, at, at, order, text, document)


def replace(document: Document, node: Located, text: str) -> Change:
    return splice(document, document.start_of(node), document.end_of(node), text)


def wrap(document: Document, node: Located, before: str, after: str) -> Changes:
    size = len(document.text_of(node))
    found = []
    if before:
        found.append(_insert(document, document.start_of(node), (1, -size), before))
    if after:
        found.append(_insert(document, document.end_of(node), (-1, size), after))
    return tuple(found)


def with_method(document: Document, node: ast.expr, method: str) -> Changes:
    if isinstance(node, _TAKES_A_SUFFIX):
        return wrap(document, node, "", f".{method}()")
    return wrap(document, node, "(", f").{method}()")


def as_operand(document: Document, node: ast.expr) -> str:
    """Its text, in brackets unless any operator or method can be applied to it as it is."""
    text = document.text_of(node)
    return text if isinstance(node, _TAKES_A_SUFFIX) else f"({text})"


def cloned(document: Document, node: ast.expr) -> Changes:
    return with_method(document, node, "clone")


def with_keyword(document: Document, call: ast.Call, keyword: str) -> Changes:
    """Add `name=value` as the last argument."""
    given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if not given:
        line, column = document.end_of(call)
        at = line, column - 1
        return (splice(document, at, at, keyword),)
    at = document.end_of(max(given, key=syntax.end))
    if document.line(at[0])[at[1] :].lstrip().startswith("))"):
        return ()  # the last argument may be in brackets of its own
    return (splice(document, at, at, f", {keyword}"),)


def without_keyword(document: Document, call: ast.Call, name: str) -> Changes:
    """Drop a keyword argument, and the comma before it."""
    keyword = syntax.keyword_of(call, name)
    if keyword is None:
        return ()
    given: list[Located] = [*call.args, *call.keywords]
    ahead = [each for each in given if syntax.span(each) < syntax.span(keyword)]
    if not ahead:
        return ()
    start = document.end_of(max(ahead, key=syntax.span))
    if document.text_between(start, document.start_of(keyword)).strip() != ",":
        return ()  # a comment or a bracket would go with it
    return (splice(document, start, document.end_of(keyword), ""),)


def indent_of(document: Document, statement: ast.stmt) -> str | None:
    """None if something else stands before it on its line."""
    line, column = document.start_of(statement)
    lead = document.line(line)[:column]
    if lead.strip():
        return None
    return lead


def indent_if_alone(document: Document, first: ast.stmt, last: ast.stmt) -> str | None:
    """None unless the statements from `first` to `last` have their lines to themselves."""
    line, column = document.end_of(last)
    if document.line(line)[column:].strip()[:1] not in ("", "#"):
        return None
    return indent_of(document, first)


def before(document: Document, statement: ast.stmt, *lines: str) -> Changes:
    """No statement can go before an `elif`, or between a definition and its decorators."""
    if document.text_of(statement).startswith("elif") or hasattr(statement, "decorator_list"):
        return ()
    indent = indent_of(document, statement)
    if indent is None:
        text = "".join(f"{line}; " for line in lines)
        return (_insert(document, document.start_of(statement), (0, -1), text),)
    text = textwrap.indent("".join(f"{line}\n" for line in lines), indent)
    return (_insert(document, (statement.lineno, 0), (-3, 0), text),)


def after(document: Document, statement: ast.stmt, code: str) -> Change:
    """For a simple statement, whose comment stays with it."""
    indent, end = indent_if_alone(document, statement, statement), document.end_of(statement)
    if indent is None:
        return _insert(document, end, (2, 0), f"; {code}")
    return _insert(document, end_of_line(document, statement), (2, 0), f"\n{indent}{code}")


def end_of_line(document: Document, statement: ast.stmt) -> Position:
    line = document.end_of(statement)[0]
    return line, len(document.line(line))


def in_block(document: Document, statements: list[ast.stmt], head: str) -> Changes:
    """Indent consecutive statements under `head`. Nothing if that would change their meaning."""
    indent = indent_if_alone(document, statements[0], statements[-1])
    if indent is None or any(map(has_string_over_lines, statements)):
        return ()
    level = "\t" if "\t" in indent else "    "
    first, last = statements[0].lineno, document.end_of(statements[-1])[0]
    head = "".join(f"{indent}{line}\n" for line in head.split("\n"))
    found = [_insert(document, (first, 0), (-2, 0), head + level)]
    for line in range(first + 1, last + 1):
        if document.line(line).strip():
            found.append(_insert(document, (line, 0), (-2, 0), level))
    return tuple(found)


def deleted(document: Document, statement: ast.stmt) -> Changes:
    """Its lines go whole. Nothing if it shares one, or is all of its block."""
    if indent_if_alone(document, statement, statement) is None:
        return ()
    if flow.block_of(document, statement) == [statement]:
        return ()
    return (splice(document, (statement.lineno, 0), end_of_line(document, statement), _DELETED),)


def has_string_over_lines(statement: ast.stmt) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.Constant | ast.JoinedStr) and node.lineno != node.end_lineno:
            return True
    return False


def lines_of(changes: Iterable[Change]) -> set[tuple[str, int]]:
    return {(change.key, line) for change in changes for line in change.lines}


def are_sound(changes: Iterable[Change]) -> bool:
    """Whether none overlaps another, and each lies in a line that was compiled as typed."""
    ordered = sorted(set(changes))
    for one, following in itertools.pairwise(ordered):
        if one.key == following.key and one.end > following.start:
            return False
    for change in ordered:
        if not all(map(change.document.is_verbatim, change.lines)):
            return False
    return bool(ordered)


def in_library(changes: Iterable[Change]) -> bool:
    return any(change.document.source.library for change in changes)


def to_edits(changes: Iterable[Change]) -> tuple[Edit, ...]:
    """Those that share a line make one edit. The last comes first, so that columns stay true."""
    edits: list[Edit] = []
    for change in sorted(set(changes), reverse=True):
        (first, start), (last, end) = change.start, change.end
        rest = Edit(change.key, last, last, change.document.line(last))
        if edits and (edits[-1].source, edits[-1].line) == (change.key, last):
            rest = edits.pop()
        text = change.document.line(first)[:start] + change.text + rest.text[end:]
        edits.append(Edit(change.key, first, rest.end_line, text))
    return tuple(map(_without_deleted, reversed(edits)))


def _without_deleted(edit: Edit) -> Edit:
    lines = [line for line in edit.text.split("\n") if line != _DELETED]
    return Edit(edit.source, edit.line, edit.end_line, "\n".join(lines))
