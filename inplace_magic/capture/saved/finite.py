"""Looks for NaN and infinity in tensors, unseen by the user's modes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.modes import is_watched_below_autograd, unobserved
from inplace_magic.capture.torch_api.tensors import dense_part, is_dense
from inplace_magic.trace import BadValues

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def _floats_of(tensor: Tensor | None) -> Tensor | None:
    """None where it has none that can be read. FSDP frees the storage under a live tensor."""
    if tensor is None or tensor.dtype not in _FLOATS:
        return None
    tensor = dense_part(tensor)
    return tensor if is_dense(tensor) and tensor.untyped_storage().nbytes() else None


@unobserved
def first_not_finite(tensors: Iterable[Tensor | None]) -> Tensor | None:
    """It waits for the device. A sum is the quickest test, but can itself overflow."""
    for tensor in tensors:
        floats = _floats_of(tensor)
        if floats is None or math.isfinite((floats.sum() if floats.dim() else floats).item()):
            continue
        if not floats.isfinite().all():
            return tensor
    return None


def is_finite_number(loss: Tensor) -> bool:
    """For every backward. `unobserved` costs more than the look, so it is left for onlookers."""
    is_plain = type(loss) is Tensor and loss.is_cpu and loss.dtype in _FLOATS and not loss.dim()
    if is_plain and not is_watched_below_autograd():
        return math.isfinite(loss.item())
    return first_not_finite([loss]) is None


@unobserved
def has_nan(tensor: Tensor | None) -> bool:
    floats = _floats_of(tensor)
    return floats is not None and bool(floats.isnan().any())


@unobserved
def gathered(earlier: Tensor | None, loss: Tensor) -> Tensor | None:
    """A number on the loss's device that is finite only if both are. Nothing waits for it."""
    floats = _floats_of(loss)
    if floats is None:
        return earlier
    zero = floats.sum() * 0
    return zero if earlier is None or earlier.device != zero.device else earlier + zero


@unobserved
def number_in(tensor: Tensor) -> float:
    """NaN where it cannot be read."""
    floats = _floats_of(tensor)
    return math.nan if floats is None else floats.item()


@unobserved
def any_is_huge(tensors: Iterable[Tensor | None], like: Tensor) -> bool:
    """Whether a finite element is near the square root of what that tensor's dtype can hold."""
    limit = math.sqrt(torch.finfo(like.dtype).max) / 16
    readable = (floats for floats in map(_floats_of, tensors) if floats is not None)
    return any(bool((floats.nan_to_num(0, 0, 0).abs() > limit).any()) for floats in readable)


def has_constant(arguments: Iterable[Any]) -> bool:
    """Whether one of them is a number such as `float("-inf")`."""
    return any(type(argument) is float and not math.isfinite(argument) for argument in arguments)


@unobserved
def described(tensor: Tensor, operands: Sequence[Any]) -> BadValues:
    """`operands` are read at its first bad element, if they all have one there."""
    tensor = dense_part(tensor)
    nans, bad = tensor.isnan(), ~tensor.isfinite()
    any_nan = bool(nans.any())
    first = int((nans if any_nan else bad).flatten().to(torch.uint8).argmax())
    found = []
    for operand in operands:
        if type(operand) in (int, float):
            found.append(float(operand))
        elif isinstance(operand, Tensor):
            if not is_dense(operand) or operand.is_complex() or not _fits(operand, tensor):
                found = []
                break
            found.append(float(operand.expand(tensor.shape).flatten()[first]))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return BadValues(int(bad.sum()), tensor.numel(), any_nan, dtype, tuple(found))


def _fits(operand: Tensor, result: Tensor) -> bool:
    sizes = zip(reversed(operand.shape), reversed(result.shape), strict=False)
    return operand.dim() <= result.dim() and all(own in (1, full) for own, full in sizes)
