"""Fixes for a refused write to a leaf."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.causes import InplaceFlag
from inplace_magic.diagnose.kinds.leaf_write import LeafWriteDiagnosis
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.leaf_intent import Intent, intent_of
from inplace_magic.fixes.repair import Choice, Repair
from inplace_magic.fixes.strategies import clone_leaf, no_grad, plain_table
from inplace_magic.trace import Trace


@dataclass
class LeafWritePlan(Plan):
    """An edit where the code shows what the write is for, and otherwise both readings."""

    diagnosis: LeafWriteDiagnosis
    trace: Trace

    def candidates(self) -> Iterator[Repair]:
        target = self.diagnosis.target
        if self.diagnosis.fault.needed:
            return  # it was refused during a backward, where its holders were not looked at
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
            yield no_grad.repair(target)
        elif intent is Intent.FORWARD:
            yield from clone_leaf.repairs(target)

    def with_advice(self, edits: list[Choice]) -> list[Choice]:
        target = self.diagnosis.target
        if edits or target is None:
            return edits
        readings = [Choice(no_grad.advice(target)), Choice(clone_leaf.advice(target))]
        if not target.is_statement or any(context.other_leaves for context in target.contexts):
            readings.reverse()
        return readings
