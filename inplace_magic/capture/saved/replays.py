"""Which checkpoint or custom backward the running thread is in."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from inplace_magic.capture.saved.packed import PackedRecord
from inplace_magic.capture.saved.reads import Reads


@dataclass(eq=False)
class Replay:
    """One recomputation of a checkpoint, or one run of a custom backward."""

    reads: Reads


class _Inside(threading.local):
    """On an accelerator, backward runs on other threads, each with its own of these."""

    first_run: Reads | None = None  # of the reentrant checkpoint whose forward is running
    replay: Replay | None = None
    recomputed: list[PackedRecord] | None = None  # what a checkpoint saves as it recomputes

    def leave_all(self) -> None:
        self.first_run = self.replay = self.recomputed = None


inside = _Inside()
