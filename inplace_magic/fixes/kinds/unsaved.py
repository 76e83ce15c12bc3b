"""Fixes for a write that misleads backward although no op saved the tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.kinds.unsaved import UnsavedDiagnosis
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.repair import Choice, Repair
from inplace_magic.fixes.strategies import clone_gradient, differentiable_collective
from inplace_magic.trace import Harm

_IN_WORDS: dict[Harm, list[Choice]] = {
    "shared-gradient": [],
    "stale-cast": [
        Choice.in_words(
            "enter `torch.autocast` anew for each forward",
            "Put only the forward and the loss inside it, and have no other autocast region "
            "around the update. Each forward then casts the weights as they are.",
        ),
        Choice.in_words(
            "pass `cache_enabled=False` to `torch.autocast`",
            "A weight is then cast each time that it is used, which takes a little longer.",
        ),
    ],
    "unmarked": [
        Choice.in_words(
            "call `ctx.mark_dirty` on the input in `forward`, and return that input",
            "The caller's tensor then has the Function in its history. If that is a further "
            "result, `backward` gets a gradient for it too, and must pass that on. PyTorch "
            "refuses this for a leaf that requires grad.",
        ),
        Choice.in_words(
            "write to a clone in `forward`, and have the caller go on with the result",
            "The input then keeps its values, so all code that needs the new ones must take them "
            "from the result.",
        ),
    ],
    "dropped-hook": [
        Choice.in_words(
            "make a new tensor, as with `x = x + y` or `inplace=False`",
            "The module's output then keeps its hook. It also keeps its values, so all code that "
            "needs the new ones must take them from the result.",
        ),
        Choice.in_words(
            "return a `.clone()` from the sharded module's `forward`",
            "The output is then no view, and keeps its hook when it is written to.",
        ),
    ],
}


@dataclass
class UnsavedPlan(Plan):
    """Only a gradient's copy is sure to be what was meant. The rest is the author's to choose."""

    diagnosis: UnsavedDiagnosis

    must_be_whole = True

    def candidates(self) -> Iterator[Repair]:
        fault = self.diagnosis.fault
        if fault.receiver is not None:
            size = fault.tensor.nbytes if fault.tensor else None
            repair = clone_gradient.repair(*fault.receiver, size)
            if repair:
                yield repair

    def with_advice(self, edits: list[Choice]) -> list[Choice]:
        fault = self.diagnosis.fault
        if fault.harm == "collective":
            return differentiable_collective.choices(fault.write.call)
        return edits or _IN_WORDS[fault.harm]
