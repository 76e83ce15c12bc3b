"""What collectives and FSDP2 do to autograd's graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Kwargs

# The gradient that these pass on does not depend on any input's values.
_ADDITIVE = {
    *("AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1", "NegBackward0"),
    *("SumBackward0", "SumBackward1", "MeanBackward0", "MeanBackward1", "CloneBackward0"),
    *("ToCopyBackward0", "ViewBackward0", "SelectBackward0", "SqueezeBackward0"),
    *("UnsqueezeBackward0", "UnbindBackward0", "StackBackward0", "CatBackward0"),
}
_PRODUCTS = {"MulBackward0", "MulBackward1"}
_QUOTIENTS = {"DivBackward0", "DivBackward1"}
_FREED_STORAGE = "out of bounds for storage of size 0"


def has_peers(kwargs: Kwargs) -> bool:
    """Whether a collective's group has other ranks. A mode is always given `group` by name."""
    return torch.distributed.get_world_size(kwargs.get("group")) > 1


def only_adds(node: Node) -> bool:
    """Whether it only adds, selects or reshapes."""
    return node.name() in _ADDITIVE


def only_scales(node: Node) -> bool:
    """Whether it multiplies or divides by something that needs no gradient."""
    needs_gradient = [child is not None for child, _ in node.next_functions]
    if node.name() in _PRODUCTS:
        return sum(needs_gradient) == 1
    return node.name() in _QUOTIENTS and not any(needs_gradient[1:])


def sharded_module_hooked_on(tensor: Tensor) -> object | None:
    """FSDP2's state of the module that returned this tensor.

    FSDP2 frees a module's parameters after its forward. A hook on its output gathers them again.
    """
    for hook in (tensor._backward_hooks or {}).values():
        owner = getattr(hook, "__self__", None)
        if type(owner).__module__.startswith("torch.distributed.fsdp._fully_shard"):
            return owner
    return None


def lacks_its_parameters(state: Any) -> bool:
    """Whether some are sharded now. Newer releases have several groups of them for one module."""
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:
        groups = [state._fsdp_param_group]
    return any(group is not None and not group.is_unsharded for group in groups)


def is_freed_storage_error(message: str) -> bool:
    """What backward raises for a saved weight whose memory FSDP2 has freed."""
    return _FREED_STORAGE in message
