"""Who holds a tensor's memory while it is being written to."""

from __future__ import annotations

import gc
import inspect
import math
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.variables import SHELL_NAMES, is_tensor_or_array, locals_of
from inplace_magic.capture.saved import values
from inplace_magic.code import source
from inplace_magic.trace import Holder

MAX_REFERENCES = 200_000
UNNAMED = Holder("<unnamed>", None, False)
_CLOSED = (type, ModuleType, FrameType, CodeType, torch.autograd.function.FunctionCtx)
_PLAIN = {int, float, str, bytes, bool, type(None)}
_TOOLS = ("IPython", "ipykernel", "logging", "inplace_magic", "_pytest")


def holders_of(target: Tensor, frames: list[FrameType]) -> tuple[Holder, ...]:
    """Its holders among the variables of these frames, which come innermost first."""
    variables = _as_one_namespace(frames)
    facts = Names([variables]).facts(target)
    named = [_holder(key, same=True) for key in facts.names]
    named += [_holder(key, same=False) for key in facts.aliases]
    if _count_references(target, variables, frames) > len(named):
        named.append(UNNAMED)
    return tuple(named)


def _as_one_namespace(frames: list[FrameType]) -> dict[str, Any]:
    """In one namespace each container is opened once, so no item turns up under two names.

    A local gets the prefix `d` and its frame's depth, and a global `g` and its module's number.
    """
    merged: dict[str, Any] = {}
    modules = {}
    for depth, frame in enumerate(frames):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            for name, value in locals_of(frame).items():
                merged[f"d{depth}_{name}"] = value
        if source.origin_of(frame.f_code.co_filename) == "user":
            modules[id(frame.f_globals)] = frame.f_globals
    for number, namespace in enumerate(modules.values()):
        for name, value in list(namespace.items()):
            if not str(name).startswith("_") and name not in SHELL_NAMES:
                merged[f"g{number}_{name}"] = value
    return merged


def _holder(key: str, *, same: bool) -> Holder:
    prefix, _, name = key.partition("_")
    depth = int(prefix[1:]) if prefix.startswith("d") else None
    return Holder(name, depth, same)


def _count_references(target: Tensor, variables: dict[str, Any], frames: list[FrameType]) -> float:
    """Also where no name is given: in a closure, a private attribute or a long list."""
    memory = values.memory_of(target)
    count = 0
    waiting = list(variables.values())
    seen = {id(frame.f_globals) for frame in frames}
    for _ in range(MAX_REFERENCES):
        if not waiting:
            return count
        value = waiting.pop()
        if is_tensor_or_array(value):
            if value is target or values.lies_in(value, memory):
                count += 1
        elif id(value) not in seen and gc.is_tracked(value):
            seen.add(id(value))
            waiting += _referents(value)
    return math.inf


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__]
    if issubclass(kind, _CLOSED) or str(kind.__module__).startswith(_TOOLS):
        return []
    return [each for each in gc.get_referents(value) if type(each) not in _PLAIN]
