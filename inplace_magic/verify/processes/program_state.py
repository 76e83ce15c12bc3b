"""What each rerun must have alike: its random numbers, and the variables that are compared."""

from __future__ import annotations

import importlib
import importlib.util
import random
import sys
import traceback
from collections.abc import Mapping
from multiprocessing import spawn
from types import ModuleType
from typing import Any

import torch
from torch import nn

from inplace_magic.capture import SHELL_NAMES
from inplace_magic.source import lookup
from inplace_magic.verify import side_values
from inplace_magic.verify.processes.jobs import Seeds
from inplace_magic.verify.sandbox.effects import CalledWhenUnpickled


def start_from(seeds: Seeds) -> None:
    torch.manual_seed(seeds.torch)
    random.seed(0)
    if seeds.python:
        random.setstate(seeds.python)
    if numpy := _numpy_random():
        numpy.seed(0)
        if seeds.numpy:
            numpy.set_state(seeds.numpy)
    _replace_fresh_seeds(seeds.torch)
    _seed_spawned_workers(seeds.torch)


def _seed_spawned_workers(start: int) -> None:
    """A forked one inherits all this."""
    preparation_data, starts = spawn.get_preparation_data, random.Random(start)

    def with_seeds(name: str) -> dict[str, Any]:
        seeding = CalledWhenUnpickled(start_from, Seeds(starts.getrandbits(63)))
        return {**preparation_data(name), "seeding": seeding}

    spawn.get_preparation_data = with_seeds


def _replace_fresh_seeds(start: int) -> None:
    """Each library has a stream of its own, so that a draw from one does not shift another's."""
    for_python, for_torch, for_numpy = (random.Random(start + index) for index in range(3))
    seed_python = random.Random.seed

    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and not _is_for_standard_library():
            a = for_python.getrandbits(64)
        seed_python(generator, a, version)

    def seed_torch() -> int:
        return torch.manual_seed(for_torch.getrandbits(63)).initial_seed()

    random.Random.seed = seed  # type: ignore[assignment,method-assign]
    random.seed = seed.__get__(random.seed.__self__)  # type: ignore[attr-defined]
    torch.seed = torch.random.seed = seed_torch
    if numpy := _numpy_random():
        # The source of `default_rng()`, `RandomState()` and `SeedSequence()`.
        numpy.bit_generator.randbits = for_numpy.getrandbits


def _is_for_standard_library() -> bool:
    """It draws the names of temporary files, which must differ, and at moments that vary."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals is vars(random):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names


def _numpy_random() -> Any:
    if importlib.util.find_spec("numpy") is None:
        return None
    return importlib.import_module("numpy.random")


def variables_of(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The program's globals, those of its own modules, and what its running functions keep."""
    found = _globals_in(namespace, "")
    for name, value in _in_running_functions().items():
        found.setdefault(name, value)
    for name, module in sorted(sys.modules.copy().items()):
        if type(module) is not ModuleType or vars(module) is namespace:
            continue
        file = vars(module).get("__file__")
        if isinstance(file, str) and lookup.origin_of(file) == "user":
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
        if lookup.origin_of(frame.f_code.co_filename) == "user":
            for name, value in frame.f_locals.items():
                if issubclass(type(value), nn.Module) or side_values.is_numbers(value):
                    found[name] = value
    return found
