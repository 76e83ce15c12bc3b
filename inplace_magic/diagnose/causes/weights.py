"""Causes in which a weight changes between a forward and its backward."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from inplace_magic.code import syntax
from inplace_magic.diagnose.causes.base import TypedCause
from inplace_magic.diagnose.variables import Variables
from inplace_magic.diagnose.wording import quoted
from inplace_magic.report import Cause
from inplace_magic.trace import Overwritten, TorchCall

# `other` is `load_state_dict`, or code of `torch.optim` besides a step, such as weight averaging.
Updater = Literal["optimizer", "hand", "other"]


@dataclass(frozen=True)
class EarlyStep(TypedCause):
    """Training updated the weights while a backward still needed the old ones."""

    call: TorchCall
    by: Updater
    variables: Variables
    intact: bool  # the values are known to be unchanged

    def reported(self) -> Cause | None:
        if self.by != "optimizer":
            return None
        name = quoted(self.variables.name, "the weight")
        effect = f"so {name} no longer has the values that the forward used"
        if self.intact:  # as at a learning rate of 0, where a warm-up starts
            effect = f"which counts as a write to {name}"
        text = f"An optimizer stepped between this forward and its backward, {effect}."
        return Cause("optimizer-step", text)

    def advice(self) -> str:
        if self.by != "optimizer":
            return change_later(self.variables)
        return (
            "Call every backward that uses this forward before the step, or run the forward again "
            "after it."
        )


@dataclass(frozen=True)
class ChangedWeight(TypedCause):
    """A leaf is changed outside of any forward, which usually means too early."""

    call: TorchCall


def change_later(variables: Variables) -> str:
    name = quoted(variables.written or variables.name, "the tensor")
    return f"Change {name} only after the backward, or run the forward again afterwards."


def early_step(fault: Overwritten, variables: Variables, *, intact: bool) -> EarlyStep | None:
    """An optimizer's step counts before any other update."""
    found = []
    for write in fault.writes:
        by = _updater(write.call, fault)
        if by is not None:
            found.append(EarlyStep(write.call, by, variables, intact))
    return min(found, key=lambda step: step.by != "optimizer", default=None)


def changed_weight(fault: Overwritten) -> ChangedWeight | None:
    if fault.writes and not fault.writes[0].call.modules and _is_leaf(fault):
        return ChangedWeight(fault.writes[0].call)
    return None


def _updater(call: TorchCall, fault: Overwritten) -> Updater | None:
    functions = [place.function for place in call.stack]
    if call.runs_inside("optimizer"):
        if any(each.endswith(".step") for each in functions):
            return "optimizer"
        return "other"
    if any(each.endswith("load_state_dict") for each in functions):
        return "other"
    statement = call.place and call.place.statement
    if statement and syntax.mentions_gradient(statement) and _is_leaf(fault):
        return "hand"
    return None


def _is_leaf(fault: Overwritten) -> bool:
    return fault.tensor is not None and fault.tensor.is_leaf
