"""A copy of a graph's outline. Unlike a node, it can be kept without keeping any tensor alive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.tensor_info import describe_result
from inplace_magic.capture.torch_api import cuts, nodes
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.tensors import base_of
from inplace_magic.capture.training.cuts.origins import UNMARKED, Mark, Marks, bits_of
from inplace_magic.capture.training.parameters import ParameterIndex

_KEY = "inplace_magic_strand"  # in a node's metadata
_BRAKE_EVERY = 61


class Strand:
    """One node, with all that lies behind it."""

    __slots__ = (
        *(
            "call",
            "inputs",
            "is_copying",
            "is_cut",
            "is_used",
            "joined",
            "mark",
            "meets_data",
            "node",
        ),
        *("own_parameters", "parameters", "result", "window"),
    )

    def __init__(self, node: Node, call: Call | None, window: object) -> None:
        self.node = nodes.short_name(node)
        self.is_copying = cuts.is_copying(node)
        self.result = describe_result(node)
        self.call = call
        self.window = window
        self.inputs: list[Strand] = []
        self.own_parameters = 0
        self.parameters = 0
        self.mark = UNMARKED
        self.joined = 0  # the origins whose values come into the graph at this very node
        self.meets_data = False  # it depends on more than parameters
        self.is_used = False  # by a later node, or by a backward
        self.is_cut = False

    def take_in(self, mark: Mark) -> None:
        self.mark = self.mark.joined(mark)
        self.joined |= mark.origins


class Strands:
    """Makes each node's strand once, so that many cuts of one graph cost one walk."""

    def __init__(self, calls: CallRecorder, parameters: ParameterIndex, marks: Marks) -> None:
        self.made = 0
        self._calls = calls
        self._parameters = parameters
        self._marks = marks
        self._window = object()  # marks mean nothing in another window

    def bit(self, leaf: Tensor) -> int:
        return 1 << self._parameters.number(leaf)

    def behind(self, tensor: Tensor) -> tuple[Strand | None, int]:
        """The strand of a tensor that requires grad, and the parameters behind it."""
        node = node_behind(tensor)
        if node is not None:
            strand = self.of(node)
            return strand, strand.parameters
        base = base_of(tensor)  # a view that was taken with grad mode off has no node
        return None, self.bit(base if base is not None and base.requires_grad else tensor)

    def leaves_behind(self, tensor: Tensor) -> int:
        """The parameters alone, which is much quicker."""
        return bits_of(map(self._parameters.number, graph.leaves_behind([node_behind(tensor)])))

    def of(self, root: Node) -> Strand:
        waiting: list[tuple[Node, Call | None, bool]] = [(root, self._calls.call_of(root), False)]
        while waiting:
            node, call, is_ready = waiting.pop()
            if self._known(node) is not None:
                continue
            if is_ready:
                self._make(node, call)
                continue
            waiting.append((node, call, True))
            for child in nodes.children(node):
                if not nodes.is_leaf_node(child) and self._known(child) is None:
                    waiting.append((child, self._maker(child, call), False))
        strand: Strand = root.metadata[_KEY]
        return strand

    def _maker(self, node: Node, parents: Call | None) -> Call | None:
        """Only a call's outputs are tagged."""
        call = self._calls.call_of(node)
        if call is None and parents is not None and parents.first_node <= nodes.node_number(node):
            return parents
        return call

    def _known(self, node: Node) -> Strand | None:
        strand: Strand | None = node.metadata.get(_KEY)
        if strand is None or strand.window is not self._window:
            return None
        return strand

    def _make(self, node: Node, call: Call | None) -> None:
        strand = Strand(node, call, self._window)
        for child in nodes.children(node):
            if nodes.is_leaf_node(child):
                strand.own_parameters |= self.bit(child.variable)
                strand.take_in(self._marks.of([child.variable]))
                continue
            earlier: Strand = child.metadata[_KEY]
            earlier.is_used = True
            strand.inputs.append(earlier)
            strand.parameters |= earlier.parameters
            strand.mark = strand.mark.joined(earlier.mark)
            strand.meets_data |= earlier.meets_data
        strand.parameters |= strand.own_parameters
        node.metadata[_KEY] = strand
        self.made += 1
        if self.made % _BRAKE_EVERY == 0:
            nodes.add_brake(node)


def node_behind(tensor: Tensor) -> Node | None:
    return nodes.node_or_anchor(tensor) or nodes.anchor(tensor)


def nearest_first(roots: Iterable[Strand]) -> Iterator[Strand]:
    """These strands, and all behind them."""
    waiting = list(dict.fromkeys(roots))
    seen = set(waiting)
    for strand in waiting:
        yield strand
        for earlier in strand.inputs:
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
