"""What the two kinds share in which a tensor changed after it was saved."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

from inplace_magic.code.source import Place
from inplace_magic.diagnose import aliases, notes, wording
from inplace_magic.diagnose.causes import TypedCause, graphs, loops, threads, weights, writes
from inplace_magic.diagnose.kinds.base import FaultDiagnosis, joining_label, write_moments
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.target import target_of
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.diagnose.variables import held_at, of_overwritten
from inplace_magic.trace import Overwritten

OverwrittenT = TypeVar("OverwrittenT", bound=Overwritten, covariant=True)

LATENT = "no backward has needed it yet"
LOG_OVERFLOWED = "More lines wrote to this memory than the log keeps, so some may be missing."


@dataclass(frozen=True, eq=False, kw_only=True)
class OverwrittenDiagnosis(FaultDiagnosis[OverwrittenT]):
    """A saved tensor, the writes that spoiled it, and the backward that needed it."""

    carrier: graphs.Carrier
    memory_names: frozenset[str]  # all that gave the memory, at the write or when the fault was met

    @classmethod
    def _decide(
        cls,
        fault: OverwrittenT,  # type: ignore[misc]  # safe, since this is a constructor
        graph: BackwardGraph | None,
        *,
        intact: bool = False,
        last_cause: TypedCause | None = None,
        more_names: Iterable[str] = (),
    ) -> Self:
        """The keywords are what only one of the two kinds can know."""
        variables, older = of_overwritten(fault), fault.older_graph
        target = target_of(fault.writes, fault.tensor, saved_by=fault.saving.call)
        early_step = weights.early_step(fault, variables, intact=intact)
        older_cause = None
        # A write that is no update would have done its harm in a fresh graph too.
        if older is not None or early_step is not None:
            retained_by = older.retained_by if older else None
            older_cause = loops.older_graph_cause(graph, retained_by, fault.needed, older)
        if early_step and early_step.by_optimizer:
            last_cause = None  # a step that has changed nothing yet will do so after its warm-up
        causes = [
            older_cause,
            early_step,
            writes.inplace_flag(fault.writes),
            writes.buffer_refresh(fault, variables.name),
            writes.slice_loop(fault, variables.written, target),
            weights.changed_weight(fault),
            last_cause,
            weights.old_graph(fault),
        ]
        if other_thread := threads.other_thread(fault):
            causes = [other_thread]
        names = {*variables.known, *more_names}
        if fault.writes:
            names.update(held_at(fault.writes[0]))
        return cls(
            fault=fault,
            variables=variables,
            causes=tuple(filter(None, causes)),
            culprits=tuple(write.call for write in fault.writes),
            target=target,
            tensor=fault.tensor,
            saved_by=fault.saving.call,
            true_gradient=fault.true_gradient,
            graph=graph,
            carrier=older_cause.carrier if older_cause else graphs.carrier_of(older, fault.needed),
            memory_names=frozenset(names),
        )

    def may_hold(self, operand: ast.expr) -> bool:
        """Whether this operand of the op that saved can be the spoiled tensor, or a view of it."""
        if self.saved_by is None:
            return False
        for name, place in aliases.scoped_spellings(operand, self.saved_by.source_frames):
            if name in self.memory_names and self._means_the_same(name, place):
                return True
        return False

    def _means_the_same(self, name: str, place: Place) -> bool:
        """A local variable of a function that had returned by the write is not the writer's."""
        if place.document is None or place.node is None or not name.isidentifier():
            return True
        scope = place.document.index.scope_of(place.node)
        if isinstance(scope, ast.Module) or not place.document.index.is_own(scope, name):
            return True
        calls = filter(None, (*self.culprits, self.fault.needed))
        running = {(each.filename, each.function) for call in calls for each in call.stack}
        return (place.filename, place.function) in running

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
