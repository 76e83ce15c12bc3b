"""A call that writes, runs under the user's hooks or during backward, or needs copies taken."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import FinishedCall
from inplace_magic.capture.intercept import errors, listening, packing
from inplace_magic.capture.intercept.writes import Writing
from inplace_magic.capture.monitor import Monitor, call_under
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import reads
from inplace_magic.capture.saved.packed import PackedRecord
from inplace_magic.capture.saved.records import tracked_storage
from inplace_magic.capture.saved.replays import inside
from inplace_magic.capture.torch_api import hook_stack, modes
from inplace_magic.capture.torch_api.nodes import next_node_number
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op, tensor_arguments, tensors_in


def run(monitor: Monitor, op: Op, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if not monitor.checks.logs or modes.is_compiling() or modes.is_jit_tracing():
        return func(*args, **kwargs)
    if op.role == "backward":
        return call_under(monitor, func, *args, **kwargs)  # `backward.py` takes over at the engine
    if op.role == "switch":
        return listening.run_switch(monitor, op, func, args, kwargs)
    if op.name == "detach_" and args:
        listening.before_detach(monitor, args[0])
    if op.role == "expose":
        _expose(monitor, args[0])
    watched = _WatchedCall(monitor, op, args, kwargs)
    try:
        result = _run_watched(watched, func, args, kwargs)
    except RuntimeError as error:
        errors.explain_call(monitor, error, op, args, kwargs, watched.placed)
        raise
    if op.role == "collective":
        _after_collective(monitor, op, args, kwargs)
    if op.draws or monitor.follower.window.is_open:
        listening.after_call(monitor, op, args, kwargs, result)
    return result


def _run_watched(
    watched: _WatchedCall, func: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    result = None
    try:
        if watched.packer is not None:
            watched.packer.push()
        result = func(*args, **kwargs)
    finally:
        # Also after an exception, which is how a checkpoint ends its recomputation early.
        packed = watched.packer.pop() if watched.packer else []
        watched.finish(result, packed)
    return result


@guarded
def _expose(monitor: Monitor, tensor: Tensor) -> None:
    for detector in monitor.detectors:
        detector.on_expose(tensor)


@guarded
def _after_collective(monitor: Monitor, op: Op, args: Args, kwargs: Kwargs) -> None:
    for target in op.written(args, kwargs):
        for detector in monitor.detectors:
            detector.after_collective(op, target, kwargs)


class _WatchedCall:
    """One call, from just before it runs until just after."""

    def __init__(self, monitor: Monitor, op: Op, args: Args, kwargs: Kwargs) -> None:
        self._monitor = monitor
        self._op = op
        self._args = args
        self._kwargs = kwargs

        self._targets = op.written(args, kwargs)
        if op.role == "unknown" and not self._targets:
            self._targets = tensor_arguments(args, kwargs)
        self._writing = None
        if self._targets:
            self._writing = Writing(monitor, op, args, kwargs, self._targets)
            self._writing.prepare()

        self._call = Call(next_node_number())
        self.placed = False
        user_hooks = packing.user_hooks()
        self.packer = None
        wants_hooks = monitor.hooking or user_hooks or self._targets
        if wants_hooks and op.role == "compute" and packing.can_hook():
            on_pack = self._writing.include if self._writing else None
            self.packer = packing.Packer(self._call, user_hooks, on_pack)

        self._checkpoint = inside.first_run
        if user_hooks is not None and hook_stack.is_checkpoint(user_hooks):
            self._checkpoint = reads.of_checkpoint(user_hooks)

    def finish(self, result: Any, packed: list[PackedRecord]) -> None:
        made_nodes = next_node_number() != self._call.first_node
        wrote = self._writing is not None and self._writing.matters
        needs_a_place = made_nodes or wrote or self._checkpoint is not None
        if needs_a_place or inside.replay is not None:
            self._record(result, packed, made_nodes, needs_a_place)

    @guarded
    def _record(
        self, result: Any, packed: list[PackedRecord], made_nodes: bool, needs_a_place: bool
    ) -> None:
        monitor, op, call = self._monitor, self._op, self._call
        if needs_a_place:
            monitor.calls.place(call, op.name)
            self.placed = True
        if made_nodes:
            monitor.calls.operations += 1
            written = [] if op.role == "unknown" else self._targets
            hooked = self.packer is not None and monitor.hooking
            monitor.calls.tag(call, result, written, hooked=hooked)
        finished = FinishedCall(
            op, call, self._args, self._kwargs, result, self._targets, self._checkpoint
        )
        for detector in monitor.detectors:
            detector.after_call(finished)
        if self._writing is not None and self._writing.matters:
            self._writing.finish(call, made_nodes)
        if packed and monitor.checks.options.copies_saved_tensors:
            self._protect(packed, result)

    def _protect(self, packed: list[PackedRecord], result: Any) -> None:
        # The rest are the op's private work space, which backward itself may write to.
        given = tensors_in([result, *self._args, *self._kwargs.values()])
        visible = set(map(tracked_storage, given))
        for record in packed:
            tensor = record.current()
            if tensor is not None and tracked_storage(tensor) in visible and not record.is_stale():
                self._monitor.protect(record)
