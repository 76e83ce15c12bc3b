"""The exception that ended a run, as plain data that keeps no frame alive."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from inplace_magic.code import source
from inplace_magic.watcher import is_autograd_error


@dataclass(frozen=True)
class Failure:
    """`line` is the user's innermost: the stripped text of its source, and its number."""

    summary: str
    is_autograd_error: bool = False
    line: tuple[str, int] | None = None

    @classmethod
    def of(cls, error: BaseException) -> Failure | None:
        """None for a `sys.exit` that means success."""
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return None
        summary = type(error).__name__
        with contextlib.suppress(Exception):  # the user's `__str__` may be broken
            # In torch's errors, shapes and versions follow in brackets.
            if first_line := str(error).partition("\n")[0].partition(": [")[0]:
                summary += f": {first_line}"
        return cls(summary, is_autograd_error(error), _innermost_line(error))

    def __str__(self) -> str:
        return self.summary


def _innermost_line(error: BaseException) -> tuple[str, int] | None:
    entry, innermost = error.__traceback__, None
    while entry is not None:
        if source.origin_of(entry.tb_frame.f_code.co_filename) == "user":
            innermost = entry
        entry = entry.tb_next
    if innermost is None:
        return None
    document = source.document_of(innermost.tb_frame.f_code)
    if document is None or not innermost.tb_lineno:
        return None
    return document.source.text.strip(), document.typed_line(innermost.tb_lineno)
