"""Takes the mode off for those parts of an optimizer's work in which it has nothing to see.

They make a dozen torch calls for each parameter, which are most of the calls in a small step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from inplace_magic.capture.intercept.harmless import can_be_updated
from inplace_magic.capture.intercept.mode import Mode, own_mode_on_top
from inplace_magic.capture.monitor import Monitor
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.saved.reads import inside
from inplace_magic.capture.torch_api import modes
from inplace_magic.capture.torch_api.nodes import is_in_autocast_region
from inplace_magic.capture.torch_api.ops import Args, Kwargs
from inplace_magic.capture.torch_api.slots import top_hooks

Function = Callable[..., Any]
Condition = Callable[[Monitor, Args, Kwargs], bool | None]


def updating(update: Function) -> Function:
    """`update` is one of `patches.PARAMETER_UPDATES`."""
    return _without_mode_if(_updates_nothing_saved, update)


def gathering(init_group: Function) -> Function:
    return _without_mode_if(_builds_no_graph, init_group)


def clearing(zero_grad: Function) -> Function:
    return _without_mode_if(_only_drops_gradients, zero_grad)


@functools.lru_cache(maxsize=64)
def _without_mode_if(is_of_no_interest: Condition, function: Function) -> Function:
    @functools.wraps(function)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        try:
            mode: Mode | None = own_mode_on_top()
            if mode is None or not is_of_no_interest(mode.inplace_magic_monitor, args, kwargs):
                return function(*args, **kwargs)
            return modes.without_mode(mode, function, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    modes.never_compile(unwatched, callees=False)
    return unwatched


@guarded
def _updates_nothing_saved(monitor: Monitor, args: Args, kwargs: Kwargs) -> bool:
    if torch.is_grad_enabled() or modes.is_jit_tracing():
        return False
    # A checkpoint must know of each write in its body, and of each in its recomputation.
    if monitor.backwards.running or inside.first_run or top_hooks():
        return False
    if is_in_autocast_region():  # a write there can leave its cached casts stale
        return False
    if not (args and type(args[0]) is list):
        return False
    lists = [given for given in (*args, *kwargs.values()) if type(given) in (list, tuple)]
    return can_be_updated(monitor, *lists)


@guarded
def _only_drops_gradients(monitor: Monitor, args: Args, kwargs: Kwargs) -> bool:
    """The ledger wants to know who does that only in a line's first runs."""
    sets_to_none = all(flag is True for flag in (*args[1:], *kwargs.values()))
    return sets_to_none and not monitor.ledger.is_listening


def _builds_no_graph(monitor: Monitor, args: Args, kwargs: Kwargs) -> bool:
    """Unlike the step of an optimizer with `differentiable=True`."""
    return not torch.is_grad_enabled()
