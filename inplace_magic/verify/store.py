"""The true values of a run: its losses, gradients and variables, kept in files piece by piece."""

from __future__ import annotations

import functools
import io
import math
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture import (
    EndedBackward,
    dtypes_behind,
    leaves_behind,
    named_tensors,
    plain_values,
)

PIECE = 1 << 17  # elements
LOOKS_AT_DTYPES = 4  # backwards

Moment = Literal["backward", "end"]


class Item(NamedTuple):
    """One dense tensor to keep or to compare."""

    name: str
    tensor: Tensor
    is_gradient: bool
    leaf: Tensor | None = None  # whose gradient it is, where only that tells it from the others


@dataclass
class Items:
    """What one moment of a run has to show."""

    found: list[Item] = field(default_factory=list)
    dtypes: set[torch.dtype] = field(default_factory=set)  # that went into them, if looked at
    unread: bool = False  # there was a gradient whose values cannot be read

    @property
    def has_all_gradients(self) -> bool:
        return not self.unread and any(item.is_gradient for item in self.found)

    def add(self, name: str, tensor: object, is_gradient: bool, leaf: Tensor | None = None) -> None:
        if not isinstance(tensor, Tensor):
            return
        values = plain_values(tensor)
        if values is None:
            self.unread |= is_gradient
            return
        if leaf is not None:
            leaf = plain_values(leaf)
        self.found.append(Item(name, values, is_gradient, leaf))


def receivers_of(ended: EndedBackward) -> list[Tensor]:
    """The tensors to whose `.grad` this backward added."""
    request = ended.request
    if not request.accumulates:
        return []
    if request.inputs:
        return [given for given in request.inputs if isinstance(given, Tensor)]
    return leaves_behind(request.outputs)


def of_backward(ended: EndedBackward, number: int, nested: list[Tensor]) -> Items:
    """`nested` are the receivers of the backwards inside it, which its own graph does not show."""
    items = Items()
    if ended.returned is None:
        return items
    outputs = ended.request.outputs
    if number <= LOOKS_AT_DTYPES:
        items.dtypes = dtypes_behind(outputs)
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
    items, names = Items(), list(variables)
    # The search starts only from public identifiers.
    numbered = {f"v{index}": variables[name] for index, name in enumerate(names)}
    for path, tensor in named_tensors(numbered):
        name = re.sub(r"^v(\d+)", lambda match: names[int(match[1])], path)
        items.add(f"`{name}`", tensor, False)
        if tensor.is_leaf:
            items.add(f"the gradient of `{name}`", tensor.grad, True)
    return items


class Entry(NamedTuple):
    """One true tensor."""

    name: str
    is_gradient: bool
    shape: tuple[int, ...]
    dtype: torch.dtype
    summary: Summary
    leaf: Summary | None  # of the tensor whose gradient it is
    offset: int | None  # of its bytes. None if only the summary is kept


class StoreWriter:
    """Writes the backwards of a run in their order, and then its variables."""

    def __init__(self, folder: Path) -> None:
        self._index = (folder / "entries").open("wb", buffering=0)  # a fork must flush nothing
        self._bytes = (folder / "tensors").open("wb", buffering=0)

    def entry_for(self, item: Item, *, whole: bool) -> Entry:
        tensor, offset, leaf = item.tensor, None, None
        if whole:
            offset = self._bytes.tell()
            for piece in pieces(tensor):
                buffer, view = _buffer_like(piece)
                view.copy_(piece)
                _write_all(self._bytes, buffer)
        if item.leaf is not None:
            leaf = summary_of(item.leaf)
        shape, summary = tuple(tensor.shape), summary_of(tensor)
        return Entry(item.name, item.is_gradient, shape, tensor.dtype, summary, leaf, offset)

    def add(self, moment: Moment, entries: list[Entry]) -> None:
        _write_all(self._index, pickle.dumps((moment, entries)))

    def close(self) -> None:
        self._index.close()
        self._bytes.close()


class StoreReader:
    """Reads them back in the same order."""

    def __init__(self, folder: Path) -> None:
        self._index = (folder / "entries").open("rb")
        self._bytes = (folder / "tensors").open("rb")

    def next_entries(self, moment: Moment) -> list[Entry] | None:
        """None if the true run had ended, or came to another kind of moment next."""
        if not self._index.peek(1):
            return None
        kept, entries = pickle.load(self._index)
        return entries if kept == moment else None

    def pieces_at(self, offset: int, like: Tensor) -> Iterator[Tensor]:
        """A kept tensor, cut as this one of the same shape and dtype is."""
        self._bytes.seek(offset)
        for piece in pieces(like):
            buffer, view = _buffer_like(piece)
            self._bytes.readinto(buffer)
            yield view

    def close(self) -> None:
        self._index.close()
        self._bytes.close()


def _buffer_like(piece: Tensor) -> tuple[bytearray, Tensor]:
    buffer = bytearray(piece.nbytes)
    return buffer, torch.frombuffer(buffer, dtype=piece.dtype)


def _write_all(file: io.FileIO, content: bytes | bytearray) -> None:
    """A full disk takes a part without complaint, and raises at the next try."""
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]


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


def largest_gap(true_pieces: Iterable[Tensor], other: Tensor) -> float:
    """The largest absolute difference between two elements. A NaN equals a NaN."""
    largest = 0.0
    for true, piece in zip(true_pieces, pieces(other), strict=True):
        one, two = _real(true).double(), _real(piece.cpu()).double()
        if not torch.equal(one, two):
            same = (one == two) | (one.isnan() & two.isnan())
            gaps = (one - two).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
            largest = max(largest, float(gaps.max()))
    return largest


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
