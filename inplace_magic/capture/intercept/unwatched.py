"""Takes the mode off for those parts of an optimizer's work in which it has nothing to see.

They make a dozen torch calls for each parameter, which are most of the calls in a small step.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any

import torch

from inplace_magic.capture.intercept import harmless
from inplace_magic.capture.intercept.mode import Mode, own_mode_on_top
from inplace_magic.capture.monitor import Monitor
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.saved.reads import inside
from inplace_magic.capture.torch_api import modes, patches
from inplace_magic.capture.torch_api.nodes import is_in_autocast_region
from inplace_magic.capture.torch_api.ops import Args, Function, Kwargs
from inplace_magic.capture.torch_api.slots import top_hooks

Condition = Callable[[Monitor, Args, Kwargs], bool | None]


@lru_cache(maxsize=64)
def _without_mode_if(is_of_no_interest: Condition, function: Function) -> Function:
    @wraps(function)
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
    if not (_may_write_unwatched(monitor, args) and harmless.can_be_updated(monitor, args[0])):
        return False
    if patches.writes_to_gradients(kwargs) and not harmless.gradients_take_any_write(args[0]):
        return False
    for state in (*args[2:], *kwargs.values()):
        if type(state) is list:
            for tensor in state:
                if tensor is not None and not harmless.takes_any_write(tensor):
                    return False
    return True


@guarded
def _clips_nothing_saved(monitor: Monitor, args: Args, kwargs: Kwargs) -> bool:
    return _may_write_unwatched(monitor, args) and harmless.gradients_take_any_write(args[0])


def _may_write_unwatched(monitor: Monitor, args: Args) -> bool:
    if torch.is_grad_enabled() or modes.is_jit_tracing() or modes.in_transform():
        return False
    # A checkpoint must know of each write in its body, and of each in its recomputation.
    if monitor.backwards.running or inside.first_run or top_hooks():
        return False
    if is_in_autocast_region():  # a write there can leave its cached casts stale
        return False
    return bool(args) and type(args[0]) is list


def _only_drops_gradients(monitor: Monitor, args: Args, kwargs: Kwargs) -> bool:
    """The ledger wants to know who does that only in a line's first runs."""
    set_to_none = args[1] if len(args) > 1 else kwargs.get("set_to_none", True)
    return set_to_none is True and not monitor.ledger.is_listening


def _builds_no_graph(monitor: Monitor, args: Args, kwargs: Kwargs) -> bool:
    """Unlike the step of an optimizer with `differentiable=True`."""
    return not torch.is_grad_enabled()


WRAPS: dict[patches.Attribute, patches.Wrap] = {
    **dict.fromkeys(patches.PARAMETER_UPDATES, partial(_without_mode_if, _updates_nothing_saved)),
    patches.CLIP_GRADIENTS: partial(_without_mode_if, _clips_nothing_saved),
    **dict.fromkeys(patches.GATHERINGS, partial(_without_mode_if, _builds_no_graph)),
    patches.ZERO_GRAD: partial(_without_mode_if, _only_drops_gradients),
}
