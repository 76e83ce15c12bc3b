"""Collectives, FSDP2 and `torch.multiprocessing`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Kwargs
from inplace_magic.capture.torch_api.patches import Attribute, patched

# The gradient that these pass on does not depend on any input's values.
_ADDITIVE = {
    *("AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1", "NegBackward0"),
    *("SumBackward0", "SumBackward1", "MeanBackward0", "MeanBackward1", "CloneBackward0"),
    *("ToCopyBackward0", "ViewBackward0", "SelectBackward0", "SqueezeBackward0"),
    *("UnsqueezeBackward0", "UnbindBackward0", "StackBackward0", "CatBackward0"),
}
_PRODUCTS = {"MulBackward0", "MulBackward1"}
_QUOTIENTS = {"DivBackward0", "DivBackward1"}

# Runs in the child, in place of `function(index, *arguments)`, and is given all three.
_Runner = Callable[..., object]
_OnNumber = Callable[[int], object]

# `spawn` and `start_processes` look both up at each call, so it does not matter how they were
# imported. The first is each child's target, and the second is made once all have started.
_MODULE = "torch.multiprocessing.spawn"
_CHILD_MAIN = Attribute(_MODULE, "_wrap")
_child_main: Any = getattr(_CHILD_MAIN.owner(), _CHILD_MAIN.name, None)
_STARTED = Attribute(_MODULE, "__init__", "ProcessContext")
_SET_DEFAULT_GROUP = Attribute("torch.distributed.distributed_c10d", "_update_default_pg")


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


def spawned_through(runner: _Runner, on_start: _OnNumber) -> AbstractContextManager[None]:
    """Have each child of `spawn` or `start_processes` call `runner`, which must be picklable.

    `on_start` is told in the parent how many children a call has started.
    """

    def counting(original: Any) -> Any:
        @functools.wraps(original)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            on_start(len(self.processes))

        return __init__

    current = getattr(_CHILD_MAIN.owner(), _CHILD_MAIN.name, None)
    if getattr(current, "func", None) is _run_child:
        return patched({})  # a forked child has inherited both
    child_main = functools.partial(_run_child, runner)
    return patched({_CHILD_MAIN: lambda _: child_main, _STARTED: counting})


def _run_child(runner: _Runner, function: Any, *rest: Any) -> None:
    """Stands in for the target of a child. Torch's own still hands errors to the parent."""
    _child_main(functools.partial(runner, function), *rest)


def rank_observed(on_rank: _OnNumber) -> AbstractContextManager[None]:
    """Tell of this process's rank when it joins a group. Torch forgets it with the group."""

    def telling(original: Any) -> Any:
        def set_default_group(group: Any) -> None:
            original(group)
            if hasattr(group, "rank"):
                on_rank(group.rank())

        return set_default_group

    return patched({_SET_DEFAULT_GROUP: telling})
