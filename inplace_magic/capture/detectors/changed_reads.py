"""Finds `silent`: a checkpoint or a custom backward reads a tensor again, and it has changed."""

from __future__ import annotations

import weakref

from torch import Tensor

from inplace_magic.capture.calls.backwards import EngineRun
from inplace_magic.capture.calls.sites import Call, Instruction
from inplace_magic.capture.detectors.base import Detector, FinishedCall, Services
from inplace_magic.capture.detectors.changed_values import SilentIncident
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.reads import Reads, Replay, inside
from inplace_magic.capture.saved.records import SavedRecord, TrackedStorage, tracked_storage
from inplace_magic.capture.saved.values import Strides
from inplace_magic.capture.torch_api.nodes import next_node_number
from inplace_magic.capture.torch_api.ops import Op, tensor_arguments, tensors_in
from inplace_magic.capture.torch_api.tensors import is_dense

# These read only some elements of the argument at this position, or only its shape and type.
_PARTLY_READ = {
    **dict.fromkeys(("__getitem__", "index_select", "gather", "take", "masked_select"), 0),
    **dict.fromkeys(("embedding", "embedding_bag", "to", "type_as"), 1),
    **dict.fromkeys(("view_as", "reshape_as", "expand_as"), 1),
}
# Their gradients do not depend on their inputs' values, though those of later ops do.
_LINEAR = {"add", "sub", "add_", "sub_", "__rsub__", "cat", "stack", "sum", "mean", "neg", "clone"}

Changes = dict[SavedRecord, SilentIncident]


class ChangedReads(Detector):
    """Notes what a checkpoint's body reads. A change counts if a gradient depends on it."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        # For each storage that a recomputation has made, the changes that its values come from.
        self._tainted: weakref.WeakKeyDictionary[TrackedStorage, Changes]
        self._tainted = weakref.WeakKeyDictionary()
        # The changes that each op's gradient would depend on, if a backward came to that op.
        self._waiting: dict[Instruction, Changes] = {}

    def after_call(self, finished: FinishedCall) -> None:
        if inside.replay is not None:
            self._compare(finished, inside.replay)
        if finished.checkpoint is not None:
            self._note(finished, finished.checkpoint)

    def before_function(self, call: Call, arguments: list[Tensor]) -> None:
        if inside.replay is not None and inside.replay.reads.is_checkpoint:
            dense = list(filter(is_dense, arguments))
            self._wait_for(call, _changes_in(dense, inside.replay) | self._behind(arguments))

    def before_backward(self, run: EngineRun) -> None:
        """A reentrant checkpoint runs a backward of its own, on what it has recomputed."""
        self._report_those_in(run)

    def after_backward(self, ended: EngineRun) -> None:
        self._report_those_in(ended)

    def at_backward_end(self) -> None:
        self._tainted.clear()
        self._waiting.clear()

    def _note(self, finished: FinishedCall, reads: Reads) -> None:
        if finished.op.role != "unknown":
            for target in finished.targets:
                reads.claim(target)
        for tensor in _read_by(finished):
            if reads.is_new(tensor):
                record = SavedRecord()
                record.call = finished.call
                record.route = "checkpoint"
                reads.add(record, tensor)
                if self.services.checks.options.deep:
                    self.services.protect(record)
        given = set(map(tracked_storage, tensor_arguments(finished.args, finished.kwargs)))
        for result in tensors_in(finished.result):
            if tracked_storage(result) not in given:
                reads.claim(result)

    def _compare(self, finished: FinishedCall, replay: Replay) -> None:
        for target in finished.targets:
            replay.reads.claim(target)
        changes = _changes_in(_read_by(finished), replay)
        if not replay.reads.is_checkpoint:
            self._report(changes)
            return
        if not _takes_only_a_shape(finished.op):
            changes |= self._behind(tensor_arguments(finished.args, finished.kwargs))
        if not changes:
            return
        made = [*tensors_in(finished.result), *finished.targets]
        for storage in map(tracked_storage, made):
            self._tainted[storage] = self._tainted.get(storage, {}) | changes
        if next_node_number() != finished.call.first_node:
            if finished.op.name not in _LINEAR:
                self._wait_for(finished.call, changes)
        elif not made and not isinstance(finished.result, str):
            self._report(changes)  # as a Python number, it can go anywhere

    def _behind(self, arguments: list[Tensor]) -> Changes:
        changes: Changes = {}
        if self._tainted:
            for storage in map(tracked_storage, arguments):
                changes |= self._tainted.get(storage, {})
        return changes

    def _wait_for(self, call: Call, changes: Changes) -> None:
        if changes:
            self._waiting.setdefault(call.site.instruction, {}).update(changes)

    def _report_those_in(self, run: EngineRun) -> None:
        if not self._waiting:
            return
        changes: Changes = {}
        for call in filter(None, run.graph.values()):
            changes |= self._waiting.pop(call.site.instruction, {})
        self._report(changes)

    def _report(self, changes: Changes) -> None:
        for incident in changes.values():
            self.services.checks.report(incident)


def _changes_in(read: list[Tensor], replay: Replay) -> Changes:
    changes: Changes = {}
    for tensor in read:
        for record in replay.reads.records_on(tensor):
            if _sees_change(record, tensor):
                whole = tensor if record.tensor is None else record.tensor
                changes[record] = SilentIncident.of_record(record, whole)
    return changes


def _takes_only_a_shape(op: Op) -> bool:
    return op.name.endswith("_like") or op.name.startswith("new_")


def _read_by(finished: FinishedCall) -> list[Tensor]:
    """The arguments on whose every value the result depends."""
    op, args, kwargs = finished.op, finished.args, finished.kwargs
    if _takes_only_a_shape(op):
        return []
    unread = [*op.written(args, kwargs), *tensors_in(finished.result)]  # a view reads nothing
    skipped = set(map(tracked_storage, unread))
    partly_read = _PARTLY_READ.get(op.name)
    whole = tuple(each for position, each in enumerate(args) if position != partly_read)
    return [
        tensor
        for tensor in tensor_arguments(whole, kwargs)
        if is_dense(tensor) and tracked_storage(tensor) not in skipped
    ]


def _sees_change(record: SavedRecord, tensor: Tensor) -> bool:
    """Whether `tensor`, which is on the record's storage, shows values that have changed."""
    if record.original is None:
        return False
    if record.tensor is None:
        return record.layout == Strides.of(tensor) and record.differs_from(tensor)
    if not record.differs_from(record.tensor):
        return False
    if tensor is record.tensor:
        return True
    return values.differs_within(tensor, Strides.of(record.tensor), record.original)
