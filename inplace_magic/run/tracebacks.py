"""Shortens the traceback of an error that a check explains, so that the diagnosis is in sight.

The exception and its traceback are left whole, for debuggers and for `%tb`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from traceback import TracebackException, format_exception_only
from types import TracebackType
from typing import Any

from inplace_magic.quantities import counted
from inplace_magic.source import cells, lookup
from inplace_magic.source.lookup import Origin, Place

MOST_FRAMES = 5  # the outermost and the innermost ones

_HOOK = "showtraceback"
_RENDERER = "_render_traceback_"  # IPython asks an exception for this, before it lays out frames
_RED, _PLAIN = "\x1b[31m", "\x1b[0m"

_notes: set[str] = set()  # the diagnoses that `check()` has added to errors in the running cell


def entries(traceback: TracebackType | None) -> list[TracebackType]:
    """One for each frame, outermost first."""
    found = []
    while traceback is not None:
        found.append(traceback)
        traceback = traceback.tb_next
    return found


def own_entries(traceback: TracebackType | None) -> list[TracebackType]:
    """The user's own frames. A program that is installed has none, and gets all outside torch."""
    own = [entry for entry in entries(traceback) if _origin(entry) == "user"]
    return own or [entry for entry in entries(traceback) if _origin(entry) == "library"]


def _origin(entry: TracebackType) -> Origin:
    return lookup.origin_of(entry.tb_frame.f_code.co_filename)


def drop_outer_frames(error: BaseException, filename: str) -> None:
    """Those of our own file, which has called the user's code."""
    while error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename == filename:
        error.__traceback__ = error.__traceback__.tb_next


def print_traceback(error: BaseException, *, short: bool) -> None:
    """A program that has set its own `sys.excepthook` gets that called, with every frame."""
    traceback = error.__traceback__
    own = own_entries(traceback) if short else entries(traceback)
    left_out = len(entries(traceback)) - len(own)
    if sys.excepthook is not sys.__excepthook__ or not left_out:
        sys.excepthook(type(error), error, traceback)
        return
    shortened = None
    for entry in reversed(own):
        shortened = TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    lines = list(TracebackException(type(error), error, shortened).format())
    lines.append(
        f"autograd-check: {counted(left_out, 'library frame')} left out. "
        "Plain `python` shows them.\n"
    )
    sys.stderr.write("".join(lines))


class ShortTracebacks:
    """Stands before the shell's `showtraceback`, from its making until `remove`."""

    def __init__(
        self,
        shell: Any,
        is_explained: Callable[[BaseException], bool],
        way_to_all: str = "%tb shows every frame",
    ) -> None:
        self._shell, self._way_to_all = shell, way_to_all
        self._is_explained: Callable[[BaseException], bool] | None = is_explained
        self._replaced = vars(shell).get(_HOOK)
        self._show = shell.showtraceback
        shell.showtraceback = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        error = sys.exception()
        running = self._shell.displayhook.exec_result
        # `%tb` and an `Output` widget call this too, for an error that has not ended the cell.
        ends_cell = error is not None and running is not None and running.error_in_exec is error
        if error is None or not ends_cell or hasattr(error, _RENDERER):
            return self._show(*args, **kwargs)
        if self._is_explained is None or not self._is_explained(error):
            return self._show(*args, **kwargs)
        text = _short_traceback(self._shell, error, self._way_to_all)
        setattr(error, _RENDERER, lambda: [text])
        try:
            return self._show(*args, **kwargs)
        finally:
            delattr(error, _RENDERER)

    def remove(self) -> None:
        """Under a hook that was put in later, this one stays in place and does nothing."""
        self._is_explained = None
        hook = vars(self._shell).get(_HOOK)
        while isinstance(hook, ShortTracebacks) and hook._is_explained is None:
            hook = hook._replaced
            if hook is None:
                delattr(self._shell, _HOOK)
            else:
                setattr(self._shell, _HOOK, hook)


def show_if_uncaught(note: str) -> None:
    """If an error with this note ends the running cell, show it short and with the note.

    IPython 7 would print no note, and later versions print it under all of torch's frames.
    """
    shell = cells.running_shell()
    if shell is None or shell.displayhook.exec_result is None:
        return
    if not _notes:
        _shorten_until_the_cell_ends(shell)
    _notes.add(note)


def _shorten_until_the_cell_ends(shell: Any) -> None:
    def has_note(error: BaseException) -> bool:
        return any(note in _notes for note in getattr(error, "__notes__", ()))

    def end() -> None:
        _notes.clear()
        hook.remove()
        shell.events.unregister("post_execute", end)

    hook = ShortTracebacks(shell, has_note)
    shell.events.register("post_execute", end)


def _short_traceback(shell: Any, error: BaseException, way_to_all: str) -> str:
    """Cells and files are named as IPython names them, which front ends turn into links."""
    places = [
        lookup.locate(entry.tb_frame.f_code, entry.tb_lasti)
        for entry in own_entries(error.__traceback__)
    ]
    lines = [f"Traceback, in your own code ({way_to_all}):", *_frame_lines(places)]
    earlier = error.__cause__
    if earlier is None and not error.__suppress_context__:
        earlier = error.__context__
    if earlier is not None:
        lines.append(f"While handling {format_exception_only(earlier)[0].strip()}")
    message = "".join(format_exception_only(error)).rstrip()
    if shell.colors.lower() != "nocolor":
        name, colon, rest = message.partition(":")
        message = f"{_RED}{name}{_PLAIN}{colon}{rest}"
    return "\n".join([*lines, message])


def _frame_lines(places: list[Place]) -> Iterator[str]:
    left_out = len(places) - MOST_FRAMES
    for index, place in enumerate(places):
        if not 0 < index <= left_out:
            yield _heading(place)
            yield f"----> {place.line} {place.code}"
        elif index == 1:
            yield f"[... {left_out:,} more ...]"


def _heading(place: Place) -> str:
    heading = f"File {place.filename}:{place.line}"
    if place.document and place.document.source.path is None:
        heading = f"Cell {place}"
    if place.function != "<module>":
        heading += f", in {place.function}"
    return heading
