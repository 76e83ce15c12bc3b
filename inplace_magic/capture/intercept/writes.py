"""One call that writes: what it is about to spoil, and afterwards what it did."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.write_contexts import RunningWrite
from inplace_magic.capture.intercept import adopt
from inplace_magic.capture.monitor import Monitor
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import records, values
from inplace_magic.capture.saved.records import SavedRecord, tracked_storage
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op, tensor_arguments
from inplace_magic.capture.torch_api.tensors import shares_counter, unbatched, version_or_none

# A tensor that PyTorch will refuse anyway is copied only to tell whether its values survived.
MAX_COURTESY_COPY = 1 << 20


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
        self._monitor.note_write(self._op, self._written, self._args, self._kwargs)
        if not self.matters:
            return
        adopt.adopt_live_graphs(self._monitor)
        index = self._args[1] if self._op.name == "__setitem__" else ...
        for target in self._targets:
            if target.may_be_saved:
                for record in records.records_in_reach(target.tensor, index):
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
            record.keep_copy()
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
