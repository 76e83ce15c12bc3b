"""The backward that is running, and the latest that have ended."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.torch_api import nodes
from inplace_magic.capture.torch_api.nodes import Node

MAX_BACKWARDS = 1024  # remembered, to tell which one freed or retained a graph


class Backward(NamedTuple):
    """One run of autograd's engine."""

    call: Call
    keeps_graph: bool
    accumulates: bool  # it adds to `.grad`s, which `autograd.grad` does not
    hidden_from: frozenset[int]  # the checks of other tasks, which its own threads cannot tell


@dataclass
class EngineRun:
    """A backward with its graph. It holds nodes, so drop it when the backward has ended."""

    backward: Backward
    outermost: Call  # itself, unless it ran inside another backward
    roots: list[Node]
    inputs: Sequence[Any]  # the tensors whose gradients were asked for. Empty for all
    calls: CallRecorder
    outputs: Sequence[Any] = ()  # the tensors that it starts from

    @functools.cached_property
    def graph(self) -> graph.NodeCalls:
        """The nodes that it has to run."""
        behind = self.calls.walk(self.roots)
        if not self.inputs:
            return behind
        wanted = {nodes.node_of(each) for each in self.inputs} - {None}
        leaves = {id(each) for each in self.inputs}
        for node in behind:
            if nodes.is_leaf_node(node) and id(node.variable) in leaves:
                wanted.add(node)
        needed = graph.leading_to(behind, wanted)
        return {node: call for node, call in behind.items() if node in needed}

    @functools.cached_property
    def arrivals(self) -> dict[tuple[Node, int], list[Node]]:
        """For each node and each result of its op, the nodes that send that result a gradient."""
        found: dict[tuple[Node, int], list[Node]] = {}
        for node in self.graph:
            for edge in node.next_functions:
                found.setdefault(edge, []).append(node)
        return found

    def nodes_of(self, call: Call | None, node_number: int | None) -> list[Node]:
        """Those that this call made, and the one with this number."""
        return [*self._by_maker.get(call, ()), *self._by_maker.get(node_number, ())]

    @functools.cached_property
    def _by_maker(self) -> dict[Call | int | None, list[Node]]:
        found: dict[Call | int | None, list[Node]] = {}
        for node in graph.inner_nodes(self.graph):
            for key in (self.graph[node], nodes.node_number(node)):
                if key is not None:
                    found.setdefault(key, []).append(node)
        return found


class BackwardLog:
    """The outermost backwards. One that runs inside another, as a checkpoint's, is part of it."""

    def __init__(self) -> None:
        self.count = 0
        self.running: Backward | None = None
        self.runs: list[EngineRun] = []  # the running one's, then those inside it
        self.ended: deque[Backward] = deque(maxlen=MAX_BACKWARDS)
        # Raises the running backward's error again, where the graph shows no way to do that.
        self.retry: Callable[[], object] | None = None

    def since(self, node_number: int) -> list[Backward]:
        """Those that began after this node was made, oldest first."""
        return [each for each in self.ended if each.call.first_node > node_number]
