"""Runs a cell on a thread of its own, since Landlock can never be lifted from a thread."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from inplace_magic.quantities import counted
from inplace_magic.verify.runs import RunResult, Unverifiable
from inplace_magic.verify.sandbox import landlock
from inplace_magic.verify.sandbox.workspace import SECONDS_TO_END, Scratch

_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_TO_BREAK_OFF = 3  # a thread hears of it only when compiled code or a wait returns


def call_sealed(
    work: Callable[[], None], cell: CodeType, scratch: Scratch, control: RunControl
) -> None:
    """Raises what `work` does, or the reason why its run of `cell` was broken off."""
    thread = _SealedThread(work, cell, scratch)
    reason: BaseException | None = None
    while not thread.has_ended.is_set():
        try:
            if thread.ident is None:
                thread.start()
            reason = reason or _wait(thread, scratch, control)
            if reason and not thread.break_off():
                break  # the user's kernel must not hang with it
        except KeyboardInterrupt as interrupt:
            reason = interrupt
    if error := reason or thread.error:
        thread.error = reason = None  # its frames hold the copies
        raise error


def _wait(thread: _SealedThread, scratch: Scratch, control: RunControl) -> BaseException | None:
    """Gives the reason to wait no longer, unless the thread has ended."""
    deadline = None
    while not thread.has_ended.wait(_SECONDS_BETWEEN_LOOKS):
        if control.is_cancelled:
            return Cancelled()
        if effect := scratch.effect():
            deadline = deadline or time.monotonic() + SECONDS_TO_END
            if time.monotonic() > deadline:
                return Unverifiable.at_effect(effect)
    return None


class _SealedThread(threading.Thread):
    def __init__(self, work: Callable[[], None], cell: CodeType, scratch: Scratch) -> None:
        super().__init__(name="autograd-check", daemon=True)
        self._work, self._cell, self._scratch = work, cell, scratch
        self._variables = contextvars.copy_context()
        self.has_ended = threading.Event()
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            landlock.restrict(self._scratch.folder)
            self._variables.run(self._work)
        except BaseException as error:
            self.error = error
        finally:
            self.has_ended.set()

    def break_off(self) -> bool:
        """Whether it has ended. Only the cell's own code is broken off, and not our cleaning up."""
        deadline = None
        while not self.has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            if not self._is_in_cell():
                continue
            if deadline is None:
                deadline = time.monotonic() + _SECONDS_TO_BREAK_OFF
                thread, error = ctypes.c_ulong(self.ident or 0), ctypes.py_object(Cancelled)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
            elif time.monotonic() > deadline:
                return False
        return True

    def _is_in_cell(self) -> bool:
        innermost = sys._current_frames().get(self.ident or 0)
        frames = traceback.walk_stack(innermost) if innermost else ()
        return any(frame.f_code is self._cell for frame, _ in frames)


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
