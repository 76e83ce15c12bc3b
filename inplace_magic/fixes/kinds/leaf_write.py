"""Fixes for a refused write to a leaf."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.causes import InplaceFlag
from inplace_magic.diagnose.kinds.leaf_write import LeafWriteDiagnosis
from inplace_magic.fixes import checkpoints
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.leaf_intent import Intent, intent_of
from inplace_magic.fixes.repair import Choice, Repair
from inplace_magic.fixes.strategies import (
    clone_leaf,
    inplace_flag,
    new_tensor,
    no_grad,
    plain_table,
)
from inplace_magic.trace import Trace


@dataclass
class LeafWritePlan(Plan):
    """An edit where the code shows what the write is for, and otherwise both readings."""

    diagnosis: LeafWriteDiagnosis
    trace: Trace

    def candidates(self) -> Iterator[Repair]:
        target = self.diagnosis.target
        if self.diagnosis.fault.needed:
            yield from self._in_recomputation()
            return
        if target is None:
            yield from clone_leaf.for_a_layer(self.diagnosis.cause(InplaceFlag))
            return
        if target.root is None:
            return
        table = plain_table.repair(target)
        if table:
            yield table
            return
        intent = intent_of(target, self.trace)
        if intent is Intent.UPDATE:
            yield from no_grad.repairs(target)
        elif intent is Intent.FORWARD:
            yield from clone_leaf.repairs(target)

    def _in_recomputation(self) -> Iterator[Repair]:
        """A reentrant checkpoint makes a leaf of its input. Other writes in backward get none."""
        target, write = self.diagnosis.target, self.diagnosis.fault.write
        if not write.call.runs_inside("checkpoint"):
            return
        if target is None or checkpoints.writes_to_its_input(target):
            flag = self.diagnosis.cause(InplaceFlag)
            yield from inplace_flag.repairs(flag, target, self.diagnosis.fault.refusal)
            if target:
                yield from new_tensor.repairs(target)

    def with_advice(self, edits: list[Choice]) -> list[Choice]:
        target = self.diagnosis.target
        if edits or target is None:
            return edits
        readings = [Choice(no_grad.advice(target)), Choice(clone_leaf.advice(target))]
        if not target.is_statement or any(context.other_leaves for context in target.contexts):
            readings.reverse()
        return readings
