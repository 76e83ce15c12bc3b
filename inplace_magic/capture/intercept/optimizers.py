"""Lets optimizers and gradient clipping run outside the mode, when no graph holds their tensors.

They make a dozen torch calls for each parameter, which are most of the calls in a small model's
training step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from inplace_magic.capture.intercept import unsaved
from inplace_magic.capture.intercept.mode import Mode, own_mode_on_top
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.saved.replays import inside
from inplace_magic.capture.torch_api import modes
from inplace_magic.capture.torch_api.autocast import is_in_autocast_region
from inplace_magic.capture.torch_api.hook_stack import top_hooks
from inplace_magic.capture.torch_api.ops import Args, Kwargs

Update = Callable[..., Any]


@functools.lru_cache(maxsize=64)
def unwatched_if_unsaved(update: Update) -> Update:
    """`update` is one of `patches.PARAMETER_UPDATES`."""

    @functools.wraps(update)
    def update_parameters(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return update(*args, **kwargs)
        try:
            mode = _mode_to_leave(args, kwargs)
            if mode is None:
                return update(*args, **kwargs)
            return modes.without_mode(mode, update, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    modes.never_compile(update_parameters, callees=False)
    return update_parameters


@guarded
def _mode_to_leave(args: Args, kwargs: Kwargs) -> Mode | None:
    mode = own_mode_on_top()
    if mode is None or torch.is_grad_enabled() or modes.is_jit_tracing():
        return None
    # A checkpoint must know of each write in its body, and of each in its recomputation.
    if mode.inplace_magic_monitor.backwards.running or inside.first_run or top_hooks():
        return None
    if is_in_autocast_region():  # a write there can leave its cached casts stale
        return None
    if not (args and type(args[0]) is list):
        return None
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
    return mode if unsaved.can_be_updated(*lists) else None
