"""For --deep: names the line of a write that is made outside torch, such as NumPy's.

No call announces such a write. So while a saved tensor's memory is exposed, we compare it after
every line of Python.
"""

from __future__ import annotations

import ast
import sys
import threading
import weakref
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_magic.capture import names, torch_private, values
from inplace_magic.capture.exposure import Exposure
from inplace_magic.capture.history import WriteEvent, history_of
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.sites import Call, Site, tick
from inplace_magic.capture.state import Run
from inplace_magic.capture.watch import Watch, index_pending
from inplace_magic.code import source

_UNTRACED = ("numpy", "IPython", "ipykernel", "traitlets", "zmq", "_pytest", "pluggy", "tqdm")
_THREADING = ("threading", "concurrent", "multiprocessing", "queue")
_HOST_THREADS = (*_UNTRACED, "tornado", "asyncio", "debugpy", "execnet")


class LineTracer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._thread = threading.get_ident()
        self._watches: list[weakref.ref[Watch]] = []
        self._running: dict[int, int] = {}  # for each traced frame, where its current line began
        self._exposure = Exposure(run)
        self._on = False
        self._used_threads = False  # a thread can have written and ended within one line

    def watch_if_exposed(self, watch: Watch) -> None:
        tensor = watch.current()
        if tensor is not None and self._exposure.includes(tensor):
            self.watch(watch)

    @guarded
    def watch_storage_of(self, tensor: Tensor) -> None:
        """It is about to be handed to NumPy, or to whoever asked for its address."""
        self._exposure.add(tensor)
        index_pending()
        for each in history_of(tensor).watching():
            self.watch(each)

    def watch(self, watch: Watch) -> None:
        if watch.original is None or watch.values_unused or watch.traced:
            return
        watch.traced = True
        self._watches.append(weakref.ref(watch))
        if not self._on and threading.get_ident() == self._thread:
            self._start()

    def settle(self, watch: Watch) -> None:
        """Before a torch call writes, so that it is not blamed for an earlier change."""
        if watch.original is not None and not watch.values_unused and watch.has_changed_again():
            frame = _innermost_traced(sys._getframe()) if self._on else None
            if frame is not None:
                self._blame(watch, frame, frame.f_lasti)

    def stop(self) -> None:
        if self._on and sys.gettrace() == self._on_call:
            sys.settrace(None)
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_trace == self._on_line:
                frame.f_trace = None
            frame = frame.f_back
        self._on = False
        self._running.clear()

    def _start(self) -> None:
        if sys.gettrace() is not None:
            self._run.note(
                "A debugger or coverage tool is tracing this thread, so --deep cannot name the "
                "line of a write that is made outside torch."
            )
            return
        self._on = True
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if _is_traced(frame):
                frame.f_trace = self._on_line
                self._running[id(frame)] = frame.f_lasti
            frame = None if frame.f_code is self._run.tracker.boundary else frame.f_back
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if not _is_traced(frame):
            by_user = frame.f_back is not None and _is_traced(frame.f_back)
            self._used_threads |= by_user and _package(frame) in _THREADING
            return None
        # Whatever changed up to here was the caller's doing.
        if (caller := _innermost_traced(frame.f_back)) is not None:
            self._compare(caller, caller.f_lasti)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _argument: Any) -> Any:
        started = self._running.pop(id(frame), None)
        if started is not None:
            self._compare(frame, started)
        if self._on and event != "return":
            self._running[id(frame)] = frame.f_lasti
        return self._on_line if self._on else None

    @guarded
    def _compare(self, frame: FrameType, offset: int) -> None:
        alive = [w for ref in self._watches if (w := ref()) and w.original is not None]
        alive = [watch for watch in alive if not watch.is_stale()]
        self._watches = [weakref.ref(watch) for watch in alive]
        for watch in alive:
            if watch.has_changed_again():
                self._blame(watch, frame, offset)
        if not alive:
            self.stop()

    def _blame(self, watch: Watch, frame: FrameType, offset: int) -> None:
        call = Call()
        call.site = Site("write outside torch", frame, self._run.tracker.boundary)
        call.site.frames[-1] = frame.f_code, offset
        call.site.whole_statement = True
        call.counts, call.time, call.first_node = (), tick(), torch_private.next_node_number()
        if not (watch.writes or watch.suspects):
            self._run.spoiled.add(watch)
        if (not self._used_threads and _others_are_idle()) or _mentions(frame, offset, watch):
            watch.blame(WriteEvent(call, None, None, route="outside"))
        elif not watch.suspects:
            watch.suspects = (call,)


for _method in (LineTracer._on_call, LineTracer._on_line):
    torch_private.never_compile(_method)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_traced(frame: FrameType) -> bool:
    if source.origin_of(frame.f_code.co_filename) == "user":
        return not frame.f_code.co_filename.startswith("<string>")
    package = _package(frame)
    hidden = package in _UNTRACED or package in sys.stdlib_module_names
    return not hidden and source.origin_of(frame.f_code.co_filename) == "library"


def _innermost_traced(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not _is_traced(frame):
        frame = frame.f_back
    return frame


def _others_are_idle() -> bool:
    """Whether every other thread belongs to the notebook or the test runner."""
    for ident, innermost in sys._current_frames().items():
        frame: FrameType | None = None if ident == threading.get_ident() else innermost
        packages = set()
        while frame is not None:
            packages.add(_package(frame))
            frame = frame.f_back
        if packages and packages.isdisjoint(_HOST_THREADS):
            return False
    return True


def _mentions(frame: FrameType, offset: int, watch: Watch) -> bool:
    """Whether the statement assigns into, or calls with, something on the tensor's memory."""
    statement = source.locate(frame.f_code, offset).statement
    memory = names.memory_of(watch.current())
    if statement is None or memory is None or hasattr(statement, "body"):
        return False
    written = [
        node.target if isinstance(node, ast.AugAssign) else node
        for node in ast.walk(statement)
        if isinstance(node, ast.AugAssign) or isinstance(getattr(node, "ctx", None), ast.Store)
    ] or [statement]
    used = {n.id for part in written for n in ast.walk(part) if isinstance(n, ast.Name)}
    scope = {**frame.f_globals, **frame.f_locals}
    near = names.Names([{name: scope[name] for name in used if name in scope}])
    return any(values.overlap(memory, other) for other in near.memories)
