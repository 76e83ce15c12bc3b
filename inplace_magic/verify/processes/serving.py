"""What a child's program reads: the edited text of some files, and standard input."""

from __future__ import annotations

import builtins
import functools
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from inplace_magic.report import Source
from inplace_magic.source import lookup
from inplace_magic.source.lookup import Document


class FileServer:
    """Once made, it serves for the rest of the process. Edited text never meets a .pyc file."""

    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self._files = files
        self._served: set[Path] = set()
        self._documents: dict[str, Document] = {}  # by the name that the code was given
        from_disk = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            filename = loader.get_filename(name)
            content = self.content_for(filename)
            if content is None:
                return from_disk(loader, name)
            return loader.source_to_code(content, filename)

        if self._files:
            SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]
            lookup.resolvers.append(lambda code: self._documents.get(code.co_filename))

    def content_for(self, filename: str) -> bytes | None:
        """None if it has no edit. `inspect`, TorchScript and the check now read it too."""
        resolved = Path(filename).resolve()
        content = self._files.get(resolved)
        if content is None:
            return None
        self._served.add(resolved)
        text, path = importlib.util.decode_source(content), os.path.abspath(filename)
        lines = [f"{line}\n" for line in lookup.split_lines(text.removesuffix("\n"))]
        linecache.cache[filename] = len(text), None, lines, filename  # with no time, it stays
        shown = Source(lookup.short_path(path), text, path, lookup.origin_of(path) == "library")
        self._documents[filename] = Document(path, shown)
        return content

    def doubt(self) -> str:
        """Why the run did not have the edits, if it did not."""
        for path in self._files:
            if path not in self._served:
                return (
                    f"the edited {path.name} was never imported: the run ended before that, or "
                    "the file is loaded in another way"
                )
        return ""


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
