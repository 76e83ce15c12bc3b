"""The stack of saved-tensor hooks. Only the pair on top is used."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack and unpack

_autograd: Any = torch._C._autograd

push_hooks: Callable[..., None] = _autograd._push_saved_tensors_default_hooks
pop_hooks: Callable[[], None] = _autograd._pop_saved_tensors_default_hooks
hooks_allowed: Callable[[], bool] = _autograd._saved_tensors_hooks_is_enabled
# With False, it gives None while dynamo traces, when hooks do not run.
top_hooks: Callable[[], Hooks | None] = functools.partial(
    _autograd._top_saved_tensors_default_hooks, False
)


def is_checkpoint(hooks: Hooks) -> bool:
    """Whether these are the hooks under which a non-reentrant checkpoint runs its body."""
    return getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook.")
