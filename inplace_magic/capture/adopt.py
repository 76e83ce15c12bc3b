"""Puts hooks on the graph so far, once a write may be about to spoil it.

Hooks cost more than everything else that we do, and most programs never write to a tensor while
a graph needs it. So ops run without hooks until the first such write, and with them for a while.
"""

from __future__ import annotations

from inplace_magic.capture import functions, hooks, names, nodes, torch_private
from inplace_magic.capture.sites import Call
from inplace_magic.capture.state import Run
from inplace_magic.capture.torch_private import Node

# Backwards from one try without hooks to the next. A try that fails costs one more adoption.
RELAX_EVERY = 16


def relax(run: Run) -> None:
    """Go on without hooks, so that one early write does not slow the rest of a long run."""
    if not (run.backwards % RELAX_EVERY or run.options.copies_saved_tensors):
        run.hooking = False


def adopt_live_graphs(run: Run) -> None:
    if (not run.journal.outputs and run.examined is not None) or torch_private.in_transform():
        return
    if not torch_private.hooks_allowed():
        return
    tensors = run.journal.take_outputs()
    if run.examined is None:
        for session in run.sessions:
            tensors += names.tensors_near(session.namespace)
    floor = run.examined or 0
    run.examined = torch_private.next_node_number()

    def adopt(node: Node, call: Call | None) -> bool:
        if not torch_private.SLOTS_ARE_OPEN and call is None:
            return False  # it may have the user's hooks, which a look at its slots would run
        if torch_private.node_number(node) < floor or nodes.is_freed(node):
            return False
        if torch_private.is_custom_node(node):
            functions.watch_node(run, node, call)
        else:
            _hook_slots(run, node, call)
        return True

    nodes.walk(map(nodes.anchor, tensors), enter=adopt)
    # A hooked op leaves no output in the journal, which would lose its way to the older nodes.
    if run.hooking or run.journal.is_full:
        nodes.settle(run.journal)


def _hook_slots(run: Run, node: Node, call: Call | None) -> None:
    for saved in hooks.hook_slots(nodes.intact_slots(node), call):
        if run.options.copies_saved_tensors:
            hooks.protect(run, saved)
        run.hooking = True
