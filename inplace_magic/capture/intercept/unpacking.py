"""Our unpack hook. Any hook turns off PyTorch's version check, so this one repeats it.

It stays on a graph after the check has ended, and then raises as plain PyTorch would.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from inplace_magic.capture.detectors.base import Use
from inplace_magic.capture.detectors.stale_version import StaleIncident
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.intercept import errors
from inplace_magic.capture.monitor import Monitor, current_monitor
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.saved import unpacked, values
from inplace_magic.capture.saved.packed import PackedRecord
from inplace_magic.capture.saved.reads import Reads
from inplace_magic.capture.saved.records import SavedRecord, tracked_storage
from inplace_magic.capture.saved.replays import Replay, inside
from inplace_magic.capture.torch_api.modes import never_compile, overrides_disabled
from inplace_magic.capture.torch_api.slots import Peeked, peeking
from inplace_magic.capture.torch_api.tensors import version
from inplace_magic.capture.torch_api.version_error import version_error


def unpack(record: PackedRecord) -> Tensor:
    if peeking.on:
        raise Peeked(record)
    tensor = record.tensor
    if tensor is not None and record.original is None:
        with overrides_disabled():
            if version(tensor) == record.version:
                return tensor
    if unpacked.substitutes.tensors is not None:
        return unpacked.substitutes.tensors[record]
    try:
        if tensor is None:
            tensor = _unpack_for_user(record)
        else:
            with overrides_disabled():
                tensor = _unpack_at_risk(record, tensor)
    except BaseException as error:
        hide_own_frames(error)
        raise
    unpacked.keep(record, tensor)
    return tensor


never_compile(unpack)


@guarded
def show_to_detectors(monitor: Monitor, use: Use) -> bool:
    """Says whether one of them has found the tensor spoiled."""
    if any(detector.on_use(use) for detector in monitor.detectors):
        use.record.reported = True
        return True
    return False


def _unpack_at_risk(record: PackedRecord, tensor: Tensor) -> Tensor:
    monitor = current_monitor()
    if monitor is not None:
        true_values = _true_values_if_spoiled(monitor, record, tensor, record)
        if true_values is not None:
            return true_values
    if not record.is_stale():
        return tensor
    assert record.version is not None
    producer = record.producer if tensor.grad_fn is None else tensor.grad_fn.name()
    error = version_error(tensor, record.version, producer, record.output_number)
    errors.mark_explained(error)
    if monitor is None:
        _note_lines(error, record)
    raise error


def _true_values_if_spoiled(
    monitor: Monitor, record: SavedRecord, tensor: Tensor, packed: PackedRecord
) -> Tensor | None:
    """Report a spoiled tensor, and give what --keep-going hands to backward in its place."""
    can_go_on = monitor.checks.goes_on and (record.protected or record.values_unused)
    if not (show_to_detectors(monitor, Use(record, tensor, packed, can_go_on)) and can_go_on):
        return None
    if record.protected and record.original is not None:
        return values.copy_of(record.original)  # a custom backward may write to what it gets
    return tensor


@guarded
def _note_lines(error: RuntimeError, record: PackedRecord) -> None:
    """No check is running, so the error itself must say what we know."""
    calls = [("overwritten at", call) for call in StaleIncident.of_record(record).culprits]
    if record.call is not None:
        calls.insert(0, ("saved at", record.call))
    for words, call in calls:
        place = lines.locate(call).place
        if place is not None:
            error.add_note(f"inplace-magic: {words} {place}: {place.code}")


def _unpack_for_user(packed: PackedRecord) -> Tensor:
    assert packed.user_unpack is not None
    record: SavedRecord = packed
    if packed.checkpoint is None:
        tensor = packed.user_unpack(packed.user_packed)
    else:
        user_unpack = functools.partial(packed.user_unpack, packed.user_packed)
        tensor = _recompute(packed.checkpoint, user_unpack)
        record = packed.checkpoint.spoiled_saves.pop(packed.save_number, packed)
        record.call = packed.call  # the line of the forward, and not that of the recomputation
    monitor = current_monitor()
    # A hook that made its own copy returns other memory, and is safe from the write.
    if monitor is None or record.original is None or not _is_on_own_storage(record, tensor):
        return tensor
    true_values = _true_values_if_spoiled(monitor, record, tensor, packed)
    return tensor if true_values is None else true_values


@guarded
def _is_on_own_storage(record: SavedRecord, tensor: Tensor) -> bool:
    return tracked_storage(tensor) is record.storage


def _recompute(checkpoint: Reads, user_unpack: Callable[[], Tensor]) -> Tensor:
    """A checkpoint's first unpack runs its body again, and the later ones get what that saved."""
    outer = inside.replay, inside.recomputed
    recomputed: list[PackedRecord] = []
    try:
        inside.replay, inside.recomputed = Replay(checkpoint), recomputed
        tensor = user_unpack()
    except RuntimeError:
        monitor = current_monitor()
        if monitor is not None and not recomputed:
            # The checkpoint's own inputs are saved where no slot shows them.
            monitor.backwards.retry = user_unpack
        raise
    finally:
        inside.replay, inside.recomputed = outer
    for save_number, twin in enumerate(recomputed):
        if twin.writes:
            twin.user_packed = None
            checkpoint.spoiled_saves[save_number] = twin
    return tensor
