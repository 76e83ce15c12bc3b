"""Which other branch of the graph holds the gradient that the running node was given.

The engine does not show what it holds. But an op such as `+` or `view` hands its gradient on as
it is, and saves nothing. So its node can be run again on a blank, to see where that memory goes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.records import SavedRecord
from inplace_magic.capture.torch_api import nodes, slots, tensors
from inplace_magic.capture.torch_api.modes import unobserved
from inplace_magic.capture.torch_api.nodes import Node

Edge = tuple[Node, int]  # a node, and one result of its op

MAX_HANDED_ON = 64  # nodes


class Sharer(NamedTuple):
    """A node that has yet to use memory of the running node's gradient."""

    node: Node
    fork: Node  # at which their ways parted
    holds_just_that: bool  # the same elements, and no others


class _Held(NamedTuple):
    """The blank, or a view of it, where the engine has left it."""

    edge: Edge
    tensor: Tensor
    way: tuple[Node, ...]  # the nodes that handed it on


@unobserved
def sharer_of(run: EngineRun, edge: Edge, before: Tensor, after: Tensor) -> Sharer | None:
    """The tensors are the values of the gradient at `edge`, which has been written to."""
    change = (after - before).masked_fill(~values.changed_elements(before, after), 0)
    search = _Search(run, edge[0])
    for top in reversed(search.senders_of(edge)):
        held = list(search.holders_from(top))
        own = next((each for each in held if each.edge == edge), None)
        if own is not None and own.tensor.shape == change.shape and 0 not in own.tensor.stride():
            own.tensor.copy_(change)
            others = (each for each in held if each is not own)
            other = next(filter(search.is_misled, others), None)
            return None if other is None else _described(own, other)
    return None


def _described(own: _Held, other: _Held) -> Sharer:
    own.tensor.fill_(1)
    is_same = other.tensor.numel() == own.tensor.numel() and bool(other.tensor.all())
    fork = [one for one, two in zip(own.way, other.way, strict=False) if one is two][-1]
    return Sharer(other.edge[0], fork, is_same)


class _Search:
    """The state of a backward, from the order in which the engine takes its nodes: newest first."""

    def __init__(self, run: EngineRun, running: Node) -> None:
        self._run = run
        self._running = running
        self._has_run_from = nodes.node_number(running) + 1
        if nodes.is_leaf_node(running):  # which runs as soon as all of its gradients are there
            senders = run.arrivals.get((running, 0), ())
            self._has_run_from = min(map(nodes.node_number, senders), default=0)

    def senders_of(self, edge: Edge) -> list[Node]:
        """The chain of nodes that may have handed its gradient on, nearest first."""
        chain: list[Node] = []
        while len(chain) < MAX_HANDED_ON:
            senders = self._run.arrivals.get(edge, ())
            if len(senders) != 1 or not _may_hand_on(senders[0]):
                break
            chain.append(senders[0])
            edge = senders[0], 0
        return chain

    def holders_from(self, top: Node) -> Iterator[_Held]:
        (result,) = nodes.results_of(top)
        blank = torch.zeros(result.shape, dtype=result.dtype, device=result.device)
        if not self._run.backward.accumulates and self._is_asked_for(top):
            yield _Held((top, 0), blank, (top,))
        waiting = list(_handed_on(top, blank, ()))
        for held in waiting:
            node = held.edge[0]
            senders = self._run.arrivals.get(held.edge, ())
            # A second gradient has made the engine add the two up, into other memory.
            if node not in self._run.graph or sum(map(self._has_run, senders)) != 1:
                continue
            if node is self._running or self._still_holds(node, senders):
                yield held
            if self._has_run(node) and _may_hand_on(node) and len(held.way) < MAX_HANDED_ON:
                waiting += _handed_on(node, held.tensor, held.way)

    def is_misled(self, held: _Held) -> bool:
        """`held` has the change. A node such as relu's may drop just those elements."""
        node = held.edge[0]
        if not held.tensor.any():
            return False
        if self._is_asked_for(node) or not _can_run_early(node):
            return True
        try:
            sent = nodes.wanted_gradients(node, [held.tensor])
        except RuntimeError:
            return True
        return any(each is not None and not values.is_all_zero(each) for each in sent)

    def _has_run(self, node: Node) -> bool:
        return nodes.node_number(node) >= self._has_run_from

    def _still_holds(self, node: Node, senders: list[Node] | tuple[()]) -> bool:
        if not self._run.backward.accumulates and self._is_asked_for(node):
            return True  # `autograd.grad` returns the very tensor
        if not nodes.is_leaf_node(node):
            return not self._has_run(node)
        # Of two leaves that become ready together, either can be first. The caller has counted.
        oldest = min(map(nodes.node_number, senders))
        is_tied = nodes.is_leaf_node(self._running) and oldest == self._has_run_from
        return is_tied or oldest < self._has_run_from

    def _is_asked_for(self, node: Node) -> bool:
        return nodes.is_leaf_node(node) or node in map(nodes.node_of, self._run.inputs)


def _may_hand_on(node: Node) -> bool:
    if nodes.is_leaf_node(node) or not nodes.is_built_in(node) or len(nodes.results_of(node)) != 1:
        return False
    return slots.slots_of(node) == [] and not nodes.hides_what_it_saves(node)


def _can_run_early(node: Node) -> bool:
    """Whether that runs none of the user's code, and shows the detectors no spoiled tensor."""
    if not nodes.is_built_in(node) or len(nodes.results_of(node)) != 1:
        return False
    for slot in slots.slots_of(node) or ():
        record = slot.content
        is_intact = isinstance(record, SavedRecord) and record.tensor is not None
        if slot.hooked and not (is_intact and not record.writes):
            return False
    return True


def _handed_on(node: Node, gradient: Tensor, way: tuple[Node, ...]) -> Iterator[_Held]:
    try:
        sent = nodes.wanted_gradients(node, [gradient])
    except RuntimeError:
        return
    for tensor, (child, number) in zip(sent, node.next_functions, strict=True):
        if tensor is None or tensors.storage_of(tensor) is not tensors.storage_of(gradient):
            continue
        # The engine sums or casts one that does not fit, which makes a new tensor.
        expected = nodes.results_of(child)[number]
        if (tuple(tensor.shape), tensor.dtype) == (tuple(expected.shape), expected.dtype):
            yield _Held((child, number), tensor, (*way, node))
