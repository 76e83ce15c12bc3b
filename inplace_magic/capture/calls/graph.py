"""Walking autograd's graph, and tagging its nodes with the calls that made them."""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.torch_api.nodes import (
    Node,
    add_brake,
    children,
    is_leaf_node,
    next_node_number,
    node_number,
)
from inplace_magic.capture.torch_api.ops import tensors_in
from inplace_magic.capture.torch_api.tensors import base_of, layers_of
from inplace_magic.search import reachable

NodeCalls = dict[Node, Call | None]  # each node with the call that made it, if that is known

MAX_NODES = 250_000
_CALL = "inplace_magic"  # the key in a node's metadata
BRAKE_EVERY = 61  # a prime, so that no loop's length keeps the brakes on one op

# By then, the nodes that are still alive get their tags. Until a backward, most of them are.
MAX_CALLS = 8192
MAX_CALLS_IN_ONE_FORWARD = 131_072
_FIELDS = 4  # entries for each call
TIDY_EVERY = 256 * _FIELDS
_SLACK = 200  # too few dead references to wake the garbage collector


def tag(result: Any, call: Call) -> list[Tensor]:
    """Mark the nodes of the tensors that this call made, and return those tensors."""
    tagged = []
    # Under `vmap`, the node belongs to the tensor inside the wrapper.
    for tensor in itertools.chain.from_iterable(map(layers_of, tensors_in(result))):
        if _tag_node(tensor.grad_fn, call):
            tagged.append(tensor)
        # A write to a view puts its node on the base, and drops the view's own from the graph.
        base = base_of(tensor)
        if base is not None:
            _tag_node(base.grad_fn, call)
    call.end_node = next_node_number()
    return tagged


def tag_all_but(older: NodeCalls, result: Any, call: Call) -> list[Tensor]:
    """`tag`, for a call whose nodes were made on another thread, and so have other numbers."""
    made = [x for x in tensors_in(result) if x.grad_fn is not None and x.grad_fn not in older]
    behind = walk([each.grad_fn for each in made], None, enter=lambda node, _: node not in older)
    for node in inner_nodes(behind):
        if node not in older:
            node.metadata.setdefault(_CALL, call)
    return made


def _tag_node(node: Node | None, call: Call) -> bool:
    if node is None or not call.first_node <= node_number(node) < next_node_number():
        return False
    node.metadata[_CALL] = call
    if call.time % BRAKE_EVERY == 0:
        add_brake(node)
    return True


def call_of(node: Node, journal: Journal | None) -> Call | None:
    """The call on the node's tag. A node that is found in the journal gets its tag now."""
    call: Call | None = node.metadata.get(_CALL)
    if call is None and journal is not None:
        call = journal.call_of(node)
        if call is not None:
            node.metadata[_CALL] = call
    return call


def walk(
    roots: Iterable[Node | None],
    journal: Journal | None,
    *,
    limit: int = MAX_NODES,
    enter: Callable[[Node, Call | None], bool] | None = None,
) -> NodeCalls:
    """The nodes behind `roots`, nearest first. It goes no further where `enter` says False.

    Only a call's outputs are tagged. Its other nodes are known by their numbers.
    """
    found = {root: call_of(root, journal) for root in roots if root is not None}
    queue = deque(found)
    visits = 0
    while queue and len(found) < limit:
        node = queue.popleft()
        visits += 1
        if visits % BRAKE_EVERY == 0:
            add_brake(node)
        call = found[node]
        if enter is not None and not enter(node, call):
            continue
        for child, _ in node.next_functions:
            if child is None or child in found:
                continue
            if is_leaf_node(child):
                found[child] = None
                continue
            if call is not None and call.covers(node_number(child)):
                found[child] = child.metadata.get(_CALL, call)
            else:
                found[child] = call_of(child, journal)
            queue.append(child)
    return found


