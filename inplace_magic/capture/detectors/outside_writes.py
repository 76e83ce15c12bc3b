"""For --deep: finds the line of a write that is made outside torch, such as NumPy's.

No call announces such a write. So while a saved tensor's memory is exposed, it is compared after
every line of Python. `ChangedValues` reports the fault if a backward then uses the tensor.
"""

from __future__ import annotations

import ast
from types import FrameType

from torch import Tensor

from inplace_magic.capture.calls.sites import Call, Site, tick
from inplace_magic.capture.detectors.base import Detector, Services
from inplace_magic.capture.detectors.exposure import Exposure
from inplace_magic.capture.detectors.line_tracer import LineTracer
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.variables import variables_of
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import records, values
from inplace_magic.capture.saved.records import SavedRecord
from inplace_magic.capture.saved.weak_list import WeakList
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api.nodes import next_node_number
from inplace_magic.code import source

_CANNOT_TRACE = (
    "A debugger or coverage tool has taken over the tracing of this thread, so --deep cannot name "
    "the line of a write that is made outside torch."
)


class OutsideWrites(Detector):
    """Traces lines for as long as any exposed tensor is saved."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._exposure = Exposure(services)
        self._exposed: WeakList[SavedRecord] = WeakList()
        self._tracer = LineTracer(services.calls.boundary, self._compare)

    def on_copy(self, record: SavedRecord) -> None:
        tensor = record.current()
        if tensor is not None and self._exposure.includes(tensor):
            self._watch(record)

    def on_expose(self, tensor: Tensor) -> None:
        self._exposure.add(tensor)
        for record in records.records_on(tensor):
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
            self.services.spoiled(record)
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


def _can_be_compared(record: SavedRecord) -> bool:
    return record.original is not None and not record.values_unused


def _statement_touches(frame: FrameType, offset: int, record: SavedRecord) -> bool:
    """Whether the statement assigns into, or calls with, something on the tensor's memory."""
    statement = source.locate(frame.f_code, offset).statement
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
