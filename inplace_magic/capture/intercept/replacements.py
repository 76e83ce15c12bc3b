"""What a function mode cannot do is done by replacing attributes. Here are the reasons."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from inplace_magic.capture.calls.sites import outward_from
from inplace_magic.capture.fault_log import FaultLog
from inplace_magic.capture.intercept import (
    adopt,
    backward,
    custom_functions,
    listening,
    packing,
    unwatched,
)
from inplace_magic.capture.intercept.mode import Mode, own_mode_on_top, shut_down, switch_on
from inplace_magic.capture.monitor import Monitor, call_under, current_monitor, this_thread
from inplace_magic.capture.safety import guarded, hide_own_frames, is_own
from inplace_magic.capture.saved import records
from inplace_magic.capture.saved.reads import PackedRecord
from inplace_magic.capture.torch_api import cuts, modes, ops, patches, slots
from inplace_magic.capture.torch_api.frames import DISPATCH
from inplace_magic.capture.torch_api.ops import Function

_forget_contents = guarded(records.forget_contents)

Show = Callable[[warnings.WarningMessage], None]
_REGISTRY = "__warningregistry__"


def starting_checked(start: Function) -> Function:
    """Stands in for `Thread.start`."""

    @functools.wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        run = _followed(functools.partial(_run_once, thread, thread.run))
        try:
            if run is not None and thread.ident is None and "run" not in vars(thread):
                vars(thread)["run"] = run
            start(thread)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return start_thread


def submitting_checked(submit: Function) -> Function:
    """Stands in for `ThreadPoolExecutor.submit`."""

    @functools.wraps(submit)
    def submit_task(pool: Any, task: Function, /, *args: Any, **kwargs: Any) -> Any:
        try:
            # A pool's own threads outlive the check, so only its tasks are followed.
            return call_under(None, submit, pool, _followed(task) or task, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return submit_task


def _followed(function: Function) -> Function | None:
    """The function under this thread's checks, for another to run. None if there are none."""
    starter = this_thread.monitor
    if starter is None or not starter.checks.logs or torch.compiler.is_compiling():
        return None
    return functools.partial(_run_checked, starter, starter.checks.concerned(), function)


def _run_once(thread: threading.Thread, run: Function) -> None:
    del vars(thread)["run"]
    run()


