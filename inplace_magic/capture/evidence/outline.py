"""A copy of a graph's outline. Unlike a node, it can be kept without keeping any tensor alive.

The report's picture, a loop's snapshot and the search for a cut all read this copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.names import describe_result
from inplace_magic.capture.evidence.parameters import ParameterIndex
from inplace_magic.capture.torch_api import cuts, nodes
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.report import SavedTensor, TensorInfo


class Mark(NamedTuple):
    """The origins that a value has come through, and the parameters that they cut off."""

    origins: int = 0
    parameters: int = 0

    def joined(self, other: Mark) -> Mark:
        if not other.origins:
            return self
        return Mark(self.origins | other.origins, self.parameters | other.parameters)


UNMARKED = Mark()


@dataclass(eq=False, slots=True)
class Strand:
    """One node."""

    number: int
    node: str  # autograd's name for it
    op: str  # as far as that name tells
    result: TensorInfo | None
    is_copying: bool
    call: Call | None
    inputs: list[Strand] = field(default_factory=list)
    leaves: list[int] = field(default_factory=list)  # those that it takes directly
    saved: Sequence[SavedTensor] = ()  # filled in for a picture

    # Filled in while values are followed.
    parameters: int = 0  # all that lie behind it
    mark: Mark = UNMARKED
    joined: int = 0  # the origins whose values come into the graph at this very node
    meets_data: bool = False  # it depends on more than parameters
    is_used: bool = False  # by a later node, or by a backward
    is_cut: bool = False

    def take_in(self, mark: Mark) -> None:
        self.mark = self.mark.joined(mark)
        self.joined |= mark.origins


@dataclass(eq=False)
class Piece:
    """The strands of one call, oldest first. One without a call stands alone."""

    strands: list[Strand] = field(default_factory=list)

    @property
    def call(self) -> Call | None:
        return self.strands[0].call

    @property
    def inputs(self) -> list[Strand]:
        """The strands of other calls that it takes."""
        own = set(self.strands)
        return [
            earlier for strand in self.strands for earlier in strand.inputs if earlier not in own
        ]

    @property
    def leaves(self) -> list[int]:
        return list(dict.fromkeys(leaf for strand in self.strands for leaf in strand.leaves))


def copy_of(
    behind: graph.NodeCalls,
    leaves: ParameterIndex,
    known: Callable[[Node], Strand | None] = lambda node: None,
) -> dict[Node, Strand]:
    """A strand for each inner node, unless it has one that is `known`."""
    made = {}
    for node in graph.inner_nodes(behind):
        if known(node) is None:
            call = behind[node]
            op = "" if call else nodes.op_name(node).lower()
            facts = nodes.short_name(node), op, describe_result(node), cuts.is_copying(node)
            made[node] = Strand(nodes.node_number(node), *facts, call)
    for node, strand in made.items():
        for child in nodes.children(node):
            if nodes.is_leaf_node(child) and child in behind:
                strand.leaves.append(leaves.number(child.variable))
            elif earlier := made.get(child) or known(child):
                strand.inputs.append(earlier)
    return made


def by_call(strands: Iterable[Strand]) -> list[Piece]:
    """Oldest first, by their last nodes: a custom Function is numbered ahead of its forward."""
    pieces: dict[object, Piece] = defaultdict(Piece)
    for strand in sorted(strands, key=lambda strand: strand.number):
        pieces[strand.call or strand].strands.append(strand)
    return sorted(pieces.values(), key=lambda piece: piece.strands[-1].number)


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
