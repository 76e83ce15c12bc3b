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
    """A fix cannot be judged. The message is the reason for the verdict `not-run`."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A variable that `deepcopy` does not copy: a global, a class's attribute or a closure's."""

    owner: Any
    name: str

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.name

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, MISSING)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, MISSING)
        with contextlib.suppress(ValueError):  # an empty cell
            return getattr(self.owner, self.name)
        return MISSING

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if isinstance(self.owner, dict):
            if value is MISSING:
                del self.owner[self.name]
            else:
                self.owner[self.name] = value
        elif value is MISSING:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


@dataclass
class Reachable:
    """The variables and objects that can be reached from some roots."""

    variables: dict[tuple[int, str], Variable] = field(default_factory=dict)
    tensors: list[torch.Tensor] = field(default_factory=list)
    arrays: list[Any] = field(default_factory=list)
    functions: list[FunctionType] = field(default_factory=list)  # the user's own
    shared: list[Any] = field(default_factory=list)  # what a copy should keep as it is

    @classmethod
    def of(cls, roots: Iterable[Any]) -> Reachable:
        reachable, queue = cls(), list(roots)
        seen: dict[int, Any] = {}
        while queue:
            value = queue.pop()
            if isinstance(value, Variable):
                if value.key not in reachable.variables:
                    reachable.variables[value.key] = value
                    queue.append(value.get())
            elif type(value) not in _SCALARS and id(value) not in seen:
                seen[id(value)] = value
                queue += reachable._open(value)
            if len(seen) > MAX_OBJECTS:
                raise Unverifiable("the cell can reach too many objects to copy them")
        return reachable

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
            if _is_users(value):
                return globals_in(vars(value), vars(value))
            return ()
        if issubclass(kind, type):
            if _is_users(sys.modules.get(value.__module__)):
                return _in_class(value)
            return ()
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
    methods, attributes = [], []
    for name, value in vars(kind).items():
        if hasattr(type(value), "__get__"):
            methods.append(value)
        elif not name.startswith("_"):
            attributes.append(Variable(kind, name))
    return [*kind.__bases__, *methods, *attributes]
