"""Works on a tensor piece by piece, so that no temporary is as large as the tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

PIECE = 1 << 17  # elements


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
