"""The user's names for tensors and modules, and a tensor's shape, dtype and device."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from inplace_magic.capture.evidence import variables
from inplace_magic.capture.evidence.variables import Namespace, Variable, is_tensor
from inplace_magic.capture.saved import values
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.nodes import Node, results_of
from inplace_magic.report import TensorInfo
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import TensorFacts

MAX_OBJECTS = 30_000
MAX_DEPTH = 4
MAX_NAMES = 16


class Names:
    """An index of what the given namespaces hold. It keeps those objects, so drop it soon."""

    def __init__(self, namespaces: Sequence[Namespace]) -> None:
        self._namespaces = namespaces
        self._module_paths: dict[
            int, dict[int, AccessPath]
        ] = {}  # by the ids of a model and its part

    @functools.cached_property
    def variables(self) -> list[Variable]:
        """Every tensor, array and module that was found, shortest names first."""
        found = variables.search(self._namespaces, MAX_OBJECTS, MAX_DEPTH)
        return list(found)

    @property
    def tensors(self) -> list[tuple[AccessPath, Tensor]]:
        return [(each.name, each.value) for each in self.variables if is_tensor(each.value)]

    def of(self, value: object) -> AccessPath | None:
        """The best name for this very object."""
        return self._best_names.get(id(value))

    def holding(self, node: Node) -> tuple[AccessPath, ...]:
        """The names of the tensors that this node made."""
        return _first_few(name for name, tensor in self.tensors if _has_node(tensor, node))

    def module_path(self, root: nn.Module | None, module: nn.Module) -> AccessPath | None:
        """Its path in the outermost module that was being called, or else its own name."""
        if root is None:
            return self.of(module)
        if id(root) not in self._module_paths:
            top = self.of(root)
            if top is None or top.root == "self":
                top = AccessPath(type(root).__name__)
            paths = self._module_paths[id(root)] = {}
            for dotted, member in root.named_modules():
                paths[id(member)] = functools.reduce(
                    AccessPath.attribute, filter(None, dotted.split(".")), top
                )
        return self._module_paths[id(root)].get(id(module)) or self.of(module)

    def facts(self, tensor: Tensor) -> TensorFacts:
        memory = values.memory_of(tensor)
        same = []
        aliases = []
        for each in self._best_first:
            if each.value is tensor or _is_twin(each.value, tensor):
                same.append(each)
            elif values.lies_in(each.value, memory):
                aliases.append(each)
        return TensorFacts(
            describe(tensor),
            values.size_in_bytes(tensor),
            names=_first_few(each.name for each in same),
            aliases=_first_few(each.name for each in aliases),
            owner=_owner(same + aliases),
            is_leaf=tensors.is_or_views_leaf(tensor),
            requires_grad=tensor.requires_grad,
            is_part=memory is not None
            and values.size_in_bytes(tensor) < tensor.untyped_storage().nbytes(),
        )

    @functools.cached_property
    def _best_first(self) -> list[Variable]:
        """A parameter's path in its model comes before a loop's variable, and `self` last."""
        members = variables.registered_below(variables.modules_in(self._namespaces))
        return sorted(
            [*members, *self.variables],
            key=lambda each: (not each.role, each.name.root == "self"),
        )

    @functools.cached_property
    def _best_names(self) -> dict[int, AccessPath]:
        return {id(each.value): each.name for each in reversed(self._best_first)}


def _first_few(names: Iterable[AccessPath]) -> tuple[AccessPath, ...]:
    return tuple(dict.fromkeys(names))[:MAX_NAMES]


def _owner(holders: list[Variable]) -> Literal["parameter", "buffer", ""]:
    for holder in holders:
        if holder.role in ("parameter", "buffer"):
            return holder.role
    return ""


def _has_node(tensor: Tensor, node: Node) -> bool:
    try:
        return tensor.grad_fn is node
    except RuntimeError:  # a view that PyTorch no longer accepts
        return False


def _is_twin(value: object, saved: Tensor) -> bool:
    """Autograd keeps a result as a detached twin of the tensor that the user holds."""
    if not isinstance(value, Tensor) or saved.requires_grad or not value.requires_grad:
        return False
    memory = values.memory_of(value)
    if memory is None or memory != values.memory_of(saved):
        return False
    return values.Strides.of(value) == values.Strides.of(saved)


def describe(tensor: Tensor) -> TensorInfo:
    """A tensor's shape, dtype and device, as plain data for the report."""
    shape = () if tensor.is_nested else tensor.shape
    return _info(_plain(shape), tensor.dtype, tensor.device)


def describe_result(node: Node) -> TensorInfo | None:
    """The first result of the op that made this node."""
    results = results_of(node)
    if not results:
        return None
    shape, dtype, device = results[0]
    return _info(_plain(shape), dtype, device)


def _plain(shape: object) -> tuple[int, ...]:
    """With -1 for a symbolic size."""
    if not isinstance(shape, tuple | list):
        return ()
    return tuple(size if type(size) is int else -1 for size in shape)


@functools.lru_cache(maxsize=1024)  # a large graph repeats a few shapes
def _info(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> TensorInfo:
    return TensorInfo(shape, str(dtype).removeprefix("torch."), str(device))
