"""The checks that are running on one thread. What is found goes to each that it concerns."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from contextvars import ContextVar

from inplace_magic.capture.calls.backwards import BackwardLog, EngineRun
from inplace_magic.capture.fault_log import FaultLog, Incident
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.options import Options

# When each check began that the running task has started, or that it was started under.
_around: ContextVar[frozenset[int]] = ContextVar("inplace_magic_checks", default=frozenset())


class OpenChecks:
    """The fault logs of nested checks, and the options that they ask for together."""

    def __init__(self, backwards: BackwardLog) -> None:
        self.logs: list[FaultLog] = []  # outermost first
        self.options = Options()
        self.tasks = TaskChecks()
        self._backwards = backwards
        self._waiting: list[Incident] = []
        self._copied_bytes = 0
        self._counted: set[int] = set()

    def set_logs(self, logs: list[FaultLog]) -> None:
        self.logs = logs
        self.tasks.keep_only(logs)
        self.options = Options(
            deep=any(log.trace.options.deep for log in logs),
            keep_going=any(log.trace.options.keep_going for log in logs),
        )
        if not logs:
            self._waiting = []

    def concerned(self) -> list[FaultLog]:
        """The checks that the running code is under."""
        running = self._backwards.running
        others = self.tasks.of_other_tasks() if running is None else running.hidden_from
        return [log for log in self.logs if log.began not in others]

    @property
    def goes_on(self) -> bool:
        """Whether the running code is under --keep-going."""
        return any(log.trace.options.keep_going for log in self.concerned())

    def report(self, incident: Incident, roots: Sequence[Node | None] = ()) -> None:
        """Inside a backward it waits, since the user's frames may be on another thread."""
        running = self._backwards.running
        if running is None:
            for log in self.concerned():
                log.add([incident], roots)
        else:
            incident.backward = running.call
            self._waiting.append(incident)

    def hand_out_waiting(self, ended: EngineRun) -> None:
        """Once the outermost backward has ended."""
        waiting, self._waiting = self._waiting, []
        if waiting:
            for log in self.concerned():
                log.add(waiting, ended.roots, ended)

    def note(self, text: str) -> None:
        for log in self.logs:
            log.note(text)

    def note_unexplained(self, message: str) -> None:
        for log in self.concerned():
            log.note_unexplained(message)

    def count_copy(self, copy: object, size: int) -> None:
        """Count memory that --keep-going takes, once, and for as long as the copy lives."""
        if id(copy) in self._counted:
            return
        self._counted.add(id(copy))
        self._copied_bytes += size
        weakref.finalize(copy, self._uncount_copy, id(copy), size).atexit = False
        for log in self.logs:
            log.trace.copied_bytes = max(log.trace.copied_bytes, self._copied_bytes)

    def _uncount_copy(self, identity: int, size: int) -> None:
        self._counted.discard(identity)
        self._copied_bytes -= size


class TaskChecks:
    """Knows which of one thread's checks were started in a task."""

    def __init__(self) -> None:
        self._in_tasks: set[int] = set()

    def enter(self, log: FaultLog) -> None:
        if _is_in_a_task():
            self._in_tasks.add(log.began)
            _around.set(_around.get() & self._in_tasks | {log.began})

    def keep_only(self, logs: list[FaultLog]) -> None:
        self._in_tasks &= {log.began for log in logs}

    def of_other_tasks(self) -> frozenset[int]:
        """The checks that the running code is no part of. Code under none is a part of all."""
        own = _around.get() & self._in_tasks
        return frozenset(self._in_tasks - own if own else ())


def _is_in_a_task() -> bool:
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio is not None and asyncio.current_task() is not None
    except RuntimeError:  # no loop is running
        return False
