"""What backward reads as it runs: from a hooked slot, in a checkpoint, and from `ctx`.

A checkpoint's body reads its weights and buffers again when it is recomputed, and a custom
backward reads what its forward left on `ctx`. That second reading is called the replay.

What a node was given is kept, so that it can run again on other values: to unpack a second time
would run the user's hook again, and a checkpoint refuses that.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from inplace_magic.capture.saved.records import SavedRecord, TrackedStorage, tracked_storage
from inplace_magic.capture.saved.values import Strides
from inplace_magic.capture.torch_api import nodes
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.slots import Hooks

Unpacked = dict[object, Tensor]  # by what the slot holds

given_to: dict[Node, Unpacked] = {}  # for the nodes of a running backward that may be run again


class Reads:
    """What one checkpoint, or one custom Function's node, will read again."""

    def __init__(self, *, is_checkpoint: bool) -> None:
        self.is_checkpoint = is_checkpoint
        self._records: dict[TrackedStorage, list[SavedRecord]] = {}
        self._own: weakref.WeakSet[TrackedStorage] = weakref.WeakSet()  # made or written by it
        # A non-reentrant checkpoint drops what its ops save, and has them save it again in the
        # same order. These are the tensors of that recomputation that were spoiled within it.
        self.spoiled_saves: dict[int, SavedRecord] = {}
        self.save_numbers = itertools.count()

    def records_on(self, tensor: Tensor) -> list[SavedRecord]:
        return self._records.get(tracked_storage(tensor), [])

    def is_new(self, tensor: Tensor) -> bool:
        """Whether it comes from outside the code, and has no record yet."""
        if tracked_storage(tensor) in self._own:
            return False
        layout = Strides.of(tensor)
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


class PackedRecord(SavedRecord):
    """What our pack hook gives autograd to keep."""

    # Under the user's own hooks, ours hold only what theirs packed.
    user_packed: Any = None
    user_unpack: Callable[[Any], Tensor] | None = None

    # Where those hooks are a checkpoint's.
    checkpoint: Reads | None = None
    save_number = -1


class _Inside(threading.local):
    """On an accelerator, backward runs on other threads, each with its own of these."""

    first_run: Reads | None = None  # of the reentrant checkpoint whose forward is running
    replay: Reads | None = None  # of the checkpoint or the custom backward that is reading again
    recomputed: list[PackedRecord] | None = None  # what a checkpoint saves as it recomputes
    substitutes: Unpacked | None = None  # what our unpack hook gives to a node that is run by hand


inside = _Inside()


def keep(packed: object, tensor: Tensor) -> None:
    """For the running node, if that was asked for."""
    given = given_to.get(nodes.running_node())
    if given is not None:
        given[packed] = tensor
