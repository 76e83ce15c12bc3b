"""The exception that ended a run, as plain data that keeps no frame alive."""

from __future__ import annotations

import contextlib
import errno
import os
from dataclasses import dataclass

from inplace_magic.code import source
from inplace_magic.watcher import is_autograd_error


@dataclass(frozen=True)
class Failure:
    """`line` is the user's innermost: the stripped text of its source, and its number."""

    summary: str
    is_autograd_error: bool = False
    line: tuple[str, int] | None = None
    label: str = ""  # of that line's source
    was_refused: bool = False  # by the system, as a forbidden write or connection is

    @classmethod
    def of(cls, error: BaseException) -> Failure | None:
        """None for a `sys.exit` that means success."""
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return None
        summary, message = type(error).__name__, ""
        with contextlib.suppress(Exception):  # the user's `__str__` may be broken
            message = str(error)
        # In torch's errors, shapes and versions follow in brackets.
        if first_line := message.partition("\n")[0].partition(": [")[0]:
            summary += f": {first_line}"
        # Compiled libraries raise errors of their own, with the system's words in them.
        was_refused = isinstance(error, PermissionError) or os.strerror(errno.EACCES) in message
        return cls(summary, is_autograd_error(error), *_innermost_line(error), was_refused)

    def __str__(self) -> str:
        return self.summary


def _innermost_line(error: BaseException) -> tuple[tuple[str, int] | None, str]:
    """The line, and its source's label."""
    entry, innermost = error.__traceback__, None
    while entry is not None:
        if source.origin_of(entry.tb_frame.f_code.co_filename) == "user":
            innermost = entry
        entry = entry.tb_next
    if innermost is None:
        return None, ""
    document = source.document_of(innermost.tb_frame.f_code)
    if document is None or not innermost.tb_lineno:
        return None, ""
    line = document.source.text.strip(), document.typed_line(innermost.tb_lineno)
    return line, document.source.label
