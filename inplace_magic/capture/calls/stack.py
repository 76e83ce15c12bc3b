"""Walking the running thread's frames, and marking those whose callers have been compared.

A frame's callers cannot change while it runs, so an op then costs the same at any depth. A frame
must not be held, and its id is soon reused. `f_trace` is its one slot that dies with it.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from inplace_magic.capture.safety import is_own

# A frame's code and offset, and the module that it is calling, if it is `module(x)`.
FramePattern = tuple[CodeType, int, weakref.ref[Any] | None]


def outward_from(frame: FrameType | None, boundary: CodeType | None = None) -> Iterator[FrameType]:
    """This frame and its callers, up to and including the first that runs `boundary`."""
    while frame is not None:
        yield frame
        if frame.f_code is boundary:
            return
        frame = frame.f_back


def calling_frame() -> FrameType:
    """The innermost frame that is not one of capture's."""
    frame = sys._getframe()
    while is_own(frame.f_code) and frame.f_back is not None:
        frame = frame.f_back
    return frame


class Bookmark:
    """One for each outer stack. To a debugger that finds it, it is as good as no trace function."""

    def __init__(self, outer: Sequence[FramePattern]) -> None:
        self.outer = outer  # innermost first. It keeps the ids in this bookmark's key in use

    def __call__(self, *_: object) -> None:
        return None

    def __bool__(self) -> bool:
        return False

    def put_on(self, frame: FrameType) -> None:
        if self.outer and not frame.f_trace and sys.gettrace() is None:
            frame.f_trace = self


_known: weakref.WeakValueDictionary[tuple[Any, ...], Bookmark] = weakref.WeakValueDictionary()


def for_stack(outer: Sequence[FramePattern]) -> Bookmark:
    key = tuple((id(code), offset, id(module)) for code, offset, module in outer)
    return _known.setdefault(key, Bookmark(outer))


def remove_all() -> None:
    for frame in outward_from(calling_frame()):
        if isinstance(frame.f_trace, Bookmark):
            frame.f_trace = None
