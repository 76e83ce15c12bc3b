"""Puts hooks on the graph so far, once a write may be about to spoil it.

Hooks cost more than everything else that we do, and most programs never write to a tensor while
a graph needs it. So ops run without hooks until the first such write, and with them for a while.
"""

from __future__ import annotations

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Call, tick
from inplace_magic.capture.evidence.variables import tensors_near
from inplace_magic.capture.intercept import custom_nodes, packing
from inplace_magic.capture.monitor import Monitor
from inplace_magic.capture.torch_api import nodes, slots
from inplace_magic.capture.torch_api.hook_stack import hooks_allowed
from inplace_magic.capture.torch_api.modes import in_transform
from inplace_magic.capture.torch_api.nodes import Node

# Backwards from one try without hooks to the next. A try that fails costs one more adopt.
RELAX_EVERY = 16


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
    if not (is_first or journal.outputs) or in_transform() or not hooks_allowed():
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
        custom_nodes.watch(monitor, node, call)
        return
    for record in packing.hook_slots(slots.intact_slots(node), call):
        if monitor.checks.options.copies_saved_tensors:
            monitor.protect(record)
        monitor.hooking = True
