"""Puts hooks on the graph so far, once a write may spoil it, and watches custom Functions' nodes.

Hooks cost more than everything else that we do, and most programs never write to a tensor while
a graph needs it. So ops run without hooks until the first such write, and with them for a while.

A custom Function's saved tensors stay unhooked, so that `ctx.saved_tensors[0] is param` holds.
They are checked as its node is about to run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Call, tick
from inplace_magic.capture.detectors.base import Use
from inplace_magic.capture.evidence.names import tensors_near
from inplace_magic.capture.intercept import packing
from inplace_magic.capture.monitor import Monitor, current_monitor
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.saved.reads import Reads, inside
from inplace_magic.capture.saved.records import SavedRecord
from inplace_magic.capture.torch_api import nodes, slots
from inplace_magic.capture.torch_api.modes import in_transform, is_compiling, never_compile
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import tensors_in
from inplace_magic.capture.torch_api.tensors import is_dense

# Backwards from one try without hooks to the next. A try that fails costs one more adopt.
RELAX_EVERY = 16

_READS = "inplace_magic_reads"  # in the metadata of each custom node that is watched


def relax(monitor: Monitor) -> None:
    """Go on without hooks, so that one early write does not slow the rest of a long run."""
    is_due = monitor.backwards.count % RELAX_EVERY == 0
    if is_due and monitor.parent is None and not monitor.checks.options.copies_saved_tensors:
        monitor.hooking = False


def adopt_live_graphs(monitor: Monitor) -> None:
    if monitor.parent is not None:
        return  # its own nodes have hooks, and another thread may be running the rest
    journal = monitor.calls.journal
    is_first = monitor.adopted_below is None
    running = [root for run in monitor.backwards.runs for root in run.roots]
    if not (is_first or journal.outputs) or in_transform() or not slots.hooks_allowed():
        return
    outputs = journal.take_outputs()
    if is_first:
        for log in monitor.checks.logs:
            outputs += tensors_near(log.namespace)
    floor, since = monitor.adopted_below or 0, monitor.adopted_at
    monitor.adopted_below, monitor.adopted_at = nodes.next_node_number(), tick()

    def enter(node: Node, call: Call | None) -> bool:
        if call is None and not slots.SLOTS_ARE_OPEN:
            return False  # it may have the user's hooks, which a look at its slots would run
        if not graph.is_since(node, call, floor, since):
            return False
        if slots.is_freed(node):
            return bool(running)  # a backward that is under way has yet to reach what is behind it
        _adopt(monitor, node, call)
        return True

    monitor.calls.walk([*map(nodes.anchor, outputs), *running], enter=enter)
    # A hooked op leaves no output in the journal, which would lose its way to the older nodes.
    if monitor.hooking or journal.is_full:
        monitor.calls.settle()


def _adopt(monitor: Monitor, node: Node, call: Call | None) -> None:
    if nodes.is_custom_node(node):
        watch(monitor, node, call)
        return
    for record in packing.hook_slots(slots.intact_slots(node), call):
        if monitor.checks.options.copies_saved_tensors:
            monitor.protect(record)
        monitor.hooking = True


def watch(monitor: Monitor, node: Node, call: Call | None, reads: Reads | None = None) -> None:
    """`reads` is given for a checkpoint, whose body has run already."""
    if _READS in node.metadata:
        return
    node.metadata[_READS] = None
    is_compiled = nodes.is_compiled_function(nodes.custom_function_of(node))
    records = []
    if slots.SLOTS_ARE_OPEN or packing.user_hooks() is None:
        records = _follow_slots(monitor, node, call, is_compiled)
    if reads is None and not is_compiled:
        reads = _follow_attributes(monitor, node, call)
    if records or reads:
        node.metadata[_READS] = reads
        node.register_prehook(functools.partial(_before_node, records, reads))


def _follow_slots(
    monitor: Monitor, node: Node, call: Call | None, is_compiled: bool
) -> list[SavedRecord]:
    intact = slots.intact_slots(node)
    options = monitor.checks.options
    if options.keep_going and slots.hooks_allowed():  # only a hook can give backward the copy
        for packed in packing.hook_slots(intact, call):
            monitor.protect(packed)
        return []
    records = []
    for slot in intact:
        record = SavedRecord.of_slot(slot, call)
        # A compiled graph saves BatchNorm's running statistics too, and does not mark them.
        record.values_unused = is_compiled and _may_be_statistics(slot.content)
        record.follow(slot.content)
        if options.deep and not is_compiled:
            monitor.protect(record)
        records.append(record)
    return records


def _may_be_statistics(tensor: Tensor) -> bool:
    return tensor.dim() <= 1 and not tensor.requires_grad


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


@guarded
def _before_node(records: list[SavedRecord], reads: Reads | None, _gradients: object) -> None:
    monitor, is_last_run = current_monitor(), not nodes.backward_keeps_graph()
    for record in records:
        # For a stale one, PyTorch raises if backward does read it.
        if monitor is not None and record.tensor is not None and not record.is_stale():
            use = Use(record, record.tensor, packed=None, gets_true_values=False)
            packing.show_to_detectors(monitor, use)
        if is_last_run:
            record.release()
    if reads is not None and is_last_run and monitor is None:
        reads.release()


def replaying(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Stands in for what calls a custom backward.

    A hook cannot tell when that ends: `ctx.input_grad_buffers` refuses a node that has a post-hook.
    """

    @functools.wraps(apply)
    def apply_node(node: Node, /, *gradients: Any) -> Any:
        is_watched = not is_compiling() and _is_run_in_a_check(node)
        reads = node.metadata.get(_READS) if is_watched else None
        outer = inside.replay
        try:
            if reads is not None:
                inside.replay = reads
            returned = apply(node, *gradients)
            if is_watched:
                _after_custom_node(node, returned, gradients)
            return returned
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            inside.replay = outer
            if reads is not None and not nodes.backward_keeps_graph():
                reads.release()

    never_compile(apply_node, callees=False)
    return apply_node


_after_custom_node = guarded(nodes.after_custom_node)


@guarded
def _is_run_in_a_check(node: Node) -> bool:
    return current_monitor() is not None and nodes.running_node() is node
