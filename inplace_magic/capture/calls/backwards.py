"""The backward that is running, and the latest that have ended."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from inplace_magic.capture.calls.sites import Call

MAX_BACKWARDS = 1024  # remembered, to tell which one freed or retained a graph


class Backward(NamedTuple):
    """One run of autograd's engine."""

    call: Call
    keeps_graph: bool


class BackwardLog:
    """The outermost backwards. One that runs inside another, as a checkpoint's, is part of it."""

    def __init__(self) -> None:
        self.count = 0
        self.running: Backward | None = None
        self.ended: deque[Backward] = deque(maxlen=MAX_BACKWARDS)
        # Raises the running backward's error again, where the graph shows no way to do that.
        self.retry: Callable[[], object] | None = None

    def since(self, node_number: int) -> list[Backward]:
        """Those that began after this node was made, oldest first."""
        return [each for each in self.ended if each.call.first_node > node_number]
