"""The calls after which autograd cannot follow a value, and PyTorch's errors about that."""

from __future__ import annotations

import re
import traceback
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.nodes import Node, op_name
from inplace_magic.capture.torch_api.ops import Args, Kwargs, tensor_arguments, tensors_in
from inplace_magic.capture.torch_api.patches import Attribute
from inplace_magic.trace import Way

GRAD_SWITCH = "_set_grad_enabled"  # every way of setting grad mode from Python ends in this op

# No function mode sees these.
NEW_PARAMETER = Attribute("torch.nn.parameter", "__new__", "Parameter")
NEW_VARIABLE = Attribute("torch.autograd.variable", "__call__", "VariableMeta")
BEFORE_DISTRIBUTED_FORWARD = Attribute(
    "torch.nn.parallel.distributed", "_pre_forward", "DistributedDataParallel"
)

# By the op's name. Any other op that cuts is known by its result and by the grad mode.
WAYS: dict[str, Way] = {
    **dict.fromkeys(("detach", "detach_"), "detach"),
    **dict.fromkeys(("item", "tolist", "__float__", "__int__", "__complex__"), "number"),
    **dict.fromkeys(("numpy", "__array__"), "numpy"),
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "new_tensor"), "tensor"),
    **dict.fromkeys(("Parameter", "Variable"), "leaf"),
    "data": "data",
    "__deepcopy__": "copy",
}

# With which people write a loss that is a constant.
CONSTANTS = {"tensor", "as_tensor", "new_tensor", "zeros", "new_zeros"}

PRINTS = {"__repr__", "__format__"}
# With which a loss that is written by hand compares a prediction and its target.
COMPARING = {"sub", "__sub__", "__rsub__", "mul", "__mul__", "matmul", "cosine_similarity"}

# These take only a shape, a dtype or a device from their first argument, or from the others.
_LIKE_FIRST = re.compile(r".*_like|new|new_.*")
_LIKE_OTHERS = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_LOSSES = re.compile(r".*_loss|.*cross_entropy.*|kl_div")
_LINEAR_NODES = {"Add", "Sub", "Mul", "Div", "Neg", "Sum", "Mean"}
_COPYING_NODES = {
    *("Clone", "ToCopy", "Alias", "View", "UnsafeView", "ReshapeAlias", "Select", "Slice", "Index"),
    *("T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Expand", "Cat", "Stack"),
    *("Unbind", "Split", "SplitWithSizes"),
}
_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:([ \d]*)")


def inputs_of(name: str, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors whose values a call reads.

    None for an op on lists, which pairs their items and does not mix them.
    """
    if name.startswith(("_foreach_", "_fused_")):
        return []
    if name in _LIKE_OTHERS:
        return list(tensors_in(args[:1]))
    if _LIKE_FIRST.fullmatch(name):
        args = args[1:]
    return tensor_arguments(args, kwargs)


def target_of(name: str, args: Args, kwargs: Kwargs) -> Any:
    """The target, if this is a call of one of torch's loss functions."""
    if not _LOSSES.fullmatch(name) or "triplet" in name:
        return None
    if "target" in kwargs:
        return kwargs["target"]
    if "ranking" in name or "cosine" in name:
        args = args[1:]  # two inputs come first
    return args[1] if len(args) > 1 else None


def is_linear(node: str) -> bool:
    """Whether its op only scales, adds up or copies. `node` is autograd's name for one."""
    return node.partition("Backward")[0] in _LINEAR_NODES | _COPYING_NODES


def is_sum(node: str) -> bool:
    """`node` is autograd's name for one."""
    return node.partition("Backward")[0] in ("Add", "Sub", "Rsub", "Stack", "Cat")


def refused_by_optimizer(error: BaseException) -> Tensor | None:
    """The tensor for which an optimizer has raised, since it is no leaf."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    refused = frames[-1].f_locals.get("param") if frames else None
    return refused if isinstance(refused, Tensor) else None


def is_copying(node: Node) -> bool:
    """Whether the node's op gives its input's values, or some of them."""
    return op_name(node) in _COPYING_NODES


def is_decorator(code: CodeType | None) -> bool:
    """Whether this code calls a function that `no_grad()` or the like decorates."""
    # Newer releases rename the wrapper after its context, so only its file tells.
    return code is not None and code.co_filename == torch.utils._contextlib.__file__


def is_sampler(code: CodeType | None) -> bool:
    """For code of torch's own: whether it draws from a distribution, with grad mode off."""
    return code is not None and code.co_name == "sample"


def unreduced_parameters(message: str, model: torch.nn.Module) -> list[Tensor]:
    """Those that DistributedDataParallel's error lists by number. It lists 100 at most."""
    match = _INDICES.search(message)
    if match is None:
        return []
    ignored = getattr(model, "parameters_to_ignore", ())
    named = model.get_submodule("module").named_parameters()
    reduced = [each for name, each in named if each.requires_grad and name not in ignored]
    return [reduced[at] for at in map(int, match[1].split()) if at < len(reduced)]
