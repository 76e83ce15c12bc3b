"""The tensors, modules and optimizers that a line in one frame can name."""

from __future__ import annotations

import dataclasses
import keyword
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from inplace_magic.capture.evidence import variables
from inplace_magic.capture.evidence.variables import MAX_ITEMS, Namespace, is_tensor, parameters_in
from inplace_magic.capture.torch_api.frames import members_of
from inplace_magic.capture.training.parameters import ParameterIndex, parameters_of
from inplace_magic.trace import GroupValue, OwnerValue, TensorValue, Value

MAX_OBJECTS = 20_000
MAX_DEPTH = 8

_GROUPS: dict[type, Literal["tuple", "list", "dict"]] = {tuple: "tuple", list: "list", dict: "dict"}
_TORCHS_OWN = frozenset(vars(nn.Module()))
_SKIPPED_PACKAGES = ("IPython", "ipykernel", "logging", "inplace_magic", "_pytest")


class _Found(NamedTuple):
    """An object with an expression that can be pasted into the frame's code."""

    expression: str
    value: Any
    assignable: bool
    depth: int


def values_in(
    namespace: Namespace, index: ParameterIndex, describe: Callable[[Tensor], TensorValue]
) -> dict[str, Value]:
    found: dict[str, Value] = {}
    queue = deque(_Found(name, value, True, 0) for name, value in namespace.items())
    opened: set[int] = set()
    for _ in range(MAX_OBJECTS):
        if not queue:
            break
        each = queue.popleft()
        if is_tensor(each.value):
            value = describe(each.value)
            found[each.expression] = dataclasses.replace(value, assignable=each.assignable)
            continue
        other = _describe_other(each, index)
        if other is not None:
            found[each.expression] = other
        if each.depth < MAX_DEPTH and id(each.value) not in opened:
            opened.add(id(each.value))
            for suffix, part, assignable in _parts(each.value):
                queue.append(_Found(each.expression + suffix, part, assignable, each.depth + 1))
    return found


def _describe_other(found: _Found, index: ParameterIndex) -> Value | None:
    value = found.value
    kind = type(value)
    if issubclass(kind, nn.Module):
        parameters = [each for _, each in parameters_in([(found.expression, value)])]
        has_frozen = not all(each.requires_grad for each in parameters)
        return OwnerValue("module", index.numbers(parameters), has_frozen)
    if issubclass(kind, torch.optim.Optimizer):
        return OwnerValue("optimizer", index.numbers(parameters_of(value)))
    if kind in _GROUPS and value:
        items = value.values() if kind is dict else value
        if all(map(is_tensor, items)):
            return GroupValue(_GROUPS[kind], found.assignable)
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any, bool]]:
    """What to add to its expression, the part, and whether that can be assigned to."""
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        for suffix, item in variables.parts_of(value):
            yield suffix, item, variables.takes_assignments(value)
        return
    if str(kind.__module__).startswith(_SKIPPED_PACKAGES):
        return
    if issubclass(kind, nn.Module):
        yield from _registered(value)
    for name, attribute in variables.attributes_of(value).items():
        if _is_name(name) and name not in _TORCHS_OWN:
            yield f".{name}", attribute, variables.takes_assignments(value)


def _registered(module: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    members = members_of(module)
    is_indexed = isinstance(module, nn.Sequential | nn.ModuleList)
    for position, (name, child) in enumerate(members.modules.items()):
        if _is_name(name):
            yield f".{name}", child, False
        elif is_indexed and position < MAX_ITEMS:
            yield f"[{position}]", child, False
    for name, parameter in members.parameters.items():
        if _is_name(name):
            yield f".{name}", parameter, False
    for name, buffer in members.buffers.items():
        if _is_name(name):
            yield f".{name}", buffer, True


def _is_name(name: object) -> bool:
    """Whether it can follow a dot. Python mangles a name like `_Net__state` inside a class."""
    return (
        type(name) is str
        and name.isidentifier()
        and not keyword.iskeyword(name)
        and "__" not in name
    )
