"""Stands in for a call into TorchScript, whose ops the function mode does not see."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.intercept import adopt
from inplace_magic.capture.monitor import current_monitor
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.torch_api import modes
from inplace_magic.capture.torch_api.nodes import next_node_number


def recorded(call_script: Callable[..., Any]) -> Callable[..., Any]:
    """Its result may be the only way that is left to the graph before it."""

    @functools.wraps(call_script, updated=())
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call_script(script, *args, **kwargs)
        first_node = next_node_number()
        try:
            result = call_script(script, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        if next_node_number() != first_node:
            _record(script.name, first_node, result)
        return result

    modes.never_compile(call)
    return call


@guarded
def _record(name: str, first_node: int, result: Any) -> None:
    monitor = current_monitor()
    if monitor is None or modes.is_jit_tracing():
        return
    call = Call(first_node)
    monitor.calls.operations += 1
    monitor.calls.place(call, name)
    monitor.calls.tag(call, list(result.values()) if isinstance(result, dict) else result)
    if monitor.checks.options.copies_saved_tensors:
        adopt.adopt_live_graphs(monitor)
