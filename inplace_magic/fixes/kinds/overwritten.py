"""The strategies that apply whenever a tensor changed after it was saved."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.diagnose import causes
from inplace_magic.diagnose.kinds.overwritten import OverwrittenDiagnosis
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.repair import Repair
from inplace_magic.fixes.strategies import (
    detach_state,
    inplace_flag,
    list_and_stack,
    new_tensor,
    reorder,
    rerun_forward,
)
from inplace_magic.report import Fix
from inplace_magic.trace import Overwritten


class OverwrittenPlan(Plan):
    """What the plans for a noticed and for a silent write have in common."""

    diagnosis: OverwrittenDiagnosis[Overwritten]

    def choices(self) -> list[Fix]:
        """A clone would silence these, and train on weights or a graph that are out of date."""
        diagnosis, fault = self.diagnosis, self.diagnosis.fault
        if state := diagnosis.cause(causes.CarriedState):
            return detach_state.advice(state)
        if once := diagnosis.cause(causes.ComputedOnce):
            return [rerun_forward.in_the_loop(once.made_at, diagnosis.saved_by, fault.needed)]
        if step := diagnosis.cause(causes.EarlyStep):
            made_at = (fault.older_graph and fault.older_graph.made_at) or diagnosis.saved_by
            return [
                reorder.advice(step.call, fault),
                rerun_forward.after_step(made_at, step.call, fault.needed),
            ]
        return []

    def with_advice(self, edits: list[Fix]) -> list[Fix]:
        diagnosis = self.diagnosis
        is_weight = diagnosis.cause(causes.ChangedWeight) is not None
        loop = diagnosis.cause(causes.SliceLoop)
        advice = []
        if loop and loop.piece and diagnosis.target:
            advice.append(list_and_stack.advice(diagnosis.target.name, loop.piece))
        elif diagnosis.culprits:
            if not edits:
                advice += self._instead_of_edits()
            if (is_weight or not edits) and reorder.can_wait(diagnosis.fault):
                advice.append(reorder.advice(diagnosis.culprits[0], diagnosis.fault))
        if is_weight:
            return advice + edits
        return edits + advice

    def _instead_of_edits(self) -> list[Fix]:
        return []

    def _at_the_write(self) -> Iterator[Repair]:
        target = self.diagnosis.target
        yield from inplace_flag.repairs(self.diagnosis.cause(causes.InplaceFlag), target)
        if target:
            yield from new_tensor.repairs(target)
