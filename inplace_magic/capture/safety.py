"""Keeps the checker's own faults and frames out of the user's run."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable
from types import CodeType, TracebackType
from typing import ParamSpec, TypeVar

from inplace_magic.capture.torch_api.modes import never_compile, overrides_disabled
from inplace_magic.errors import own_fault_note

_P = ParamSpec("_P")
_R = TypeVar("_R")
OWN_FOLDER = os.path.dirname(__file__) + os.sep

# For the next report. A hook can outlive its check, so they belong to none.
_own_faults: deque[str] = deque(maxlen=5)


def note_own_fault(error: Exception) -> None:
    note = own_fault_note(error)
    if note not in _own_faults:
        _own_faults.append(note)


def take_own_faults() -> list[str]:
    notes = list(_own_faults)
    _own_faults.clear()
    return notes


def guarded(function: Callable[_P, _R]) -> Callable[_P, _R | None]:
    """Marks bookkeeping: the user's overrides do not see it, and it never raises into their run."""

    @functools.wraps(function)
    def guard(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        try:
            with overrides_disabled():
                return function(*args, **kwargs)
        except Exception as error:
            note_own_fault(error)
            return None

    never_compile(guard)
    return guard


def is_own(code: CodeType) -> bool:
    return code.co_filename.startswith(OWN_FOLDER)


def hide_own_frames(error: BaseException) -> None:
    """Make tracebacks and `%debug` show what they would without a check.

    Follow it with a bare `raise`, which does not add the current frame again.
    """
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        if not is_own(entry.tb_frame.f_code):
            kept.append(entry)
        entry = entry.tb_next
    following = None
    for entry in reversed(kept):
        entry.tb_next = following
        following = entry
    error.__traceback__ = following
