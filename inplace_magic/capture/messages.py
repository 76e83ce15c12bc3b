"""PyTorch's version error, which a hooked tensor must raise for itself."""

from __future__ import annotations

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture import torch_private
from inplace_magic.capture.error_texts import STALE

_TRANSLATED = ("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double")
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")


class Versions(NamedTuple):
    found: int
    expected: int


def versions_in(message: str) -> Versions | None:
    match = _VERSIONS.search(message) if STALE in message else None
    return Versions(int(match[1]), int(match[2])) if match else None


def stale_error(tensor: Tensor, expected: int, node: str | None, output: int) -> RuntimeError:
    sample = _sample(torch.is_anomaly_enabled())
    origin = ""
    if node is not None:
        # Newer releases name the forward op: `Exp` and `Sum1`, for `ExpBackward0`, `SumBackward1`.
        name = node if "Backward" in sample else re.sub(r"Backward(0$|(?=\d*$))", "", node)
        origin = f", which is output {output} of {name},"
    return RuntimeError(
        f"{STALE}: [{_type_text(tensor)} {torch_private.size_text(tensor)}]{origin} "
        f"is at version {torch_private.version(tensor)}; "
        f"expected version {expected} instead.{sample.partition(' instead.')[2]}"
    )


def _type_text(tensor: Tensor) -> str:
    """C++'s name for the type, of which PyTorch translates only the oldest into Python's."""
    scalar = tensor.type().rpartition(".")[2].removesuffix("Tensor")
    device = tensor.device.type
    if scalar in _TRANSLATED and device in ("cpu", "cuda"):
        return tensor.type()
    layout = "Sparse" if tensor.is_sparse else ""
    return f"{layout}{'Meta' if device == 'meta' else device.upper()}{scalar}Type"


@functools.cache
def _sample(anomaly_mode: bool) -> str:
    """The installed release's own words, from a new thread, which has no hooks or modes."""

    def provoke() -> str:
        result = torch.ones(1, requires_grad=True).exp()
        result.detach().zero_()
        return torch_private.saved_result_failure(result.grad_fn)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(provoke).result()
