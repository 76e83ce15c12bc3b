"""Chooses the frames of a traceback that its reader can do something about."""

from __future__ import annotations

from types import TracebackType

from inplace_magic.code import source


def entries(traceback: TracebackType | None) -> list[TracebackType]:
    """One for each frame, outermost first."""
    found = []
    while traceback is not None:
        found.append(traceback)
        traceback = traceback.tb_next
    return found


def own_entries(traceback: TracebackType | None) -> list[TracebackType]:
    """The user's own frames. A program that is installed has none, and gets all outside torch."""
    own = [each for each in entries(traceback) if _origin(each) == "user"]
    return own or [each for each in entries(traceback) if _origin(each) == "library"]


def _origin(entry: TracebackType) -> source.Origin:
    return source.origin_of(entry.tb_frame.f_code.co_filename)
