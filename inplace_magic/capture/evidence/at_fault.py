"""What a detector can ask, when it turns an incident into a fault of the trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.backwards import BackwardLog
from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.graph_builder import BoxKind, GraphBuilder
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.older_graph import find_join
from inplace_magic.capture.evidence.write_contexts import WriteContexts
from inplace_magic.capture.saved.records import Saver
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api.nodes import Node, node_number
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
            write.before,
            write.after,
            write.recorded,
            write.grad_enabled,
            *self.contexts.of(write),
        )

    def node(self, number: int | None) -> Node | None:
        """The node behind the roots that has this number."""
        return None if number is None else self._nodes_by_number.get(number)

    def older_graph(
        self, node: Node, is_old: Callable[[Node], bool], retained_by: Call | None = None
    ) -> OlderGraph:
        """Where the way from the roots to this node enters the nodes that are old."""
        join = find_join(self._graph, node, is_old)
        return OlderGraph(
            joined_at=self.mention(join.joined_at),
            made_at=self.mention(join.made_at),
            holders=() if join.older is None else self.names.holding(join.older),
            retained_by=self.mention(retained_by),
        )

    @functools.cached_property
    def _graph(self) -> graph.NodeCalls:
        return self.calls.walk(self.roots)

    @functools.cached_property
    def _nodes_by_number(self) -> dict[int, Node]:
        return {node_number(node): node for node in graph.inner_nodes(self._graph)}
