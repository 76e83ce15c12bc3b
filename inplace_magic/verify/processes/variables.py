"""The variables of a program that are compared when it ends or is stopped."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from inplace_magic.capture import SHELL_NAMES
from inplace_magic.code import source
from inplace_magic.verify.values import side_values


def variables_of(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The program's globals, those of its own modules, and what its running functions keep."""
    found = _globals_in(namespace, "")
    for name, value in _in_running_functions().items():
        found.setdefault(name, value)
    for name, module in sorted(sys.modules.copy().items()):
        if type(module) is not ModuleType or vars(module) is namespace:
            continue
        file = vars(module).get("__file__")
        if isinstance(file, str) and source.origin_of(file) == "user":
            found |= _globals_in(vars(module), f"{name}.")
    return found


def _globals_in(namespace: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    found = {}
    for name, value in list(namespace.items()):
        is_history = name.lstrip("_").isdigit() or name in ("_", "_oh")  # of IPython's outputs
        if not (name.startswith("__") or name in SHELL_NAMES or is_history):
            found[prefix + name] = value
    return found


def _in_running_functions() -> dict[str, Any]:
    """A model that `main()` has built is in no global, and nor are its metrics."""
    found = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if source.origin_of(frame.f_code.co_filename) == "user":
            for name, value in frame.f_locals.items():
                if issubclass(type(value), nn.Module) or side_values.is_numbers(value):
                    found[name] = value
    return found
