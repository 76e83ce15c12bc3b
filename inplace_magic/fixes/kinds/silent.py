"""Fixes for a write that PyTorch does not notice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.diagnose.kinds.silent import SilentDiagnosis
from inplace_magic.fixes import changes, custom_functions
from inplace_magic.fixes.kinds.overwritten import OverwrittenPlan
from inplace_magic.fixes.repair import Choice, Repair
from inplace_magic.fixes.saves import Save
from inplace_magic.fixes.strategies import (
    checkpoint_argument,
    clone_operand,
    clone_result,
    differentiable_collective,
    save_for_backward,
)
from inplace_magic.trace import TorchCall

# A pack hook would not be given these tensors, or would take the place of the user's own.
_OUT_OF_REACH = ("checkpoint", "attribute", "hooks")


@dataclass
class SilentPlan(OverwrittenPlan):
    """As for a noticed write, but with no guesses, since PyTorch would not catch a wrong one."""

    diagnosis: SilentDiagnosis

    must_be_whole = True  # half a repair would run, and still give a wrong gradient

    @property
    def needs_a_choice(self) -> bool:
        return self.diagnosis.collective is not None or super().needs_a_choice

    def choices(self, writes: Sequence[TorchCall]) -> list[Choice]:
        if self.diagnosis.collective is not None:
            return differentiable_collective.choices(self.diagnosis.collective)
        return super().choices(writes)

    def candidates(self) -> Iterator[Repair]:
        fault = self.diagnosis.fault
        # A write that may have come earlier would spoil the tensor still.
        if not fault.suspects:
            yield from self._at_the_write()
        if fault.route not in _OUT_OF_REACH:
            yield from self._copy_all()
        save = Save.of(self.diagnosis)
        if save is None or (fault.route == "checkpoint" and not save.is_recomputed):
            return
        repair = clone_result.repair(save) or self._clone_operand(save)
        if repair:
            yield repair

    def repairs(self) -> list[Repair]:
        fault, found = self.diagnosis.fault, super().repairs()
        if found and fault.route == "attribute":
            safer = save_for_backward.added_to(found[0], fault.saving)
            if safer and changes.are_sound(safer.changes):
                found.append(safer)
        return found

    def _clone_operand(self, save: Save) -> Repair | None:
        fault = self.diagnosis.fault
        if fault.route == "attribute":
            kept = custom_functions.kept_argument(save.call, fault.saving.slot)
            if kept:
                return clone_operand.repair(save, [kept])
        return clone_operand.repair(save, clone_operand.by_name(save))

    def _instead_of_edits(self) -> list[Choice]:
        if self.diagnosis.fault.route != "checkpoint":
            return []
        return [Choice(checkpoint_argument.advice(self.diagnosis.variables))]
