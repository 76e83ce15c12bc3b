"""Builds PyTorch's version error, which a hooked tensor must raise for itself."""

from __future__ import annotations

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.messages import VERSION_ERROR
from inplace_magic.capture.torch_api.modes import overrides_disabled, unobserved
from inplace_magic.capture.torch_api.slots import Slot
from inplace_magic.capture.torch_api.tensors import version

_TRANSLATED = ("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double")
_COMPRESSED = torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc
_LAYOUTS = {torch.sparse_coo: "Sparse", **dict.fromkeys(_COMPRESSED, "SparseCsr")}


def version_error(tensor: Tensor, expected: int, node: str | None, output: int) -> RuntimeError:
    """The error for a tensor that is result number `output` of the node with this name.

    PyTorch gives the number only of an op's own saved result. For a saved input it says 0.
    """
    sample = _sample(torch.is_anomaly_enabled())
    origin = ""
    if node is not None:
        # Newer releases name the forward op: `Exp` and `Sum1`, for `ExpBackward0`, `SumBackward1`.
        if "Backward" not in sample:
            node = re.sub(r"Backward(0$|(?=\d*$))", "", node)
        origin = f", which is output {output} of {node},"
    hint = sample.partition(" instead.")[2]
    return RuntimeError(
        f"{VERSION_ERROR}: [{_type_text(tensor)} {_size_text(tensor)}]{origin} "
        f"is at version {version(tensor)}; expected version {expected} instead.{hint}"
    )


def _type_text(tensor: Tensor) -> str:
    """C++'s name for the type, of which PyTorch translates only the oldest into Python's."""
    scalar, device = _scalar_name(tensor.dtype), tensor.device.type
    layout = _LAYOUTS.get(tensor.layout, "")
    if scalar not in _TRANSLATED or device not in ("cpu", "cuda"):
        backend = "Meta" if device == "meta" else device.upper()
        return f"{layout}{backend}{scalar}Type"
    module = "torch.cuda" if device == "cuda" else "torch"
    if tensor.is_sparse:
        return f"{module}.sparse.{scalar}Tensor"
    return f"{layout}{module}.{scalar}Tensor"


@unobserved
def _scalar_name(dtype: torch.dtype) -> str:
    """From a view, since to make a tensor of some dtypes gives a warning."""
    sample = torch.empty(16, dtype=torch.uint8, device="cpu").view(dtype)
    return sample.type().removeprefix("torch.").removesuffix("Tensor")


def _size_text(tensor: Tensor) -> str:
    if tensor.is_nested and tensor.layout is torch.strided:
        return str(tensor._nested_tensor_size().tolist())
    return f"[{', '.join(map(str, tensor.shape))}]"


@functools.cache
def _sample(anomaly_mode: bool) -> str:
    """The installed release's own words, from a new thread, which has no hooks."""

    def provoke() -> str:
        with overrides_disabled():  # a running check follows the thread
            result = torch.ones(1, requires_grad=True).exp()
            result.detach().zero_()
            return Slot(result.grad_fn, "result", 0, None).failure() or ""

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(provoke).result()
