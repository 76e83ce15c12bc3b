"""The function mode, through which every torch call of a checked run passes."""

from __future__ import annotations

from sys import _getframe
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from inplace_magic.capture.calls.graph import Journal
from inplace_magic.capture.calls.sites import Call, remove_bookmarks
from inplace_magic.capture.intercept import full_path, listening, packing
from inplace_magic.capture.intercept.harmless import spoils_nothing
from inplace_magic.capture.intercept.packing import unpack
from inplace_magic.capture.monitor import Monitor, this_thread
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.saved.reads import inside
from inplace_magic.capture.torch_api import modes, ops
from inplace_magic.capture.torch_api.cuts import CONSTANTS
from inplace_magic.capture.torch_api.modes import has_override
from inplace_magic.capture.torch_api.nodes import next_node_number
from inplace_magic.capture.torch_api.ops import Args, Function, Kwargs, Op
from inplace_magic.capture.torch_api.slots import pop_hooks, push_hooks, top_hooks

_known_op = ops.known.get


class Mode(torch.overrides.TorchFunctionMode):
    """Records an op that can spoil nothing by itself, and sends any other down the full path."""

    def __init__(self, monitor: Monitor) -> None:
        self.inplace_magic_monitor = monitor

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        monitor = self.inplace_magic_monitor
        op = _known_op(func) or ops.classify(func)
        try:
            if op.role == "inspect":
                result = func(*args, **kwargs)
                if op.name == "grad" and (
                    monitor.ledger.is_listening or (result is None and _is_result(args[0]))
                ):
                    listening.after_grad_access(monitor, args, result)
                return result
            if op.role == "switch":
                return listening.run_switch(monitor, op, func, args, kwargs, _getframe(1))
            follower = monitor.follower
            if follower.window.is_open:
                monitor.table.forwards.hear(op, args, kwargs)
            may_write = not op.plain or (kwargs and ("out" in kwargs or kwargs.get("inplace")))
            if not monitor.quick or top_hooks() is not None:
                is_quick = False
            elif follower.follows:  # some value that was cut off the graph is alive
                is_quick = not (may_write or monitor.hooking)
            else:
                is_quick = not may_write or spoils_nothing(monitor, op, args, kwargs, _getframe(1))
            if not is_quick:
                # From one place only: this frame is part of the stack that identifies a backward.
                return full_path.run(monitor, op, func, args, kwargs)

            # The quick path.
            if monitor.hooking and _can_hook():
                return _run_hooked(monitor, op, func, args, kwargs, _getframe(1))
            first_node = next_node_number()
            if kwargs:
                result = func(*args, **kwargs)
            else:
                result = func(*args)  # even an empty `**kwargs` shows in the benchmark
            made = next_node_number() - first_node
            if made:
                # Any inner frame would do, since labels skip ours. The caller's costs least.
                holder = args[0] if result is None and args else result  # as for `x[i] = y`
                monitor.calls.record(op.name, first_node, made, holder, _getframe(1))
                if follower.follows and follower.may_concern(args, kwargs):
                    listening.after_call(monitor, op, args, kwargs, result)
                return result
            if op.name == "detach":
                monitor.aliases.note(result, args)
            if op.draws or follower.window.is_open:
                listening.after_call(monitor, op, args, kwargs, result)
            elif op.name in CONSTANTS or monitor.table.forwards.has_idle_members:
                listening.between_windows(monitor, op, args, kwargs, result, _getframe(1))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and func is modes.set_grad_mode and any(args):
                func(*args)  # it is in somebody's `finally`, which would have finished without us
            elif isinstance(error, RuntimeError):
                listening.explain_call(monitor, error, Call(next_node_number()), op, args, kwargs)
            hide_own_frames(error)
            raise
        return result


modes.never_compile(Mode.__torch_function__)


def switch_on(monitor: Monitor) -> None:
    """Send this thread's calls to the monitor."""
    this_thread.monitor = monitor
    monitor.mode = Mode(monitor)
    modes.push_mode(monitor.mode)


def shut_down(monitor: Monitor) -> None:
    """On its own thread, once it serves no check. Safe to repeat."""
    if monitor.mode is not None:
        modes.recall_mode(monitor.mode)
        modes.remove_mode(monitor.mode)
    packing.pop_own_hooks()
    if monitor.follower.grad_mode.is_for_a_step:  # an interrupt has cut the step's `finally` short
        monitor.follower.grad_mode.is_for_a_step = False
        modes.set_grad_mode(True)
    for hook in monitor.hooks:
        hook.remove()
    remove_bookmarks()
    # Weak references would make `swap_tensors` refuse their tensors.
    monitor.calls.journal = Journal()
    monitor.aliases.clear()
    monitor.follower.close()
    monitor.mode = None
    if this_thread.monitor is monitor:
        this_thread.monitor = None
        inside.first_run = inside.replay = inside.recomputed = None


def own_mode_on_top() -> Mode | None:
    mode = modes.top_mode()
    return mode if isinstance(mode, Mode) else None


def _is_result(tensor: object) -> bool:
    """Its `.grad` is `None` unless it was retained."""
    return type(tensor) is Tensor and not has_override(tensor) and not tensor.is_leaf


def _can_hook() -> bool:
    # `jit.trace` compares two runs, with and without grad, down to the line that made each call.
    return packing.can_hook() and not modes.is_jit_tracing()


def _run_hooked(
    monitor: Monitor, op: Op, func: Function, args: Args, kwargs: Kwargs, caller: FrameType | None
) -> Any:
    call = Call(next_node_number())
    try:
        push_hooks(MethodType(packing.pack, call), unpack)
        result = func(*args, **kwargs)
    finally:
        if top_hooks() is not None:  # an interrupt can come before the push
            pop_hooks()
    if next_node_number() != call.first_node:
        _record_hooked(monitor, op, call, args[0] if result is None and args else result, caller)
        if type(result) is torch.Tensor:
            return result  # no value is being followed, and this one has its graph
    if op.draws or monitor.follower.window.is_open:
        listening.after_call(monitor, op, args, kwargs, result)
    return result


@guarded
def _record_hooked(
    monitor: Monitor, op: Op, call: Call, result: Any, caller: FrameType | None
) -> None:
    monitor.calls.operations += 1
    monitor.calls.place(call, op.name, caller)
    monitor.calls.tag(call, result, hooked=True)
