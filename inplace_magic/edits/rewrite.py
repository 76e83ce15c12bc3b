"""An edit that inserts, moves and deletes whole statements, in the user's formatting."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from inplace_magic.edits import changes
from inplace_magic.edits.changes import Change, Changes
from inplace_magic.edits.repair import UNEDITABLE, Declined, Proposal, known
from inplace_magic.report import Edit, Fix
from inplace_magic.source import flow
from inplace_magic.source.lookup import Document


class Rewrite:
    """Gathers the parts of one edit. Any part that cannot be made raises `Declined`."""

    def __init__(self, found: Iterable[Change] = ()) -> None:
        self._changes = list(found)
        self._deleted: list[tuple[Document, ast.stmt]] = []

    def change(self, found: Iterable[Change]) -> None:
        self._changes += found

    def mentions(self, name: str) -> bool:
        return any(name in change.text for change in self._changes)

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
        if not changes.can_be_preceded(document, statement):
            raise Declined(UNEDITABLE)
        text = "".join(f"{line}\n" for line in _indented(lines, _indent(document, statement)))
        at = statement.lineno, 0
        self._changes.append(changes.splice(document, at, at, text))

    def insert_after(self, document: Document, statement: ast.stmt, lines: Sequence[str]) -> None:
        # Lines can follow `a; b`, where this is `b`.
        block = flow.block_of(document, statement)
        first = next((each for each in block if each.end_lineno == statement.lineno), statement)
        indent = known(changes.indent_if_alone(document, first, statement), UNEDITABLE)
        text = "".join(f"\n{line}" for line in _indented(lines, indent))
        last = document.end_of(statement)[0]
        at = last, len(document.line(last))
        self._changes.append(changes.splice(document, at, at, text))

    def delete(self, document: Document, statement: ast.stmt) -> None:
        _indent(document, statement)
        self._deleted.append((document, statement))

    def take(self, document: Document, *statements: ast.stmt) -> list[str]:
        """Deletes them, and gives their lines to be inserted elsewhere."""
        self._deleted += ((document, statement) for statement in statements)
        return [line for statement in statements for line in self.lines_of(document, statement)]

    def finish(self, title: str, explanation: str) -> Proposal:
        documents = [change.document for change in self._changes]
        documents += [document for document, _ in self._deleted]
        if any(document.source.library for document in documents):
            raise Declined("a line that would have to change is in an installed package")
        is_sound = changes.are_sound(self._changes) if self._changes else bool(self._deleted)
        if not is_sound or self._empties_a_block():
            raise Declined(UNEDITABLE)
        edits = list(changes.to_edits(self._changes))
        for document, statement in self._deleted:
            edits = _with_deletion(edits, document, statement)
        edits.sort(key=lambda edit: (edit.source, edit.line))
        fix = Fix(title, "structural", edits=tuple(edits), explanation=explanation)
        return Proposal(fix, tuple(documents))

    def _empties_a_block(self) -> bool:
        gone = {statement for _, statement in self._deleted}
        return any(set(flow.block_of(*each)) <= gone for each in self._deleted)


def unused_name(document: Document, name: str, prefix: str) -> str:
    while name in document.source.text:
        name = f"{prefix}_{name}"
    return name


def one_level(document: Document, compound: ast.With | ast.FunctionDef) -> str:
    """The indentation of its body, beyond its own."""
    outer = changes.indent_of(document, compound) or ""
    inner = changes.indent_of(document, compound.body[0]) or ""
    return inner.removeprefix(outer) or "    "


def _indent(document: Document, statement: ast.stmt) -> str:
    """A statement that shares its line with another cannot be moved, or be written beside."""
    return known(changes.indent_if_alone(document, statement, statement), UNEDITABLE)


def _indented(lines: Sequence[str], indent: str) -> list[str]:
    return [indent + line if line.strip() else "" for line in lines]


def _with_deletion(edits: list[Edit], document: Document, statement: ast.stmt) -> list[Edit]:
    """Lines that were inserted beside the statement take its place."""
    first, last = statement.lineno, document.end_of(statement)[0]
    kept = []
    inserted: list[str] = []
    for edit in edits:
        if edit.source == document.key and first <= edit.line <= last:
            lines = edit.text.split("\n")
            lines.remove(document.line(edit.line))
            inserted += lines
        else:
            kept.append(edit)
    return [*kept, Edit(document.key, first, last, "\n".join(inserted))]
