"""Tensors that backward reads without autograd having saved them.

A checkpoint's body reads its weights and buffers again when it is recomputed, and a custom
backward reads what its forward left on `ctx`. That second reading is called the replay.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from inplace_magic.capture.saved.records import SavedRecord, TrackedStorage, tracked_storage
from inplace_magic.capture.saved.values import Layout
from inplace_magic.capture.torch_api.hook_stack import Hooks


class Reads:
    """What one checkpoint, or one custom Function's node, will read again."""

    def __init__(self, *, is_checkpoint: bool) -> None:
        self.is_checkpoint = is_checkpoint
        self._records: dict[TrackedStorage, list[SavedRecord]] = {}
        self._own: weakref.WeakSet[TrackedStorage] = weakref.WeakSet()  # made or written by it
        # A non-reentrant checkpoint drops what its ops save, and has them save it again in the
        # same order. These are the tensors of that recomputation that were spoiled within it.
        self.spoiled_saves: dict[int, SavedRecord] = {}
        self._saves = 0

    def number_next_save(self) -> int:
        self._saves += 1
        return self._saves - 1

    def records_on(self, tensor: Tensor) -> list[SavedRecord]:
        return self._records.get(tracked_storage(tensor), [])

    def is_new(self, tensor: Tensor) -> bool:
        """Whether it comes from outside the code, and has no record yet."""
        if tracked_storage(tensor) in self._own:
            return False
        layout = Layout.of(tensor)
        return all(record.layout != layout for record in self.records_on(tensor))

    def add(self, record: SavedRecord, tensor: Tensor) -> None:
        record.read_only_if_replayed = True
        self._records.setdefault(record.follow(tensor), []).append(record)

    def claim(self, tensor: Tensor) -> None:
        """What the code makes or writes for itself, such as a running average, may change."""
        storage = tracked_storage(tensor)
        self._own.add(storage)
        for record in self._records.pop(storage, ()):
            record.release()

    def release(self) -> None:
        for records in self._records.values():
            for record in records:
                record.release()
        self._records.clear()


# Keyed by the unpack hook, which each saved tensor holds: the entry goes when backward frees them.
_checkpoints: weakref.WeakKeyDictionary[Any, Reads] = weakref.WeakKeyDictionary()


def of_checkpoint(hooks: Hooks) -> Reads:
    """The reads of the non-reentrant checkpoint that has these hooks."""
    _, unpack = hooks
    if unpack not in _checkpoints:
        _checkpoints[unpack] = Reads(is_checkpoint=True)
    return _checkpoints[unpack]
