"""A script's traceback as Python prints it, less the frames of torch and of other packages."""

from __future__ import annotations

import sys
from traceback import TracebackException
from types import TracebackType

from inplace_magic.quantities import counted
from inplace_magic.tracebacks.frames import entries, own_entries


def print_short(error: BaseException, traceback: TracebackType | None) -> None:
    """A program that has set its own `sys.excepthook` gets that called, with every frame."""
    own = own_entries(traceback)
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
