"""The two things that a run can do with its tensors: keep them as the true ones, or compare."""

import io
import math
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from inplace_magic.verify import values
from inplace_magic.verify.runs import Difference, RunResult
from inplace_magic.verify.values import Item, Items, Summary, pieces, rounding_of, summary_of

# Every backward gets a summary of each tensor. These are kept whole as well.
FIRST_BACKWARDS = 2
AFTER_NEW_FAULT = 2
MOST_WHOLE = 8  # beyond it, only a backward that meets a new fault
MOST_WHOLE_WITH_FAULTS = 16
MOST_OVERFLOWS = 100  # backwards. A GradScaler halves its scale at each step that overflows
SMALL = 16  # elements. A loss of this size is always kept whole
VARIABLE_BYTES = 1 << 30  # a data set in a variable must not fill the disk

MOST_DIFFERENCES = 200  # of backwards. Once one is wrong, all that follow usually are


class Entry(NamedTuple):
    """One true tensor. The first fields are those of its `Item`."""

    name: str
    is_gradient: bool
    form: tuple[tuple[int, ...], torch.dtype]
    key: object
    summary: Summary
    leaf: Summary | None  # of the tensor whose gradient it is
    offset: int | None  # of its bytes. None if only the summary is kept


class Keeper:
    """Writes down the backwards of the reference run in their order, and then its variables."""

    def __init__(self, folder: Path, result: RunResult, undo: ExitStack) -> None:
        # A fork must flush nothing.
        self._index = undo.enter_context((folder / "entries").open("wb", buffering=0))
        self._bytes = undo.enter_context((folder / "tensors").open("wb", buffering=0))
        self._result = result
        self._whole_until = FIRST_BACKWARDS
        self._kept_whole = 0
        self._compared_faults: set[int] = set()
        self._overflowed_faults: set[int] = set()
        self._overflows = 0

    def add(self, items: Items) -> None:
        entries = self._variables(items) if items.are_variables else self._backward(items)
        _write_all(self._index, pickle.dumps((items.are_variables, list(entries))))

    def _backward(self, items: Items) -> Iterator[Entry]:
        number = self._result.backwards
        new_fault = self._shows_new_fault(items)
        if new_fault:
            self._whole_until = number + AFTER_NEW_FAULT
        most = MOST_WHOLE_WITH_FAULTS if new_fault else MOST_WHOLE
        whole = number <= self._whole_until and self._kept_whole < most
        self._kept_whole += whole
        for item in items.found:
            is_small_loss = not item.is_gradient and item.tensor.numel() <= SMALL
            yield self._entry_for(item, whole=whole or is_small_loss)

    def _variables(self, items: Items) -> Iterator[Entry]:
        total = 0
        for item in sorted(items.found, key=lambda item: item.tensor.nbytes):
            total += item.tensor.nbytes
            yield self._entry_for(item, whole=total <= VARIABLE_BYTES)

    def _entry_for(self, item: Item, *, whole: bool) -> Entry:
        offset = None
        if whole:
            offset = self._bytes.tell()
            for piece in pieces(item.tensor):
                buffer = bytearray(piece.nbytes)
                torch.frombuffer(buffer, dtype=piece.dtype).copy_(piece)
                _write_all(self._bytes, buffer)
        leaf = None if item.leaf is None else summary_of(item.leaf)
        summary = summary_of(item.tensor)
        return Entry(item.name, item.is_gradient, item.form, item.key, summary, leaf, offset)

    def _shows_new_fault(self, items: Items) -> bool:
        """Gradients that have overflowed are equal whatever the edit, so the run must go on."""
        faults = items.faults - self._compared_faults
        if not faults:
            return False
        gradients = [item.tensor for item in items.found if item.is_gradient]
        is_finite = not any(summary_of(gradient).not_finite for gradient in gradients)
        if is_finite:
            self._compared_faults |= faults
            self._overflowed_faults -= faults
            self._result.fault_unread |= items.unread or not gradients
        else:
            self._overflowed_faults |= faults
            self._overflows += 1
        if is_finite or self._overflows <= MOST_OVERFLOWS:
            self._result.last_error = self._result.backwards
        self._result.overflowed = bool(self._overflowed_faults)
        return is_finite


def _write_all(file: io.FileIO, content: bytes | bytearray) -> None:
    """A full disk takes a part without complaint, and raises at the next try."""
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]


class Comparer:
    """Compares a run with the reference, one backward at a time."""

    def __init__(self, folder: Path, result: RunResult, undo: ExitStack) -> None:
        self._index = undo.enter_context((folder / "entries").open("rb"))
        self._bytes = undo.enter_context((folder / "tensors").open("rb"))
        self._result = result
        self._gradient_scale = 0.0
        self._dtypes: set[torch.dtype] = set()  # of the run's results

    def add(self, items: Items) -> None:
        """Two runs that ended at different moments are told apart by their counts."""
        self._dtypes |= items.dtypes
        if not self._index.peek(1):
            return
        is_variable, entries = pickle.load(self._index)
        has_enough = not is_variable and len(self._result.differences) >= MOST_DIFFERENCES
        if has_enough or is_variable != items.are_variables:
            return
        sizes = (entry.summary.largest for entry in entries if entry.is_gradient)
        self._gradient_scale = max([self._gradient_scale, *sizes])
        for entry, item in _paired(entries, items.found):
            if entry and item and entry.form == item.form:
                self._measure(entry, item.tensor, is_variable)
                continue
            known = entry or item
            assert known is not None
            # An edit may add or drop a variable, but no gradient.
            if known.is_gradient or not is_variable or (entry and item):
                missing = Difference(known.name, math.inf, math.inf, known.is_gradient, is_variable)
                self._result.differences.append(missing)

    def _measure(self, entry: Entry, tensor: Tensor, is_variable: bool) -> None:
        true = entry.summary
        scale = self._gradient_scale if entry.is_gradient else 0.0
        if entry.offset is None:
            size, true_size = true.distance_to(summary_of(tensor)), true.norm
            scale *= math.sqrt(tensor.numel())
        else:
            self._bytes.seek(entry.offset)
            size, true_size = max(map(self._gap_to_next, pieces(tensor)), default=0.0), true.largest
        is_estimate = entry.offset is None
        if size > rounding_of(tensor.dtype, true_size, scale) or math.isinf(size):
            relative = size / true_size if true_size else math.inf
            coarsest = max((rounding_of(x, true_size, scale) for x in self._dtypes), default=0.0)
            is_rounding = tensor.is_floating_point() and size <= coarsest
            difference = Difference(
                entry.name, size, relative, entry.is_gradient, is_variable, is_estimate, is_rounding
            )
            self._result.differences.append(difference)
        elif not is_estimate:
            self._result.largest_rounding = max(self._result.largest_rounding, size)

    def _gap_to_next(self, piece: Tensor) -> float:
        true = torch.frombuffer(bytearray(self._bytes.read(piece.nbytes)), dtype=piece.dtype)
        return values.largest_gap(true, piece.cpu())


def _paired(entries: list[Entry], items: list[Item]) -> Iterator[tuple[Entry | None, Item | None]]:
    """None stands for one that has no counterpart."""
    waiting: dict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        waiting[entry.key].append(entry)
    for item in items:
        alike, index = waiting[item.key], 0
        if len(alike) > 1 and item.leaf is not None:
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
        beyond_rounding = entry.leaf.distance_to(leaf) - rounding_of(entry.form[1], leaf.norm, 0)
        distances.append((max(beyond_rounding, 0), entry.summary.distance_to(gradient)))
    return distances.index(min(distances))
