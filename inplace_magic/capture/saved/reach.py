"""Tells that a write spares all the saved tensors on a storage, without a look at each of them.

A loop that fills a buffer row by row, while the earlier rows are saved, would otherwise take time
in the square of the rows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.modes import unobserved


class Reach:
    """Which elements of one storage are saved, and under which version counters."""

    @unobserved
    def __init__(self, on_storage: Tensor) -> None:
        self._bytes = on_storage.untyped_storage().nbytes()
        self._width = on_storage.element_size()
        elements = self._bytes // self._width
        self._saved = torch.zeros(elements, dtype=torch.bool, device=on_storage.device)
        self._counters: list[Tensor] = []
        self._is_complete = True

    @unobserved
    def add(self, tensor: Tensor, *, has_version: bool) -> None:
        marks = self._marks_of(tensor)
        if marks is None:
            self._is_complete = False
            return
        marks.fill_(True)
        if has_version and not self._knows_counter_of(tensor):
            handle = tensors.counter_handle(tensor)
            if handle is not None:
                self._counters.append(handle)

    @unobserved
    def is_spared_by(self, target: Tensor, index: Any) -> bool:
        """Whether a write to `target[index]` changes no saved element and no saved version."""
        marks = self._marks_of(target)
        if marks is None or not self._is_complete or self._knows_counter_of(target):
            return False
        try:
            return not marks[index].any()
        except (IndexError, RuntimeError, TypeError, ValueError):  # the write will raise it too
            return False

    def _knows_counter_of(self, tensor: Tensor) -> bool:
        return any(tensors.shares_counter(each, tensor) for each in reversed(self._counters))

    def _marks_of(self, tensor: Tensor) -> Tensor | None:
        if not tensors.is_dense(tensor) or tensor.element_size() != self._width:
            return None
        if tensor.untyped_storage().nbytes() != self._bytes:
            return None
        return self._saved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
