"""Gives each rerun the same random numbers, also where the program asks for fresh ones."""

from __future__ import annotations

import importlib
import importlib.util
import random
import sys
from typing import Any

import torch

from inplace_magic.verify.processes.jobs import Seeds


def as_they_are() -> Seeds:
    """Before the first draw. It changes no generator, and starts no device."""
    numpy, state = _numpy_random(), None
    if numpy:
        name, keys, *rest = numpy.get_state()
        state = (name, keys.tolist(), *rest)  # the parent need not import NumPy to pass it on
    return Seeds(torch.initial_seed(), random.getstate(), state)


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
