"""Our saved-tensor hooks, which give autograd a record to keep in place of each tensor.

Any hook turns off PyTorch's version check, so the unpack hook repeats it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import Detector, Use
from inplace_magic.capture.detectors.stale_version import StaleIncident
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.monitor import Monitor, current_monitor
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.saved import reads, values
from inplace_magic.capture.saved.reads import PackedRecord, Reads, inside
from inplace_magic.capture.saved.records import SavedRecord, tracked_storage, unfiled
from inplace_magic.capture.torch_api import slots
from inplace_magic.capture.torch_api.messages import mark_explained
from inplace_magic.capture.torch_api.modes import in_transform, never_compile, overrides_disabled
from inplace_magic.capture.torch_api.nodes import Node, node_number
from inplace_magic.capture.torch_api.slots import (
    Hooks,
    Peeked,
    Slot,
    hooks_allowed,
    peeking,
    top_hooks,
    version_error,
)
from inplace_magic.capture.torch_api.tensors import base_of, version

OnPack = Callable[[PackedRecord, Tensor], object]


def pack(call: Call, tensor: Tensor) -> PackedRecord:
    """The pack hook, where the user has none."""
    record = PackedRecord()
    record.call = call
    record.tensor = tensor
    with overrides_disabled():
        record.version = version(tensor)
        node = tensor.grad_fn
        # A result would be tied to its own node, in a cycle that gc cannot free. An input must
        # stay itself, or a later `.data =` would not reach backward.
        if node is not None and _is_result(call, tensor, node):
            record.tensor = tensor.detach()
            record.producer = node.name()
            record.output_number = tensor.output_nr
            record.is_result = True
    unfiled.add(record)
    return record


class Packer:
    """The hooks of one call on the full path. They chain to the user's own, if there are any."""

    __slots__ = ("_call", "_on_pack", "_packed", "user_hooks")

    def __init__(self, call: Call, user_hooks: Hooks | None, on_pack: OnPack | None = None) -> None:
        self.user_hooks = user_hooks
        self._call = call
        self._on_pack = on_pack
        self._packed: list[PackedRecord] = []

    def push(self) -> None:
        slots.push_hooks(self.pack, unpack)

    def pop(self) -> list[PackedRecord]:
        """Take the hooks off, and give what they have packed."""
        if top_hooks() == (self.pack, unpack):  # an interrupt can come before the push
            slots.pop_hooks()
        # Autograd keeps the hook with each tensor, so it must not keep the others alive.
        packed, self._packed = self._packed, []
        self._on_pack = self.user_hooks = None
        return packed

    def pack(self, tensor: Tensor) -> PackedRecord:
        if self.user_hooks is None:
            record = pack(self._call, tensor)
        else:
            record = PackedRecord()
            record.call = self._call
            record.user_unpack = self.user_hooks[1]
            _follow_under(self.user_hooks, record, self._call, tensor)
        self._packed.append(record)
        if self._on_pack is not None:
            self._on_pack(record, tensor)
        if self.user_hooks is not None:
            record.user_packed = self.user_hooks[0](tensor)
        return record


never_compile(pack)
never_compile(Packer.pack)


def can_hook() -> bool:
    """Whether an op that runs now can save tensors, and may be given hooks."""
    return torch.is_grad_enabled() and hooks_allowed() and not in_transform()


def user_hooks() -> Hooks | None:
    """The hooks that an op would run under without a check."""
    hooks = top_hooks()
    if hooks is None or not _are_ours(hooks):
        return hooks
    owner = getattr(hooks[0], "__self__", None)
    return owner.user_hooks if isinstance(owner, Packer) else None


def pop_own_hooks() -> None:
    """Take off any that an interrupt has left behind."""
    while _are_ours(top_hooks()):
        slots.pop_hooks()


def hook_slots(slots: list[Slot], call: Call | None) -> list[PackedRecord]:
    """Put hooks on tensors that were saved without them, and whose versions are still right."""
    # All are read first: a node's list of tensors cannot be read once one of them is hooked.
    records = [PackedRecord.of_slot(slot, call) for slot in slots]
    for slot, record in zip(slots, records, strict=True):
        slot.put_hooks(record, unpack)
        unfiled.add(record)
    return records


def hand_over(record: PackedRecord, hooks: Hooks) -> None:
    """Do for a slot that has our hooks what `register_hooks` does for one that has none."""
    tensor = record.tensor
    assert tensor is not None
    with torch.no_grad():
        with overrides_disabled():
            detached = tensor.detach()
        record.user_packed = hooks[0](detached)
    record.user_unpack = hooks[1]
    record.route = "hooks"
    record.tensor = record.version = None
    record.doomed = False  # any hook turns off PyTorch's version check
    guarded(record.follow)(tensor)


def _are_ours(hooks: Hooks | None) -> bool:
    return hooks is not None and hooks[1] is unpack


def _is_result(call: Call, tensor: Tensor, node: Node) -> bool:
    """Whether the call made this tensor, whose node is `node`."""
    if node_number(node) < call.first_node:
        return False
    # A view of an input gets a node from this call too, as `weight.t()` does in linear.
    base = base_of(tensor)
    if base is None or tensor.layout is not torch.strided or tensor.is_nested:
        return True
    return base.grad_fn is not None and node_number(base.grad_fn) >= call.first_node


@guarded
def _follow_under(hooks: Hooks, record: PackedRecord, call: Call, tensor: Tensor) -> None:
    """The user's hook decides what is kept, so the record must not hold the tensor."""
    record.route = "hooks"
    record.is_result = tensor.grad_fn is not None and _is_result(call, tensor, tensor.grad_fn)
    if slots.is_checkpoint(hooks):
        # The checkpoint drops this tensor. What counts is its twin in the recomputation.
        record.checkpoint = reads.of_checkpoint(hooks)
        record.save_number = next(record.checkpoint.save_numbers)
        return
    record.follow(tensor)
    if inside.recomputed is not None:
        record.route = "checkpoint"
        inside.recomputed.append(record)


def unpack(record: PackedRecord) -> Tensor:
    """Our unpack hook. Any hook turns off PyTorch's version check, so this one repeats it."""
    if peeking.on:
        raise Peeked(record)
    tensor = record.tensor
    if tensor is not None and not record.was_read:
        with overrides_disabled():
            if version(tensor) == record.version:
                return tensor
    if inside.substitutes is not None:
        return inside.substitutes[record]
    try:
        if tensor is None:
            tensor = _unpack_for_user(record)
        else:
            with overrides_disabled():
                tensor = _unpack_at_risk(record, tensor)
    except BaseException as error:
        hide_own_frames(error)
        raise
    reads.keep(record, tensor)
    return tensor


never_compile(unpack)


@guarded
def show_to_detectors(monitor: Monitor, use: Use) -> bool:
    """Says whether one of them has found the tensor spoiled."""
    if any(detector.on_use(use) for detector in monitor.listeners[Detector.on_use]):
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
    mark_explained(error)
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
    if monitor is None or not record.was_read or not _is_on_own_storage(record, tensor):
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
        inside.replay, inside.recomputed = checkpoint, recomputed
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
