"""A snapshot's tensors in a file, so that an extra run's copy is the only one in memory."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.verify.runs import Unverifiable


class SpilledTensors:
    """Takes the values out of some tensors. Those stay, empty, for their places in the objects."""

    def __init__(self, tensors: list[Tensor], path: Path) -> None:
        """Raises `Unverifiable`."""
        self._tensors, self._path = tensors, path
        try:
            torch.save([tensor.detach() for tensor in tensors], path)
        except (OSError, RuntimeError) as error:
            raise Unverifiable(f"there is no room to keep the starting state: {error}") from None
        for tensor in tensors:
            tensor.data = tensor.new_empty(0)

    def loaded(self) -> dict[int, Tensor]:
        """A new copy of the values, by the ids of the empty tensors. Views share one storage."""
        values = torch.load(self._path, map_location=_resizable, weights_only=True)
        return dict(zip(map(id, self._tensors), values, strict=True))


def _resizable(loaded: Any, device: str) -> Any:
    """A loaded storage is not, which would fail `resize_` and pass for one that NumPy shares."""
    storage = torch.UntypedStorage(loaded.nbytes(), device=device)
    storage.copy_(loaded)
    return storage


def spillable(wanted: Iterable[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
    """Those whose storage is all theirs, and is read as one dtype, as `torch.save` demands."""
    plain = {id(tensor): tensor for tensor in wanted if _is_plain(tensor)}
    dtypes: dict[int, set[torch.dtype | None]] = {}
    for tensor in plain.values():
        dtypes.setdefault(id(tensor.untyped_storage()), set()).add(tensor.dtype)
    for tensor in others:
        if id(tensor) not in plain and tensor.layout is torch.strided:
            dtypes.get(id(tensor.untyped_storage()), set()).add(None)
    return [tensor for tensor in plain.values() if len(dtypes[id(tensor.untyped_storage())]) == 1]


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
