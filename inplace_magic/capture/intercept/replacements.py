"""What a function mode cannot do is done by replacing attributes. Here are the reasons."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from inplace_magic.capture.intercept import backward, custom_functions, optimizers, warning_places
from inplace_magic.capture.intercept.mode import Mode, own_mode_on_top
from inplace_magic.capture.monitor import current_monitor
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import records
from inplace_magic.capture.torch_api import modes, ops, patches

_forget_contents = guarded(records.forget_contents)


@functools.cache
def _ignoring_our_mode(has_torch_function: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """The fast paths of `nn.Transformer` ask this, and give other bits when told of a mode."""

    def without_our_mode(arguments: Any) -> bool:
        if torch.compiler.is_compiling():
            return has_torch_function(arguments)
        stack = modes.mode_stack()
        if len(stack) != 1 or not isinstance(stack[0], Mode):
            return has_torch_function(arguments)
        return bool(modes.without_mode(stack[0], has_torch_function, arguments))

    return patches.BuiltinDouble(has_torch_function, without_our_mode)


def _dropping_weak_references(swap: Callable[..., None]) -> Callable[..., None]:
    """`swap_tensors` refuses a tensor that has one."""

    def swap_tensors(t1: Any, t2: Any) -> None:
        monitor = current_monitor()
        if monitor is not None:
            monitor.calls.journal.forget(t1, t2)
            monitor.flows.parameters.forget(t1, t2)
        swap(t1, t2)

    return swap_tensors


def _forgetting_contents(resize: Callable[..., Any]) -> Callable[..., Any]:
    """FSDP frees a storage and fills it again later. What lies there in between is no value."""

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if not torch.compiler.is_compiling() and size < storage.nbytes():
            _forget_contents(storage)
        return resize(storage, size)

    return resize_


def _through_the_mode(broadcast: Callable[..., None]) -> Callable[..., None]:
    """DistributedDataParallel refreshes buffers in C++, where no mode would see the write."""
    ops.known[broadcast] = ops.BUFFER_BROADCAST

    def broadcast_buffers(*args: Any, **kwargs: Any) -> None:
        mode = own_mode_on_top()
        if mode is None:
            broadcast(*args, **kwargs)
        else:
            modes.without_mode(mode, mode.__torch_function__, broadcast, (), args, kwargs)

    return broadcast_buffers


PATCHES = patches.Patches(
    {
        patches.ENGINE: backward.watched,
        patches.FUNCTION_APPLY: lambda _: classmethod(custom_functions.apply),
        patches.HAS_TORCH_FUNCTION: _ignoring_our_mode,
        patches.SWAP_TENSORS: _dropping_weak_references,
        patches.RESIZE_STORAGE: _forgetting_contents,
        patches.BROADCAST_BUFFERS: _through_the_mode,
        patches.SHOW_WARNING: warning_places.relocating,
        **dict.fromkeys(patches.PARAMETER_UPDATES, optimizers.unwatched_if_unsaved),
    }
)
