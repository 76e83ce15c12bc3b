"""Whether the lines that an edit adds are run at all. It needs no torch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from inplace_magic.render.diff import apply_edits, diff_lines, growth
from inplace_magic.source import lookup
from inplace_magic.source.lookup import Document
from inplace_magic.verify.origins import Edits, TextLine


class EditCoverage:
    """Traces the frames of the edited sources. A check uses `f_trace` too, so this runs alone."""

    def __init__(self, edits: Edits) -> None:
        self._added: dict[str, set[TextLine]] = {}  # by the words for each edit
        self._ran: set[TextLine] = set()
        self._documents: dict[int, tuple[CodeType, Document | None]] = {}
        for text, changes in edits.items():
            edited, shift = apply_edits(text.text, changes).strip(), 0
            for edit in sorted(changes, key=lambda edit: edit.line):
                lines = {
                    (edited, line.number + shift)
                    for line in diff_lines(text.text, [edit])
                    if line.sign == "+" and line.text.partition("#")[0].strip()
                }
                if lines:
                    self._added[f"line {edit.line} of {text.label}"] = lines
                shift += growth(edit)
        self._texts = {text for lines in self._added.values() for text, _ in lines}

    def missed(self) -> str | None:
        """The first edit none of whose new lines ran."""
        return next((name for name, lines in self._added.items() if not lines & self._ran), None)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        document = self._edited_document(frame.f_code)
        if document is None:
            return None
        text = document.source.text.strip()

        def on_line(frame: FrameType, event: str, _argument: object) -> Any:
            if event == "line":
                self._ran.add((text, document.typed_line(frame.f_lineno)))
            return on_line

        return on_line

    def _edited_document(self, code: CodeType) -> Document | None:
        if id(code) not in self._documents:
            document = None
            if lookup.origin_of(code.co_filename) == "user":
                document = lookup.document_of(code)
            if document and document.source.text.strip() not in self._texts:
                document = None
            self._documents[id(code)] = code, document  # holding the code keeps its id its own
        return self._documents[id(code)][1]
