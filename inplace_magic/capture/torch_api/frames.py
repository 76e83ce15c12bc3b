"""Torch's own frames on a call stack, and the modules that they are calling."""

from __future__ import annotations

import os
from types import CodeType
from typing import Any, NamedTuple

import torch

from inplace_magic.trace import TorchPart

# The code of `module(x)`. Its variable `self` is the module.
MODULE_CALL: CodeType = torch.nn.Module._wrapped_call_impl.__code__
# The code through which a torch function that is written in Python reaches a mode.
DISPATCH: CodeType = torch.overrides.handle_torch_function.__code__

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_PARTS_BY_PATH: dict[str, TorchPart] = {
    "optim/": "optimizer",
    "utils/checkpoint": "checkpoint",
    "nn/parallel/distributed.py": "distributed-data-parallel",
    "_dynamo/": "compiler",
    "_functorch/_aot": "compiler",
}


class Members(NamedTuple):
    """What an `nn.Module` has registered, by name."""

    modules: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]


def members_of(module: torch.nn.Module) -> Members:
    """Read without running any of its code, also from a module that is not fully built."""
    attributes = vars(module)
    return Members(
        attributes.get("_modules", {}),
        attributes.get("_parameters", {}),
        attributes.get("_buffers", {}),
    )


def passes_call_on(code: CodeType) -> bool:
    """Whether this code only hands on a call that its caller made, and so is never to blame."""
    return code is DISPATCH or code.co_name == "__torch_function__"


def part_of(code: CodeType) -> TorchPart | None:
    """The part of torch that this code belongs to, if it is one that a diagnosis asks about."""
    if not code.co_filename.startswith(_TORCH_FOLDER):
        return None
    if code.co_qualname.endswith("_call_impl"):
        return "module-call"
    if code.co_qualname.endswith("_call_impl.<locals>.inner"):
        return "module-hooks"
    path = code.co_filename.removeprefix(_TORCH_FOLDER).replace(os.sep, "/")
    for start, part in _PARTS_BY_PATH.items():
        if path.startswith(start):
            return part
    return None
