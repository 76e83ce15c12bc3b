"""The bytes that are kept for backward, by box and by line."""

import functools
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from inplace_magic.render.graph.captions import stack_of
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

    @functools.cached_property
    def by_line(self) -> dict[str, Counter[int]]:
        """For each source. A line's bytes include those of the calls that it makes."""
        lines: dict[str, Counter[int]] = defaultdict(Counter)
        for box, size in zip(self._boxes, self.by_box, strict=True):
            if size:
                for source, line in set(stack_of(box)):
                    lines[source][line] += size
        return lines


def shade(size: int, largest: int) -> int:
    """From 0 for nothing to SHADES for the largest. The root keeps middling sizes apart."""
    if size <= 0:
        return 0
    return math.ceil(SHADES * math.sqrt(size / largest))


def own_bytes(saved: SavedTensor) -> int:
    """Less than its storage has, for a slice. An expanded tensor has fewer than its shape says."""
    start, stop = _extent(saved)
    if saved.tensor is None:
        return stop - start
    return min(_bytes_of(saved.tensor), stop - start)


def _extent(saved: SavedTensor) -> tuple[int, int]:
    whole = max(saved.storage_bytes, 0)
    start, stop = saved.extent or (0, whole)
    return min(max(start, 0), whole), min(max(stop, start, 0), whole)


class _Claims:
    """How much of one storage the saved tensors so far keep."""

    def __init__(self) -> None:
        self.size = 0
        self._views: set[tuple[object, ...]] = set()
        self._sum = 0  # of their sizes, which counts twice where windows overlap
        self._bounds: list[int] = []  # of the stretches that they lie in: a start, then its end
        self._covered = 0  # by those, which counts the gaps between the elements of a column

    def add(self, saved: SavedTensor) -> None:
        if saved.keeps_storage:
            self.size = max(saved.storage_bytes, 0)
        view = _extent(saved), own_bytes(saved)
        if view not in self._views:
            self._views.add(view)
            self._sum += own_bytes(saved)
            self._cover(*_extent(saved))
            self.size = max(self.size, min(self._sum, self._covered))

    def _cover(self, start: int, stop: int) -> None:
        bounds = self._bounds
        first, last = bisect_left(bounds, start) // 2 * 2, (bisect_right(bounds, stop) + 1) // 2 * 2
        met = bounds[first:last]
        start, stop = min([start, *met]), max([stop, *met])
        self._covered += stop - start - (sum(met[1::2]) - sum(met[::2]))
        bounds[first:last] = start, stop


def _first_claims(boxes: Sequence[Box]) -> Iterator[int]:
    storages: dict[int, _Claims] = defaultdict(_Claims)
    for box in boxes:
        size = 0
        for saved in box.saved:
            if saved.parameter or saved.state in ("freed", "offloaded"):
                continue
            claims = _Claims() if saved.storage is None else storages[saved.storage]
            size -= claims.size
            claims.add(saved)
            size += claims.size
        yield size


def _bytes_of(tensor: TensorInfo) -> int:
    return max(math.prod(tensor.shape), 0) * _item_size(tensor.dtype)


@functools.lru_cache(maxsize=64)
def _item_size(dtype: str) -> int:
    bits = re.search(r"\d{1,3}", dtype)
    if bits is None:  # bool
        return 1
    return math.ceil(int(bits[0]) / 8)
