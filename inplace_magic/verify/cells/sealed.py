"""Runs a cell on a thread of its own, since Landlock can never be lifted from a thread."""

from __future__ import annotations

import contextvars
import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import CodeType

from inplace_magic.verify.cells.control import Cancelled, RunControl
from inplace_magic.verify.runs import Unverifiable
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
