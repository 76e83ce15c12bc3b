"""Causes in which a weight changes between a forward and its backward."""

from __future__ import annotations

from dataclasses import dataclass

from inplace_magic.code import syntax
from inplace_magic.diagnose.causes.base import TypedCause
from inplace_magic.diagnose.variables import Variables
from inplace_magic.diagnose.wording import quoted
from inplace_magic.report import Cause
from inplace_magic.trace import Overwritten, SilentWrite, TorchCall, Write


@dataclass(frozen=True)
class EarlyStep(TypedCause):
    """Training updated the weights while a backward still needed the old ones."""

    call: TorchCall  # the first update
    by_optimizer: bool  # and not only by hand, by `load_state_dict` or by weight averaging
    variables: Variables
    intact: bool  # the values are known to be unchanged

    def reported(self) -> Cause | None:
        if not self.by_optimizer:
            return None
        name = quoted(self.variables.name, "the weight")
        effect = f"so {name} no longer has the values that the forward used"
        if self.intact:  # as at a learning rate of 0, where a warm-up starts
            effect = f"which counts as a write to {name}"
        text = f"An optimizer stepped between this forward and its backward, {effect}."
        return Cause("optimizer-step", text)

    def advice(self) -> str:
        if not self.by_optimizer:
            name = quoted(self.variables.written or self.variables.name, "the weight")
            return (
                f"Run the forward again after {name} changes, or take this forward's gradient "
                "before it does."
            )
        return (
            "Run the forward again after the step, or step only after every backward that uses it, "
            "with `inputs=` to keep each loss to its own parameters."
        )


@dataclass(frozen=True)
class ChangedWeight(TypedCause):
    """A leaf is changed outside of any forward, which usually means too early."""

    call: TorchCall


@dataclass(frozen=True)
class OldGraph(TypedCause):
    """Training has moved on from a graph that is still alive, and that no backward has entered."""

    def reported(self) -> Cause:
        text = (
            "The model has been updated since this graph was built. That does no harm unless "
            "backward is called on it."
        )
        return Cause("old-graph", text)


def old_graph(fault: Overwritten) -> OldGraph | None:
    if fault.severity != "latent" or fault.needed:
        return None
    is_update = any(_is_update(write, fault) for write in fault.writes)
    if is_update or changed_weight(fault) or _updates_a_buffer(fault):
        return OldGraph()
    return None


def change_later(variables: Variables) -> str:
    name = quoted(variables.written or variables.name, "the tensor")
    return f"Change {name} only after the backward, or run the forward again afterwards."


def early_step(fault: Overwritten, variables: Variables, *, intact: bool) -> EarlyStep | None:
    updates = [write.call for write in fault.writes if _is_update(write, fault)]
    if not updates:
        return None
    return EarlyStep(updates[0], any(map(_is_optimizer_step, updates)), variables, intact)


def changed_weight(fault: Overwritten) -> ChangedWeight | None:
    if fault.writes and not fault.writes[0].call.modules and _is_leaf(fault):
        return ChangedWeight(fault.writes[0].call)
    return None


def _is_update(write: Write, fault: Overwritten) -> bool:
    call = write.call
    # The closure of a user's own optimizer is told from its arithmetic by what it writes to.
    is_activation = write.grad_enabled and fault.tensor is not None and not fault.tensor.is_leaf
    if call.runs_inside("optimizer") and not is_activation:
        return True
    if any(place.function.endswith("load_state_dict") for place in call.stack):
        return True
    if call.place is None or call.place.statement is None:
        return False
    return _is_leaf(fault) and syntax.mentions_gradient(call.place.statement)


def _is_optimizer_step(call: TorchCall) -> bool:
    in_step = any(place.function.endswith(".step") for place in call.stack)
    return in_step and call.runs_inside("optimizer")


def _is_leaf(fault: Overwritten) -> bool:
    return fault.tensor is not None and fault.tensor.is_leaf


def _updates_a_buffer(fault: Overwritten) -> bool:
    """Any other write by a module's own forward may well spoil every graph that it builds."""
    if isinstance(fault, SilentWrite) and fault.route == "statistics":
        return True
    if fault.tensor is None or fault.tensor.owner != "buffer" or not fault.writes:
        return False
    return not any(write.call.modules for write in fault.writes)
