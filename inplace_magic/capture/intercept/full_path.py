"""A call that writes, runs under the user's hooks or during backward, or needs copies taken."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call, calling_frame
from inplace_magic.capture.detectors.base import Detector, WatchedCall
from inplace_magic.capture.evidence.write_contexts import RunningWrite
from inplace_magic.capture.intercept import adopt, listening, packing
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.monitor import Monitor, call_under
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import reads, records, values
from inplace_magic.capture.saved.reads import PackedRecord, inside
from inplace_magic.capture.saved.records import SavedRecord, tracked_storage
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api import modes, ops, slots
from inplace_magic.capture.torch_api.nodes import next_node_number
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op
from inplace_magic.capture.torch_api.tensors import shares_counter, unbatched, version_or_none

# A tensor that PyTorch will refuse anyway is copied only to tell whether its values survived.
MAX_COURTESY_COPY = 1 << 20


def run(monitor: Monitor, op: Op, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if not monitor.checks.logs or modes.is_compiling() or modes.is_jit_tracing():
        return func(*args, **kwargs)
    if op.role == "backward":
        return call_under(monitor, func, *args, **kwargs)  # `backward.py` takes over at the engine
    if op.name == "detach_" and args:
        listening.tell_follower(monitor, Follower.before_detach, args[0])
    targets = op.written(args, kwargs)
    if op.role == "unknown" and not targets:
        targets = ops.tensor_arguments(args, kwargs)
    writing = None
    if targets:
        writing = Writing(monitor, op, args, kwargs)
        writing.prepare(targets)
    watched = WatchedCall(op, Call(next_node_number()), args, kwargs, targets, inside.first_run)
    try:
        _run_watched(monitor, watched, writing, func)
    except RuntimeError as error:
        listening.explain_call(monitor, error, watched.call, op, args, kwargs)
        raise
    has_its_graph = watched.made_nodes and type(watched.result) is Tensor and not targets
    if has_its_graph and not monitor.follower.follows:
        return watched.result  # nothing was cut, as on the quick path
    if op.draws or monitor.follower.window.is_open:
        listening.after_call(monitor, op, args, kwargs, watched.result)
    return watched.result


def _run_watched(
    monitor: Monitor, watched: WatchedCall, writing: Writing | None, func: Callable[..., Any]
) -> None:
    user_hooks = packing.user_hooks()
    if user_hooks is not None and slots.is_checkpoint(user_hooks):
        watched.checkpoint = reads.of_checkpoint(user_hooks)
    packer = None
    wants_hooks = monitor.hooking or user_hooks or writing
    try:
        if wants_hooks and watched.op.role == "compute" and packing.can_hook():
            packer = packing.Packer(watched.call, user_hooks, writing.include if writing else None)
            packer.push()
        watched.result = func(*watched.args, **watched.kwargs)
    finally:
        # Also after an exception, which is how a checkpoint ends its recomputation early.
        packed = packer.pop() if packer else []
        watched.made_nodes = next_node_number() != watched.call.first_node
        if writing is not None and not writing.matters:
            writing = None
        needs_a_place = bool(watched.made_nodes or writing or watched.checkpoint)
        if needs_a_place or inside.replay or watched.op.role in ("expose", "collective"):
            _record(monitor, watched, writing, needs_a_place, has_hooks=packer is not None)
        if packed and monitor.checks.options.copies_saved_tensors:
            _protect(monitor, watched, packed)
        if monitor.checks.options.deep and not (watched.made_nodes or monitor.backwards.running):
            results = [watched.result, watched.targets]
            monitor.note_unrecorded(watched.op.name, watched.given, results)


@guarded
def _record(
    monitor: Monitor, watched: WatchedCall, writing: Writing | None, place: bool, has_hooks: bool
) -> None:
    op, call, result = watched.op, watched.call, watched.result
    if place:
        monitor.calls.place(call, op.name)
    if watched.made_nodes:
        monitor.calls.operations += 1
        written = [] if op.role == "unknown" else watched.targets
        monitor.calls.tag(call, result, written, hooked=has_hooks and monitor.hooking)
        monitor.note_result(call, watched.given, [result, written])
    for detector in monitor.listeners[Detector.after_call]:
        detector.after_call(watched)
    if writing is not None:
        writing.finish(call, watched.made_nodes)


@guarded
def _protect(monitor: Monitor, watched: WatchedCall, packed: list[PackedRecord]) -> None:
    # The rest are the op's private work space, which backward itself may write to.
    visible = set(map(tracked_storage, ops.tensors_in([watched.result, *watched.given])))
    for record in packed:
        tensor = record.current()
        if tensor is not None and tracked_storage(tensor) in visible and not record.is_stale():
            monitor.protect(record)


@dataclass
class _Target:
    """One tensor that the call writes to."""

    tensor: Tensor
    version: int | None  # before the write
    may_be_saved: bool
    at_risk: list[SavedRecord] = field(default_factory=list)


@dataclass
class Writing:
    """Copies the saved tensors that a call could spoil, and then blames it for those it did."""

    monitor: Monitor
    op: Op
    args: Args
    kwargs: Kwargs
    targets: list[_Target] = field(default_factory=list)

    @property
    def matters(self) -> bool:
        """Whether any backward could need what it writes to."""
        return any(target.may_be_saved for target in self.targets)

    @guarded
    def prepare(self, written: list[Tensor]) -> None:
        for tensor in map(unbatched, written):
            self.targets.append(
                _Target(tensor, version_or_none(tensor), records.may_be_saved(tensor))
            )
        arguments = ops.tensor_arguments(self.args, self.kwargs)
        self.monitor.note_write(self.op, written, self.args, arguments, calling_frame())
        if not self.matters:
            return
        adopt.adopt_live_graphs(self.monitor)
        select = functools.partial(ops.written_part, self.op, self.args)
        for target in self.targets:
            if target.may_be_saved:
                storage = records.filed_storage(target.tensor)
                for record in storage.within_reach_of(target.tensor, select):
                    self._consider(record, target)

    @guarded
    def include(self, record: SavedRecord, tensor: Tensor) -> None:
        """The call itself can save a tensor and then write over it, as `x[1:] *= x[0]` does."""
        storage = tracked_storage(tensor)
        for target in self.targets:
            if tracked_storage(target.tensor) is not storage:
                continue
            if self.op.route == "statistics":
                record.values_unused = True
            elif version_or_none(target.tensor) == target.version:
                target.may_be_saved = True
                self._guard(record, target)

    def finish(self, call: Call, recorded: bool) -> None:
        """Log the write of a call that has been placed."""
        route = self.op.route or "data"
        for target in self.targets:
            after = version_or_none(target.tensor)
            write = LoggedWrite(
                call, target.version, after, recorded, torch.is_grad_enabled(), route
            )
            if target.may_be_saved and after != target.version:
                tracked_storage(target.tensor).log(target.tensor, write)
            for record in target.at_risk:
                self._judge(record, write)
            # An edit can be offered only for a call with one target.
            if len(self.targets) == 1 and any(record.writes for record in target.at_risk):
                arguments = ops.tensor_arguments(self.args, self.kwargs)
                running = RunningWrite(target.tensor, self.args, arguments)
                for log in self.monitor.checks.logs:
                    log.write_contexts.look(write, running)

    def _consider(self, record: SavedRecord, target: _Target) -> None:
        if self.op.role != "rebind":
            self._guard(record, target)
        elif record.tensor is target.tensor:  # `.data =` changes no other tensor on the storage
            new = self.args[1]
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
        moves_version = record.version is not None and self.op.route is None
        if moves_version and shares_counter(tensor, target.tensor):
            wants_copy = values.size_in_bytes(tensor) <= MAX_COURTESY_COPY
        else:
            wants_copy = not record.values_unused and values.may_overlap(tensor, target.tensor)
            if not wants_copy and self.op.route is None:
                return
        if self.monitor.checks.options.keep_going and not record.read_only_if_replayed:
            self.monitor.protect(record)
        elif wants_copy:
            record.keep_copy_or_digest()
        for detector in self.monitor.detectors:
            detector.before_write(record)
        target.at_risk.append(record)

    def _judge(self, record: SavedRecord, write: LoggedWrite) -> None:
        if record.is_stale():
            record.doom(write)
            self.monitor.tell_spoiled(record)
            return
        if self.op.role == "rebind" and record.tensor is not None:
            record.follow(record.tensor)  # to its new storage
        was_spoiled = bool(record.writes)
        if not record.values_unused and record.has_changed_again():
            record.blame(write)
            if not was_spoiled:
                self.monitor.tell_spoiled(record)
