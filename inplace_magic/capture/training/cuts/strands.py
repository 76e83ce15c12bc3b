"""The outline of the graphs in one window, with the marks that have come into them."""

from __future__ import annotations

import graphlib

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.evidence import outline
from inplace_magic.capture.evidence.outline import Strand
from inplace_magic.capture.evidence.parameters import ParameterIndex, bits_of
from inplace_magic.capture.torch_api import nodes
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.tensors import base_of
from inplace_magic.capture.training.cuts.origins import Marks

_KEY = "inplace_magic_strand"  # in a node's metadata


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
        if strand := self._known(root):
            return strand
        behind = self._calls.walk([root], enter=lambda node, _: self._known(node) is None)
        made = outline.copy_of(behind, self._parameters, self._known)
        for node, strand in made.items():
            node.metadata[_KEY] = self._window, strand
            self.made += 1
            if self.made % graph.BRAKE_EVERY == 0:
                nodes.add_brake(node)
        new = {strand: strand.inputs for strand in made.values()}
        # By their numbers, the nodes of two threads would be out of order.
        for strand in graphlib.TopologicalSorter(new).static_order():
            if strand in new:
                self._take_in_inputs(strand)
        return made[root]

    def _known(self, node: Node) -> Strand | None:
        window, strand = node.metadata.get(_KEY, (None, None))
        return strand if window is self._window else None

    def _take_in_inputs(self, strand: Strand) -> None:
        strand.parameters = bits_of(strand.leaves)
        strand.take_in(self._marks.of(map(self._parameters.get, strand.leaves)))
        for earlier in strand.inputs:
            earlier.is_used = True
            strand.parameters |= earlier.parameters
            strand.mark = strand.mark.joined(earlier.mark)
            strand.meets_data |= earlier.meets_data


def node_behind(tensor: Tensor) -> Node | None:
    return nodes.node_or_anchor(tensor) or nodes.anchor(tensor)
