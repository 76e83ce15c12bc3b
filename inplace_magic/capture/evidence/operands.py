"""What a write's operands are like, which decides whether its out-of-place form gives the same."""

from __future__ import annotations

import torch
from torch import Tensor

from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.ops import Args
from inplace_magic.trace import Operands


def describe(target: Tensor, args: Args, arguments: list[Tensor]) -> Operands:
    """`arguments` are the tensors among `args` and the keywords."""
    dtype = target.dtype
    others = {each.dtype for each in arguments} - {dtype}
    return Operands(
        promotes=any(torch.promote_types(each, dtype) != dtype for each in others),
        mixed=bool(others),
        autocast=tensors.is_any_autocast_on(),
        integral=not (dtype.is_floating_point or dtype.is_complex),
        strided=target.layout is not torch.strided or not target.is_contiguous(),
        partial_mask=len(args) < 2 or not _is_full_mask(args[1], target),
    )


def filled_dimension(target: Tensor, args: Args) -> int | None:
    """1 for `x[:, t] = y`, if `y` is just like that slice."""
    if len(args) != 3 or type(args[2]) is not Tensor or args[2].dtype != target.dtype:
        return None
    indices = args[1] if type(args[1]) is tuple else (args[1],)
    taken = [
        at for at, each in enumerate(indices) if not (type(each) is slice and each == slice(None))
    ]
    if len(taken) != 1 or type(indices[taken[0]]) is not int:
        return None
    shape = [size for at, size in enumerate(target.shape) if at != taken[0]]
    return taken[0] if list(args[2].shape) == shape and args[2].device == target.device else None


def _is_full_mask(mask: object, target: Tensor) -> bool:
    if type(mask) is not Tensor or mask.dtype is not torch.bool or target.is_nested:
        return False
    return mask.shape == target.shape and mask.device == target.device
