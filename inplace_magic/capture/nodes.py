"""Walking autograd's graph, and telling which call made each node."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture import torch_private
from inplace_magic.capture.error_texts import FREED
from inplace_magic.capture.journal import Journal
from inplace_magic.capture.ops import tensors_in
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.sites import Call
from inplace_magic.capture.state import current_run
from inplace_magic.capture.torch_private import Node, Slot

CALL = "inplace_magic"  # the key in a node's metadata
BRAKE_EVERY = 61  # a prime, so that no loop's length keeps the brakes on one op
MAX_NODES = 250_000


def tag(result: Any, call: Call) -> list[Tensor]:
    """Mark the nodes that this call made, and return the tensors that hold them."""
    tagged = []
    for tensor in tensors_in(result):
        if _tag_node(tensor.grad_fn, call):
            tagged.append(tensor)
        # A write to a view puts its node on the base, and drops the view's own from the graph.
        if (base := torch_private.base_of(tensor)) is not None:
            _tag_node(base.grad_fn, call)
    return tagged


def _tag_node(node: Node | None, call: Call) -> bool:
    made_here = node is not None and call.first_node <= torch_private.node_number(node)
    if node is not None and made_here:
        node.metadata[CALL] = call
        if not call.time % BRAKE_EVERY:
            add_brake(node)
    return made_here


def add_brake(node: Node) -> None:
    """Keep the freeing of a long graph from overflowing the C stack.

    In torch 2.13, nodes that Python has looked at free each other by recursion. This makes a dict
    the last owner of the node's children, and Python puts off the freeing of deeply nested dicts.
    """
    node.metadata["inplace_magic_brake"] = node.next_functions


def call_of(node: Node) -> Call | None:
    call: Call | None = node.metadata.get(CALL)
    if call is None and (run := current_run()) and (call := run.journal.call_of(node)):
        node.metadata[CALL] = call
    return call


def types_made(result: Tensor, call: Call, count: int) -> tuple[type | None, ...]:
    """The class of each of the call's nodes, in the order of their numbers."""
    made = range(call.first_node, call.first_node + count)
    graph = walk([result.grad_fn], enter=lambda node, _: torch_private.node_number(node) in made)
    types = {torch_private.node_number(node): type(node) for node in graph}
    return tuple(map(types.get, made))


@guarded
def settle(journal: Journal) -> None:
    """Tag those of the journal's nodes that are still alive, and empty it."""
    if journal.entries:
        oldest, outputs = journal.entries[0], journal.every_output()
        # A view that was never written to can be asked for its own node.
        tips = (t.grad_fn if not torch_private.version(t) else anchor(t) for t in outputs)
        recent = [node for node in tips if node and torch_private.node_number(node) >= oldest]
        walk(recent, enter=lambda node, _: torch_private.node_number(node) >= oldest)
    journal.clear()


def anchor(tensor: Tensor) -> Node | None:
    """A node that leads to all that `tensor` keeps for backward.

    A view answers through its base. Asking a stale view for its own node would rebuild that node
    ahead of time, which changes the order in which gradients are summed.
    """
    base = torch_private.base_of(tensor)
    return (tensor if base is None else base).grad_fn


def is_or_views_leaf(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and anchor(tensor) is None


def leaf_node(tensor: Tensor) -> Node:
    """The node that accumulates the gradient of this leaf, or of the leaf that it views."""
    base = torch_private.base_of(tensor)
    leaf = base if base is not None and base.requires_grad else tensor
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(leaf).node


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def walk(
    roots: Iterable[Node | None],
    limit: int = MAX_NODES,
    enter: Callable[[Node, Call | None], bool] | None = None,
) -> dict[Node, Call | None]:
    """The nodes behind `roots`, nearest first, each with the call that made it, if that is known.

    Only a call's outputs are tagged. Its other nodes are those numbered within its span.
    """
    found = {root: call_of(root) for root in roots if root is not None}
    queue = deque(found)
    visits = 0
    while queue and len(found) < limit:
        node = queue.popleft()
        visits += 1
        if not visits % BRAKE_EVERY:
            add_brake(node)
        call = found[node]
        if enter is not None and not enter(node, call):
            continue
        for child, _ in node.next_functions:
            if child is None or child in found:
                continue
            if torch_private.is_leaf_node(child):
                found[child] = None
                continue
            inner = call is not None and call.first_node <= torch_private.node_number(child)
            found[child] = call_of(child) or (call if inner else None)
            queue.append(child)
    return found


def inner_nodes(graph: Iterable[Node]) -> Iterator[Node]:
    return (node for node in graph if not torch_private.is_leaf_node(node))


def intact_slots(node: Node) -> list[Slot]:
    """Those that hold a tensor which has no hooks, and which PyTorch would still accept."""
    return [
        slot
        for slot in torch_private.slots_of(node) or ()
        if not slot.hooked and isinstance(tensor := slot.content, Tensor)
        if not (
            slot.failure() or torch_private.is_number(tensor) or torch_private.is_wrapped(tensor)
        )
    ]


def is_freed(node: Node) -> bool:
    slots = torch_private.slots_of(node)
    if slots is None:
        return True
    if any(slot.content is not None for slot in slots):
        return False
    return any(FREED in (slot.failure() or "") for slot in slots)


def leading_to(graph: Iterable[Node], targets: set[Node]) -> set[Node]:
    """The nodes from which some target can be reached, the targets included."""
    parents: dict[Node, list[Node]] = {}
    for node in graph:
        for child in children(node):
            parents.setdefault(child, []).append(node)
    found, stack = set(targets), list(targets)
    while stack:
        for parent in parents.get(stack.pop(), ()):
            if parent not in found:
                found.add(parent)
                stack.append(parent)
    return found
