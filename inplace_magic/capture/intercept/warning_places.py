"""Gives a warning the place that it would have had without our frames on the stack."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from inplace_magic.capture.calls.stack import outward_from
from inplace_magic.capture.safety import is_own
from inplace_magic.capture.torch_api.frames import DISPATCH

Show = Callable[[warnings.WarningMessage], None]
_REGISTRY = "__warningregistry__"


class _Misplacement(NamedTuple):
    """The frame that a warning names, and the one that it would name in a plain run."""

    wrong: FrameType
    right: FrameType


def relocating(show: Show) -> Show:
    def show_at_plain_place(warning: warnings.WarningMessage) -> None:
        stack = list(outward_from(sys._getframe().f_back))
        was_relocated = bool(stack) and stack[0].f_code is show_at_plain_place.__code__
        found = None if was_relocated else _misplacement(warning, stack)
        if found is None:
            show(warning)
            return
        # "Once for each place" must count the right place, and not ours.
        found.wrong.f_globals.get(_REGISTRY, {}).clear()
        warnings.warn_explicit(
            warning.message,
            warning.category,
            found.right.f_code.co_filename,
            found.right.f_lineno,
            found.right.f_globals.get("__name__", "<string>"),
            found.right.f_globals.setdefault(_REGISTRY, {}),
        )

    return show_at_plain_place


def _misplacement(warning: warnings.WarningMessage, stack: list[FrameType]) -> _Misplacement | None:
    for level, frame in enumerate(stack):
        if (frame.f_code.co_filename, frame.f_lineno) == (warning.filename, warning.lineno):
            plain = _without_detours(stack)
            right = plain[min(level, len(plain) - 1)]
            return None if right is frame else _Misplacement(frame, right)
    return None


def _without_detours(stack: list[FrameType]) -> list[FrameType]:
    """A Python function reaches the mode through the dispatcher, and is then called again."""
    plain = []
    calls_ours = calls_dispatcher = False
    for frame in stack:
        is_ours = is_own(frame.f_code)
        is_dispatcher = calls_ours and frame.f_code is DISPATCH
        if not (is_ours or is_dispatcher or calls_dispatcher):
            plain.append(frame)
        calls_ours, calls_dispatcher = is_ours, is_dispatcher
    return plain
