"""What the two kinds share in which a tensor changed after it was saved."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from inplace_magic.diagnose import graph_causes, readers, wording, write_causes
from inplace_magic.diagnose.graph_causes import OlderGraphCause
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.target import target_of
from inplace_magic.diagnose.variables import variables_of
from inplace_magic.diagnose.write_causes import EarlyStep, SliceLoop
from inplace_magic.edits.loops import plans, reorder, rerun
from inplace_magic.edits.repair import Proposal
from inplace_magic.edits.writes import list_and_stack
from inplace_magic.kinds.base import FaultDiagnosis, joining_label, write_moments
from inplace_magic.trace import Overwritten, TorchCall

OverwrittenT = TypeVar("OverwrittenT", bound=Overwritten, covariant=True)

SAVING = "saved it for backward"


class OverwrittenDiagnosis(FaultDiagnosis[OverwrittenT]):
    """A saved tensor, the writes that spoiled it, and the backward that needed it."""

    _keeping = SAVING
    _at_the_backward = "needed here"

    def _decide(self) -> None:
        fault = self.fault
        self.saved_by = fault.saving.call
        self._saver = wording.saver(fault.saving)
        what = "its result" if fault.saving.is_result else "it"
        self.at_the_save = f"saved here: {self._saver} keeps {what} for backward"
        self.culprits = fault.write_calls
        self.variables = variables = variables_of(fault.writes, fault.tensor, fault.saving)
        self.target = target = target_of(fault.writes, fault.tensor, saved_by=self.saved_by)
        early_step = write_causes.early_step(fault, variables)
        older_cause = None
        # A write that is no update would have done its harm in a fresh graph too.
        if fault.older_graph is not None or early_step is not None:
            older_cause = graph_causes.older_graph_cause(fault, self.graph)
        self._carrier = older_cause.carrier if older_cause else None
        if write_causes.is_by_another_thread(fault):
            self.causes = (write_causes.OTHER_THREAD,)
            return
        # A clone would silence these, and train on weights or a graph that are out of date.
        self.needs_restructuring = bool(older_cause or early_step)
        harmless = write_causes.harmless_write(fault)
        if early_step and early_step.by_optimizer:
            harmless = None  # a step that has changed nothing yet will do so after its warm-up
        shared = None
        changes_nothing = fault.intact and not (fault.tensor and fault.tensor.is_part)
        if fault.writes and not (changes_nothing or self.needs_restructuring):
            shared = readers.shared_write(
                fault.writes[0], target, fault.tensor, is_activation=fault.is_activation
            )
        causes = [
            older_cause,
            early_step,
            write_causes.inplace_flag(fault.writes),
            write_causes.buffer_refresh(fault, variables.name),
            write_causes.slice_loop(fault, variables.written, target),
            harmless,
            shared,
            write_causes.old_graph(fault),
        ]
        self.causes = tuple(filter(None, causes))

    def headline(self) -> str:
        name = wording.quoted(self.variables.name)
        text = f"{name} was overwritten after {self._saver} {self._keeping}"
        if self.fault.severity == "latent":
            return f"{text}; no backward has needed it yet"
        return text

    def reason(self) -> str:
        return wording.why_saved(self.fault)

    def _advice_for_cause(self) -> str | None:
        return next(filter(None, (cause.advice() for cause in self.causes)), None)

    def labels(self) -> Iterator[Event]:
        yield from self._links()
        for call in self.culprits:
            yield Event("write", call, wording.overwritten_here(call))
        for call in self.fault.suspects:
            text = "the values changed while this ran, perhaps in another thread"
            yield Event("suspect", call, text)
        yield from self._reads()
        if older := self.fault.older_graph:
            yield joining_label(older, self._carrier or graph_causes.carrier_of(self.fault))
        if self.fault.severity == "error":
            yield Event("needed", self.fault.needed, self._at_the_backward)

    def timeline(self) -> Iterator[Event]:
        fault = self.fault
        yield Event("saved", self.saved_by, f"saved by {self._saver}", fault.expected)
        yield from write_moments(fault.writes, fault.found)
        if fault.severity == "error":
            text = "needed by backward"
            if fault.expected is not None:
                text = f"backward expects version {fault.expected}"
            yield Event("needed", fault.needed, text, fault.found)

    def notes(self) -> Iterator[str]:
        fault = self.fault
        yield from wording.on_saving(self.saved_by, self.culprits, "overwritten", fault.needed)
        yield from super().notes()
        if fault.log_overflowed:
            yield "More lines wrote to this memory than the log keeps, so some may be missing."
        yield from wording.on_versions(fault)

    def proposals(self, writes: Sequence[TorchCall]) -> list[Proposal]:
        deepest, save, needed = self.causes[0], self.saved_by, self.fault.needed
        if isinstance(deepest, OlderGraphCause):
            return plans.for_older_graph(deepest, self.attempt, was_freed=False)
        assert isinstance(deepest, EarlyStep)
        if needed is None and self.fault.severity == "latent":
            return [rerun.if_needed()]
        if self.graph and (edits := plans.for_early_step(self.graph, writes, self.attempt)):
            return edits
        earlier = reorder.in_words(deepest.call, self.fault)
        # Of losses that a loop has collected, each belongs to the weights of its own iteration.
        if save and needed and not save.loops <= needed.loops:
            return [earlier]
        return [rerun.in_words(plans.AFTER_STEP), earlier]

    def with_advice(self, edits: list[Proposal]) -> list[Proposal]:
        if choice := self._choice_of_sharing(edits):
            return choice
        is_weight, loop = write_causes.changes_a_weight(self.fault), self.cause(SliceLoop)
        advice = []
        if loop and self.target and self.target.write is loop.write and self.target.assigns_a_slice:
            advice = [list_and_stack.proposal(self.target, self.attempt)]
        elif self.culprits and (is_weight or not edits) and reorder.can_wait(self.fault):
            if is_weight and self.graph:
                advice = plans.for_changed_weight(self.graph, self.culprits, self.attempt)
            advice = advice or [reorder.in_words(self.culprits[0], self.fault)]
        return advice + edits if is_weight else edits + advice
