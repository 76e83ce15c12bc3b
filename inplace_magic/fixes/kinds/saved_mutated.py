"""Fixes for a write that PyTorch notices in backward."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.kinds.saved_mutated import SavedMutatedDiagnosis
from inplace_magic.fixes.kinds.overwritten import OverwrittenPlan
from inplace_magic.fixes.repair import Repair
from inplace_magic.fixes.saves import Save
from inplace_magic.fixes.strategies import clone_operand, clone_result


@dataclass
class SavedMutatedPlan(OverwrittenPlan):
    """Send the write to a new tensor, or let backward keep a clone."""

    diagnosis: SavedMutatedDiagnosis

    def candidates(self) -> Iterator[Repair]:
        fault = self.diagnosis.fault
        # A write that was not seen would spoil the tensor still.
        if not fault.unseen_writes:
            yield from self._at_the_write()
        yield from self._copy_all()
        save = Save.of(self.diagnosis)
        if save is None:
            return
        repair = clone_result.repair(save)
        if repair is None:
            operands = clone_operand.by_name(save) or clone_operand.by_position(save)
            repair = clone_operand.repair(save, operands, never_written=fault.expected == 0)
        if repair:
            yield repair