def _run_checked(
    starter: Monitor, logs: list[FaultLog], function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    worker = _begin(starter, logs)
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        hide_own_frames(error)
        raise
    finally:
        if worker is not None:
            _end(worker)


@guarded
def _begin(starter: Monitor, logs: list[FaultLog]) -> Monitor | None:
    if this_thread.monitor or current_monitor():  # a pool of the user's own runs the task at once
        return None
    parent = starter.parent or starter
    worker = Monitor(_run_checked.__code__, parent)
    worker.set_checks(logs)
    parent.workers.add(worker)
    for log in logs:
        if log.has_ended:
            worker.stop_working_for(log)
    switch_on(worker)
    return worker


@guarded
def _end(worker: Monitor) -> None:
    for log in worker.checks.logs:
        worker.stop_working_for(log)
    worker.set_checks([])
    if worker.parent is not None:
        worker.parent.workers.discard(worker)
    shut_down(worker)


@functools.cache  # which keeps each double alive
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
            monitor.follower.forget(t1, t2)
            monitor.aliases.clear()
        swap(t1, t2)

    return swap_tensors


def _forgetting_contents(resize: Callable[..., Any]) -> Callable[..., Any]:
    """FSDP frees a storage and fills it again later. What lies there in between is no value."""

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if not torch.compiler.is_compiling() and size < storage.nbytes():
            _forget_contents(storage)
        return resize(storage, size)

    return resize_


def _through_the_mode(op: ops.Op, write: Callable[..., None]) -> Callable[..., None]:
    """For a write that asks no mode, as when DistributedDataParallel refreshes buffers in C++."""
    ops.known[write] = op

    def write_in_sight(*args: Any, **kwargs: Any) -> None:
        mode = own_mode_on_top()
        if mode is None:
            write(*args, **kwargs)
        else:
            modes.without_mode(mode, mode.__torch_function__, write, (), args, kwargs)

    return write_in_sight


@functools.cache
def _assigning_through_the_mode(set_attribute: Callable[..., None]) -> Callable[..., None]:
    """The setters of `real` and `imag` ask no mode. Dynamo keeps the properties in a table."""
    setters = {}
    for part, op in ops.PART_ASSIGNMENTS.items():
        setters[part] = _through_the_mode(op, functools.partial(_assign, set_attribute, part))

    def __setattr__(tensor: torch.Tensor, name: str, value: Any) -> None:
        try:
            if name in setters and not torch.compiler.is_compiling():
                setters[name](tensor, value)
            else:
                set_attribute(tensor, name, value)
        except BaseException as error:
            hide_own_frames(error)
            raise

    modes.never_compile(__setattr__, callees=False)
    return __setattr__


def _assign(set_attribute: Callable[..., None], name: str, tensor: Any, value: Any) -> None:
    set_attribute(tensor, name, value)


def _sharing_the_slot(register: Callable[..., None]) -> Callable[..., None]:
    """A slot takes one pair of hooks, and ours may be there already."""

    def register_hooks(raw: Any, pack_hook: Any, unpack_hook: Any, /) -> None:
        record = slots.packed_in(raw)
        try:
            if isinstance(record, PackedRecord) and record.tensor is not None:
                packing.hand_over(record, (pack_hook, unpack_hook))
            else:
                register(raw, pack_hook, unpack_hook)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return register_hooks


def relocating(show: Show) -> Show:
    """Makes a warning name the frame that it would name in a plain run."""

    def show_at_plain_place(warning: warnings.WarningMessage) -> None:
        stack = list(outward_from(sys._getframe().f_back))
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in stack]
        place = warning.filename, warning.lineno
        if place not in places or stack[0].f_code is show_at_plain_place.__code__:
            show(warning)  # it names no running line, or has been relocated already
            return
        level, plain = places.index(place), _without_detours(stack)
        named, right = stack[level], plain[min(level, len(plain) - 1)]
        if named is right:
            show(warning)
            return
        # "Once for each place" must count the right place, and not ours.
        named.f_globals.get(_REGISTRY, {}).clear()
        warnings.warn_explicit(
            warning.message,
            warning.category,
            right.f_code.co_filename,
            right.f_lineno,
            right.f_globals.get("__name__", "<string>"),
            right.f_globals.setdefault(_REGISTRY, {}),
        )

    return show_at_plain_place


def _without_detours(stack: list[FrameType]) -> list[FrameType]:
    """A Python function reaches the mode through the dispatcher, and is then called again."""
    plain = []
    calls_ours = calls_dispatcher = False
    for frame in stack:
        is_ours = is_own(frame.f_code)
        is_dispatcher = calls_ours and frame.f_code is DISPATCH
        if not (is_ours or is_dispatcher or calls_dispatcher):
            plain.append(frame)
        calls_ours, calls_dispatcher = is_ours, is_dispatcher
    return plain


PATCHES = patches.Patches(
    {
        patches.ENGINE: backward.watched,
        patches.FUNCTION_APPLY: lambda _: classmethod(custom_functions.apply),
        **dict.fromkeys(patches.CUSTOM_BACKWARDS, adopt.replaying),
        patches.HAS_TORCH_FUNCTION: _ignoring_our_mode,
        patches.SWAP_TENSORS: _dropping_weak_references,
        patches.RESIZE_STORAGE: _forgetting_contents,
        patches.BROADCAST_BUFFERS: functools.partial(_through_the_mode, ops.BUFFER_BROADCAST),
        patches.SET_ATTRIBUTE: _assigning_through_the_mode,
        patches.REGISTER_SLOT_HOOKS: _sharing_the_slot,
        **dict.fromkeys(patches.SCRIPT_CALLS, custom_functions.recorded),
        patches.START_THREAD: starting_checked,
        patches.SUBMIT_TASK: submitting_checked,
        patches.SHOW_WARNING: relocating,
        cuts.NEW_PARAMETER: lambda new: staticmethod(listening.making_a_leaf("Parameter", new)),
        cuts.NEW_VARIABLE: lambda _: listening.making_a_leaf("Variable", type.__call__),
        cuts.BEFORE_DISTRIBUTED_FORWARD: listening.before_distributed_forward,
        **unwatched.WRAPS,
    }
)
