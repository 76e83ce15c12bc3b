"""What a function mode cannot do is done by replacing attributes, while any check runs."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from inplace_magic.capture import (
    backward,
    functions,
    ops,
    optimizers,
    torch_private,
    warning_places,
    writes,
)
from inplace_magic.capture.mode import Mode, own_mode_on_top
from inplace_magic.capture.state import Run, current_run

_INHERITED = object()
_lock = threading.RLock()
_runs: set[Run] = set()
_replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}


def _ignoring_our_mode(has_torch_function: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """The fast paths of `nn.Transformer` ask this, and give other bits when told of a mode."""

    def without_our_mode(arguments: Any) -> bool:
        if torch.compiler.is_compiling():
            return has_torch_function(arguments)
        stack = torch_private.modes()
        if len(stack) != 1 or not isinstance(stack[0], Mode):
            return has_torch_function(arguments)
        return bool(torch_private.without_mode(stack[0], has_torch_function, arguments))

    return without_our_mode


def _dropping_weak_references(swap: Callable[..., None]) -> Callable[..., None]:
    """`swap_tensors` refuses a tensor that has one."""

    def swap_tensors(t1: Any, t2: Any) -> None:
        if run := current_run():
            run.journal.forget(t1, t2)
        swap(t1, t2)

    return swap_tensors


def _forgetting_contents(resize: Callable[..., Any]) -> Callable[..., Any]:
    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if not torch.compiler.is_compiling() and size < storage.nbytes():
            writes.forget_storage(storage)
        return resize(storage, size)

    return resize_


def _through_the_mode(broadcast: Callable[..., None]) -> Callable[..., None]:
    """DistributedDataParallel refreshes buffers in C++, where no mode would see the write."""
    ops.known[broadcast] = ops.Op("broadcast", "compute", lambda args, _: args[1])

    def broadcast_buffers(*args: Any, **kwargs: Any) -> None:
        if (mode := own_mode_on_top()) is None:
            return broadcast(*args, **kwargs)
        torch_private.without_mode(mode, mode.__torch_function__, broadcast, (), args, kwargs)
        return None

    return broadcast_buffers


_PATCHES: dict[tuple[Any, str], Callable[[Any], Any]] = {
    torch_private.ENGINE: backward.watched,
    torch_private.FUNCTION_APPLY: lambda _: classmethod(functions.apply),
    (torch.overrides, "has_torch_function"): _ignoring_our_mode,
    (torch.utils, "swap_tensors"): _dropping_weak_references,
    (torch.UntypedStorage, "resize_"): _forgetting_contents,
    (warnings, "_showwarnmsg"): warning_places.relocating,
    **dict.fromkeys(torch_private.PARAMETER_UPDATES, optimizers.unwatched_if_harmless),
}
if hasattr(*torch_private.BROADCAST_BUFFERS):
    _PATCHES[torch_private.BROADCAST_BUFFERS] = _through_the_mode


def install(run: Run) -> None:
    with _lock:
        _runs.add(run)
        for (owner, name), wrap in _PATCHES.items():
            if (owner, name) not in _replaced:
                ours = wrap(getattr(owner, name))
                _replaced[owner, name] = vars(owner).get(name, _INHERITED), ours
                setattr(owner, name, ours)


def uninstall(run: Run) -> None:
    """Safe to repeat, which is how an interrupt in the middle of it is dealt with."""
    with _lock:
        _runs.discard(run)
        for (owner, name), (original, ours) in [] if _runs else list(_replaced.items()):
            # If somebody has wrapped ours in turn, it stays, and passes everything through.
            if vars(owner).get(name) is ours:
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
            del _replaced[owner, name]


def reset_lock() -> None:
    """After a fork, which can come while another thread holds it."""
    global _lock
    _lock = threading.RLock()
