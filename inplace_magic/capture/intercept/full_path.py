"""A call that writes, runs under the user's hooks or during backward, or needs copies taken."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call, calling_frame
from inplace_magic.capture.detectors.base import Detector, FinishedCall
from inplace_magic.capture.evidence.write_contexts import RunningWrite
from inplace_magic.capture.intercept import adopt, listening, packing
from inplace_magic.capture.monitor import Monitor, call_under
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import reads, records, values
from inplace_magic.capture.saved.reads import PackedRecord, inside
from inplace_magic.capture.saved.records import SavedRecord, tracked_storage
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api import modes, slots
from inplace_magic.capture.torch_api.nodes import next_node_number
from inplace_magic.capture.torch_api.ops import (
    Args,
    Kwargs,
    Op,
    tensor_arguments,
    tensors_in,
    written_part,
)
from inplace_magic.capture.torch_api.tensors import shares_counter, unbatched, version_or_none

# A tensor that PyTorch will refuse anyway is copied only to tell whether its values survived.
MAX_COURTESY_COPY = 1 << 20


def run(monitor: Monitor, op: Op, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if not monitor.checks.logs or modes.is_compiling() or modes.is_jit_tracing():
        return func(*args, **kwargs)
    if op.role == "backward":
        return call_under(monitor, func, *args, **kwargs)  # `backward.py` takes over at the engine
    if op.name == "detach_" and args:
        listening.before_detach(monitor, args[0])
    if op.role == "expose":
        _expose(monitor, args[0])
    watched = _WatchedCall(monitor, op, args, kwargs)
    try:
        result = _run_watched(watched, func, args, kwargs)
    except RuntimeError as error:
        listening.explain_call(monitor, error, op, args, kwargs, watched.placed)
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
        if user_hooks is not None and slots.is_checkpoint(user_hooks):
            self._checkpoint = reads.of_checkpoint(user_hooks)

    def finish(self, result: Any, packed: list[PackedRecord]) -> None:
        made_nodes = next_node_number() != self._call.first_node
        wrote = self._writing is not None and self._writing.matters
        needs_a_place = made_nodes or wrote or self._checkpoint is not None
        if needs_a_place or inside.replay is not None:
            self._record(result, packed, made_nodes, needs_a_place)
        monitor = self._monitor
        if monitor.checks.options.deep and not (made_nodes or monitor.backwards.running):
            arguments = (*self._args, *self._kwargs.values())
            monitor.note_unrecorded(self._op.name, arguments, [result, self._targets])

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
            monitor.note_result(call, (*self._args, *self._kwargs.values()), [result, written])
        finished = FinishedCall(
            op, call, self._args, self._kwargs, result, self._targets, self._checkpoint
        )
        for detector in monitor.listeners[Detector.after_call]:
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


@dataclass
class _Target:
    """One tensor that the call writes to."""

    tensor: Tensor
    version: int | None  # before the write
    may_be_saved: bool
    at_risk: list[SavedRecord] = field(default_factory=list)


class Writing:
    """Copies the saved tensors that a call could spoil, and then blames it for those it did."""

    def __init__(
        self, monitor: Monitor, op: Op, args: Args, kwargs: Kwargs, written: list[Tensor]
    ) -> None:
        self._monitor = monitor
        self._op = op
        self._args = args
        self._kwargs = kwargs
        self._written = written
        self._targets: list[_Target] = []

    @property
    def matters(self) -> bool:
        """Whether any backward could need what it writes to."""
        return any(target.may_be_saved for target in self._targets)

    @guarded
    def prepare(self) -> None:
        for tensor in map(unbatched, self._written):
            self._targets.append(
                _Target(tensor, version_or_none(tensor), records.may_be_saved(tensor))
            )
        arguments = tensor_arguments(self._args, self._kwargs)
        self._monitor.note_write(self._op, self._written, self._args, arguments, calling_frame())
        if not self.matters:
            return
        adopt.adopt_live_graphs(self._monitor)
        select = functools.partial(written_part, self._op, self._args)
        for target in self._targets:
            if target.may_be_saved:
                for record in records.records_in_reach(target.tensor, select):
                    self._consider(record, target)

    @guarded
    def include(self, record: SavedRecord, tensor: Tensor) -> None:
        """The call itself can save a tensor and then write over it, as `x[1:] *= x[0]` does."""
        storage = tracked_storage(tensor)
        for target in self._targets:
            if tracked_storage(target.tensor) is not storage:
                continue
            if self._op.route == "statistics":
                record.values_unused = True
            elif version_or_none(target.tensor) == target.version:
                target.may_be_saved = True
                self._guard(record, target)

    def finish(self, call: Call, recorded: bool) -> None:
        """Log the write of a call that has been placed."""
        route = self._op.route or "data"
        for target in self._targets:
            after = version_or_none(target.tensor)
            write = LoggedWrite(
                call, target.version, after, recorded, torch.is_grad_enabled(), route
            )
            if target.may_be_saved and after != target.version:
                tracked_storage(target.tensor).log(target.tensor, write)
            for record in target.at_risk:
                self._judge(record, write)
            # An edit can be offered only for a call with one target.
            if len(self._targets) == 1 and any(record.writes for record in target.at_risk):
                arguments = tensor_arguments(self._args, self._kwargs)
                running = RunningWrite(target.tensor, self._args, arguments)
                for log in self._monitor.checks.logs:
                    log.write_contexts.look(write, running)

    def _consider(self, record: SavedRecord, target: _Target) -> None:
        if self._op.role != "rebind":
            self._guard(record, target)
        elif record.tensor is target.tensor:  # `.data =` changes no other tensor on the storage
            new = self._args[1]
            # Sharding frameworks swap in an empty tensor to save memory, and swap back later.
            if isinstance(new, Tensor) and new.numel() == 0:
                record.stop_following()
            else:
                self._guard(record, target)

    def _guard(self, record: SavedRecord, target: _Target) -> None:
        """Copy a saved tensor on the target's storage, if the write can reach it."""
        if record.is_stale():  # by a write that we did not see
            record.stop_following()
            return
        tensor = record.current()
        if tensor is None:
            return
        moves_version = record.version is not None and self._op.route is None
        if moves_version and shares_counter(tensor, target.tensor):
            wants_copy = values.size_in_bytes(tensor) <= MAX_COURTESY_COPY
        else:
            wants_copy = not record.values_unused and values.may_overlap(tensor, target.tensor)
            if not wants_copy and self._op.route is None:
                return
        if self._monitor.checks.options.keep_going and not record.read_only_if_replayed:
            self._monitor.protect(record)
        elif wants_copy:
            record.keep_copy_or_digest()
        for detector in self._monitor.detectors:
            detector.before_write(record)
        target.at_risk.append(record)

    def _judge(self, record: SavedRecord, write: LoggedWrite) -> None:
        if record.is_stale():
            record.doom(write)
            self._monitor.tell_spoiled(record)
            return
        if self._op.role == "rebind" and record.tensor is not None:
            record.follow(record.tensor)  # to its new storage
        was_spoiled = bool(record.writes)
        if not record.values_unused and record.has_changed_again():
            record.blame(write)
            if not was_spoiled:
                self._monitor.tell_spoiled(record)
