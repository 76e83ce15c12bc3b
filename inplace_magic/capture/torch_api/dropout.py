"""Makes the two forms of dropout draw the same mask, where only one of them is fused."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin

_VF: Any = torch._VF  # where `F.dropout` looks its kernels up
_device_types: list[str] = []


def _dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    if input.device.type in _device_types and train and 0 < p < 1 and input.numel():
        return input.copy_(torch.dropout(input, p, train))
    return torch.dropout_(input, p, train)


_register_builtin(_dropout_, "aten::dropout_")  # or TorchScript could not compile `F.dropout`


@contextlib.contextmanager
def dropout_drawn_alike(device_type: str) -> Iterator[None]:
    """On this type of device, `inplace=True` then writes what `inplace=False` would return."""
    _device_types.append(device_type)
    _VF.dropout_ = _dropout_
    try:
        yield
    finally:
        _device_types.pop()
        if not _device_types:
            del _VF.dropout_
