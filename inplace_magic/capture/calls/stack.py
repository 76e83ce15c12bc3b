"""Walking the running thread's frames."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from inplace_magic.capture.safety import is_own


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
