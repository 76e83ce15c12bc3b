"""The bytes that are kept for backward, by box and by line."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from inplace_magic.render.graph.captions import SourceLine, stack_of
from inplace_magic.report import Box, SavedTensor, TensorInfo

SHADES = 4


class Memory:
    """The bytes that a graph keeps for backward.

    A storage counts once, at the first box that saves it. What would be in memory without the
    graph too does not count: parameters, and the rest of a data set of which a batch is a slice.
    """

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        self.by_box = list(_first_claims(boxes))
        self.total = sum(self.by_box)
        self.freed_ops = sum(any(each.state == "freed" for each in box.saved) for box in boxes)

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


def own_bytes(saved: SavedTensor) -> int:
    """Less than its storage has, for a slice."""
    whole = max(saved.storage_bytes, 0)
    if saved.tensor is None:
        return whole
    return min(_bytes_of(saved.tensor), whole)


def _first_claims(boxes: Sequence[Box]) -> Iterator[int]:
    claimed: Counter[int | None] = Counter()
    seen: set[tuple[object, ...]] = set()
    results: set[int] = set()  # the sizes of those made so far
    for box in boxes:
        if box.kind == "op" and box.tensor:
            results.add(_bytes_of(box.tensor))
        size = 0
        for saved in box.saved:
            if saved.parameter or saved.state in ("freed", "offloaded"):
                continue
            whole, own = max(saved.storage_bytes, 0), own_bytes(saved)
            if saved.storage is None:
                size += whole
                continue
            # A report has no offsets, so slices of one size in one iteration count as the same.
            if (saved.storage, own, box.iteration) in seen:
                continue
            seen.add((saved.storage, own, box.iteration))
            if whole in results:  # a slice of an op's result keeps all of that alive
                own = whole
            claim = max(min(own, whole - claimed[saved.storage]), 0)
            claimed[saved.storage] += claim
            size += claim
        yield size


def _bytes_of(tensor: TensorInfo) -> int:
    return max(math.prod(tensor.shape), 0) * _item_size(tensor.dtype)


@functools.lru_cache(maxsize=64)
def _item_size(dtype: str) -> int:
    bits = re.search(r"\d{1,3}", dtype)
    if bits is None:  # bool
        return 1
    return math.ceil(int(bits[0]) / 8)
