"""Which lines of some sources are run at all. It needs no torch."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FrameType
from typing import Any

from inplace_magic.source import lookup
from inplace_magic.verify.origins import TextLine


@contextlib.contextmanager
def lines_noted(texts: Collection[str], ran: set[TextLine]) -> Iterator[None]:
    """A check uses `f_trace` too, so this runs alone."""

    @functools.cache
    def tracer_for(code: CodeType, _filename: str) -> Any:  # equal code can be in two files
        document = lookup.document_of(code)
        if document is None or document.source.text.strip() not in texts:
            return None
        text = document.source.text.strip()

        def on_line(frame: FrameType, event: str, _argument: object) -> Any:
            if event == "line":
                ran.add((text, document.typed_line(frame.f_lineno)))
            return on_line

        return on_line

    def on_call(frame: FrameType, _event: str, _argument: object) -> Any:
        if lookup.origin_of(frame.f_code.co_filename) != "user":
            return None
        return tracer_for(frame.f_code, frame.f_code.co_filename)

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
