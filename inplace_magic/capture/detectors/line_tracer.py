"""Calls back after each line of Python that the user's code or a library runs on this thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from inplace_magic.capture.calls.stack import calling_frame, outward_from
from inplace_magic.capture.torch_api.modes import never_compile
from inplace_magic.code import source

AfterLine = Callable[[FrameType, int], object]  # gets the frame, and an offset in the line that ran

_UNTRACED = ("numpy", "IPython", "ipykernel", "traitlets", "zmq", "_pytest", "pluggy", "tqdm")
_THREADING = ("threading", "concurrent", "multiprocessing", "queue")
_HOST_THREADS = (*_UNTRACED, "tornado", "asyncio", "debugpy", "execnet")


class LineTracer:
    """A trace function for `sys.settrace`, which can be switched on in the middle of a frame."""

    def __init__(self, boundary: CodeType | None, after_line: AfterLine) -> None:
        self.is_on = False
        self._boundary = boundary
        self._after_line = after_line
        self._thread = threading.get_ident()
        self._line_starts: dict[int, int] = {}  # for each traced frame, where its line began
        self._used_threads = False  # a thread can have written and ended within one line
        # Python 3.11 only borrows a trace function while it calls it. If a finalizer runs just
        # then and stops the tracing, a bound method with no other holder is used after it is freed.
        self._trace_call, self._trace_line = self._on_call, self._on_line

    def start(self) -> bool:
        """False if another trace function is in the way."""
        if self._is_tracing() or threading.get_ident() != self._thread:
            return True
        if sys.gettrace() is not None:
            return False
        self.is_on = True
        for frame in outward_from(calling_frame(), self._boundary):
            if _is_traced(frame):
                frame.f_trace = self._trace_line
                self._line_starts[id(frame)] = frame.f_lasti
        sys.settrace(self._trace_call)
        return True

    def stop(self) -> None:
        if self._is_tracing():
            sys.settrace(None)
        for frame in outward_from(calling_frame()):
            if frame.f_trace == self._on_line:
                frame.f_trace = None
        self.is_on = False
        self._line_starts.clear()

    def running_frame(self) -> FrameType | None:
        """The innermost frame that is being traced."""
        return _innermost_traced(calling_frame()) if self._is_tracing() else None

    def is_alone(self) -> bool:
        """Whether every other thread belongs to the notebook or the test runner."""
        if self._used_threads:
            return False
        for ident, innermost in sys._current_frames().items():
            if ident != threading.get_ident():
                packages = set(map(_package, outward_from(innermost)))
                if packages.isdisjoint(_HOST_THREADS):
                    return False
        return True

    def _is_tracing(self) -> bool:
        """A debugger replaces our trace function, and its `continue` leaves none."""
        return self.is_on and sys.gettrace() == self._on_call

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if not _is_traced(frame):
            if frame.f_back is not None and _is_traced(frame.f_back):
                self._used_threads |= _package(frame) in _THREADING
            return None
        # Whatever changed up to here was the caller's doing.
        caller = _innermost_traced(frame.f_back)
        if caller is not None:
            self._after_line(caller, caller.f_lasti)
        return self._trace_line

    def _on_line(self, frame: FrameType, event: str, _argument: Any) -> Any:
        started = self._line_starts.pop(id(frame), None)
        if started is not None:
            self._after_line(frame, started)
        if not self.is_on:
            return None
        if event != "return":
            self._line_starts[id(frame)] = frame.f_lasti
        return self._trace_line


for _method in (LineTracer._on_call, LineTracer._on_line):
    never_compile(_method)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_traced(frame: FrameType) -> bool:
    origin = source.origin_of(frame.f_code.co_filename)
    if origin == "user":
        return not frame.f_code.co_filename.startswith("<string>")
    package = _package(frame)
    is_hidden = package in _UNTRACED or package in sys.stdlib_module_names
    return origin == "library" and not is_hidden


def _innermost_traced(frame: FrameType | None) -> FrameType | None:
    return next(filter(_is_traced, outward_from(frame)), None)
