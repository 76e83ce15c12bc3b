"""Lets optimizers and gradient clipping run outside the mode, when no graph holds their tensors.

They make a dozen torch calls for each parameter, which are most of the calls in a training step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from inplace_magic.capture import harmless, torch_private
from inplace_magic.capture.mode import Mode, own_mode_on_top
from inplace_magic.capture.ops import Args, Kwargs
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.state import context

Update = Callable[..., Any]


@functools.lru_cache(maxsize=64)
def unwatched_if_harmless(update: Update) -> Update:
    """`update` runs none of the user's code. It writes only to the tensors in the lists that it is
    given, and to the gradients of the first of those, which are the parameters.
    """

    @functools.wraps(update)
    def update_parameters(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return update(*args, **kwargs)
        try:
            if (mode := _mode_to_leave(args, kwargs)) is None:
                return update(*args, **kwargs)
            return torch_private.without_mode(mode, update, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    torch_private.never_compile(update_parameters, callees=False)
    return update_parameters


@guarded
def _mode_to_leave(args: Args, kwargs: Kwargs) -> Mode | None:
    mode = own_mode_on_top()
    if mode is None or torch.is_grad_enabled() or torch_private.is_jit_tracing():
        return None
    # A checkpoint must know of each write in its body, and of each in its recomputation.
    if mode.inplace_magic_run.backward or context.recording or torch_private.top_hooks(False):
        return None
    if not (args and type(args[0]) is list):
        return None
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
    return mode if harmless.can_be_updated(*lists) else None
