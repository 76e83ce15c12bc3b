"""A step uses the gradients of earlier steps again, or leaves out a layer that the model calls."""

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.labels import Event
from inplace_magic.kinds.base import FaultDiagnosis
from inplace_magic.source import syntax
from inplace_magic.trace import WrongStep


class WrongStepDiagnosis(FaultDiagnosis[WrongStep]):
    """PyTorch raises nothing for either."""

    def _decide(self) -> None:
        fault = self.fault
        self.culprits = (fault.layer or fault.step,)
        self._who = self._name_parameters(fault.names, fault.others) or "some parameters"
        if fault.layer:
            self.attempt.decline("the run does not show where the layer should be registered")
        else:
            self.attempt.decline("the run does not show which backwards are meant to add up")

    def headline(self) -> str:
        who = self._who
        if self.fault.layer:
            return f"no optimizer holds {who}: the model calls a layer that is not its submodule"
        return (
            f"the gradients of {who} are not cleared, so a step uses those of earlier steps again"
        )

    def reason(self) -> str:
        if self.fault.layer:
            return (
                "`parameters()` finds only the layers that a module has as attributes, or keeps in "
                "one of torch's containers."
            )
        return "Backward adds to `.grad`, and a step leaves it as it is."

    def advice(self) -> str:
        if self.fault.layer:
            return (
                "Make the layer in `__init__`, keep it in an attribute, an `nn.ModuleList` or an "
                "`nn.ModuleDict`, and make the optimizer after that."
            )
        if self.fault.by_hand:
            return "Set each `.grad` to `None` right after the update."
        return (
            f"Call `{self._optimizer}zero_grad()` before the backward that this step is to use. "
            "If several are, call it before the first."
        )

    @property
    def _optimizer(self) -> str:
        """With its dot, where the line calls the optimizer's own `step`."""
        step = self.fault.step
        if not isinstance(step.node, ast.Call) or syntax.called(step.node) != "step":
            return ""
        owner, place = syntax.receiver(step.node), step.place
        is_wrapped = step.node.args or (place and place.origin != "user")  # as by a `GradScaler`
        return "" if owner is None or is_wrapped else f"{ast.unparse(owner)}."

    def labels(self) -> Iterator[Event]:
        fault = self.fault
        if fault.layer:
            yield Event("cut", fault.layer, "this layer gets gradients, and never moves")
            yield Event("also", fault.step, "this step updates the rest of the model")
            return
        yield Event("needed", fault.needed, "this adds to the gradients that the last step used")
        yield Event("step", fault.step, "this uses the old gradients again")

    def notes(self) -> Iterator[str]:
        yield "If this is deliberate, end the line with `# autograd-check: ignore`."
