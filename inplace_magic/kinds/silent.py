"""The values that backward uses have changed, and PyTorch does not notice."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inplace_magic.diagnose.wording import how_far_off
from inplace_magic.edits import repair
from inplace_magic.edits.repair import Proposal, Repair, as_choice
from inplace_magic.edits.writes import custom_functions, differentiable, saves
from inplace_magic.edits.writes.saves import Save
from inplace_magic.kinds import overwritten, unsaved
from inplace_magic.trace import DIFFERENTIABLE_COLLECTIVES, Route, SilentWrite, TorchCall


class _RouteText(NamedTuple):
    """Why PyTorch does not notice a write that takes one route, and what to do."""

    why: str
    advice: str
    keeping: str = overwritten.SAVING  # what the op did with an input


_BEFORE_OR_AFTER = "Make the write after the backward, or to a copy"
_FROM_OUTSIDE = (
    "NumPy, a raw pointer or a C++ extension; backward adding to a `.grad`; or a thread or other "
    "code that ran outside the check"
)

_ROUTES: dict[Route, _RouteText] = {
    "data": _RouteText(
        "The write went through `.data` or another alias with a version counter of its own",
        "Make a new tensor instead, or write after the backward, under `torch.no_grad()`",
    ),
    "rebind": _RouteText(
        "`.data =` swaps a tensor's values without counting as a write",
        "Make a new tensor instead, or move the assignment after the backward",
    ),
    "fused": _RouteText(
        "Fused and collective kernels write without moving the version counter",
        _BEFORE_OR_AFTER,
    ),
    "statistics": _RouteText(
        "BatchNorm in training updates its running statistics without counting that as a write, "
        "and in eval mode its backward uses them",
        "Run the training forward first, or call backward before it",
    ),
    "outside": _RouteText(
        "PyTorch cannot count a write that is made outside it, as through a NumPy array",
        "Give torch its own copy of the array, or write to a copy",
    ),
    "hooks": _RouteText(
        "Saved-tensor hooks, such as `save_on_cpu`, turn off PyTorch's version check",
        "Make a new tensor instead of writing in place",
    ),
    "checkpoint": _RouteText(
        "PyTorch does not check what a checkpoint reads or recomputes",
        "Leave what the checkpointed code uses unchanged until backward: make a new tensor, and "
        "pass it in as an argument if it comes from outside",
        "used it in a checkpoint",
    ),
    "attribute": _RouteText(
        "PyTorch checks what is passed to `ctx.save_for_backward`, and not attributes of `ctx`",
        "Keep it with `ctx.save_for_backward`, and make a new tensor instead of writing in place",
        "kept it on `ctx`",
    ),
}


class SilentDiagnosis(overwritten.OverwrittenDiagnosis[SilentWrite]):
    """The diagnosis of a wrong gradient for which PyTorch raises nothing."""

    must_be_whole = True  # half a repair would run, and still give a wrong gradient

    def _decide(self) -> None:
        super()._decide()
        route, saving = self.fault.route, self.fault.saving
        if route == "outside":
            self._unseen_routes = _FROM_OUTSIDE
        elif route == "attribute":
            self.at_the_save = f"kept here, as `ctx.{saving.slot}`"
        elif route == "checkpoint" and not saving.is_result:
            self.at_the_save = f"used here by {self._saver}, which runs again during backward"
        if not saving.is_result:
            self._keeping = _ROUTES[route].keeping
        if not self.fault.true_gradient:
            self._at_the_backward = "used here, with the wrong values"
        self.collective = self._collective_in_the_graph()
        if self.collective:  # no copy repairs that
            self.needs_restructuring = True

    def headline(self) -> str:
        fault, text = self.fault, super().headline()
        if fault.severity == "latent":
            return text
        return f"{text}: PyTorch raised nothing, and {self._harm()}"

    def _harm(self) -> str:
        fault = self.fault
        if fault.error_size is None:
            if fault.true_gradient:
                return "without --keep-going backward would get the changed values"
            return "backward was given the changed values"
        size = how_far_off(fault.error_size, at_worst=fault.count > 1)
        if fault.true_gradient:
            return f"without --keep-going {self._saver}'s gradient would be {size}"
        return f"{self._saver}'s gradient is {size}"

    def reason(self) -> str:
        if self.fault.route == "checkpoint" and self.fault.saving.node is None:
            return "A checkpoint runs its code again during backward, and needs the same values."
        return super().reason()

    def _collective_in_the_graph(self) -> TorchCall | None:
        fault, tensor = self.fault, self.fault.tensor
        has_history = tensor is not None and tensor.requires_grad and not tensor.is_leaf
        if fault.route != "fused" or not (has_history or fault.saving.is_result):
            return None
        for write in fault.writes:
            if write.call.op in DIFFERENTIABLE_COLLECTIVES and write.grad_enabled:
                return write.call
        return None

    def advice(self) -> str:
        if self.collective:
            return (
                "Use the collective in `torch.distributed.nn.functional` if the gradient should "
                "pass through it, and otherwise give it a detached clone."
            )
        for_route = f"{_ROUTES[self.fault.route].advice}."
        if self.fault.route == "statistics":
            return for_route
        return self._advice_for_cause() or for_route

    def notes(self) -> Iterator[str]:
        yield f"{_ROUTES[self.fault.route].why}."
        if self._hides_an_op:
            yield "Autograd does not see this op, so the gradient passes as if it were not there."
        yield from super().notes()

    def proposals(self, writes: Sequence[TorchCall]) -> list[Proposal]:
        if self.collective is not None:
            return unsaved.proposals_for_collective(self.collective)
        return super().proposals(writes)

    def candidates(self) -> Iterator[Repair | None]:
        """With no guesses, since PyTorch would not catch a wrong one."""
        fault, attempt = self.fault, self.attempt
        if not fault.suspects:  # a write that came earlier would spoil the tensor still
            yield from self._at_the_write()
        # A pack hook would not be given these tensors, or would displace the user's own.
        if fault.route not in ("checkpoint", "attribute", "hooks"):
            yield attempt(saves.copy_all, self.saved_by)
        save = attempt(Save, fault, self.variables)
        if save and (fault.route != "checkpoint" or save.is_recomputed):
            yield attempt(saves.clone_result, save) or attempt(self._clone_operand, save)

    @functools.cached_property
    def repairs(self) -> list[Repair]:
        found, call, slot = super().repairs, self.saved_by, self.fault.saving.slot
        if not (found and call and self.fault.route == "attribute"):
            return found
        safer = self.attempt(custom_functions.with_save_for_backward, found[0], call, slot)
        return [*found, safer] if safer else found

    def with_advice(self, edits: list[Proposal]) -> list[Proposal]:
        found = super().with_advice(edits)
        if self._hides_an_op and self.target and edits and found[0] is edits[0]:
            seen = self.attempt(differentiable.without_data, self.target)
            effect = "The gradient still skips this op, as it does in a straight-through estimator."
            return as_choice(repair.as_written(edits[0], effect), seen) if seen else found
        if edits or not self.culprits or self.fault.route != "checkpoint":
            return found
        name = next(iter(self.variables.known), "tensor")
        advice = repair.with_example(
            f"give the checkpoint a clone of `{name}` as an argument",
            "The recomputation then sees the values that the forward saw. The function has to "
            "read that argument, since a clone taken inside it would be taken again from the new "
            "values.",
            f"checkpoint(..., {name}.clone())",
        )
        return [advice, *found]

    @property
    def _hides_an_op(self) -> bool:
        """Whether the write goes through `.data` to a result, which a loss then learns from."""
        target = self.target
        if target is None or not self.fault.is_activation:
            return False
        return differentiable.owner_of_data(target) is not None

    def _clone_operand(self, save: Save) -> Repair:
        kept = None
        if self.fault.route == "attribute":
            kept = custom_functions.kept_argument(save.call, self.fault.saving.slot)
        return saves.clone_operand(save, [kept] if kept else saves.operands_by_name(save))
