"""Finds `freed-graph`: backward needs saved tensors that an earlier backward has freed."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import MAX_BACKWARDS, EngineRun
from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.detectors.base import BackwardError, Detector
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.fault_log import Incident
from inplace_magic.capture.saved.records import Saver
from inplace_magic.capture.torch_api import messages
from inplace_magic.capture.torch_api.nodes import Node, node_number
from inplace_magic.capture.torch_api.slots import is_freed
from inplace_magic.trace import FreedGraph, OlderGraph

_FREED_BY = "inplace_magic_freed_by"  # the key in a node's metadata
_LOSS_OF = "inplace_magic_loss_of"  # likewise, for the backward that started from the node
_SCALINGS = ("MulBackward", "DivBackward", "ToCopyBackward")

# Marking every node would cost a fifth of a step. This fault shows in the first iterations of a
# loop, or where two backward lines take turns. Elsewhere only one line can be the culprit.
FIRST_RUNS = 2
NODES_AT_FIRST = 5000
NODES_IN_TURN = 200

# Each backward's first runs. It outlives a check, or one around each step would always mark.
_runs: weakref.WeakKeyDictionary[Site, int] = weakref.WeakKeyDictionary()


@dataclass(kw_only=True)
class FreedIncident(Incident):
    """A node without its saved tensors."""

    freed_by: Call | None = None
    suspects: Sequence[Call] = ()
    same_loss: bool = False

    @property
    def culprits(self) -> list[Call]:
        return [self.freed_by] if self.freed_by else []

    def to_fault(self, evidence: Evidence) -> FreedGraph:
        return FreedGraph(
            saving=evidence.saving(self.saver),
            freed_by=evidence.backward(self.freed_by, from_roots=False),
            needed=evidence.backward(self.backward),
            suspects=evidence.suspects(self.suspects),
            older_graph=self._older_graph(evidence),
            same_loss=self.same_loss,
        )

    def also_broken(self, behind: graph.NodeCalls) -> set[Node]:
        """The failed backward has freed some too, which are not the earlier one's doing."""
        freed = set(filter(is_freed, graph.inner_nodes(behind)))
        marked = set(filter(_marked_by, freed))
        if marked or self.freed_by is None:
            return marked or freed
        return {node for node in freed if node_number(node) < self.freed_by.first_node}

    def _older_graph(self, evidence: Evidence) -> OlderGraph | None:
        node = evidence.node(self.saver.node_number)
        if node is None or self.freed_by is None:
            return None
        # Two losses can be built before either backward. They share only what the first freed.
        if _marked_by(node):
            return evidence.older_graph(node, lambda each: _marked_by(each) is not None)
        first_new = self.freed_by.first_node
        return evidence.older_graph(node, lambda each: node_number(each) < first_new)


class FreedNodes(Detector):
    """Marks nodes with the backward that freed them, and reads the marks when another fails."""

    def after_backward(self, ended: EngineRun) -> None:
        if ended.backward.keeps_graph:
            return
        call = ended.backward.call
        limit = self._nodes_to_mark(call.site)
        if not limit:
            return
        if len(ended.roots) == 1 and not ended.inputs:
            ended.roots[0].metadata.setdefault(_LOSS_OF, call)
        unmarked = ended.calls.walk(ended.roots, limit=limit, enter=lambda n, _: not _marked_by(n))
        for node in graph.inner_nodes(unmarked):
            if not ended.inputs or is_freed(node):
                node.metadata.setdefault(_FREED_BY, call)

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        if error.explained or messages.FREED_ERROR not in error.message:
            return False
        _runs.clear()  # so that checking the same code again tells as much as this time
        incident = self._explain(ended.graph)
        if incident.freed_by and len(ended.roots) == 1 and not ended.inputs:
            incident.same_loss = _is_the_loss_of(incident.freed_by, ended.roots[0])
        self.services.checks.report(incident)
        return True

    def _nodes_to_mark(self, site: Site) -> int:
        runs = _runs.get(site, 0)
        if runs < FIRST_RUNS:
            _runs[site] = runs + 1
            return NODES_AT_FIRST
        earlier = self.services.backwards.ended
        if earlier and earlier[-1].call.site.instruction != site.instruction:
            return NODES_IN_TURN
        return 0

    def _explain(self, calls: graph.NodeCalls) -> FreedIncident:
        node = _freed_node(graph.newest_first(calls))
        if node is None:
            return FreedIncident()
        saver = Saver(calls[node], node.name(), node_number(node))
        if marked_by := _marked_by(node):
            return FreedIncident(saver=saver, freed_by=marked_by)
        since = self.services.backwards.since(node_number(node))
        freeing = [each.call for each in since if not each.keeps_graph]
        first_of_each_line = {call.site.instruction: call for call in reversed(freeing)}
        made_in_check = node_number(node) >= self.services.calls.first_node
        if saver.call is not None and saver.call.thread != self.services.calls.thread:
            return FreedIncident(saver=saver)  # its number says nothing of when it was made
        if len(first_of_each_line) == 1 and made_in_check and len(freeing) < MAX_BACKWARDS:
            return FreedIncident(saver=saver, freed_by=freeing[0])
        return FreedIncident(saver=saver, suspects=list(first_of_each_line.values()))


def _marked_by(node: Node) -> Call | None:
    call: Call | None = node.metadata.get(_FREED_BY)
    return call


def _is_the_loss_of(backward: Call, node: Node | None) -> bool:
    """Or that loss times a number, as a trainer or a `GradScaler` makes it."""
    while node is not None and node.metadata.get(_LOSS_OF) is not backward:
        inputs = [given for given, _ in node.next_functions if given is not None]
        if len(inputs) != 1 or not node.name().startswith(_SCALINGS):
            return False
        node = inputs[0]
    return node is not None


def _freed_node(newest_first: list[Node]) -> Node | None:
    for node in newest_first:
        if _marked_by(node) and is_freed(node):
            return node
    # The failed backward has itself freed the newer nodes, but cannot have reached the oldest.
    return next(filter(is_freed, reversed(newest_first)), None)
