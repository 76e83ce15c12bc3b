"""Tells the follower of calls that can cut a graph, and the detectors of errors and steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from inplace_magic.capture.calls.sites import Call, calling_frame
from inplace_magic.capture.detectors.base import Detector, WatchedCall
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.monitor import Monitor, current_monitor
from inplace_magic.capture.safety import guarded, hide_own_frames, note_own_fault
from inplace_magic.capture.torch_api import cuts, messages, modes
from inplace_magic.capture.torch_api.nodes import EngineRequest, next_node_number
from inplace_magic.capture.torch_api.ops import Args, Function, Kwargs, Op, tensors_in
from inplace_magic.source import lookup
from inplace_magic.trace import Way

MAX_INSTRUCTIONS = 10_000


@guarded
def after_call(monitor: Monitor, op: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
    if op.draws and not (op.plain and args and result is args[0]):  # as dropout in eval mode
        monitor.calls.glimpse(op.name)  # its site records the draw, though it may make no node
    if not monitor.follower.window.is_open:
        return
    written: list[Tensor] = []
    if op.name != "detach_" and (op.targets or kwargs):
        written = op.written(args, kwargs)
    if written and result is not None:  # BatchNorm's statistics are no result of its call
        written = [x for x in written if any(x is tensor for tensor in tensors_in(result))]
    way: Way | None = "assigned" if op.role == "rebind" else None
    _tell(monitor, Follower.after_call, op.name, args, kwargs, result, written, way)


def between_windows(
    monitor: Monitor, op: Op, args: Args, kwargs: Kwargs, result: Any, caller: FrameType
) -> None:
    """For a call that has made no node. A constant in new code may be about to replace a loss."""
    if op.name not in cuts.CONSTANTS:
        monitor.table.forwards.hear(op, args, kwargs)
        return
    instruction, met = (id(caller.f_code), caller.f_lasti), monitor.follower.makers.met
    if instruction not in met and len(met) < MAX_INSTRUCTIONS:
        met.add(instruction)
        monitor.follower.window.open()
        after_call(monitor, op, args, kwargs, result)


@guarded
def after_grad_access(monitor: Monitor, args: Args, result: Any) -> None:
    """`args` are a tensor, and the value if its `.grad` was set and not read."""
    tensor = args[0]
    if not monitor.checks.logs or modes.in_transform() or modes.is_compiling():
        return
    if len(args) > 1:
        if tensor.is_leaf and monitor.backwards.running is None:
            monitor.ledger.note_assignment(tensor, args[1])
        return
    origin = lookup.origin_of(calling_frame().f_code.co_filename)
    if result is not None and origin != "torch" and tensor.is_leaf:
        monitor.ledger.note_read(tensor)
    elif result is None and origin == "user":
        for detector in monitor.detectors:
            detector.on_empty_gradient(tensor)


def run_switch(
    monitor: Monitor, op: Op, func: Function, args: Args, kwargs: Kwargs, caller: FrameType
) -> Any:
    """A call that computes nothing, and changes what autograd follows."""
    if op.name == "data":
        alias = func(*args, **kwargs)
        monitor.aliases.note(alias, args)
        if monitor.follower.window.is_open:
            after_call(monitor, op, args, kwargs, alias)
        return alias
    given = (*args, *kwargs.values())
    if op.name != cuts.GRAD_SWITCH:
        _before_flag(monitor, *given)
    elif given and given[0] is not torch.is_grad_enabled() and monitor.backwards.running is None:
        _before_grad_switch(monitor, bool(given[0]), caller)
    return func(*args, **kwargs)


def _before_grad_switch(monitor: Monitor, enabled: bool, caller: FrameType) -> None:
    """Every step makes two, and they touch no tensor, so this does without `guarded`."""
    try:
        if not (modes.is_compiling() or modes.is_jit_tracing()):
            monitor.follower.before_grad_switch(enabled, caller)
    except Exception as error:
        note_own_fault(error)


@guarded
def _before_flag(
    monitor: Monitor, tensor: Tensor, requires_grad: object = True, *_: object
) -> None:
    if not monitor.checks.logs or modes.is_compiling() or modes.is_jit_tracing():
        return
    if requires_grad is not False:
        monitor.proven.clear()
        monitor.table.forwards.before_thaw(tensor)
    if type(requires_grad) is bool:
        _tell(monitor, Follower.before_flag, tensor, requires_grad)


@guarded
def after_derivative(monitor: Monitor, request: EngineRequest, gradients: Any, call: Call) -> None:
    if not modes.in_transform():
        monitor.ledger.after_derivative(call, request.inputs, gradients)
    if not request.makes_graph:
        outputs = list(tensors_in(request.outputs))
        _tell(monitor, Follower.after_derivative, outputs, gradients, call)


def _tell(monitor: Monitor, event: Callable[..., None], *facts: Any) -> None:
    """`event` is a method of the follower, which hears only of real calls in an open window."""
    follower = monitor.follower
    if not follower.window.is_open or monitor.backwards.running is not None:
        return
    if not (modes.in_transform() or modes.is_jit_tracing() or modes.is_compiling()):
        event(follower, *facts)
        follower.settle()


tell_follower = guarded(_tell)


def making_a_leaf(name: str, make: Function) -> Function:
    """`nn.Parameter(x)` and `Variable(x)` detach `x` where no mode sees it."""

    @functools.wraps(make)
    def make_leaf(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        try:
            leaf = make(kind, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        if not torch.compiler.is_compiling():
            _after_leaf(name, args, kwargs, leaf)
        return leaf

    modes.never_compile(make_leaf, callees=False)
    return make_leaf


@guarded
def _after_leaf(name: str, args: Args, kwargs: Kwargs, leaf: Any) -> None:
    monitor = current_monitor()
    if monitor is not None:
        _tell(monitor, Follower.after_call, name, args, kwargs, leaf)


def before_distributed_forward(prepare: Function) -> Function:
    """It raises if the last iteration left a parameter without a gradient."""

    @functools.wraps(prepare)
    def prepare_forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            prepared = prepare(model, *args, **kwargs)
        except BaseException as error:
            if isinstance(error, RuntimeError):
                _tell_of_distributed_forward(model, str(error))
            hide_own_frames(error)
            raise
        if not torch.compiler.is_compiling():
            _tell_of_distributed_forward(model, None)
        return prepared

    modes.never_compile(prepare_forward, callees=False)
    return prepare_forward


@guarded
def _tell_of_distributed_forward(model: nn.Module, error: str | None) -> None:
    monitor = current_monitor()
    if monitor is not None:
        for detector in monitor.detectors:
            detector.on_distributed_forward(model, error)


def global_hooks(monitor: Monitor) -> list[RemovableHandle]:
    def before_registration(module: nn.Module, name: str, new: Any) -> None:
        if not torch.compiler.is_compiling():
            _before_registration(monitor, module, name, new)

    # After the step, because one with a closure runs its backwards itself.
    def after_step(optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            _after_step(monitor, optimizer)

    modes.never_compile(before_registration)
    return [
        nn.modules.module.register_module_parameter_registration_hook(before_registration),
        nn.modules.module.register_module_module_registration_hook(before_registration),
        register_optimizer_step_post_hook(after_step),
    ]


@guarded
def _before_registration(monitor: Monitor, module: nn.Module, name: str, new: Any) -> None:
    if current_monitor() is monitor:
        follower = monitor.follower
        follower.replacements.before_registration(module, name, new, follower.place)


@guarded
def explain_call(
    monitor: Monitor, error: RuntimeError, call: Call, op: Op, args: Args, kwargs: Kwargs
) -> None:
    if messages.is_explained(error):
        return
    failed, message = WatchedCall(op, call, args, kwargs, op.written(args, kwargs)), str(error)
    for detector in monitor.detectors:
        if detector.on_call_error(failed, message):
            messages.mark_explained(error)
    if not messages.is_explained(error) and messages.speaks_of_a_write(message):
        monitor.checks.note_unexplained(message)


@guarded
def _after_step(monitor: Monitor, optimizer: torch.optim.Optimizer) -> None:
    if current_monitor() is not monitor:
        return
    call = Call(next_node_number())
    monitor.calls.place(call, "step")
    if monitor.backwards.running is not None:
        monitor.ledger.after_step_in_backward(call, optimizer)
    elif stepper := monitor.ledger.after_step(call, optimizer):
        for detector in monitor.listeners[Detector.after_step]:
            detector.after_step(call, stepper)
