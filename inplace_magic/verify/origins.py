"""Tells which line, backward or step of the code as written one of an edited run is."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from inplace_magic.render.diff import apply_edits, growth
from inplace_magic.report import Edit, Source
from inplace_magic.source.lookup import Place

# A source's text and a line in it. Its key would differ between two runs of a cell.
TextLine = tuple[str, int]
Edits = Mapping[Source, Sequence[Edit]]

_BACKWARDS = ("backward", "manual_backward", "grad")


def line_of(place: Place) -> TextLine:
    text = place.document.source.text.strip() if place.document else place.filename
    return text, place.node.lineno if place.node else place.line


def lines_before(line: TextLine, edits: Edits) -> frozenset[TextLine]:
    """The lines as written that this line of an edited run stands for."""
    text, number = line
    edited = _by_new_text(edits).get(text)
    return edited.old_lines(number) if edited else frozenset({line})


def is_written_by(line: TextLine, edits: Edits) -> bool:
    """Whether an edit wrote this line of an edited run."""
    text, number = line
    edited = _by_new_text(edits).get(text)
    return edited is not None and edited.is_new(number)


def _by_new_text(edits: Edits) -> dict[str, _EditedText]:
    return {
        apply_edits(source.text, changes).strip(): _EditedText(source.text.strip(), changes)
        for source, changes in edits.items()
    }


@dataclass(frozen=True)
class _EditedText:
    """One source before its edits."""

    before: str
    edits: Sequence[Edit]

    def is_new(self, line: int) -> bool:
        return isinstance(self._origin(line), Edit)

    def old_lines(self, line: int) -> frozenset[TextLine]:
        """For a line that an edit wrote, all that the edit replaced."""
        origin = self._origin(line)
        numbers = range(origin.line, origin.end_line + 1) if isinstance(origin, Edit) else [origin]
        return frozenset((self.before, number) for number in numbers)

    def _origin(self, line: int) -> Edit | int:
        shift = 0
        for edit in sorted(self.edits, key=lambda edit: edit.line):
            if line < edit.line + shift:
                break
            shift += growth(edit)
            if line <= edit.end_line + shift:
                return edit
        return line - shift

    def touches(self, call: ast.Call) -> bool:
        last = call.end_lineno or call.lineno
        return any(edit.line <= last and call.lineno <= edit.end_line for edit in self.edits)


class Counterparts:
    """A line that no edit wrote has only shifted. Any other is known by its loss or optimizer."""

    def __init__(self, edits: Edits, trees: Mapping[str, ast.Module]) -> None:
        """`trees` has the edited sources as they were written, by their stripped text."""
        self._by_new_text = _by_new_text(edits)
        self._replaced: list[tuple[TextLine, ast.Call]] = []
        for edited in self._by_new_text.values():
            for call in _calls_in(trees.get(edited.before)):
                if edited.touches(call):
                    self._replaced.append(((edited.before, call.lineno), call))

    def of(self, place: Place) -> frozenset[TextLine]:
        """Several lines where an edit merged them, and none where it added the call."""
        text, line = line_of(place)
        edited = self._by_new_text.get(text)
        if edited is None:
            return frozenset({(text, line)})
        if not edited.is_new(line):
            return edited.old_lines(line)
        if not isinstance(place.node, ast.Call) or place.document is None:
            return frozenset()
        written = [call for call in _calls_in(place.document.tree) if edited.is_new(call.lineno)]
        return frozenset(self._matches(place.node, written))

    def _matches(self, call: ast.Call, written: list[ast.Call]) -> list[TextLine]:
        alike = [(line, old) for line, old in self._replaced if _kind(old) == _kind(call)]
        same = [line for line, old in alike if _subject(old) == _subject(call)]
        twins = [x for x in written if (_kind(x), _subject(x)) == (_kind(call), _subject(call))]
        if len(same) == len(twins) and call in twins:
            return [same[twins.index(call)]]
        if same or _kind(call) != "backward":
            return same
        # A sum stands for the backwards that are gone, and for any whose loss it has as a term.
        kept = {_subject(each) for each in written if _kind(each) == "backward"}
        terms = {ast.unparse(node) for node in ast.walk(call) if isinstance(node, ast.expr)}
        return [line for line, old in alike if _subject(old) not in kept or _subject(old) in terms]


def _calls_in(tree: ast.Module | None) -> Iterator[ast.Call]:
    """In the order of the text."""
    if tree is not None:
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        yield from sorted(calls, key=lambda call: (call.lineno, call.col_offset))


def _kind(call: ast.Call) -> str:
    name = ast.unparse(call.func).rpartition(".")[2]
    return "backward" if name in _BACKWARDS else name


def _subject(call: ast.Call) -> str:
    """The call without its keywords: `loss` for `loss.backward(retain_graph=True)`."""
    if call.args:
        return ast.unparse(call.args[0])
    return ast.unparse(getattr(call.func, "value", call.func))
