"""From the events of a fault to labels and moments: which expression to underline for each."""

import ast
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.frames import shown_place
from inplace_magic.diagnose.wording import cite
from inplace_magic.report import CULPRIT_ROLES, Label, Moment, StackEntry
from inplace_magic.source import syntax
from inplace_magic.source.lookup import Document, Place
from inplace_magic.trace import TorchCall, Trace

# The roles whose callers get a label too, with what happens inside that call.
_INSIDE_CALLER = {
    "saved": "saving",
    "write": "write",
    "cut": "cut",
    "step": "step",
    "source": "op",
    "needed": "backward",
}


@dataclass(frozen=True)
class Event:
    """A call that had a part in a fault, and what to say of it."""

    role: str
    call: TorchCall | None  # None where it was not seen
    text: str
    version: int | None = None  # of the tensor, for a timeline
    within: Place | None = None  # the call of the forward pass that it is a part of
    code: tuple[Document, ast.expr | ast.stmt] | None = None  # where only the source shows it

    @property
    def place(self) -> Place | None:
        """The line that it has in a timeline."""
        if self.call is None:
            return None
        return self.within or shown_place(self.call)

    @property
    def time(self) -> int:
        return self.call.time if self.call else 0


class Labeller:
    """Finds events in the source, and adds each document that it cites to the trace's."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def labels(self, events: Iterable[Event]) -> tuple[Label, ...]:
        found: list[Label] = []
        for _, series in itertools.groupby(events, key=lambda event: event.role):
            labels = [label for event in series for label in self._labels_of(event)]
            found += sorted(labels, key=lambda label: label.role == "caller")  # they come last
        # `x[i] += y` is two writes to torch, and one to the reader.
        distinct: dict[object, Label] = {}
        for label in found:
            distinct.setdefault((label.role, label.source, label.line, label.column), label)
        return tuple(distinct.values())

    def moment(self, event: Event) -> Moment:
        source, line = cite(event.place, self._trace.documents) or (None, None)
        return Moment(event.role, event.text, event.version, source, line)

    def _labels_of(self, event: Event) -> Iterator[Label]:
        call, role = event.call, event.role
        if event.code:
            document, code = event.code
            yield self._span(role, document, code.lineno, code, event.text)
        if call is None:
            return
        place = shown_place(call)
        if place and place.document:
            node, statement = place.node, place.statement
            is_assigned = isinstance(getattr(node, "ctx", None), ast.Store)
            if role == "write" and is_assigned and statement and syntax.is_simple(statement):
                node = statement
            label = self._span(role, place.document, place.line, node, event.text)
            box = call.box if self._trace.graph else None
            yield dataclasses.replace(label, box=box, stack=tuple(map(self._entry, call.stack)))
        if role in _INSIDE_CALLER:
            what = "backward" if call.op == "backward" else _INSIDE_CALLER[role]
            caller = _caller(call, place, always=role in CULPRIT_ROLES)
            yield from self._at_caller(caller, f"the {what} happens inside this call")
        if place and event.within is not place:
            yield from self._at_caller(event.within, "it was saved in this forward pass")

    def _at_caller(self, caller: Place | None, text: str) -> Iterator[Label]:
        if caller and caller.document:
            yield self._span("caller", caller.document, caller.line, caller.node, text)

    def _span(
        self, role: str, document: Document, line: int, node: ast.expr | ast.stmt | None, text: str
    ) -> Label:
        self._trace.documents[document.key] = document
        if node is None or node.end_lineno is None or hasattr(node, "orelse"):
            return Label(role, document.key, line, message=text)
        (first, column), (last, end_column) = document.start_of(node), document.end_of(node)
        if not (document.is_verbatim(first) and document.is_verbatim(last)):
            return Label(role, document.key, first, last, message=text)
        return Label(role, document.key, first, last, column, end_column, text)

    def _entry(self, place: Place) -> StackEntry:
        library = place.origin != "user"
        source, _ = cite(place, self._trace.documents) or (None, None)
        return StackEntry(place.label, place.line, place.function, place.code, library, source)


def _caller(call: TorchCall, place: Place | None, *, always: bool) -> Place | None:
    """The user's own line behind a library's, or the cell's line behind an imported file's."""
    if place is None or place.origin == "library":  # it has none once its file is edited
        return call.user_place
    if not (always and place.document and place.document.source.path):
        return None
    for other in reversed(call.source_frames):
        if other.origin == "user" and other.document is not place.document:
            return other
    return None
