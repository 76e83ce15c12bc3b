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
_SECONDS_BETWEEN_NEWS = 0.25
_LONGEST_SILENCE = 5  # seconds. The page gives up on a kernel that says nothing


def call_sealed(work: Callable[[], None], scratch: Scratch, control: RunControl) -> None:
    """Raises what `work` does, or the reason why its run of the cell was broken off."""
    has_ended = threading.Event()
    errors: list[BaseException] = []

    def run() -> None:
        try:
            landlock.restrict(scratch.folder)
            work()
        except BaseException as error:
            errors.append(error)
        finally:
            has_ended.set()

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=[run], name="autograd-check", daemon=True)
    while not has_ended.is_set():
        try:
            if thread.ident is None:
                thread.start()
            if not errors:
                _wait(has_ended, scratch, control)
            if not _break_off(thread, has_ended, control):
                break  # the user's kernel must not hang with it
        except (KeyboardInterrupt, Cancelled, Unverifiable) as reason:
            errors.insert(0, reason)
    if errors:
        del errors[1:]  # their frames hold the copies
        raise errors.pop()


def _wait(has_ended: threading.Event, scratch: Scratch, control: RunControl) -> None:
    """Raises the reason to wait no longer."""
    deadline = None
    while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
        control.raise_if_cancelled()
        if effect := scratch.effect():
            deadline = deadline or time.monotonic() + SECONDS_TO_END
            if time.monotonic() > deadline:
                raise Unverifiable.at_effect(effect)


def _break_off(thread: threading.Thread, has_ended: threading.Event, control: RunControl) -> bool:
    """Whether it has ended. Only the cell's own code is broken off, and not our cleaning up."""
    deadline, ident = None, thread.ident or 0
    while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
        if not control.is_in_cell(sys._current_frames().get(ident)):
            continue
        if deadline is None:
            deadline = time.monotonic() + _SECONDS_TO_BREAK_OFF
            error = ctypes.py_object(Cancelled)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), error)
        elif time.monotonic() > deadline:
            return False
    return True


class Cancelled(BaseException):
    """Not a `KeyboardInterrupt`, on which a training loop may save its model: here, the copy."""


class RunControl:
    """The progress of one verification, and its cancelling.

    Only the cell's own code is ever broken off. An exception anywhere else could come while the
    user's variables are being put back.
    """

    def __init__(self) -> None:
        self.is_cancelled = False
        self._doing: tuple[str, RunResult | None] = "copying your variables", None
        self._cell: CodeType | None = None

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise Cancelled

    @contextlib.contextmanager
    def attended(self, tell: Callable[[str], None]) -> Iterator[None]:
        """While this lasts, `tell` gets the progress, and an interrupt of the kernel cancels."""
        ended = threading.Event()
        teller = threading.Thread(target=self._tell_progress, args=(tell, ended), daemon=True)
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                earlier = signal.signal(signal.SIGINT, self._on_interrupt)
                undo.callback(signal.signal, signal.SIGINT, earlier)
            teller.start()
            undo.callback(teller.join)
            undo.callback(ended.set)
            yield

    @contextlib.contextmanager
    def running(self, cell: CodeType, doing: str, result: RunResult) -> Iterator[None]:
        self._cell, self._doing = cell, (doing, result)
        self.raise_if_cancelled()
        try:
            yield
        finally:
            # The cell may have caught it, and a run that ended early must not get a verdict.
            self.raise_if_cancelled()

    def is_in_cell(self, innermost: FrameType | None) -> bool:
        frames = traceback.walk_stack(innermost) if innermost else ()
        return any(frame.f_code is self._cell for frame, _ in frames)

    def _on_interrupt(self, _number: int, frame: FrameType | None) -> None:
        self.is_cancelled = True
        if self.is_in_cell(frame):
            raise Cancelled

    def _tell_progress(self, tell: Callable[[str], None], ended: threading.Event) -> None:
        """From a thread, so that cancelling cannot break off a message that is half sent."""
        told, due = "", 0.0
        while not ended.is_set():
            progress, result = self._doing
            if result and result.backwards:
                progress += f", {counted(result.backwards, 'backward')} so far"
            if progress != told or time.monotonic() > due:
                tell(progress)
                told, due = progress, time.monotonic() + _LONGEST_SILENCE
            ended.wait(_SECONDS_BETWEEN_NEWS)
