"""A tensor's shape, dtype and device, as plain data for the report."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.nodes import Node, results_of
from inplace_magic.report import TensorInfo


def describe(tensor: Tensor) -> TensorInfo:
    shape = () if tensor.is_nested else tensor.shape
    return _info(_plain(shape), tensor.dtype, tensor.device)


def describe_result(node: Node) -> TensorInfo | None:
    """The first result of the op that made this node."""
    results = results_of(node)
    if not results:
        return None
    shape, dtype, device = results[0]
    return _info(_plain(shape), dtype, device)


def _plain(shape: object) -> tuple[int, ...]:
    """With -1 for a symbolic size."""
    if not isinstance(shape, tuple | list):
        return ()
    return tuple(size if type(size) is int else -1 for size in shape)


@functools.lru_cache(maxsize=1024)  # a large graph repeats a few shapes
def _info(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> TensorInfo:
    return TensorInfo(shape, str(dtype).removeprefix("torch."), str(device))
