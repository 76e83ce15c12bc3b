"""What the checks of one thread share while they run."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from inplace_magic.capture import torch_private
from inplace_magic.capture.history import WriteEvent
from inplace_magic.capture.journal import Journal
from inplace_magic.capture.sites import Call
from inplace_magic.capture.torch_private import Node
from inplace_magic.capture.tracker import Tracker
from inplace_magic.capture.watch import Watch, WeakList
from inplace_magic.options import Options
from inplace_magic.report import Kind, Severity
from inplace_magic.trace import Route

if TYPE_CHECKING:
    from inplace_magic.capture.hooks import Saved
    from inplace_magic.capture.outside import LineTracer
    from inplace_magic.capture.reads import Reads
    from inplace_magic.capture.session import Session

MAX_BACKWARDS = 1024  # remembered, to tell which one freed or retained a graph


@dataclass(slots=True)
class Incident:
    """A fault as it is met, before its lines and names are worked out. It is short-lived."""

    kind: Kind
    severity: Severity = "error"
    tensor: Tensor | None = None
    saved: Call | None = None
    writes: list[WriteEvent] = field(default_factory=list)
    needed: Call | None = None
    node_number: int | None = None
    route: Route | None = None
    related: dict[str, Call] = field(default_factory=dict)  # for the Fault's fields of these names
    suspects: list[Call] = field(default_factory=list)
    carried: Node | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # the Fault's plain fields

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the same fault met again."""
        saved = self.saved.site.line if self.saved else None
        writes = frozenset(write.call.site.line for write in self.writes)
        return self.kind, self.severity, saved, writes, self.facts.get("slot")


@dataclass(frozen=True, slots=True)
class Pass:
    """One backward."""

    call: Call
    keeps_graph: bool


class Context(threading.local):
    """On CUDA, backward runs on other threads, each with its own of these."""

    run: Run | None = None
    recording: Reads | None = None  # of the reentrant checkpoint whose body is running
    replaying: Reads | None = None  # of the checkpoint or Function whose backward is running
    recomputed: list[Saved] | None = None  # what a checkpoint saves as it recomputes


context = Context()


class Run:
    def __init__(self, boundary: CodeType | None) -> None:
        self.sessions: list[Session] = []  # outermost first
        self.options = Options()
        self.tracker = Tracker(boundary)
        self.mode: Any = None
        self.tracer: LineTracer | None = None
        self.started = torch_private.next_node_number()
        self.operations = 0
        self.backwards = 0
        self.compiled = False

        # Ops run without hooks, except for a while after a write has met a live graph.
        self.hooking = False
        self.fast = False  # no copies to take, and no backward or checkpoint to follow
        self.journal = Journal()
        self.examined: int | None = None  # nodes numbered below this have been offered hooks

        self.spoiled = WeakList()
        self.passes: deque[Pass] = deque(maxlen=MAX_BACKWARDS)
        self.backward: Pass | None = None  # the outermost one that is running
        self.incidents: list[Incident] = []  # waiting for that backward to end
        self.unreached: dict[int, Call] = {}  # calls that a failed backward stopped short of
        self.retry: Callable[[], object] | None = None  # raises that backward's error again
        self.copied = 0

    def choose_path(self) -> None:
        busy = self.backward or context.recording or self.options.copies_saved_tensors
        self.fast = bool(self.sessions) and not busy

    def count_copy(self, watch: Watch, size: int) -> None:
        self.copied += size
        weakref.finalize(watch, self._uncount, size).atexit = False
        for session in self.sessions:
            session.trace.copied_bytes = max(session.trace.copied_bytes, self.copied)

    def _uncount(self, size: int) -> None:
        self.copied -= size

    def note(self, text: str) -> None:
        for session in self.sessions:
            if text not in session.trace.notes:
                session.trace.notes.append(text)


def current_run() -> Run | None:
    """The mode stack is asked too, because autograd carries it over to its own threads."""
    run = context.run
    if run is None:
        runs = (getattr(mode, "inplace_magic_run", None) for mode in torch_private.modes())
        run = next((each for each in runs if isinstance(each, Run)), None)
    return run if run is not None and run.sessions else None
