"""The strategies that apply whenever a tensor changed after it was saved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from inplace_magic.diagnose import causes
from inplace_magic.diagnose.causes.graphs import OlderGraphCause
from inplace_magic.diagnose.kinds.overwritten import OverwrittenDiagnosis
from inplace_magic.fixes import loop_choices
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.repair import Choice, Repair
from inplace_magic.fixes.strategies import (
    copy_all_saved,
    inplace_flag,
    list_and_stack,
    new_tensor,
    reorder,
    rerun_forward,
)
from inplace_magic.trace import Overwritten, TorchCall


class OverwrittenPlan(Plan):
    """What the plans for a noticed and for a silent write have in common."""

    diagnosis: OverwrittenDiagnosis[Overwritten]

    @property
    def needs_a_choice(self) -> bool:
        """A clone would silence these, and train on weights or a graph that are out of date."""
        found = self.diagnosis.causes
        return any(isinstance(each, OlderGraphCause | causes.EarlyStep) for each in found)

    def choices(self, writes: Sequence[TorchCall]) -> list[Choice]:
        diagnosis = self.diagnosis
        deepest = diagnosis.causes[0]
        if isinstance(deepest, OlderGraphCause):
            return loop_choices.for_older_graph(deepest, was_freed=False)
        assert isinstance(deepest, causes.EarlyStep)
        if diagnosis.fault.needed is None and diagnosis.fault.severity == "latent":
            return [rerun_forward.if_needed()]
        edits = loop_choices.for_early_step(diagnosis.graph, writes)
        rerun = rerun_forward.in_words(loop_choices.AFTER_STEP)
        earlier = reorder.in_words(deepest.call, diagnosis.fault)
        save, needed = diagnosis.saved_by, diagnosis.fault.needed
        # Of losses that a loop has collected, each belongs to the weights of its own iteration.
        if save and needed and not save.loops <= needed.loops:
            return edits or [earlier]
        return edits or [rerun, earlier]

    def with_advice(self, edits: list[Choice]) -> list[Choice]:
        diagnosis = self.diagnosis
        is_weight = diagnosis.cause(causes.ChangedWeight) is not None
        loop = diagnosis.cause(causes.SliceLoop)
        advice = []
        if loop and loop.piece and diagnosis.target:
            advice.append(list_and_stack.choice(diagnosis.target))
        elif diagnosis.culprits:
            if not edits:
                advice += self._instead_of_edits()
            if (is_weight or not edits) and reorder.can_wait(diagnosis.fault):
                graph = diagnosis.graph if is_weight else None
                moves = loop_choices.for_changed_weight(graph, diagnosis.culprits)
                advice += moves or [reorder.in_words(diagnosis.culprits[0], diagnosis.fault)]
        if is_weight:
            return advice + edits
        return edits + advice

    def _instead_of_edits(self) -> list[Choice]:
        return []

    def _copy_all(self) -> Iterator[Repair]:
        repair = copy_all_saved.repair(self.diagnosis)
        if repair:
            yield repair

    def _at_the_write(self) -> Iterator[Repair]:
        target = self.diagnosis.target
        yield from inplace_flag.repairs(self.diagnosis.cause(causes.InplaceFlag), target)
        if target:
            yield from new_tensor.repairs(target)
