"""A saved tensor's version has moved, and PyTorch raises when backward needs it."""

from collections.abc import Iterator

from inplace_magic.diagnose.wording import quoted
from inplace_magic.edits.repair import Repair
from inplace_magic.edits.writes import saves
from inplace_magic.edits.writes.saves import Save
from inplace_magic.kinds import overwritten
from inplace_magic.trace import SavedMutated


class SavedMutatedDiagnosis(overwritten.OverwrittenDiagnosis[SavedMutated]):
    """The diagnosis of "modified by an inplace operation"."""

    def advice(self) -> str:
        if advice := self._advice_for_cause():
            return advice
        if not self.culprits:
            return (
                f"Keep {quoted(self.variables.name, 'the tensor')} from changing between this "
                "forward and its backward, with a lock if another thread uses it. If some code ran "
                "unchecked in between, check that too, to find the write."
            )
        if all(call.op == "backward" for call in self.culprits):
            return "Compute with a `.clone()` of the gradient, and not with the `.grad` itself."
        name = quoted(self.variables.written or self.variables.name, "the tensor")
        tensor = self.fault.tensor
        if tensor and (tensor.is_leaf or tensor.owner == "parameter"):
            return f"Change {name} only after the backward, or run the forward again afterwards."
        return f"Make a new tensor instead of writing to {name}, or write to a `.clone()` of it."

    def candidates(self) -> Iterator[Repair | None]:
        """Send the write to a new tensor, or let backward keep a clone."""
        if not self.fault.unseen_writes:  # which would spoil the tensor still
            yield from self._at_the_write()
        yield self.attempt(saves.copy_all, self.saved_by)
        if save := self.attempt(Save, self.fault, self.variables):
            yield self.attempt(saves.clone_result, save) or self.attempt(self._clone_operand, save)

    def _clone_operand(self, save: Save) -> Repair:
        operands = saves.operands_by_name(save) or saves.operands_by_position(save)
        return saves.clone_operand(save, operands, never_written=self.fault.expected == 0)