def leaves_behind(roots: Iterable[Node | None]) -> list[Tensor]:
    """The leaves that a backward from these nodes can reach. Quicker than `walk`."""
    waiting = [root for root in roots if root is not None]
    seen = {None, *waiting}
    leaves = []
    for node in waiting:
        edges = node.next_functions
        if not edges and is_leaf_node(node):
            leaves.append(node.variable)
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                waiting.append(child)
    for node in waiting[::BRAKE_EVERY]:
        add_brake(node)
    return leaves


def is_since(node: Node, call: Call | None, number: int, time: int) -> bool:
    """Whether it was made since then. Its call's time tells that for another thread's node too."""
    return node_number(node) >= number or (call is not None and call.time >= time)


def inner_nodes(graph: Iterable[Node]) -> Iterator[Node]:
    return (node for node in graph if not is_leaf_node(node))


def newest_first(graph: Iterable[Node]) -> list[Node]:
    """The inner nodes, in the order in which the engine takes them."""
    return sorted(inner_nodes(graph), key=node_number, reverse=True)


def leading_to(graph: Iterable[Node], targets: set[Node]) -> set[Node]:
    """The nodes from which some target can be reached, the targets included."""
    parents: dict[Node, list[Node]] = {}
    for node in graph:
        for child in children(node):
            parents.setdefault(child, []).append(node)
    return set(reachable(targets, lambda node: parents.get(node, ())))


class Journal:
    """The calls since it was last cleared, and weak references to their results.

    To tag a node costs a tenth of a tiny op, and most graphs die before anybody asks about them. So
    a call of a familiar site is only written down, and its nodes are found later by their numbers.
    """

    def __init__(self) -> None:
        self.outputs: list[weakref.ref[Tensor]] = []  # of the calls since `take_outputs`
        self._prune_at = _SLACK
        self.clear()

    def clear(self) -> None:
        """Forget the calls. The results that have not been taken stay."""
        # For each call its first node, site, loop counts and time. Flat, so as to make no object.
        self.entries: list[Any] = []
        self._taken: list[weakref.ref[Tensor]] = []
        self._calls: dict[int, Call] = {}
        self.saw_backward = False

    @property
    def is_full(self) -> bool:
        limit = MAX_CALLS if self.saw_backward else MAX_CALLS_IN_ONE_FORWARD
        return len(self.entries) // _FIELDS + len(self._taken) > limit

    def remember(self, outputs: Iterable[Tensor]) -> None:
        """Keep a way to the nodes behind these tensors, which may have been made without hooks."""
        self.outputs += map(weakref.ref, outputs)
        self.prune()

    def prune(self) -> None:
        if len(self.outputs) >= self._prune_at:
            self.outputs = [ref for ref in self.outputs if ref() is not None]
            self._prune_at = 2 * len(self.outputs) + _SLACK

    def take_outputs(self) -> list[Tensor]:
        """The live results that have not been taken before."""
        alive = _alive(self.outputs)
        self.outputs = []
        if self.entries:
            self._taken += map(weakref.ref, alive)
        return alive

    def every_output(self) -> list[Tensor]:
        return _alive(self._taken + self.outputs)

    def forget(self, *tensors: Tensor) -> None:
        """Drop every weak reference to these tensors."""
        for refs in (self.outputs, self._taken):
            refs[:] = [ref for ref in refs if not any(ref() is tensor for tensor in tensors)]

    def call_of(self, node: Node) -> Call | None:
        """The call that made this node, if it is written down here."""
        number = node_number(node)
        starts = range(0, len(self.entries), _FIELDS)
        index = bisect.bisect_right(starts, number, key=self.entries.__getitem__) - 1
        if index < 0:
            return None
        first_node, site, counts, time = self.entries[starts[index] : starts[index] + _FIELDS]
        position = number - first_node
        # Each thread numbers its own nodes, so the number alone could be another thread's.
        if position >= site.node_count or type(node) is not site.node_types[position]:
            return None
        if index not in self._calls:
            call = self._calls[index] = Call(first_node)
            call.site, call.counts, call.time = site, counts, time
            call.end_node = first_node + site.node_count
        return self._calls[index]


def _alive(refs: list[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for ref in refs if (tensor := ref()) is not None]
