"""What a cell can reach, and the variables through which it does."""

from __future__ import annotations

import collections
import contextlib
import gc
import io
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

from inplace_magic.capture import SHELL_NAMES
from inplace_magic.code import source

MISSING = object()
MAX_OBJECTS = 2_000_000

_SCALARS = (int, float, complex, str, bytes, bool, type(None), CodeType)
_OUTSIDE = (logging.Logger, InteractiveShell, io.TextIOBase)  # an effect on these happens again
_STATEFUL = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, MethodType)
_CONTAINERS = (list, dict, set, collections.deque, torch.Tensor)


class Unverifiable(Exception):
    """Its message is the reason for the verdict `not-run`."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A variable that `deepcopy` does not copy: a global, a class's attribute or a closure's."""

    owner: Any
    name: str

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.name

    def get(self) -> Any:
        if isinstance(self.owner, dict | type):
            space = self.owner if isinstance(self.owner, dict) else vars(self.owner)
            return space.get(self.name, MISSING)
        with contextlib.suppress(ValueError):  # an empty cell
            return getattr(self.owner, self.name)
        return MISSING

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if isinstance(self.owner, dict):
            self.owner.pop(self.name) if value is MISSING else self.owner.update({self.name: value})
        elif value is MISSING:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


@dataclass
class Reachable:
    variables: dict[tuple[int, str], Variable] = field(default_factory=dict)
    tensors: list[torch.Tensor] = field(default_factory=list)
    arrays: list[Any] = field(default_factory=list)
    functions: list[FunctionType] = field(default_factory=list)  # the user's own
    shared: list[Any] = field(default_factory=list)  # what a copy should keep as it is

    @classmethod
    def of(cls, roots: Iterable[Any]) -> Reachable:
        reach, queue = cls(), list(roots)
        seen: dict[int, Any] = {}
        while queue:
            value = queue.pop()
            if isinstance(value, Variable):
                queue += [] if value.key in reach.variables else [value.get()]
                reach.variables.setdefault(value.key, value)
            elif type(value) not in _SCALARS and id(value) not in seen:
                seen[id(value)] = value
                queue += reach._open(value)
            if len(seen) > MAX_OBJECTS:
                raise Unverifiable("the cell can reach too many objects to copy them")
        return reach

    def _open(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
            return list(vars(value).values())
        if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
            self.arrays.append(value)
            return ()
        if issubclass(kind, (ModuleType, *_OUTSIDE)):
            self.shared.append(value)
            return globals_in(vars(value), vars(value)) if _is_users(value) else ()
        if issubclass(kind, type):
            return _in_class(value) if _is_users(sys.modules.get(value.__module__)) else ()
        if kind is FunctionType:
            return list(self._in_function(value))
        if kind is BuiltinMethodType and isinstance(value.__self__, _CONTAINERS):
            raise Unverifiable(f"a stored `{value.__qualname__}` cannot be copied with its object")
        return gc.get_referents(value)

    def _in_function(self, function: FunctionType) -> Iterator[Any]:
        own = source.origin_of(function.__code__.co_filename) == "user"
        for variable in map(_of_cell, function.__closure__ or ()):
            if own or isinstance(variable.get(), _STATEFUL):
                yield variable
            elif isinstance(variable.get(), FunctionType):  # under a library's decorator
                yield variable.get()
        if own:
            self.functions.append(function)
            yield from (Variable(function, "__defaults__"), Variable(function, "__kwdefaults__"))
            names = (name for code in source.codes_in(function.__code__) for name in code.co_names)
            yield from globals_in(function.__globals__, names)


def globals_in(namespace: dict[str, Any], names: Iterable[str]) -> list[Variable]:
    wanted = (name for name in names if not name.startswith("__") and name not in SHELL_NAMES)
    return [Variable(namespace, name) for name in dict.fromkeys(wanted) if name != "_"]


def _of_cell(cell: CellType) -> Variable:
    return Variable(cell, "cell_contents")


def _is_users(module: object) -> bool:
    if not isinstance(module, ModuleType):
        return False
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or (
        isinstance(file, str) and source.origin_of(file) == "user"
    )


def _in_class(kind: type) -> list[Any]:
    members = vars(kind).items()
    behaviour = [value for _, value in members if hasattr(type(value), "__get__")]
    data = (name for name, value in members if not hasattr(type(value), "__get__"))
    return [
        *kind.__bases__,
        *behaviour,
        *(Variable(kind, n) for n in data if not n.startswith("_")),
    ]
