"""The function mode, through which every torch call of a checked run passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from sys import _getframe
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from inplace_magic.capture.calls.sites import Call, calling_frame
from inplace_magic.capture.evidence.names import variables_of
from inplace_magic.capture.intercept import full_path, listening, packing
from inplace_magic.capture.intercept.packing import unpack
from inplace_magic.capture.monitor import Monitor
from inplace_magic.capture.safety import guarded, hide_own_frames, note_own_fault
from inplace_magic.capture.saved.reads import inside
from inplace_magic.capture.saved.records import is_followed, may_be_saved
from inplace_magic.capture.torch_api import modes, ops
from inplace_magic.capture.torch_api.cuts import CONSTANTS
from inplace_magic.capture.torch_api.modes import has_override, in_transform, is_jit_tracing
from inplace_magic.capture.torch_api.nodes import is_in_autocast_region, next_node_number
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op
from inplace_magic.capture.torch_api.slots import pop_hooks, push_hooks, top_hooks
from inplace_magic.capture.torch_api.tensors import base_of, has_only_idle_views

Function = Callable[..., Any]
_known_op = ops.known.get

_ORDINARY = (Tensor, nn.Parameter)
MAX_VARIABLES = 500  # that are looked through for a write

Update = Callable[..., Any]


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
            if monitor.follower.window.is_open:
                monitor.table.forwards.hear(op, args, kwargs)
            if monitor.quick and top_hooks() is None:
                may_write = not op.plain or (kwargs and ("out" in kwargs or kwargs.get("inplace")))
                is_quick = not may_write or spoils_nothing(monitor, op, args, kwargs)
            elif monitor.quick_but_for_cuts and _only_reads(monitor, op, kwargs):
                return _run_followed(monitor, op, func, args, kwargs, _getframe(1))
            else:
                is_quick = False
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
            elif op.draws or monitor.follower.window.is_open:
                listening.after_call(monitor, op, args, kwargs, result)
            elif op.name in CONSTANTS or monitor.table.forwards.has_idle_members:
                listening.between_windows(monitor, op, args, kwargs, result, _getframe(1))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and func is modes.set_grad_mode and any(args):
                func(*args)  # it is in somebody's `finally`, which would have finished without us
            elif isinstance(error, RuntimeError):
                listening.explain_call(monitor, error, op, args, kwargs)
            hide_own_frames(error)
            raise
        return result


modes.never_compile(Mode.__torch_function__)


def own_mode_on_top() -> Mode | None:
    stack = modes.mode_stack()
    if stack and isinstance(stack[-1], Mode):
        return stack[-1]
    return None


def _is_result(tensor: object) -> bool:
    """Its `.grad` is `None` unless it was retained."""
    return type(tensor) is Tensor and not has_override(tensor) and not tensor.is_leaf


def _can_hook() -> bool:
    # `jit.trace` compares two runs, with and without grad, down to the line that made each call.
    return packing.can_hook() and not modes.is_jit_tracing()


def _only_reads(monitor: Monitor, op: Op, kwargs: Kwargs) -> bool:
    if not op.plain or "out" in kwargs or kwargs.get("inplace"):
        return False
    return not monitor.hooking and top_hooks() is None


def _run_followed(
    monitor: Monitor, op: Op, func: Function, args: Args, kwargs: Kwargs, caller: FrameType | None
) -> Any:
    """The quick path, while some value that was cut off the graph is alive."""
    first_node = next_node_number()
    result = func(*args, **kwargs)
    made = next_node_number() - first_node
    if made:
        monitor.calls.record(op.name, first_node, made, result, caller)
    if not made or monitor.follower.may_concern(args, kwargs):
        listening.after_call(monitor, op, args, kwargs, result)
    return result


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


def spoils_nothing(monitor: Monitor, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether this call can be treated as one that only reads."""
    if op.role != "compute" or not args or "out" in kwargs or op.name == "detach_":
        return False
    if not (op.targets or op.plain):
        return False  # its nodes may hide what they save
    # Only the full path tells the hooks that BatchNorm will not use its statistics.
    if (monitor.hooking and op.route) or is_jit_tracing():
        return False
    try:
        targets = op.written(args, kwargs)
        for target in targets:
            if not _is_ordinary(target):
                return False
            if may_be_saved(target) and not _has_only_idle_views(target):
                return False
        if torch.is_grad_enabled() and not _can_be_recorded(op, targets, args, kwargs):
            return False
        monitor.note_write(op, targets, args, kwargs)
        return True
    except Exception as error:
        note_own_fault(error)
        return False


def can_be_updated(parameters: Sequence[Any], *others: Sequence[Any]) -> bool:
    """Whether writes to these, and to the parameters' gradients, need nobody to watch them."""
    gradients = set()
    for parameter in parameters:
        if not (_takes_any_write(parameter) and parameter.is_leaf):
            return False
        gradient = parameter.grad
        if gradient is not None:
            gradients.add(id(gradient))
            if not _takes_any_write(gradient, owners=1):
                return False
    for tensors in others:
        for tensor in tensors:
            if tensor is not None and id(tensor) not in gradients and not _takes_any_write(tensor):
                return False
    return True


def _can_be_recorded(op: Op, targets: list[Tensor], args: Args, kwargs: Kwargs) -> bool:
    if op.name in ops.THROUGH_A_VIEW:
        return ops.assigns_a_slice(op, args)
    given = list(map(id, ops.tensor_arguments(args, kwargs)))
    # `x *= x` saves what it overwrites.
    return all(given.count(id(target)) <= 1 for target in targets)


def _takes_any_write(tensor: Any, owners: int = 0) -> bool:
    if not _is_ordinary(tensor) or may_be_saved(tensor, owners):
        return False
    # PyTorch refuses a write to an inference tensor or an expanded one, and the mode must be there
    # to explain that.
    if tensor.is_inference():
        return False
    return bool(tensor.is_contiguous() or not (tensor.is_nested or 0 in tensor.stride()))


def _has_only_idle_views(tensor: Tensor) -> bool:
    """A buffer that is filled row by row often has a view in a variable, which nothing saved."""
    variables = variables_of(calling_frame())
    if len(variables) > MAX_VARIABLES:
        return False
    views = {id(x): x for x in variables.values() if type(x) is Tensor and base_of(x) is tensor}
    if not (views and has_only_idle_views(tensor, list(views.values()))):
        return False
    return not is_followed(tensor.untyped_storage())


def _is_ordinary(tensor: Any) -> bool:
    """Nothing here is `guarded`, so this first makes sure that nobody would see its questions."""
    if type(tensor) not in _ORDINARY or has_override(tensor) or in_transform():
        return False
    return base_of(tensor) is None  # a write to a view makes a node that hides what it saves


@functools.lru_cache(maxsize=64)
def unwatched_if_unsaved(update: Update) -> Update:
    """`update` is one of `patches.PARAMETER_UPDATES`.

    It runs outside the mode while no graph holds its tensors. Optimizers and clipping make a dozen
    torch calls for each parameter, which are most of the calls in a small model's step.
    Without this shortcut, a checked step of a small MLP was measured at 1.2 to 1.3 times as long.
    """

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
    return mode if can_be_updated(*lists) else None
