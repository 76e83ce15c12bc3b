"""The two things that a run can do with its tensors: keep them as the true ones, or compare."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from inplace_magic.verify.runs import Difference, RunResult
from inplace_magic.verify.store import (
    Entry,
    Item,
    Items,
    StoreReader,
    StoreWriter,
    Summary,
    largest_gap,
    rounding_of,
    summary_of,
)

# Every backward gets a summary of each tensor. These are kept whole as well.
FIRST_BACKWARDS = 2
AFTER_NEW_FAULT = 2
MOST_WHOLE = 8  # beyond it, only a backward that meets a new fault
MOST_WHOLE_WITH_FAULTS = 16
MOST_OVERFLOWS = 100  # backwards. A GradScaler halves its scale at each step that overflows
SMALL = 16  # elements. A loss of this size is always kept whole
VARIABLE_BYTES = 1 << 30  # a data set in a variable must not fill the disk

MOST_DIFFERENCES = 200  # of backwards. Once one is wrong, all that follow usually are


class Keeper:
    """Writes down the reference run."""

    def __init__(self, folder: Path, result: RunResult) -> None:
        self._store, self._result = StoreWriter(folder), result
        self._whole_until = FIRST_BACKWARDS
        self._kept_whole = 0
        self._compared_faults: set[int] = set()
        self._overflowed_faults: set[int] = set()
        self._overflows = 0

    def backward(self, items: Items, faults: set[int]) -> None:
        """`faults` has the numbers of the spoiled tensors that it met."""
        number = self._result.backwards
        new_fault = self._shows_new_fault(items, faults - self._compared_faults)
        if new_fault:
            self._whole_until = number + AFTER_NEW_FAULT
            self._result.fault_unread |= not items.has_all_gradients
        most = MOST_WHOLE_WITH_FAULTS if new_fault else MOST_WHOLE
        whole = number <= self._whole_until and self._kept_whole < most
        self._kept_whole += whole
        entries = []
        for item in items.found:
            is_small_loss = not item.is_gradient and item.tensor.numel() <= SMALL
            entries.append(self._store.entry_for(item, whole=whole or is_small_loss))
        self._store.add("backward", entries)

    def variables(self, items: Items) -> None:
        entries, total = [], 0
        for item in sorted(items.found, key=lambda item: item.tensor.nbytes):
            total += item.tensor.nbytes
            entries.append(self._store.entry_for(item, whole=total <= VARIABLE_BYTES))
        self._store.add("end", entries)

    def close(self) -> None:
        self._store.close()

    def _shows_new_fault(self, items: Items, faults: set[int]) -> bool:
        """Gradients that have overflowed are equal whatever the edit, so the run must go on."""
        if not faults:
            return False
        gradients = (item.tensor for item in items.found if item.is_gradient)
        is_finite = not any(summary_of(gradient).not_finite for gradient in gradients)
        if is_finite:
            self._compared_faults |= faults
            self._overflowed_faults -= faults
        else:
            self._overflowed_faults |= faults
            self._overflows += 1
        if is_finite or self._overflows <= MOST_OVERFLOWS:
            self._result.last_error = self._result.backwards
        self._result.overflowed = bool(self._overflowed_faults)
        return is_finite


class Comparer:
    """Compares a run with the reference, one backward at a time."""

    def __init__(self, folder: Path, result: RunResult) -> None:
        self._store, self._result = StoreReader(folder), result
        self._gradient_scale = 0.0
        self._dtypes: set[torch.dtype] = set()  # of the run's results

    def backward(self, items: Items, faults: set[int]) -> None:
        self._dtypes |= items.dtypes
        entries = self._store.next_entries("backward")
        if entries is not None and len(self._result.differences) < MOST_DIFFERENCES:
            self._compare(entries, items.found, is_variable=False)

    def variables(self, items: Items) -> None:
        """Two runs that ended at different moments are told apart by their counts."""
        entries = self._store.next_entries("end")
        if entries is not None:
            self._compare(entries, items.found, is_variable=True)

    def close(self) -> None:
        self._store.close()

    def _compare(self, entries: list[Entry], items: list[Item], *, is_variable: bool) -> None:
        sizes = (entry.summary.largest for entry in entries if entry.is_gradient)
        self._gradient_scale = max([self._gradient_scale, *sizes])
        for entry, item in _paired(entries, items):
            if entry and item and (entry.shape, entry.dtype) == _form(item):
                self._measure(entry, item, is_variable)
                continue
            known = entry or item
            assert known is not None
            # An edit may add or drop a variable, but no gradient.
            if known.is_gradient or not is_variable or (entry and item):
                missing = Difference(known.name, math.inf, math.inf, known.is_gradient, is_variable)
                self._result.differences.append(missing)

    def _measure(self, entry: Entry, item: Item, is_variable: bool) -> None:
        true, tensor = entry.summary, item.tensor
        scale = self._gradient_scale if entry.is_gradient else 0.0
        if entry.offset is None:
            size, true_size = true.distance_to(summary_of(tensor)), true.norm
            scale *= math.sqrt(tensor.numel())
        else:
            size = largest_gap(self._store.pieces_at(entry.offset, tensor), tensor)
            true_size = true.largest
        is_estimate = entry.offset is None
        if size > rounding_of(entry.dtype, true_size, scale) or math.isinf(size):
            relative = size / true_size if true_size else math.inf
            coarsest = max((rounding_of(x, true_size, scale) for x in self._dtypes), default=0.0)
            is_rounding = entry.dtype.is_floating_point and size <= coarsest
            difference = Difference(
                entry.name, size, relative, entry.is_gradient, is_variable, is_estimate, is_rounding
            )
            self._result.differences.append(difference)
        elif not is_estimate:
            self._result.largest_rounding = max(self._result.largest_rounding, size)


def _form(item: Item) -> tuple[tuple[int, ...], object]:
    return tuple(item.tensor.shape), item.tensor.dtype


def _paired(entries: list[Entry], items: list[Item]) -> Iterator[tuple[Entry | None, Item | None]]:
    """By name, except the gradients of leaves. None stands for one that has no counterpart."""
    by_name = {item.name: item for item in items if item.leaf is None}
    for entry in entries:
        if entry.leaf is None:
            yield entry, by_name.pop(entry.name, None)
    for item in by_name.values():
        yield None, item
    yield from _paired_by_leaf(entries, items)


def _paired_by_leaf(
    entries: list[Entry], items: list[Item]
) -> Iterator[tuple[Entry | None, Item | None]]:
    """An edit can change the order in which the graph meets its leaves."""
    waiting: dict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.leaf is not None:
            waiting[entry.shape, entry.dtype].append(entry)
    for item in items:
        if item.leaf is None:
            continue
        alike = waiting[_form(item)]
        index = 0
        if len(alike) > 1:
            index = _nearest(alike, summary_of(item.leaf), summary_of(item.tensor))
        yield (alike.pop(index) if alike else None), item
    for alike in waiting.values():
        for entry in alike:
            yield entry, None


def _nearest(entries: list[Entry], leaf: Summary, gradient: Summary) -> int:
    """By the leaf's values, and by the gradient's among leaves that are equal within rounding."""
    distances = []
    for entry in entries:
        assert entry.leaf is not None
        beyond_rounding = entry.leaf.distance_to(leaf) - rounding_of(entry.dtype, leaf.norm, 0)
        distances.append((max(beyond_rounding, 0), entry.summary.distance_to(gradient)))
    return distances.index(min(distances))
