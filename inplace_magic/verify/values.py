"""The values of a run: its losses, gradients and variables, and how far two of them are apart."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inplace_magic import capture
from inplace_magic.capture import EndedBackward

PIECE = 1 << 17  # elements
LOOKS_AT_DTYPES = 4  # backwards


class Item(NamedTuple):
    """One dense tensor to keep or to compare."""

    name: str
    tensor: Tensor
    is_gradient: bool
    leaf: Tensor | None = None  # whose gradient it is, where only that tells it from the others

    @property
    def form(self) -> tuple[tuple[int, ...], torch.dtype]:
        return tuple(self.tensor.shape), self.tensor.dtype

    @property
    def key(self) -> object:
        """An edit can change the order in which the graph meets its leaves, and so their names."""
        return self.name if self.leaf is None else self.form


@dataclass
class Items:
    """What one moment of a run has to show."""

    are_variables: bool = False  # with which it ends, as opposed to the results of a backward
    found: list[Item] = field(default_factory=list)
    dtypes: set[torch.dtype] = field(default_factory=set)  # that went into them, if looked at
    faults: set[int] = field(default_factory=set)  # the numbers of the spoiled tensors that it met
    unread: bool = False  # there was a gradient whose values cannot be read

    def add(self, name: str, tensor: object, is_gradient: bool, leaf: Tensor | None = None) -> None:
        if not isinstance(tensor, Tensor):
            return
        values = capture.plain_values(tensor)
        if values is None:
            self.unread |= is_gradient
            return
        if leaf is not None:
            leaf = capture.plain_values(leaf)
        self.found.append(Item(name, values, is_gradient, leaf))


def receivers_of(ended: EndedBackward) -> list[Tensor]:
    """The tensors to whose `.grad` this backward added."""
    request = ended.request
    if not request.accumulates:
        return []
    if request.inputs:
        return [given for given in request.inputs if isinstance(given, Tensor)]
    return capture.leaves_behind(request.outputs)


def of_backward(ended: EndedBackward, number: int, nested: list[Tensor]) -> Items:
    """`nested` are the receivers of the backwards inside it, which its own graph does not show."""
    items = Items()
    if ended.returned is None:
        return items
    outputs = ended.request.outputs
    if number <= LOOKS_AT_DTYPES:
        items.dtypes = capture.dtypes_behind(outputs)
    for index, loss in enumerate(outputs, 1):
        name = "the loss" if len(outputs) == 1 else f"loss {index}"
        items.add(f"{name} of backward {number}", loss, False)
    for index, gradient in enumerate(ended.returned, 1):
        items.add(f"gradient {index} of backward {number}", gradient, True)
    receivers = {id(each): each for each in (*receivers_of(ended), *nested)}
    for index, leaf in enumerate(receivers.values(), 1):
        items.add(f"gradient {index} of backward {number}", leaf.grad, True, leaf)
    return items


def of_variables(variables: Mapping[str, Any]) -> Items:
    """A name can be private, or dotted, as that of another module's global is."""
    items, names = Items(are_variables=True), list(variables)
    # The search starts only from public identifiers.
    numbered = {f"v{index}": variables[name] for index, name in enumerate(names)}
    for path, tensor in capture.named_tensors(numbered):
        name = re.sub(r"^v(\d+)", lambda match: names[int(match[1])], path)
        items.add(f"`{name}`", tensor, False)
        if tensor.is_leaf:
            items.add(f"the gradient of `{name}`", tensor.grad, True)
    return items


class Summary(NamedTuple):
    """A few numbers that change when the tensor does. Only its finite elements count in them."""

    largest: float
    norm: float
    # The sum under fixed random signs. It moves by about the norm of any change, also by one that
    # keeps the tensor's own norm, such as a flipped sign.
    signed_sum: float
    not_finite: int

    def distance_to(self, other: Summary) -> float:
        """An estimate of the norm of the difference between the two tensors."""
        if self.not_finite != other.not_finite:
            return math.inf
        return max(_gap(self.norm, other.norm), _gap(self.signed_sum, other.signed_sum))


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Flat, and in the order of its indices. How it is cut depends only on its shape."""
    if tensor.numel() <= PIECE:
        if tensor.numel():
            yield tensor.reshape(-1)
        return
    rows = PIECE // (tensor.numel() // len(tensor))
    parts = tensor.split(rows) if rows else tensor.unbind()
    for part in parts:
        yield from pieces(part)


def summary_of(tensor: Tensor) -> Summary:
    largest, squares, signed_sum, not_finite = 0.0, 0.0, 0.0, 0.0
    for piece in pieces(tensor):
        piece = _real(piece)
        if piece.dtype is not torch.float64:
            piece = piece.float()  # on its own device, which may have no float64
        finite = piece.nan_to_num(0, 0, 0)
        signs = _signs(piece.device)[: len(piece)]
        parts = finite.abs().max(), finite.square().sum(), (finite * signs).sum()
        found = torch.stack([*parts, (finite != piece).sum().to(piece.dtype)]).tolist()
        largest = max(largest, found[0])
        squares += found[1]
        signed_sum += found[2]
        not_finite += found[3]
    return Summary(largest, math.sqrt(squares), signed_sum, int(not_finite))


def largest_gap(true: Tensor, piece: Tensor) -> float:
    """The largest absolute difference between two elements. A NaN equals a NaN."""
    one, two = _real(true).double(), _real(piece).double()
    if torch.equal(one, two):
        return 0.0
    same = (one == two) | (one.isnan() & two.isnan())
    return float((one - two).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max())


def rounding_of(dtype: torch.dtype, size: float, gradient_scale: float) -> float:
    """How far rounding can move a value of this size.

    A gradient that should be zero, such as a bias's before BatchNorm, is made of the rounding of
    the others. `gradient_scale` is their size, and 0 for what is no gradient.
    """
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    epsilon = torch.finfo(dtype).eps
    return math.sqrt(epsilon) / 3 * size + min(10 * epsilon, 1e-3) * gradient_scale


def _real(piece: Tensor) -> Tensor:
    if piece.is_complex():
        return torch.view_as_real(piece.resolve_conj()).reshape(-1)
    return piece


def _gap(one: float, other: float) -> float:
    if one == other or (math.isnan(one) and math.isnan(other)):  # a sum can overflow
        return 0.0
    gap = abs(one - other)
    return math.inf if math.isnan(gap) else gap


@functools.cache
def _signs(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (2 * PIECE,), generator=generator, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(device)
