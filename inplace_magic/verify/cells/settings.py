"""The state of a process that lies in no variable: generators, switches, the folder and figures."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

Setters = list[tuple[Callable[[Any], object], Any]]  # each with the value to give it


def of_process() -> Callable[[], None]:
    """Gives a function that puts them back as they are now."""
    setters: Setters = [
        (os.chdir, os.getcwd()),
        (random.setstate, random.getstate()),
        (torch.set_rng_state, torch.get_rng_state()),
        (torch.set_grad_enabled, torch.is_grad_enabled()),
        (torch.set_default_dtype, torch.get_default_dtype()),
    ]
    if numpy := sys.modules.get("numpy"):
        setters.append((numpy.random.set_state, numpy.random.get_state()))
    for device in (torch.cuda, torch.xpu):
        # Reading its state would start it, and then no fork or choice of devices would work.
        if device.is_initialized():
            setters.append((device.set_rng_state_all, device.get_rng_state_all()))
        else:
            setters.append((_rewind, device))
    if torch.backends.mps.is_available():
        setters.append((torch.mps.set_rng_state, torch.mps.get_rng_state()))
    return functools.partial(_apply, setters)


def of_thread(thread_locals: list[Any]) -> Callable[[], None]:
    """Gives a function that sets another thread's switches, and these objects, as this one's."""
    setters: Setters = [(torch.set_grad_enabled, torch.is_grad_enabled())]
    for device in (torch.cuda, torch.xpu):
        if device.is_initialized():
            setters.append((device.set_device, device.current_device()))
    if torch.get_default_device().type != "cpu":
        setters.append((_use_by_default, torch.get_default_device()))
    for kind in ("cpu", "cuda", "xpu", "mps"):
        if torch.is_autocast_enabled(kind):
            setters.append((functools.partial(torch.set_autocast_enabled, kind), True))
            dtype = torch.get_autocast_dtype(kind)
            setters.append((functools.partial(torch.set_autocast_dtype, kind), dtype))
    for local in thread_locals:
        setters.append((functools.partial(_fill, local), dict(vars(local))))
    return functools.partial(_apply, setters)


def _fill(local: object, attributes: dict[str, Any]) -> None:
    vars(local).update(attributes)


def _use_by_default(device: torch.device) -> None:
    if torch.get_default_device() != device:
        torch.set_default_device(device)


def _rewind(device: Any) -> None:
    """For a device that has started since, and had then drawn no number."""
    if device.is_initialized():
        device.manual_seed_all(device.initial_seed())


def _apply(setters: Setters) -> None:
    for setter, value in setters:
        setter(value)


@contextlib.contextmanager
def figures_set_aside() -> Iterator[None]:
    """pyplot starts with no open figure, and those that are open at the end are closed."""
    users_own = {}
    if registry := _registry():
        users_own = dict(registry.figs)
        registry.figs.clear()
    # The inline backend notes on its `show` function what to display when the next cell ends.
    waiting = {}
    if show := _inline_show():
        waiting = dict(vars(show))
        show._to_draw = []
    try:
        yield
    finally:
        if registry := _registry():  # the run may be the first to import pyplot
            if registry.figs:
                registry.destroy_all()
            registry.figs.update(users_own)
        if show := _inline_show():
            vars(show).update({"_to_draw": [], "_draw_called": False}, **waiting)


def _registry() -> Any:
    return getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)


def _inline_show() -> Any:
    return getattr(sys.modules.get("matplotlib_inline.backend_inline"), "show", None)
