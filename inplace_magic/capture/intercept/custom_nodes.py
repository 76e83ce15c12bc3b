"""Watches what the node of a custom Function keeps, from the side.

Its saved tensors stay unhooked, so that `ctx.saved_tensors[0] is param` holds. They are checked
as the node is about to run.
"""

from __future__ import annotations

from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import Use
from inplace_magic.capture.intercept import packing, unpacking
from inplace_magic.capture.monitor import Monitor, current_monitor
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved.reads import Reads
from inplace_magic.capture.saved.records import SavedRecord
from inplace_magic.capture.saved.replays import Replay, inside
from inplace_magic.capture.torch_api import nodes, slots
from inplace_magic.capture.torch_api.hook_stack import hooks_allowed
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import tensors_in
from inplace_magic.capture.torch_api.tensors import is_dense

_WATCHED = "inplace_magic_watched"  # the key in a node's metadata


def watch(monitor: Monitor, node: Node, call: Call | None, reads: Reads | None = None) -> None:
    """`reads` is given for a checkpoint, whose body has run already."""
    if node.metadata.get(_WATCHED):
        return
    node.metadata[_WATCHED] = True
    is_compiled = nodes.is_compiled_function(nodes.custom_function_of(node))
    records = []
    if slots.SLOTS_ARE_OPEN or packing.user_hooks() is None:
        records = _follow_slots(monitor, node, call, is_compiled)
    if reads is None and not is_compiled:
        reads = _follow_attributes(monitor, node, call)
    if records or reads:
        hooks = _NodeHooks(records, reads)
        node.register_prehook(hooks.before)
        node.register_hook(hooks.after)


def _follow_slots(
    monitor: Monitor, node: Node, call: Call | None, is_compiled: bool
) -> list[SavedRecord]:
    intact = slots.intact_slots(node)
    options = monitor.checks.options
    if options.keep_going and hooks_allowed():  # only a hook can give backward the copy
        for packed in packing.hook_slots(intact, call):
            monitor.protect(packed)
        return []
    records = []
    for slot in intact:
        record = SavedRecord()
        record.stand_for(slot, call)
        record.values_unused = is_compiled  # its slots include BatchNorm's statistics, unmarked
        record.follow(slot.content)
        if options.deep and not is_compiled:
            monitor.protect(record)
        records.append(record)
    return records


def _follow_attributes(monitor: Monitor, node: Node, call: Call | None) -> Reads | None:
    kept = _tensors_on_context(node)
    if not kept:
        return None
    reads = Reads(is_checkpoint=False)
    for name, tensor in kept:
        record = SavedRecord()
        record.call = call
        record.route = "attribute"
        record.slot = name
        record.node = node.name()
        record.node_number = nodes.node_number(node)
        # A result on `ctx` is already in a cycle with its node, which gc can break only if we
        # stay out of it.
        record.is_result = tensor.grad_fn is node
        record.tensor = tensor.detach() if record.is_result else tensor
        reads.add(record, tensor)
        if monitor.checks.options.deep:
            monitor.protect(record)
    return reads


def _tensors_on_context(node: Node) -> list[tuple[str, Tensor]]:
    """The node is the `ctx` that forward was given."""
    found = []
    for name, value in vars(node).items():
        if type(value) is dict:
            value = list(value.values())
        found += [(name, tensor) for tensor in tensors_in(value) if is_dense(tensor)]
    return found


class _NodeHooks:
    """What runs just before and just after one node's custom backward."""

    def __init__(self, records: list[SavedRecord], reads: Reads | None) -> None:
        self._records = records
        self._reads = reads
        self._outer: Replay | None = None

    @guarded
    def before(self, _gradients: object) -> None:
        monitor = current_monitor()
        if monitor is None:
            return
        for record in self._records:
            # For a stale one, PyTorch raises if backward does read it.
            if record.tensor is not None and not record.is_stale():
                use = Use(record, record.tensor, packed=None, gets_true_values=False)
                unpacking.show_to_detectors(monitor, use)
        if self._reads is not None:
            self._outer = inside.replay
            inside.replay = Replay(self._reads)

    @guarded
    def after(self, *_gradients: object) -> None:
        if inside.replay is not None and inside.replay.reads is self._reads:
            inside.replay = self._outer
            self._outer = None
        if not nodes.backward_keeps_graph():
            for record in self._records:
                record.release()
            if self._reads is not None:
                self._reads.release()
