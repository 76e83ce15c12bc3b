"""Our pack hook, which gives autograd a record to keep in place of each saved tensor."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.intercept.unpacking import unpack
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import reads
from inplace_magic.capture.saved.packed import PackedRecord
from inplace_magic.capture.saved.records import unfiled
from inplace_magic.capture.saved.replays import inside
from inplace_magic.capture.torch_api import hook_stack
from inplace_magic.capture.torch_api.hook_stack import Hooks, hooks_allowed, top_hooks
from inplace_magic.capture.torch_api.modes import in_transform, never_compile, overrides_disabled
from inplace_magic.capture.torch_api.nodes import Node, node_number
from inplace_magic.capture.torch_api.slots import Slot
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
        hook_stack.push_hooks(self.pack, unpack)

    def pop(self) -> list[PackedRecord]:
        """Take the hooks off, and give what they have packed."""
        if _packer_of(top_hooks()) is self:  # an interrupt can come before the push
            hook_stack.pop_hooks()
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
    if not _are_ours(hooks):
        return hooks
    packer = _packer_of(hooks)
    return packer.user_hooks if packer else None


def pop_own_hooks() -> None:
    """Take off any that an interrupt has left behind."""
    while _are_ours(top_hooks()):
        hook_stack.pop_hooks()


def hook_slots(slots: list[Slot], call: Call | None) -> list[PackedRecord]:
    """Put hooks on tensors that were saved without them, and whose versions are still right."""
    # All are read first: a node's list of tensors cannot be read once one of them is hooked.
    records = [_record_of(slot, call) for slot in slots]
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


def _packer_of(hooks: Hooks | None) -> Packer | None:
    if hooks is None:
        return None
    owner = getattr(hooks[0], "__self__", None)
    return owner if isinstance(owner, Packer) else None


def _record_of(slot: Slot, call: Call | None) -> PackedRecord:
    record = PackedRecord()
    record.stand_for(slot, call)
    record.output_number = slot.result_number() or 0
    if record.is_result:
        record.producer = record.node
    return record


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
    if hook_stack.is_checkpoint(hooks):
        # The checkpoint drops this tensor. What counts is its twin in the recomputation.
        record.checkpoint = reads.of_checkpoint(hooks)
        record.save_number = record.checkpoint.number_next_save()
        return
    record.follow(tensor)
    if inside.recomputed is not None:
        record.route = "checkpoint"
        inside.recomputed.append(record)
