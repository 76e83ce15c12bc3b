"""The user's names for tensors and modules, found without running any of their code."""

from __future__ import annotations

import functools
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.capture import nodes, torch_private, values
from inplace_magic.capture.torch_private import Node
from inplace_magic.code import source
from inplace_magic.trace import TensorFacts

Namespace = Mapping[str, Any]

MAX_OBJECTS, MAX_DEPTH, MAX_ITEMS, MAX_NAMES = 30_000, 4, 50, 16
SHELL_NAMES = {"In", "Out", "exit", "quit", "get_ipython"}
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)


def visible_namespaces(
    boundary: types.CodeType | None, *, libraries: bool = True
) -> list[Namespace]:
    """The variables of each running frame outside torch, outermost first."""
    found: list[Namespace] = []
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        origin = source.origin_of(frame.f_code.co_filename)
        if origin == "user":
            found[:0] = [frame.f_globals, frame.f_locals]
        elif libraries and origin == "library" and frame.f_code is not boundary:
            found.insert(0, frame.f_locals)
        frame = None if frame.f_code is boundary else frame.f_back
    return found


def tensors_near(namespace: Namespace) -> list[Tensor]:
    """A quick look for graphs that were built before the check began."""
    near = _reachable([namespace], budget=2000, depth=1, modules=False)
    return [value for _, value, _ in near if issubclass(type(value), Tensor)]


def memory_of(value: object) -> range | None:
    """The addresses behind a tensor's whole storage, or behind a NumPy array."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and issubclass(type(value), numpy.ndarray):
        start = numpy.ndarray.__array_interface__.__get__(value)["data"][0]
        return range(start, start + 1)
    if isinstance(value, Tensor) and torch_private.is_dense(value):
        storage = value.untyped_storage()
        return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    return None


class Names:
    """An index of what the given namespaces hold. It keeps those objects, so drop it soon."""

    def __init__(self, namespaces: Sequence[Namespace]) -> None:
        self._namespaces = namespaces
        self._paths: dict[int, dict[int, str]] = {}

    @functools.cached_property
    def _found(self) -> list[tuple[str, Any, str]]:
        return list(_reachable(self._namespaces, MAX_OBJECTS, MAX_DEPTH, modules=True))

    @functools.cached_property
    def _by_identity(self) -> dict[int, str]:
        ranked = sorted(self._found, key=lambda each: (not each[2], each[0].startswith("self")))
        return {id(value): name for name, value, _ in reversed(ranked)}

    @property
    def tensors(self) -> list[tuple[str, Tensor]]:
        return [(name, v) for name, v, _ in self._found if issubclass(type(v), Tensor)]

    @property
    def memories(self) -> list[range]:
        return [memory for _, value, _ in self._found if (memory := memory_of(value))]

    @property
    def arrays(self) -> list[range]:
        others = (value for _, value, _ in self._found if not issubclass(type(value), Tensor))
        return [memory for value in others if (memory := memory_of(value))]

    def of(self, value: object) -> str | None:
        """Its best name: a parameter's path in its model comes before a loop's variable."""
        return self._by_identity.get(id(value))

    def holding(self, node: Node) -> tuple[str, ...]:
        held = (name for name, tensor in self.tensors if _has_node(tensor, node))
        return tuple(dict.fromkeys(held))[:MAX_NAMES]

    def module_path(self, root: nn.Module | None, module: nn.Module | None) -> str | None:
        if root is not None and id(root) not in self._paths:
            top = self.of(root) or "self"
            top = type(root).__name__ if top.startswith("self") else top
            self._paths[id(root)] = {
                id(member): f"{top}.{path}".rstrip(".") for path, member in root.named_modules()
            }
        return self._paths.get(id(root), {}).get(id(module)) or self.of(module)

    def facts(self, tensor: Tensor) -> TensorFacts:
        memory = memory_of(tensor)
        same: list[tuple[str, str]] = []
        aliases: list[tuple[str, str]] = []
        for name, value, owner in self._found:
            if value is tensor or (isinstance(value, Tensor) and _is_twin(value, tensor)):
                same.append((name, owner))
            elif memory and (other := memory_of(value)) and values.overlap(memory, other):
                aliases.append((name, owner))
        for group in (same, aliases):
            group.sort(key=lambda each: (not each[1], each[0].startswith("self")))
        owners = [owner for _, owner in same + aliases if owner]
        return TensorFacts(
            values.describe(tensor),
            values.size_in_bytes(tensor),
            tuple(dict.fromkeys(name for name, _ in same))[:MAX_NAMES],
            tuple(dict.fromkeys(name for name, _ in aliases))[:MAX_NAMES],
            ("parameter" if owners[0] == "parameter" else "buffer") if owners else "",
            is_leaf=nodes.is_or_views_leaf(tensor),
            requires_grad=tensor.requires_grad,
            is_view=torch_private.base_of(tensor) is not None,
        )


def _has_node(tensor: Tensor, node: Node) -> bool:
    try:
        return tensor.grad_fn is node
    except RuntimeError:  # a view that PyTorch no longer accepts
        return False


def _is_twin(value: Tensor, saved: Tensor) -> bool:
    """Autograd keeps a result as a detached twin of the tensor that the user holds."""
    if saved.requires_grad or not value.requires_grad or memory_of(value) is None:
        return False
    same_place = memory_of(value) == memory_of(saved)
    return same_place and values.Layout.of(value) == values.Layout.of(saved)


def _reachable(
    namespaces: Sequence[Namespace], budget: int, depth: int, *, modules: bool
) -> Iterator[tuple[str, Any, str]]:
    """Each object with an expression for it, shortest first, and its role in a module."""
    distinct = {id(namespace): namespace for namespace in namespaces}.values()
    queue = deque(
        (name, value, "", 0)
        for namespace in distinct
        for name, value in list(namespace.items())
        if type(name) is str and name.isidentifier()
        if not name.startswith("_") and name not in SHELL_NAMES
    )
    opened: set[tuple[int, bool]] = set()
    while queue and (budget := budget - 1) > 0:
        name, value, owner, level = queue.popleft()
        kind = type(value)
        if issubclass(kind, Tensor | nn.Module) or kind.__name__ == "ndarray":
            yield name, value, owner
        # Opened once more as `self`, which is how a method's lines speak of it.
        visit = id(value), name == "self"
        if visit in opened or issubclass(kind, Tensor):
            continue
        opened.add(visit)
        if modules and issubclass(kind, nn.Module):
            members = torch_private.module_members(value)
            for role, group in zip(("module", "parameter", "buffer"), members, strict=True):
                queue += [(f"{name}.{key}", each, role, level) for key, each in group.items()]
        if level < depth:
            queue += [(name + suffix, each, "", level + 1) for suffix, each in _parts(value)]


def _parts(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, list | tuple):
        base = list if issubclass(kind, list) else tuple
        items = base.__getitem__(value, slice(MAX_ITEMS))
        return [(f"[{index}]", item) for index, item in enumerate(items)]
    if issubclass(kind, dict):
        pairs = zip(range(MAX_ITEMS), dict.items(value), strict=False)
        return [(f"[{key!r}]", item) for _, (key, item) in pairs if type(key) in (str, int)]
    if issubclass(kind, (*_OPAQUE, torch.optim.Optimizer)) or not kind.__dictoffset__:
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    public = (each for each in list(attributes.items()) if type(each[0]) is str)
    return [(f".{key}", item) for key, item in public if not key.startswith("_")]
