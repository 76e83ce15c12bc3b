"""Finds `silent`: a checkpoint or a custom backward reads a tensor again, and it has changed."""

from __future__ import annotations

import weakref

from torch import Tensor

from inplace_magic.capture.detectors.base import Detector, FinishedCall, Services
from inplace_magic.capture.detectors.changed_values import SilentIncident
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.reads import Reads
from inplace_magic.capture.saved.records import SavedRecord, tracked_storage
from inplace_magic.capture.saved.replays import Replay, inside
from inplace_magic.capture.saved.values import Layout
from inplace_magic.capture.torch_api.ops import tensor_arguments, tensors_in
from inplace_magic.capture.torch_api.tensors import is_dense

# These read only some elements of the argument at this position, or only its shape and type.
_PARTLY_READ = {
    **dict.fromkeys(("__getitem__", "index_select", "gather", "take", "masked_select"), 0),
    **dict.fromkeys(("embedding", "embedding_bag", "to", "type_as"), 1),
    **dict.fromkeys(("view_as", "reshape_as", "expand_as"), 1),
}
# Their gradients do not depend on their inputs' values, though those of later ops do.
_LINEAR = {"add", "sub", "add_", "sub_", "__rsub__", "cat", "stack", "sum", "mean", "neg", "clone"}


class ChangedReads(Detector):
    """Notes what a checkpoint's body reads. A change counts only if the replay reads it again."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        # Changes that have so far been read only by linear ops.
        self._pending: weakref.WeakKeyDictionary[Replay, list[SilentIncident]]
        self._pending = weakref.WeakKeyDictionary()

    def after_call(self, finished: FinishedCall) -> None:
        if inside.replay is not None:
            self._compare(finished, inside.replay)
        if finished.checkpoint is not None:
            self._note(finished, finished.checkpoint)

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
        read = _read_by(finished)
        if not read:
            return
        pending = self._pending.setdefault(replay, [])
        for tensor in read:
            for record in replay.reads.records_on(tensor):
                if _sees_change(record, tensor):
                    whole = tensor if record.tensor is None else record.tensor
                    pending.append(SilentIncident.of_record(record, whole))
        if replay.reads.is_checkpoint and finished.op.name in _LINEAR:
            return
        for incident in self._pending.pop(replay):
            self.services.checks.report(incident)


def _read_by(finished: FinishedCall) -> list[Tensor]:
    """The arguments on whose every value the result depends."""
    op, args, kwargs = finished.op, finished.args, finished.kwargs
    if op.name.endswith("_like") or op.name.startswith("new_"):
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
        return record.layout == Layout.of(tensor) and record.differs_from(tensor)
    if not record.differs_from(record.tensor):
        return False
    if tensor is record.tensor:
        return True
    return values.differs_within(tensor, Layout.of(record.tensor), record.original)
