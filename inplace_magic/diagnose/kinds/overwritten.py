"""What the two kinds share in which a tensor changed after it was saved."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from inplace_magic.diagnose import aliases, notes, wording
from inplace_magic.diagnose.causes import TypedCause, graphs, weights, writes
from inplace_magic.diagnose.kinds.base import FaultDiagnosis, joining_label, write_moments
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.target import Target
from inplace_magic.diagnose.variables import Variables, held_at
from inplace_magic.trace import Overwritten

OverwrittenT = TypeVar("OverwrittenT", bound=Overwritten, covariant=True)

LATENT = "no backward has needed it yet"
LOG_OVERFLOWED = "More lines wrote to this memory than the log keeps, so some may be missing."


@dataclass(frozen=True, eq=False, kw_only=True)
class OverwrittenDiagnosis(FaultDiagnosis[OverwrittenT]):
    """A saved tensor, the writes that spoiled it, and the backward that needed it."""

    carrier: graphs.Carrier
    memory_names: frozenset[str]  # all that gave the memory, at the write or when the fault was met

    def may_hold(self, operand: ast.expr) -> bool:
        """Whether this operand of the op that saved can be the spoiled tensor, or a view of it."""
        if self.saved_by is None:
            return False
        spellings = aliases.spellings(operand, self.saved_by.source_frames)
        return not self.memory_names.isdisjoint(spellings)

    def reason(self) -> str:
        return wording.why_saved(self.fault.saving, self.tensor)

    def saved_label(self) -> Event:
        what = "its result" if self.fault.saving.is_result else "it"
        return Event("saved", self.saved_by, f"saved here: {self._saver} keeps {what} for backward")

    @property
    def _saver(self) -> str:
        return wording.saver(self.fault.saving)

    def _overwritten_after(self, keeping: str = "saved it for backward") -> str:
        name = wording.quoted(self.variables.name)
        return f"{name} was overwritten after {self._saver} {keeping}"

    def _advice_for_cause(self) -> str | None:
        for cause in self.causes:
            advice = cause.advice()
            if advice:
                return advice
        return None

    def _ending_labels(self, needed: str) -> Iterator[Event]:
        if self.fault.older_graph:
            yield joining_label(self.fault.older_graph, self.carrier)
        if self.fault.severity == "error":
            yield Event("needed", self.fault.needed, needed)

    def _versions(self, expected: int | None, found: int | None) -> Iterator[Event]:
        fault = self.fault
        yield Event("saved", self.saved_by, f"saved by {self._saver}", expected)
        yield from write_moments(fault.writes, found)
        if fault.severity == "error":
            text = "needed by backward"
            if expected is not None:
                text = f"backward expects version {expected}"
            yield Event("needed", fault.needed, text, found)

    def _notes_on_saving(self) -> Iterator[str]:
        yield from notes.iterations(self.saved_by, self.culprits, "overwritten", self.fault.needed)
        if self.saved_by is None:
            yield notes.SAVE_NOT_SEEN


def memory_names(fault: Overwritten, variables: Variables) -> frozenset[str]:
    names = set(variables.known)
    if fault.writes:
        names.update(held_at(fault.writes[0]))
    return frozenset(names)


def causes_of(
    fault: Overwritten,
    variables: Variables,
    target: Target | None,
    carrier: graphs.Carrier,
    *,
    intact: bool,
) -> list[TypedCause | None]:
    """Deepest first, with None for each that does not apply."""
    earlier = fault.older_graph.retained_by if fault.older_graph else None
    return [
        graphs.repeated_backward(earlier, fault.needed, fault.older_graph, carrier),
        weights.early_step(fault, variables, intact=intact),
        writes.inplace_flag(fault.writes),
        writes.buffer_refresh(fault, variables.name),
        writes.slice_loop(fault, variables.written, target),
        weights.changed_weight(fault),
    ]
