"""The record that a hooked slot holds in place of its tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from inplace_magic.capture.saved.reads import Reads
from inplace_magic.capture.saved.records import SavedRecord


class PackedRecord(SavedRecord):
    """What our pack hook gives autograd to keep."""

    # For the text of PyTorch's error.
    output_number = 0
    producer: str | None = None  # the name of the node that made a saved result

    # Under the user's own hooks, ours hold only what theirs packed.
    user_packed: Any = None
    user_unpack: Callable[[Any], Tensor] | None = None

    # Where those hooks are a checkpoint's.
    checkpoint: Reads | None = None
    save_number = -1
