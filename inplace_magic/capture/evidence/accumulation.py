"""Which backwards have added to a `.grad` that an op saved. They do that in C++, unseen."""

from __future__ import annotations

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.backwards import Backward
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.torch_api import nodes, tensors


def backwards_adding_to(
    saved: Tensor, saver: int, count: int, running: Backward | None, evidence: Evidence
) -> list[Call]:
    """`saver` is the number of the node that saved it, and `count` that of the unseen writes.

    Nothing unless it is a `.grad`, and the backwards since then account for that count.
    """
    named = (tensor for _, tensor in evidence.names.tensors)
    leaves = [*graph.leaves_behind(evidence.roots), *named]
    owner = next((leaf for leaf in leaves if _is_gradient_of(leaf, saved)), None)
    if owner is None:
        return []
    found = []
    if running is not None and running.accumulates and _was_reached(owner, saver, evidence):
        found.append(running.call)
    earlier = [each.call for each in evidence.backwards.since(saver) if each.accumulates]
    if len(found) == count:
        return found
    is_one_line = len({call.site.instruction for call in earlier}) == 1
    is_enough = len(earlier) + len(found) >= count
    if is_enough and (is_one_line or len(earlier) + len(found) == count):
        return earlier + found
    return []


def _is_gradient_of(leaf: Tensor, saved: Tensor) -> bool:
    if not (leaf.requires_grad and tensors.base_of(leaf) is None and leaf.is_leaf):
        return False
    return leaf.grad is not None and tensors.shares_counter(leaf.grad, saved)


def _was_reached(leaf: Tensor, saver: int, evidence: Evidence) -> bool:
    """Whether the backward added to this leaf before it came to the saver. It goes newest first."""
    senders = []
    for node in graph.inner_nodes(evidence.calls.walk(evidence.roots)):
        if any(nodes.is_leaf_node(x) and x.variable is leaf for x in nodes.children(node)):
            senders.append(nodes.node_number(node))
    return bool(senders) and min(senders) > saver
