"""The bytes that are kept for backward, by box and by line."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from inplace_magic.render.graph.captions import SourceLine, stack_of
from inplace_magic.report import Box

SHADES = 4


class Memory:
    """The bytes that a graph keeps for backward.

    A storage counts once, at the first box that saves it. Parameters do not count: they would be
    in memory without the graph too.
    """

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        self.by_box = list(_first_claims(boxes))
        self.total = sum(self.by_box)

    def by_line(self) -> Counter[SourceLine]:
        """A line's bytes include those of the calls that it makes."""
        lines: Counter[SourceLine] = Counter()
        for box, size in zip(self._boxes, self.by_box, strict=True):
            if not size:
                continue
            for line in set(stack_of(box)):
                lines[line] += size
        return lines


def shade(size: int, largest: int) -> int:
    """From 0 for nothing to SHADES for the largest. The root keeps middling sizes apart."""
    if size <= 0:
        return 0
    return math.ceil(SHADES * math.sqrt(size / largest))


def _first_claims(boxes: Sequence[Box]) -> Iterator[int]:
    seen: set[int | None] = set()
    for box in boxes:
        size = 0
        for saved in box.saved:
            if saved.parameter or saved.state in ("freed", "offloaded"):
                continue
            if saved.storage is None or saved.storage not in seen:
                seen.add(saved.storage)
                size += max(saved.storage_bytes, 0)
        yield size
