"""An edit that inserts, moves and deletes whole statements, in the user's formatting."""

import ast
import textwrap
from collections.abc import Iterable, Sequence

from inplace_magic.edits import changes
from inplace_magic.edits.changes import Change, Changes
from inplace_magic.edits.repair import UNEDITABLE, Declined, Proposal, known
from inplace_magic.report import Scope
from inplace_magic.source import flow
from inplace_magic.source.lookup import Document


class Rewrite:
    """Gathers the parts of one edit. Any part that cannot be made raises `Declined`."""

    def __init__(self, found: Iterable[Change] = ()) -> None:
        self._changes = list(found)
        self._deleted: set[ast.stmt] = set()

    def change(self, found: Sequence[Change]) -> None:
        if not found:
            raise Declined(UNEDITABLE)
        self._changes += found

    def unused_name(self, document: Document, name: str, prefix: str) -> str:
        while name in document.source.text or any(name in change.text for change in self._changes):
            name = f"{prefix}_{name}"
        return name

    def lines_of(self, document: Document, statement: ast.stmt, within: Changes = ()) -> list[str]:
        """Its lines with their comments, without the indentation that they share.

        The changes `within` are made in these lines alone. Each stays in one line.
        """
        indent = _indent(document, statement)
        numbers = range(statement.lineno, document.end_of(statement)[0] + 1)
        if changes.has_string_over_lines(statement) or not all(map(document.is_verbatim, numbers)):
            raise Declined(UNEDITABLE)
        edited = {edit.line: edit.text for edit in changes.to_edits(within)}
        return [edited.get(line, document.line(line)).removeprefix(indent) for line in numbers]

    def insert_before(self, document: Document, statement: ast.stmt, lines: Sequence[str]) -> None:
        _indent(document, statement)
        self.change(changes.before(document, statement, *lines))

    def insert_after(self, document: Document, statement: ast.stmt, lines: Sequence[str]) -> None:
        # Lines can follow `a; b`, where this is `b`.
        block = flow.block_of(document, statement)
        first = next((each for each in block if each.end_lineno == statement.lineno), statement)
        indent = known(changes.indent_if_alone(document, first, statement), UNEDITABLE)
        text = textwrap.indent("".join(f"\n{line}" for line in lines), indent)
        at = changes.end_of_line(document, statement)
        self._changes.append(changes.splice(document, at, at, text))

    def delete(self, document: Document, statement: ast.stmt) -> None:
        self._deleted.add(statement)
        if self._deleted.issuperset(flow.block_of(document, statement)):
            raise Declined(UNEDITABLE)
        self.change(changes.deleted(document, statement))

    def take(self, document: Document, *statements: ast.stmt) -> list[str]:
        """Deletes them, and gives their lines to be inserted elsewhere."""
        for statement in statements:
            self.delete(document, statement)
        return [line for statement in statements for line in self.lines_of(document, statement)]

    def finish(self, title: str, explanation: str, scope: Scope = "structural") -> Proposal:
        if changes.in_library(self._changes):
            raise Declined("a line that would have to change is in an installed package")
        if not changes.are_sound(self._changes):
            raise Declined(UNEDITABLE)
        return Proposal.of(tuple(self._changes), scope, title, explanation)


def one_level(document: Document, compound: ast.With | ast.FunctionDef) -> str:
    """The indentation of its body, beyond its own."""
    outer = changes.indent_of(document, compound) or ""
    inner = changes.indent_of(document, compound.body[0]) or ""
    return inner.removeprefix(outer) or "    "


def _indent(document: Document, statement: ast.stmt) -> str:
    """A statement that shares its line with another cannot be moved, or be written beside."""
    return known(changes.indent_if_alone(document, statement, statement), UNEDITABLE)
