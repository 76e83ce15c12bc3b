"""What a detector can ask, when it turns an incident into a fault of the trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import Backward, BackwardLog, CallRecorder, EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.graph_builder import BoxKind, GraphBuilder
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.write_contexts import WriteContexts
from inplace_magic.capture.saved.records import Saver
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api import nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node, children, node_number
from inplace_magic.trace import OlderGraph, Saving, TensorFacts, TorchCall, Write


@dataclass
class Evidence:
    """One check's view of the moment at which faults were met. It holds tensors: drop it soon."""

    roots: Sequence[Node | None]  # of the graph in which they were met
    names: Names
    calls: CallRecorder
    backwards: BackwardLog
    builder: GraphBuilder
    contexts: WriteContexts

    def tensor(self, tensor: Tensor | None) -> TensorFacts | None:
        return None if tensor is None else self.names.facts(tensor)

    def mention(self, call: Call | None) -> TorchCall | None:
        """The call with its lines, and with its box if the graph has one."""
        if call is None:
            return None
        return lines.locate(call, self.names, self.builder.of_call(call))

    def suspects(self, calls: Sequence[Call]) -> tuple[TorchCall, ...]:
        return tuple(lines.locate(call, self.names) for call in calls)

    def draw(self, call: Call, kind: BoxKind, *, from_roots: bool = False) -> TorchCall:
        """The call with its lines, and with a box in the graph, to which the roots may lead."""
        inputs = self.roots if from_roots else ()
        return lines.locate(call, self.names, self.builder.add_call(call, kind, self.names, inputs))

    def backward(self, call: Call | None, *, from_roots: bool = True) -> TorchCall | None:
        return None if call is None else self.draw(call, "backward", from_roots=from_roots)

    def saving(self, saver: Saver) -> Saving:
        if saver.call is None:
            return Saving(None, saver.node, saver.slot, saver.is_result)
        call, gave_several = self.draw(saver.call, "op"), saver.call.site.gave_several
        return Saving(call, saver.node, saver.slot, saver.is_result, gave_several)

    def write(self, write: LoggedWrite, *, from_roots: bool = False) -> Write:
        return Write(
            self.draw(write.call, "write", from_roots=from_roots),
            write.after,
            write.recorded,
            write.grad_enabled,
            *self.contexts.of(write),
        )

    def node(self, number: int | None) -> Node | None:
        """The node behind the roots that has this number."""
        return next((x for x in graph.inner_nodes(self.behind) if node_number(x) == number), None)

    def older_graph(
        self, node: Node, is_old: Callable[[Node], bool], retained_by: Call | None = None
    ) -> OlderGraph:
        """Where the way from the roots to this node enters the nodes that are old."""
        calls = self.behind
        on_path = graph.leading_to(calls, {node})
        old = set(filter(is_old, on_path))
        newer, older = _first_edge(calls, on_path - old, old)
        start = next(iter(calls))
        held = start if start in old else older  # the loss itself can be from then
        return OlderGraph(
            joined_at=self.mention(calls.get(newer)),
            made_at=self.mention(calls.get(older)),
            holders=() if held is None else self.names.holding(held),
            retained_by=self.mention(retained_by),
        )

    @functools.cached_property
    def behind(self) -> graph.NodeCalls:
        """The graph behind the roots."""
        return self.calls.walk(self.roots)


def _first_edge(calls: graph.NodeCalls, new: set[Node], old: set[Node]) -> tuple[Node, Node]:
    """The nearest new node that takes an old one's result, and that one. Else None for both."""
    for parent in calls:
        if parent in new:
            for child in children(parent):
                if child in old:
                    return parent, child
    return None, None


def users_of(run: EngineRun, node: Node) -> list[Node]:
    """The nodes of this backward that take any result of the node's op."""
    results = range(len(nodes.results_of(node)))
    return [user for number in results for user in run.arrivals.get((node, number), ())]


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
    for node in graph.inner_nodes(evidence.behind):
        if any(nodes.is_leaf_node(x) and x.variable is leaf for x in nodes.children(node)):
            senders.append(nodes.node_number(node))
    return bool(senders) and min(senders) > saver
