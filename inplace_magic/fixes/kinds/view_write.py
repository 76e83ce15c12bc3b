"""Fixes for a refused write to a tensor that is no leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.causes import InplaceFlag
from inplace_magic.diagnose.kinds.view_write import ViewWriteDiagnosis
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.repair import Repair
from inplace_magic.fixes.strategies import (
    clone_overlap,
    copy_into_out,
    inplace_flag,
    new_tensor,
    ordinary_views,
)
from inplace_magic.trace import Refusal

_WANTS_A_NEW_TENSOR = {"multi-view", "function-view", "expanded", "inference", "out"}
# With these, the write still reaches the tensor that the user aimed at.
_KEEPING_THE_WRITE: dict[Refusal, Callable[[Target], Repair | None]] = {
    "multi-view": ordinary_views.repair,
    "out": copy_into_out.repair,
    "overlap": clone_overlap.repair,
}


@dataclass
class ViewWritePlan(Plan):
    """Send the write to a new tensor, or spell it so that autograd can follow it."""

    diagnosis: ViewWriteDiagnosis

    def candidates(self) -> Iterator[Repair]:
        fault, target = self.diagnosis.fault, self.diagnosis.target
        if fault.noticed_at_read:
            return  # the base was written to and the view read later: should it see the write?
        if fault.needed:
            return  # it was refused in a hook or a recomputation, which no edit is known to suit
        if fault.refusal in _WANTS_A_NEW_TENSOR and not fault.unseen_writes:
            flag = self.diagnosis.cause(InplaceFlag)
            yield from inplace_flag.repairs(flag, target, fault.refusal)
            if target:
                yield from new_tensor.repairs(target)
        if target and fault.refusal in _KEEPING_THE_WRITE:
            repair = _KEEPING_THE_WRITE[fault.refusal](target)
            if repair:
                yield repair
