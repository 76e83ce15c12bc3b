"""Notices that the program reads standard input, and lets it."""

from __future__ import annotations

import builtins
import functools
import sys
from collections.abc import Callable
from typing import Any


def before_each_read(listener: Callable[[], None]) -> None:
    """A read of the bare descriptor is not seen."""
    if sys.stdin is None:
        return

    def announced(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def read(*args: Any) -> Any:
            listener()
            return function(*args)

        return read

    # The buffer finds these on the file object, so `sys.stdin` stays the object that it was.
    file: Any = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    file.readinto, file.readall = announced(file.readinto), announced(file.readall)
    if sys.stdin.isatty():  # there, `input` goes past `sys.stdin`
        builtins.input = announced(builtins.input)
