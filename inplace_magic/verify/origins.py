"""Tells which line, backward or step of the code as written one of an edited run is."""

import ast
from collections.abc import Iterator, Mapping, Sequence

from inplace_magic.render.diff import apply_edits, diff_lines, growth
from inplace_magic.report import Edit, Source
from inplace_magic.source.lookup import Place

# A source's text and a line in it. Its key would differ between two runs of a cell.
TextLine = tuple[str, int]

_BACKWARDS = ("backward", "manual_backward", "grad")


def line_of(place: Place) -> TextLine:
    text = place.document.source.text.strip() if place.document else place.filename
    return text, place.node.lineno if place.node else place.line


class Edits:
    """The edits of one fix. Its methods take a line of a run that has them."""

    def __init__(self, edits: Sequence[Edit], sources: Mapping[str, Source]) -> None:
        self.by_source: dict[Source, list[Edit]] = {}
        for edit in sorted(edits, key=lambda edit: edit.line):
            self.by_source.setdefault(sources[edit.source], []).append(edit)
        self._by_new_text: dict[str, Source] = {}
        for source, changes in self.by_source.items():
            self._by_new_text[apply_edits(source.text, changes).strip()] = source

    def __str__(self) -> str:
        """A few words for whoever is waiting for the run."""
        for source, changes in self.by_source.items():
            return f"with the edit of {source.label}, line {changes[0].line}"
        return "as written"

    def wrote(self, line: TextLine) -> bool:
        return isinstance(self._origin(line)[1], Edit)

    def as_written(self, line: TextLine) -> frozenset[TextLine]:
        """For a line that an edit wrote, all that the edit replaced."""
        text, origin = self._origin(line)
        numbers = range(origin.line, origin.end_line + 1) if isinstance(origin, Edit) else [origin]
        return frozenset((text, number) for number in numbers)

    def new_code(self) -> dict[str, set[TextLine]]:
        """The lines of code that each edit adds, by the words for its place."""
        added: dict[str, set[TextLine]] = {}
        for edited, source in self._by_new_text.items():
            for line in diff_lines(source.text, self.by_source[source]):
                if line.sign == "+" and line.text.partition("#")[0].strip():
                    _, first = min(self.as_written((edited, line.number)))
                    place = f"line {first} of {source.label}"
                    added.setdefault(place, set()).add((edited, line.number))
        return added

    def _origin(self, line: TextLine) -> tuple[str, Edit | int]:
        text, number = line
        source = self._by_new_text.get(text)
        if source is None:
            return line
        for edit in self.by_source[source]:
            if number < edit.line:
                break
            number -= growth(edit)
            if number <= edit.end_line:
                return source.text.strip(), edit
        return source.text.strip(), number


AS_WRITTEN = Edits((), {})


def counterparts(
    place: Place | None, edits: Edits, trees: Mapping[str, ast.Module | None]
) -> frozenset[TextLine]:
    """The lines as written of a call: several where an edit merged them, none where it added it.

    A call that an edit wrote is known by its loss or its optimizer. `trees` has the sources as
    they were written, by their stripped text.
    """
    if place is None:
        return frozenset()
    call, (text, number) = place.node, line_of(place)
    if not edits.wrote((text, number)):
        return edits.as_written((text, number))
    if not isinstance(call, ast.Call) or place.document is None:
        return frozenset()
    alike = _calls_like(call, place.document.tree)
    written = [new for new in alike if edits.wrote((text, new.lineno))]
    replaced = list(_replaced_calls_like(call, edits, trees))
    same = [line for line, subject in replaced if subject == _subject(call)]
    twins = [new for new in written if _subject(new) == _subject(call)]
    if len(same) == len(twins) and call in twins:
        return frozenset({same[twins.index(call)]})
    if same or _kind(call) != "backward":
        return frozenset(same)
    # A sum stands for the backwards that are gone, and for any whose loss it has as a term.
    terms = {ast.unparse(node) for node in ast.walk(call) if isinstance(node, ast.expr)}
    apart = set(map(_subject, written)) - terms
    return frozenset(line for line, subject in replaced if subject not in apart)


def _replaced_calls_like(
    call: ast.Call, edits: Edits, trees: Mapping[str, ast.Module | None]
) -> Iterator[tuple[TextLine, str]]:
    """The line and the subject of each."""
    for source, changes in edits.by_source.items():
        for old in _calls_like(call, trees.get(source.text.strip())):
            last = old.end_lineno or old.lineno
            if any(edit.line <= last and old.lineno <= edit.end_line for edit in changes):
                yield (source.text.strip(), old.lineno), _subject(old)


def _calls_like(call: ast.Call, tree: ast.Module | None) -> list[ast.Call]:
    """Those of its kind, in the order of the text."""
    if tree is None:
        return []
    calls = [x for x in ast.walk(tree) if isinstance(x, ast.Call) and _kind(x) == _kind(call)]
    return sorted(calls, key=lambda call: (call.lineno, call.col_offset))


def _kind(call: ast.Call) -> str:
    name = ast.unparse(call.func).rpartition(".")[2]
    return "backward" if name in _BACKWARDS else name


def _subject(call: ast.Call) -> str:
    """The call without its keywords: `loss` for `loss.backward(retain_graph=True)`."""
    if call.args:
        return ast.unparse(call.args[0])
    return ast.unparse(getattr(call.func, "value", call.func))
