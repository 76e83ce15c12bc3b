"""For --deep: finds the line of a write that is made outside torch, such as NumPy's.

No call announces such a write. So while a saved tensor's memory is exposed, it is compared after
every line of Python. `ChangedValues` reports the fault if a backward then uses the tensor.
"""

from __future__ import annotations

import ast
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from inplace_magic.capture.calls.sites import Call, Site, calling_frame, outward_from, tick
from inplace_magic.capture.detectors.base import Detector, WatchedCall
from inplace_magic.capture.evidence.names import Names, is_tensor, own_namespaces, variables_of
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import records, values
from inplace_magic.capture.saved.records import SavedRecord, TrackedStorage, tracked_storage
from inplace_magic.capture.saved.write_log import LoggedWrite, WeakList
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.modes import never_compile
from inplace_magic.capture.torch_api.nodes import next_node_number
from inplace_magic.source import lookup

_CANNOT_TRACE = (
    "A debugger or coverage tool has taken over the tracing of this thread, so --deep cannot name "
    "the line of a write that is made outside torch."
)

AfterLine = Callable[[FrameType, int], object]  # gets the frame, and an offset in the line that ran

_UNTRACED = ("numpy", "IPython", "ipykernel", "traitlets", "zmq", "_pytest", "pluggy", "tqdm")
_THREADING = ("threading", "concurrent", "multiprocessing", "queue")
_HOST_THREADS = (*_UNTRACED, "tornado", "asyncio", "debugpy", "execnet")


class OutsideWrites(Detector):
    """Traces lines for as long as any exposed tensor is saved."""

    def __post_init__(self) -> None:
        # Whether a storage has been handed out, or is shared by an array in the user's variables.
        self._known: weakref.WeakKeyDictionary[TrackedStorage, bool] = weakref.WeakKeyDictionary()
        self._arrays: list[range] = []
        self._arrays_found_at = -1  # the count of backwards when those were looked for
        self._exposed: WeakList[SavedRecord] = WeakList()
        self._tracer = LineTracer(self.services.calls.boundary, self._compare)

    def on_copy(self, record: SavedRecord) -> None:
        tensor = record.current()
        if tensor is not None and self._is_exposed(tensor):
            self._watch(record)

    def after_call(self, finished: WatchedCall) -> None:
        if finished.op.role == "expose":  # to NumPy, or to whoever asked for its address
            storage = records.filed_storage(finished.args[0])
            self._known[storage] = True
            for record in storage.records():
                self._watch(record)

    def before_write(self, record: SavedRecord) -> None:
        """Settle what has changed so far, so that the torch call is not blamed for it."""
        if _can_be_compared(record) and record.has_changed_again():
            frame = self._tracer.running_frame()
            if frame is not None:
                self._blame(record, frame, frame.f_lasti)
            elif record.exposed:
                self.services.checks.note(_CANNOT_TRACE)

    def close(self) -> None:
        self._tracer.stop()

    def _watch(self, record: SavedRecord) -> None:
        if record.exposed or not _can_be_compared(record):
            return
        record.exposed = True
        self._exposed.add(record)
        if not self._tracer.start():
            self.services.checks.note(_CANNOT_TRACE)

    @guarded
    def _compare(self, frame: FrameType, offset: int) -> None:
        at_risk = [
            record
            for record in self._exposed.alive()
            if record.original is not None and not record.is_stale()
        ]
        self._exposed.replace(at_risk)
        for record in at_risk:
            if record.has_changed_again():
                self._blame(record, frame, offset)
        if not at_risk:
            self._tracer.stop()

    def _blame(self, record: SavedRecord, frame: FrameType, offset: int) -> None:
        call = self._call_at(frame, offset)
        if not (record.writes or record.suspects):
            self.services.tell_spoiled(record)
        if self._tracer.is_alone() or _statement_touches(frame, offset, record):
            record.blame(LoggedWrite(call, route="outside"))
        elif not record.suspects:
            record.suspects = (call,)

    def _call_at(self, frame: FrameType, offset: int) -> Call:
        """A stand-in for the line that has just run, which made no call into torch."""
        call = Call(next_node_number())
        call.site = Site("write outside torch", frame, self.services.calls.boundary)
        call.site.frames[-1] = frame.f_code, offset
        call.site.whole_statement = True
        call.counts = ()
        call.time = tick()
        return call

    def _is_exposed(self, tensor: Tensor) -> bool:
        # A storage stops being resizable when NumPy or another owner gets hold of it.
        storage = tensors.storage_of(tensor)
        if storage is None or storage.resizable():
            return False
        # The owner of weights is usually a mapped file, and that of a batch a loader's worker.
        if not (isinstance(tensors.base_or_self(tensor), nn.Parameter) or storage.is_shared()):
            return True
        tracked = tracked_storage(tensor)
        if tracked not in self._known:
            arrays = self._arrays_in_sight()
            self._known[tracked] = any(values.lies_in(tensor, array) for array in arrays)
        return self._known[tracked]

    def _arrays_in_sight(self) -> list[range]:
        services = self.services
        if self._arrays_found_at != services.backwards.count:
            namespaces = [log.namespace for log in services.checks.logs]
            namespaces += own_namespaces(services.calls.boundary)
            self._arrays = []
            for variable in Names(namespaces).variables:
                if not is_tensor(variable.value) and (memory := values.memory_of(variable.value)):
                    self._arrays.append(memory)
            self._arrays_found_at = services.backwards.count
        return self._arrays


def _can_be_compared(record: SavedRecord) -> bool:
    return record.original is not None and not record.values_unused


def _statement_touches(frame: FrameType, offset: int, record: SavedRecord) -> bool:
    """Whether the statement assigns into, or calls with, something on the tensor's memory."""
    statement = lookup.locate(frame.f_code, offset).statement
    if statement is None or hasattr(statement, "body"):
        return False
    used = set()
    for part in _assigned_in(statement) or [statement]:
        used |= {node.id for node in ast.walk(part) if isinstance(node, ast.Name)}
    scope = {**frame.f_globals, **variables_of(frame)}
    near = Names([{name: scope[name] for name in used if name in scope}])
    memory = values.memory_of(record.current())
    return any(values.lies_in(variable.value, memory) for variable in near.variables)


def _assigned_in(statement: ast.stmt) -> list[ast.AST]:
    nodes = ast.walk(statement)
    return [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]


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
    origin = lookup.origin_of(frame.f_code.co_filename)
    if origin == "user":
        return not frame.f_code.co_filename.startswith("<string>")
    package = _package(frame)
    is_hidden = package in _UNTRACED or package in sys.stdlib_module_names
    return origin == "library" and not is_hidden


def _innermost_traced(frame: FrameType | None) -> FrameType | None:
    return next(filter(_is_traced, outward_from(frame)), None)
