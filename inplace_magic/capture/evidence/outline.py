"""A copy of a graph's outline, with a number for each leaf. It keeps no tensor alive.

The report's picture, a loop's snapshot and the search for a cut all read this copy. A set of
leaves is an integer with one bit for each.
"""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence import names
from inplace_magic.capture.evidence.names import Namespace, modules_in, parameters_in
from inplace_magic.capture.torch_api import cuts, nodes
from inplace_magic.capture.torch_api.frames import members_of
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.report import SavedTensor, TensorInfo
from inplace_magic.search import reachable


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
    op: str = ""  # of several without a call, that are known to be one layer's
    module: str = ""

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
            facts = nodes.short_name(node), op, names.describe_result(node), cuts.is_copying(node)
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
    return reachable(roots, lambda strand: strand.inputs)


class ParameterIndex:
    """Numbers them in the order in which they are met, and holds them weakly."""

    def __init__(self, namespaces: Callable[[], Sequence[Namespace]] = tuple) -> None:
        self.namespaces = namespaces  # in which their names are looked for
        self.names: dict[int, str] = {}
        self.paths: dict[str, int] = {}  # of all trainable parameters, once some were named
        self.models: dict[int, str] = {}  # where its name leaves the outermost module, or ends
        self.count = 0
        self._searched = 0  # the names of so many have been looked for
        self._listed = 0  # how many had been met when the paths were last looked for
        self._numbers: dict[int, int] = {}  # by id
        self._alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.get = self._alive.get  # by number

    def number(self, leaf: Tensor) -> int:
        number = self._numbers.get(id(leaf))
        if number is None or self.get(number) is not leaf:  # a dead one's id can be used again
            number = self._numbers[id(leaf)] = self.count
            self._alive[number] = leaf
            self.count += 1
        return number

    def numbers(self, tensors: Iterable[Tensor]) -> frozenset[int]:
        """Of those that require grad."""
        return frozenset(self.number(tensor) for tensor in tensors if tensor.requires_grad)

    def forget(self, *tensors: Tensor) -> None:
        """Drop the weak references to these tensors."""
        for tensor in tensors:
            self._alive.pop(self._numbers.get(id(tensor), -1), None)

    def forget_all(self) -> None:
        self._alive.clear()

    def drop_dead(self) -> None:
        self._numbers = {id(leaf): number for number, leaf in self._alive.items()}

    def name_all(self) -> None:
        """Find each path to a trainable parameter, since a module that is shared has several."""
        if self._listed == self.count:
            return
        namespaces = self.namespaces()
        members = [x for root in modules_in(namespaces) for x in parameters_in([root])]
        members += ((x.name, x.value) for x in names.search(namespaces) if x.role == "parameter")
        self.paths |= {str(path): self.number(leaf) for path, leaf in members if leaf.requires_grad}
        self.name_new()
        for number, leaf in self._alive.items():
            if number in self.names and leaf.requires_grad:
                self.paths[self.names[number]] = number
        self._listed = self.count

    def aliases(self) -> dict[str, str]:
        """A module that two models share has a path in each, and its parameters one name."""
        found = {}
        for root in modules_in(self.namespaces()):
            for path, leaf in parameters_in([root]):
                name = self.names.get(self._numbers.get(id(leaf), -1))
                if name is not None and name != path:
                    found[str(path)] = name
        return found

    def name_new(self) -> None:
        """Look for each leaf once, and now: the function that has it may return before the end."""
        if self._searched == self.count:
            return
        wanted = {
            id(leaf): number for number, leaf in self._alive.items() if number >= self._searched
        }
        self._searched = self.count
        for variable in names.tensors_in_sight(self.namespaces()):
            number = wanted.get(id(variable.value))
            # Its path in a module comes before a loop's variable.
            if number is not None and (variable.role == "parameter" or number not in self.names):
                self.names[number] = str(variable.name)
                self.models[number] = str(variable.model or variable.name.container)
                if variable.role == "parameter":
                    del wanted[id(variable.value)]
            if not wanted:
                return


def leaves_named(wanted: Collection[str], namespaces: Sequence[Namespace]) -> dict[str, Tensor]:
    """The leaves that these names give, of those that still give one."""
    found: dict[str, Tensor] = {}
    for name, leaf, role, *_ in names.tensors_in_sight(namespaces):
        if name in wanted and (role == "parameter" or (leaf.is_leaf and leaf.requires_grad)):
            found.setdefault(name, leaf)
        if len(found) == len(wanted):
            break
    return found


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    groups = vars(optimizer).get("param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def held_at_rate_zero(optimizer: torch.optim.Optimizer) -> set[int]:
    """The ids of the parameters that its step cannot move. Only torch's own are known to obey."""
    found: set[int] = set()
    for group in vars(optimizer).get("param_groups", ()):
        rate = group.get("lr")
        if isinstance(rate, int | float) and not rate:
            found.update(map(id, group["params"]))
    return found if type(optimizer).__module__.startswith("torch.optim.") else set()


def count_held(optimizer: torch.optim.Optimizer) -> int:
    count = 0
    for group in vars(optimizer).get("param_groups", ()):
        count += len(group["params"])
    return count


def optimizers() -> list[torch.optim.Optimizer]:
    """Also those that have not stepped yet, and that no variable in sight holds."""
    kinds = reachable([torch.optim.Optimizer], type.__subclasses__)
    referrers = gc.get_referrers(*kinds)  # an object refers to its class
    return [found for found in referrers if issubclass(type(found), torch.optim.Optimizer)]


def every_optimizer(index: ParameterIndex) -> tuple[frozenset[int], ...]:
    return tuple(index.numbers(parameters_of(optimizer)) for optimizer in optimizers())


def held_by_any() -> set[int]:
    """The ids of the parameters of every optimizer."""
    return {id(leaf) for optimizer in optimizers() for leaf in parameters_of(optimizer)}


def registered_by_any() -> set[int]:
    """The ids of the parameters of every module."""
    modules = (found for found in gc.get_objects() if issubclass(type(found), nn.Module))
    return {id(leaf) for module in modules for leaf in members_of(module).parameters.values()}


def numbers_in(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def bits_of(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))
