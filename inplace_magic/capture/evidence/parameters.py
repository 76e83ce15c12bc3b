"""Numbers and names for the leaves that a check has met.

A set of them is an integer with one bit for each.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from inplace_magic.capture.evidence.names import (
    MAX_DEPTH,
    MAX_OBJECTS,
    Namespace,
    Variable,
    is_tensor,
    modules_in,
    parameters_in,
    registered_below,
    search,
)


class ParameterIndex:
    """Numbers them in the order in which they are met, and holds them weakly."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self._numbers: dict[int, int] = {}  # by id
        self._references: dict[int, weakref.ref[Tensor]] = {}  # by number
        self.count = 0
        self._unsearched: list[int] = []

    def number(self, leaf: Tensor) -> int:
        number = self._numbers.get(id(leaf), -1)
        if self.get(number) is not leaf:  # a dead one's id can be used again
            number = self._numbers[id(leaf)] = self.count
            self._references[number] = weakref.ref(leaf)
            self._unsearched.append(number)
            self.count += 1
        return number

    def numbers(self, tensors: Iterable[Tensor]) -> frozenset[int]:
        """Of those that require grad."""
        return frozenset(self.number(tensor) for tensor in tensors if tensor.requires_grad)

    def get(self, number: int) -> Tensor | None:
        reference = self._references.get(number)
        return None if reference is None else reference()

    def alive(self) -> Iterator[tuple[int, Tensor]]:
        for number in list(self._references):
            leaf = self.get(number)
            if leaf is None:
                del self._references[number]
            else:
                yield number, leaf

    def forget(self, *tensors: Tensor) -> None:
        """Drop the weak references to these tensors."""
        for tensor in tensors:
            self._references.pop(self._numbers.get(id(tensor), -1), None)

    def forget_all(self) -> None:
        self._references.clear()

    def drop_dead(self) -> None:
        alive = dict(self.alive())
        self._unsearched = [number for number in self._unsearched if number in alive]
        self._numbers = {id(leaf): number for number, leaf in alive.items()}

    def every_path(self, namespaces: Sequence[Namespace]) -> dict[str, int]:
        """Each path to a trainable parameter, since a module that is shared has several."""
        members = [x for root in modules_in(namespaces) for x in parameters_in([root])]
        members += (
            (x.name, x.value) for x in _tensors_in_sight(namespaces) if x.role == "parameter"
        )
        paths = {str(path): self.number(leaf) for path, leaf in members if leaf.requires_grad}
        self.name_new(namespaces)
        named = ((number, leaf) for number, leaf in self.alive() if number in self.names)
        return paths | {self.names[number]: number for number, leaf in named if leaf.requires_grad}

    @property
    def has_new(self) -> bool:
        return bool(self._unsearched)

    def name_new(self, namespaces: Sequence[Namespace]) -> None:
        """Look for each leaf once. Its path in a module comes before a loop's variable."""
        wanted = {id(self.get(number)): number for number in self._unsearched}
        self._unsearched = []
        for variable in _tensors_in_sight(namespaces):
            number = wanted.get(id(variable.value))
            if number is not None and variable.role == "parameter":
                self.names[wanted.pop(id(variable.value))] = str(variable.name)
            elif number is not None:
                self.names.setdefault(number, str(variable.name))
            if not wanted:
                return


def leaves_named(names: Collection[str], namespaces: Sequence[Namespace]) -> dict[str, Tensor]:
    """The leaves that these names give, of those that still give one."""
    found: dict[str, Tensor] = {}
    for name, leaf, role, *_ in _tensors_in_sight(namespaces):
        if name in names and (role == "parameter" or (leaf.is_leaf and leaf.requires_grad)):
            found.setdefault(name, leaf)
        if len(found) == len(names):
            break
    return found


def _tensors_in_sight(namespaces: Sequence[Namespace]) -> Iterator[Variable]:
    """The tensors in sight. Most models are in a variable, so their parameters come first."""
    members = itertools.chain(
        registered_below(modules_in(namespaces)), search(namespaces, MAX_OBJECTS, MAX_DEPTH)
    )
    return (variable for variable in members if is_tensor(variable.value))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    groups = vars(optimizer).get("param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def numbers_in(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def bits_of(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))
