"""The numbers in a tensor of any layout, as an ordinary dense tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.modes import unobserved
from inplace_magic.capture.torch_api.tensors import is_dense, is_real, is_wrapped

_C: Any = torch._C


@unobserved
def plain_values(tensor: Tensor) -> Tensor | None:
    """No copy is made of a dense tensor. None where the values cannot be read."""
    while is_wrapped(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    if not is_real(tensor) or _C._functorch.is_legacy_batchedtensor(tensor):
        return None
    tensor = tensor.detach()
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if not is_dense(tensor):
        return tensor.to_dense()
    if tensor.numel() and not tensor.untyped_storage().nbytes():  # FSDP has freed it
        return None
    return tensor
