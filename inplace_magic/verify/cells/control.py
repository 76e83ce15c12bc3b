"""Lets whoever waits for a verification see how far it is, and stop it."""

from __future__ import annotations

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

from inplace_magic.quantities import counted
from inplace_magic.verify.runs import RunResult


class Cancelled(BaseException):
    """Not a `KeyboardInterrupt`, on which a training loop may save its model: here, the copy."""


class RunControl:
    """The progress of one verification, which any thread may read, and its cancelling.

    Only the cell's own code is ever broken off. An exception anywhere else could come while the
    user's variables are being put back.
    """

    def __init__(self) -> None:
        self.is_cancelled = False
        self._doing: tuple[str, RunResult | None] = "copying your variables", None
        self._cell: CodeType | None = None

    def progress(self) -> str:
        doing, result = self._doing
        if result is None or not result.backwards:
            return doing
        return f"{doing}, {counted(result.backwards, 'backward')} so far"

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise Cancelled

    @contextlib.contextmanager
    def taking_interrupts(self) -> Iterator[None]:
        """While this lasts, an interrupt of the kernel cancels the verification."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier = signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, earlier)

    @contextlib.contextmanager
    def running(self, cell: CodeType, doing: str, result: RunResult) -> Iterator[None]:
        self._cell, self._doing = cell, (doing, result)
        self.raise_if_cancelled()
        try:
            yield
        finally:
            # The cell may have caught it, and a run that ended early must not get a verdict.
            self.raise_if_cancelled()

    def _on_interrupt(self, _number: int, frame: FrameType | None) -> None:
        self.is_cancelled = True
        if any(each.f_code is self._cell for each, _ in traceback.walk_stack(frame)):
            raise Cancelled
