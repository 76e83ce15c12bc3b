"""A gradient that did not arrive, and the calls that kept it back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from inplace_magic.report import TensorInfo
from inplace_magic.trace.calls import TorchCall

# What was observed.
Symptom = Literal[
    "no-graph",  # PyTorch raised, since the loss does not require grad
    "unused",  # PyTorch raised, since an input of `autograd.grad` is not in the graph
    "unreduced",  # DistributedDataParallel raised, since some parameters got no gradient
    "forced",  # backward started from a loss that was made to require grad
    "starved",  # a stepped parameter takes part in the forward, and gets no gradient
    "replaced",  # a stepped parameter is no longer in the model
    "lost",  # the backward of an earlier, failing run reached the parameter, and none does now
]

# How a call keeps a gradient back.
Way = Literal[
    "detach",
    "data",
    "number",  # `item`, `float`, `tolist`
    "numpy",
    "tensor",  # `torch.tensor([a, b])`
    "integer",  # its result is an integer or a boolean
    "op",  # any other op that has no derivative
    "grad-mode",
    "inference",
    "sample",  # of a distribution
    "leaf",  # `nn.Parameter(x)`, `Variable(x)`
    "copy",  # a deep copy
    "assigned",  # `weight.data = x`
    "checkpoint",  # a reentrant one, none of whose inputs requires grad
    "derivative",  # `autograd.grad` without `create_graph`
    "frozen",  # `requires_grad` was switched off
    "forced",  # or on, for a tensor that has no graph
    "dropped",  # no backward passes through its result
    "replaced",  # it puts another parameter or module in the model
    "sibling",  # it makes a copy or a view, and the loss is computed from the original
    "unconnected",  # it makes a tensor require grad, and the loss is not computed from that one
]

# What a call of `torch.tensor` was given, if its result has their dtype and their device.
Items = Literal["scalars", "singles", "tensor", ""]


@dataclass(frozen=True, slots=True)
class Cut:
    """One call after which autograd cannot follow a value."""

    way: Way
    call: TorchCall | None  # None where grad mode went off outside the check
    given: TensorInfo | None = None  # its first input, if that was alike in every run
    items: Items = ""
    later: tuple[Cut, ...] = ()  # the further cuts that its value meets on the way to the loss
    # Something else in the run relies on it: its value is a target, is written to, goes to NumPy,
    # to another backward or to the next iteration, or it shields parameters that do learn.
    relied_on: bool = False
