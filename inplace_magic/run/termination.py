"""SIGTERM, as from a scheduler's time limit: write the report, and then die as the program would.

Nothing is raised in the program, since without a check its `except` and `finally` blocks would
not run either.
"""

import _thread
import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from inplace_magic.run import terminal

NOTE = "SIGTERM ended the run here. The rest of the program was not checked."
PATIENCE_SECONDS = 5  # for the main thread to come back from compiled code


def before_termination(last_words: Callable[[], object]) -> contextlib.AbstractContextManager[Any]:
    """Call `last_words` when a SIGTERM is about to kill this process.

    It is not called while the program handles or ignores the signal itself.
    """
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return contextlib.nullcontext()  # Windows ends a process without telling it
    return contextlib.closing(_DefaultAction(last_words))


@contextlib.contextmanager
def signals_handled(handler: Callable[[int, Any], object], *names: str) -> Iterator[None]:
    """A signal that is being ignored, as under `nohup`, stays so."""
    with contextlib.ExitStack() as undo:
        for name in names:
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) is not signal.SIG_IGN:
                previous = signal.signal(number, handler)  # None if compiled code had set it
                undo.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


def ignore(_number: int, _frame: object) -> None:
    """When one rank fails, its launcher stops the others, which may be writing their reports."""


def die() -> None:
    """By the signal itself, which is how a scheduler or a launcher knows what happened."""
    # Python's own `signal` cannot be called from the watchdog's thread.
    ctypes.CDLL(None).signal(int(signal.SIGTERM), None)
    os.kill(os.getpid(), signal.SIGTERM)


class _DefaultAction:
    """Our handler, from its making until `close`. The program is shown `SIG_DFL` in its place.

    Trainers call the handler that they find after their own, or install theirs only if they find
    none. Either would go wrong if they could see ours.
    """

    def __init__(self, last_words: Callable[[], object]) -> None:
        self._last_words = last_words
        self._set, self._get = signal.signal, signal.getsignal
        self._watchdog = _Watchdog()
        self._is_installed = True
        self._blocked_for_fork = threading.local()
        signal.signal, signal.getsignal = self._signal, self._getsignal
        if self._get(signal.SIGTERM) == signal.SIG_DFL:
            self._signal(signal.SIGTERM, signal.SIG_DFL)
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._unblock, after_in_child=self._in_child
        )

    def close(self) -> None:
        if not self._is_installed:
            return
        self._is_installed = False
        if self._get(signal.SIGTERM) == self._handle:
            self._set(signal.SIGTERM, signal.SIG_DFL)
        self._watchdog.close()
        if signal.signal == self._signal:
            signal.signal = self._set
        if signal.getsignal == self._getsignal:
            signal.getsignal = self._get

    def _signal(self, signalnum: int, handler: Any) -> Any:
        if signalnum != signal.SIGTERM or not self._is_installed:
            return self._set(signalnum, handler)
        if handler == signal.SIG_DFL:
            previous = self._set(signalnum, self._handle)
            self._watchdog.listen()
        else:
            previous = self._set(signalnum, handler)
            self._watchdog.stop_listening()
        return self._as_shown(previous)

    def _getsignal(self, signalnum: int) -> Any:
        return self._as_shown(self._get(signalnum))

    def _as_shown(self, handler: Any) -> Any:
        return signal.SIG_DFL if handler == self._handle else handler

    def _handle(self, number: int, frame: object) -> None:
        if self._get(signal.SIGTERM) != self._handle:
            return  # the program's handler got hold of ours after all, and has called it
        self._watchdog.answered.set()
        self._set(signal.SIGTERM, signal.SIG_IGN)
        try:
            with terminal.never_fatal("write the report"):
                self._last_words()
        finally:
            die()

    def _before_fork(self) -> None:
        """Python drops a signal that reaches a new child while that still has our handler."""
        if self._is_installed:
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            self._blocked_for_fork.by_us = signal.SIGTERM not in blocked

    def _in_child(self) -> None:
        self.close()
        self._unblock()

    def _unblock(self) -> None:
        if vars(self._blocked_for_fork).pop("by_us", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


class _Watchdog:
    """Ends a process that is stuck in compiled code, such as a collective whose peer has gone.

    A handler written in Python runs only once that code returns. But Python at once writes the
    signal's number to its "wakeup" descriptor, and a thread can wait for that.
    """

    def __init__(self) -> None:
        self.answered = threading.Event()
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        # Unlike a `Thread`, this is hidden from a program that joins all of its threads.
        _thread.start_new_thread(self._watch, ())

    def listen(self) -> None:
        self._replace_descriptor(-1, self._writer)

    def stop_listening(self) -> None:
        self._replace_descriptor(self._writer, -1)

    def close(self) -> None:
        self.stop_listening()
        with contextlib.suppress(OSError):
            os.close(self._writer)  # which ends the thread

    def _replace_descriptor(self, old: int, new: int) -> None:
        current = signal.set_wakeup_fd(new)
        if current not in (old, new):
            # It is an event loop's, which has closed it already if it is shutting down.
            with contextlib.suppress(OSError, ValueError):
                signal.set_wakeup_fd(current)

    def _watch(self) -> None:
        with contextlib.suppress(OSError), open(self._reader, "rb", buffering=0) as pipe:
            while numbers := pipe.read(64):
                if signal.SIGTERM in numbers and not self.answered.wait(PATIENCE_SECONDS):
                    terminal.say("no report: SIGTERM came during a call that did not return")
                    die()
