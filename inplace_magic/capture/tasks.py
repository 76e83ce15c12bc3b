"""Tells apart the checks of asyncio tasks, which take turns on one thread."""

from __future__ import annotations

import sys
from contextvars import ContextVar

from inplace_magic.capture.fault_log import FaultLog

# When each check began that the running task has started, or that it was started under.
_around: ContextVar[frozenset[int]] = ContextVar("inplace_magic_checks", default=frozenset())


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
