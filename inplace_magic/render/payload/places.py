"""Places in the code, as the front end knows them: a source's index, and a line."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from inplace_magic.render.graph.captions import SourceLine
from inplace_magic.report import Source

Payload = dict[str, Any]


class Places:
    """Numbers a report's sources: a key is often a long path, and every box would repeat it."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        self.keys = list(sources)
        self.index = {key: index for index, key in enumerate(sources)}

    def place(self, source: str | None, line: int | None) -> list[int] | None:
        if source in self.index and line:
            return [self.index[source], line]
        return None

    def places(self, lines: Iterable[SourceLine]) -> list[list[int]]:
        return [place for line in lines if (place := self.place(*line))]
