"""Which expression to underline for each event, and what to say under it."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator

from inplace_magic.code.source import Document, Place
from inplace_magic.diagnose.variables import Variables
from inplace_magic.diagnose.wording import op_name, quoted, saver
from inplace_magic.report import Label, Moment, StackEntry
from inplace_magic.trace import Fault, Step, Write

MAX_SAVED_LABELS = 4


class Labeller:
    """Adds each document that it cites to `documents`."""

    def __init__(self, documents: dict[str, Document]) -> None:
        self._documents = documents

    def labels(self, faults: list[Fault], variables: Variables) -> tuple[Label, ...]:
        fault = faults[0]
        saves = {str(each.saved.place): each for each in reversed(faults) if each.saved}
        found: list[Label] = []
        for each in sorted(saves.values(), key=faults.index)[:MAX_SAVED_LABELS]:
            found += self._at(each.saved, "saved", _saved_text(each))
        if fault.made:
            found += self._at(fault.made, "made", f"{op_name(fault.made)} makes the view here")
        for link in variables.links:
            text = f"`{link.name}` shares memory with `{link.origin}`"
            found.append(self._span("alias", link.document, link.node.lineno, link.node, text))
        written = [
            label
            for write in fault.writes
            for label in self._at(write.step, "write", _write_text(fault, write))
        ]
        found += sorted(written, key=lambda label: label.role != "write")
        for step in fault.suspects:
            found += self._at(step, "suspect", _suspect_text(fault))
        if fault.carried_into:
            text = f"{quoted(variables.carrier)} brings the older graph in here"
            found += self._at(fault.carried_into, "carried", text)
        if fault.severity == "error":
            found += self._at(fault.needed, "needed", _needed_text(fault))
        # `x[i] += y` is two writes to torch, and one to the reader.
        distinct = {(each.role, each.source, each.line, each.column): each for each in found[::-1]}
        kept = {id(each) for each in distinct.values()}
        return tuple(each for each in found if id(each) in kept)

    def timeline(self, fault: Fault) -> tuple[Moment, ...]:
        if fault.refusal and not fault.needed:
            return ()
        moments = []
        if not fault.refusal:
            saved = f"saved by {saver(fault)}"
            moments.append(self._moment("saved", saved, fault.expected, fault.saved))
        for write in fault.writes:
            verb = "freed" if fault.kind == "freed-graph" else "overwritten"
            text = f"{verb} by {op_name(write.step)}"
            moments.append(self._moment("write", text, write.after, write.step))
        if not fault.writes:
            moments.append(Moment("write", "changed by something that was not seen", fault.found))
        if fault.severity == "error":
            text = "read again" if fault.refusal else "needed by backward"
            if fault.expected is not None:
                text = f"backward expects version {fault.expected}"
            moments.append(self._moment("needed", text, fault.found, fault.needed))
        return tuple(moments)

    def _moment(self, role: str, text: str, version: int | None, step: Step | None) -> Moment:
        place = step.place if step else None
        if place is None:
            return Moment(role, text, version)
        return Moment(role, text, version, self._cite(place), place.line)

    def _at(self, step: Step | None, role: str, text: str) -> Iterator[Label]:
        place = step.place if step else None
        if step is None or place is None or place.document is None:
            return
        node = place.node
        if role == "write" and isinstance(getattr(node, "ctx", None), ast.Store):
            node = place.statement if not hasattr(place.statement, "body") else node
        label = self._span(role, place.document, place.line, node, text)
        stack = tuple(map(self._entry, step.stack))
        yield dataclasses.replace(label, box=step.box, stack=stack)
        caller = _caller(step, place, always=role == "write")
        if caller and caller.document and role in ("saved", "write", "needed"):
            doing = {"saved": "saving", "write": "write", "needed": "backward"}[role]
            text = f"the {doing} happens inside this call"
            yield self._span("caller", caller.document, caller.line, caller.node, text)

    def _span(
        self, role: str, document: Document, line: int, node: ast.expr | ast.stmt | None, text: str
    ) -> Label:
        self._documents[document.key] = document
        if node is None or node.end_lineno is None or hasattr(node, "orelse"):
            return Label(role, document.key, line, message=text)
        first, last = node.lineno, node.end_lineno
        if not (document.is_verbatim(first) and document.is_verbatim(last)):
            return Label(role, document.key, first, last, message=text)
        column = document.character_column(first, node.col_offset)
        end_column = document.character_column(last, node.end_col_offset or 0)
        return Label(role, document.key, first, last, column, end_column, text)

    def _entry(self, place: Place) -> StackEntry:
        library = place.origin != "user"
        return StackEntry(
            place.label, place.line, place.function, place.code, library, self._cite(place)
        )

    def _cite(self, place: Place) -> str | None:
        if place.document is None:
            return None
        self._documents[place.document.key] = place.document
        return place.document.key


def _caller(step: Step, place: Place, *, always: bool) -> Place | None:
    """The user's own line behind a library's, or the cell's line behind an imported file's."""
    if place.origin == "library":
        return step.user_place
    if not (always and place.document and place.document.source.path):
        return None
    others = [
        p for p in step.stack if p.origin == "user" and p.document not in (None, place.document)
    ]
    return others[-1] if others else None


def _saved_text(fault: Fault) -> str:
    op = saver(fault)
    if fault.kind == "freed-graph":
        return f"built here: {op} saves tensors for backward"
    if fault.route == "attribute":
        return f"kept here, as `ctx.{fault.slot}`"
    if fault.route == "checkpoint" and not fault.is_result:
        return f"used here by {op}, which runs again during backward"
    what = "its result" if fault.is_result else "it"
    return f"saved here: {op} keeps {what} for backward"


def _write_text(fault: Fault, write: Write) -> str:
    op = op_name(write.step)
    if fault.kind == "freed-graph":
        return "freed by this backward"
    if fault.refusal:
        return f"written here ({op})" if fault.needed else f"PyTorch refuses this write ({op})"
    if write.before is None or write.before == write.after or fault.kind == "silent":
        return f"overwritten here ({op})"
    return f"overwritten here ({op}, version {write.before} -> {write.after})"


def _suspect_text(fault: Fault) -> str:
    if fault.kind == "freed-graph":
        return "this backward may have freed it"
    return "the values changed while this ran, perhaps in another thread"


def _needed_text(fault: Fault) -> str:
    if fault.refusal:
        return "PyTorch notices here, where the view is read"
    if fault.kind == "silent" and not fault.true_gradient:
        return "used here, with the wrong values"
    return "needed here"
