"""The tensors, modules and optimizers that a line in one frame can name."""

from __future__ import annotations

import dataclasses
import keyword
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from inplace_magic.capture.evidence import variables
from inplace_magic.capture.evidence.parameters import ParameterIndex, parameters_of
from inplace_magic.capture.evidence.variables import (
    MAX_ITEMS,
    Namespace,
    Variable,
    is_tensor,
    parameters_in,
)
from inplace_magic.code.paths import AccessPath
from inplace_magic.trace import GeneratorValue, GroupValue, OwnerValue, TensorValue, Value, Values

MAX_OBJECTS = 20_000
MAX_DEPTH = 8

_GROUPS: dict[type, Literal["tuple", "list", "dict"]] = {tuple: "tuple", list: "list", dict: "dict"}
_SKIPPED_PACKAGES = ("IPython", "ipykernel", "logging", "inplace_magic", "_pytest")


def values_in(
    namespace: Namespace, index: ParameterIndex, describe: Callable[[Tensor], TensorValue]
) -> Values:
    """By expressions that can be pasted into the frame's code."""
    found: dict[AccessPath, Value] = {}
    queue = deque(Variable(AccessPath(name), value) for name, value in namespace.items())
    opened: set[int] = set()
    for _ in range(MAX_OBJECTS):
        if not queue:
            break
        variable = queue.popleft()
        if is_tensor(variable.value):
            value = describe(variable.value)
            found[variable.name] = dataclasses.replace(value, assignable=variable.assignable)
            continue
        if other := _describe_other(variable, index):
            found[variable.name] = other
        if len(variable.name.lineage) <= MAX_DEPTH and id(variable.value) not in opened:
            opened.add(id(variable.value))
            queue += _parts(variable)
    return found


def _describe_other(variable: Variable, index: ParameterIndex) -> Value | None:
    value, kind = variable.value, type(variable.value)
    if issubclass(kind, nn.Module):
        parameters = [leaf for _, leaf in parameters_in([(variable.name, value)])]
        has_frozen = not all(leaf.requires_grad for leaf in parameters)
        return OwnerValue("module", index.numbers(parameters), has_frozen)
    if issubclass(kind, torch.optim.Optimizer):
        return OwnerValue("optimizer", index.numbers(parameters_of(value)))
    if issubclass(kind, random.Random) or str(kind.__module__).startswith("numpy.random"):
        return GeneratorValue()
    if kind in _GROUPS and value:
        items = value.values() if kind is dict else value
        if all(map(is_tensor, items)):
            return GroupValue(_GROUPS[kind], variable.assignable)
    return None


def _parts(whole: Variable) -> Iterator[Variable]:
    kind = type(whole.value)
    if str(kind.__module__).startswith(_SKIPPED_PACKAGES):
        return
    members = list(variables.registered_in(whole)) if issubclass(kind, nn.Module) else []
    for position, part in enumerate([*members, *variables.parts_of(whole, private=True)]):
        step = part.name.step
        # Python mangles a name like `_Net__state` inside a class.
        is_name = step.isidentifier() and not keyword.iskeyword(step) and "__" not in step
        if is_name or part.name.is_item:
            yield part
        elif issubclass(kind, nn.Sequential | nn.ModuleList) and position < MAX_ITEMS:
            yield part._replace(name=whole.name.item(str(position)))
