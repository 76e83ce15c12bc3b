"""Stands in for `Function.apply` and for TorchScript, whose ops the function mode does not see."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.intercept import adopt, listening, packing
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.monitor import Monitor, current_monitor
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.saved.reads import PackedRecord, Reads, inside
from inplace_magic.capture.saved.records import tracked_storage
from inplace_magic.capture.torch_api import modes, nodes
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op


def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Function.apply`, which the function mode does not see."""
    try:
        applying = None if torch.compiler.is_compiling() else _begin(function)
        if applying is None:
            return nodes.apply_function(function, args, kwargs)
        return applying.run(args, kwargs)
    except BaseException as error:
        hide_own_frames(error)
        raise


@guarded
def _begin(function: type) -> _Applying | None:
    if not torch.is_grad_enabled() or modes.in_transform() or modes.is_jit_tracing():
        return None
    monitor = current_monitor()
    return None if monitor is None or modes.is_compiling() else _Applying(monitor, function)


class _Applying:
    """One call of a custom Function."""

    def __init__(self, monitor: Monitor, function: type) -> None:
        self._monitor = monitor
        self._function = function
        self._call = Call(nodes.next_node_number())
        self._packer: packing.Packer | None = None
        self._checkpoint: Reads | None = None
        self._is_ordinary = False
        monitor.calls.place(self._call, function.__name__)  # ahead of the calls in its forward
        if nodes.is_compiled_function(function):
            for log in monitor.checks.logs:
                log.trace.compiled = True
            return
        user_hooks = packing.user_hooks()
        if user_hooks is not None:
            self._packer = packing.Packer(self._call, user_hooks)
        if nodes.is_checkpoint_function(function):
            self._checkpoint = Reads(is_checkpoint=True)
        else:
            self._is_ordinary = True

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        monitor = self._monitor
        outer, outer_reads = inside.first_run, monitor.follower.hidden
        try:
            monitor.follower.hidden = 0
            if self._checkpoint is not None:
                inside.first_run = self._checkpoint
                monitor.quick = False
            if self._packer is not None:
                self._packer.push()
            self._announce(args)
            result = nodes.apply_function(self._function, args, kwargs)
        except RuntimeError as error:
            listening.explain_call(monitor, error, self._call, Op(self._call.site.op), args, {})
            raise
        finally:
            inside.first_run = outer
            read, monitor.follower.hidden = monitor.follower.hidden or 0, outer_reads
            monitor.choose_path()
            packed = self._packer.pop() if self._packer else []
            self._announce_end()
        self._finish(args, result, packed)
        listening.tell_follower(
            monitor, Follower.after_function, self._function, args, result, read
        )
        return result

    @guarded
    def _announce(self, args: Args) -> None:
        if self._is_ordinary:
            arguments = [argument for argument in args if isinstance(argument, torch.Tensor)]
            for detector in self._monitor.detectors:
                detector.before_function(self._call, arguments)

    @guarded
    def _announce_end(self) -> None:
        if self._is_ordinary:
            for detector in self._monitor.detectors:
                detector.after_function(self._call)

    @guarded
    def _finish(self, args: Args, result: Any, packed: list[PackedRecord]) -> None:
        monitor = self._monitor
        if monitor.checks.options.copies_saved_tensors:
            for record in packed:
                monitor.protect(record)
        outputs = monitor.calls.tag(self._call, result)
        if outputs:
            monitor.calls.operations += 1
            monitor.note_result(self._call, args, outputs)
        for output in outputs:
            if any(output is each for each in args):  # only a marked input comes back as itself
                tracked_storage(output).write_log.add_bump(output, self._call)
        for node in {output.grad_fn for output in outputs}:
            if nodes.is_custom_node(node):
                adopt.watch(monitor, node, self._call, self._checkpoint)


# The user's forward may be compiled code.
for _function in (apply, _Applying.run, nodes.apply_function):
    modes.never_compile(_function, callees=False)


def recorded(call_script: Callable[..., Any]) -> Callable[..., Any]:
    """Its result may be the only way that is left to the graph before it."""

    @functools.wraps(call_script, updated=())
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call_script(script, *args, **kwargs)
        first_node = nodes.next_node_number()
        try:
            result = call_script(script, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        if nodes.next_node_number() != first_node:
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
