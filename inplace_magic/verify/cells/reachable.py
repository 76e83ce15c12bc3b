"""What a cell can reach, and the variables through which it does."""

from __future__ import annotations

import collections
import contextlib
import enum
import gc
import inspect
import io
import logging
import queue
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

from inplace_magic.capture import SHELL_NAMES
from inplace_magic.source import lookup
from inplace_magic.verify.cells.stand_ins import CACHED_FUNCTION, StandIn
from inplace_magic.verify.runs import Unverifiable
from inplace_magic.verify.sandbox.inherited import OPEN_FILES

MISSING = object()
MAX_OBJECTS = 2_000_000

_SCALARS = (int, float, complex, str, bytes, bool, type(None), CodeType)
_OUTSIDE = (logging.Logger, InteractiveShell, Executor)  # the sandbox stands guard over these
# These hold no values of the user's, so a copy can use the very same ones.
_STATELESS = (type(threading.Lock()), type(threading.RLock()), StandIn)
_STATEFUL = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, MethodType)
_CONTAINERS = (list, dict, set, collections.deque, torch.Tensor, io.IOBase)


@dataclass(frozen=True, eq=False)
class SharedVariable:
    """A variable that `deepcopy` does not copy: a global, a class's attribute or a closure's."""

    owner: Any
    name: str

    def __hash__(self) -> int:
        return hash((id(self.owner), self.name))

    def __eq__(self, other: Any) -> bool:
        return self.owner is other.owner and self.name == other.name

    @property
    def written(self) -> str | None:
        """As the user would write it. None for a closure's."""
        if isinstance(self.owner, CellType):
            return None
        if isinstance(self.owner, type | FunctionType):
            return f"{self.owner.__name__}.{self.name}"
        module = self.owner.get("__name__", "__main__")
        if module == "__main__":
            return self.name
        return f"{module}.{self.name}"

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


Values = dict[SharedVariable, Any]


@dataclass
class Reachable:
    """The variables and objects that can be reached from some variables."""

    variables: Values
    arrays: list[Any] = field(default_factory=list)
    functions: list[FunctionType] = field(default_factory=list)  # the user's own
    shared: list[Any] = field(default_factory=list)  # what a copy should keep as it is
    classes: list[type] = field(default_factory=list)  # the user's own
    cached: list[Any] = field(default_factory=list)  # the user's functions under `lru_cache`
    bound_methods: list[Any] = field(default_factory=list)  # such as a stored `log.append`
    # By its id, each object with the variable through which it was first reached.
    objects: dict[int, tuple[Any, SharedVariable]] = field(default_factory=dict)

    @classmethod
    def of(cls, roots: Values, *, through_variables: bool = True) -> Reachable:
        """Without `through_variables`, it is what `deepcopy` would reach."""
        reachable = cls(dict(roots))
        waiting = list(roots.items())
        while waiting:
            through, value = waiting.pop()
            if type(value) is SharedVariable:
                if through_variables and value not in reachable.variables:
                    reachable.variables[value] = value.get()
                    waiting.append((value, value.get()))
            elif type(value) not in _SCALARS and id(value) not in reachable.objects:
                reachable.objects[id(value)] = value, through
                waiting += ((through, part) for part in reachable._open(value))
            if len(reachable.objects) > MAX_OBJECTS:
                raise Unverifiable("the cell can reach too many objects to copy them")
        return reachable

    def of_type(self, *kinds: type) -> list[Any]:
        return [value for value, _ in self.objects.values() if issubclass(type(value), kinds)]

    def _open(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return list(vars(value).values())
        if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
            self.arrays.append(value)
            return ()
        if issubclass(kind, (ModuleType, *_OUTSIDE, *_STATELESS)) or _is_in_use(value):
            self.shared.append(value)
            if _is_users(value):
                return globals_in(vars(value), vars(value))
            return ()
        if issubclass(kind, type):
            if not _is_users(sys.modules.get(value.__module__)):
                return ()
            self.classes.append(value)
            return _in_class(value)
        if kind is FunctionType:
            return list(self._in_function(value))
        if kind is CACHED_FUNCTION:
            if not _is_own_function(inspect.unwrap(value)):
                return ()
            self.cached.append(value)
        elif issubclass(kind, threading.local):
            return [kind, *vars(value).values()]
        elif kind is BuiltinMethodType and issubclass(type(value.__self__), _CONTAINERS):
            self.bound_methods.append(value)
            return ()
        return gc.get_referents(value)

    def _in_function(self, function: FunctionType) -> Iterator[Any]:
        own = _is_own_function(function)
        for cell in function.__closure__ or ():
            variable = SharedVariable(cell, "cell_contents")
            if own or isinstance(variable.get(), _STATEFUL):
                yield variable
            elif isinstance(variable.get(), FunctionType):  # under a library's decorator
                yield variable.get()
        if own:
            self.functions.append(function)
            for name in ("__defaults__", "__kwdefaults__", "__dict__"):
                yield SharedVariable(function, name)
            names = (name for code in lookup.codes_in(function.__code__) for name in code.co_names)
            yield from globals_in(function.__globals__, names)


def globals_in(namespace: dict[str, Any], names: Iterable[str]) -> list[SharedVariable]:
    wanted = (name for name in names if not name.startswith("__") and name not in SHELL_NAMES)
    return [SharedVariable(namespace, name) for name in dict.fromkeys(wanted) if name != "_"]


def _is_in_use(value: Any) -> bool:
    """Whether it leads outside the cell, so that a copy would lead nowhere."""
    if issubclass(type(value), threading.Thread):
        return bool(value.is_alive())
    if issubclass(type(value), queue.Queue):  # the sandbox stops a run that uses it
        return any(vars(side)["_waiters"] for side in (value.not_empty, value.not_full))
    return _is_only_written(value)


def _is_only_written(value: Any) -> bool:
    """The sandbox drops what a run writes to such a file. One that is read would lose its place."""
    if not issubclass(type(value), OPEN_FILES) or issubclass(type(value), io.StringIO):
        return False
    try:
        return bool(value.writable() and not value.readable())
    except ValueError:  # it is closed
        return True


def _is_own_function(function: object) -> bool:
    if not isinstance(function, FunctionType):
        return False
    return lookup.origin_of(function.__code__.co_filename) == "user"


def _is_users(module: object) -> bool:
    if not isinstance(module, ModuleType):
        return False
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or (
        isinstance(file, str) and lookup.origin_of(file) == "user"
    )


def attributes_of(kind: type) -> list[SharedVariable]:
    """Those that can hold state: neither plain methods, nor the workings of the class itself."""
    found = []
    for name, value in vars(kind).items():
        is_machinery = name.startswith("__") or name == "_abc_impl"
        if is_machinery or (issubclass(kind, enum.Enum) and name.startswith("_")):
            continue
        inner = value.__func__ if type(value) in (staticmethod, classmethod) else value
        if type(inner) is CACHED_FUNCTION or not hasattr(type(value), "__get__"):
            found.append(SharedVariable(kind, name))
    return found


def _in_class(kind: type) -> list[Any]:
    attributes = attributes_of(kind)
    names = {attribute.name for attribute in attributes}
    others = (value for name, value in vars(kind).items() if name not in names)
    methods = [value for value in others if hasattr(type(value), "__get__")]
    return [*kind.__bases__, *methods, *attributes]
