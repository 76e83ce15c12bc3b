"""The true values of a run, in files: an index of its moments, and the bytes of some tensors."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from inplace_magic.verify.values.gradients import Item
from inplace_magic.verify.values.numbers import Summary, pieces, summary_of


class Entry(NamedTuple):
    """One true tensor."""

    name: str
    is_gradient: bool
    shape: tuple[int, ...]
    dtype: torch.dtype
    summary: Summary
    leaf: Summary | None  # of the tensor whose gradient it is
    offset: int | None  # of its bytes. None if only the summary is kept


class StoreWriter:
    """Writes the backwards of a run in their order, and then its variables."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = (folder / "backwards").open("wb", buffering=0)  # a fork must flush nothing
        self._bytes = (folder / "tensors").open("wb", buffering=0)

    def entry_for(self, item: Item, *, whole: bool) -> Entry:
        tensor, offset, leaf = item.tensor, None, None
        if whole:
            offset = self._bytes.tell()
            for piece in pieces(tensor):
                buffer, view = _buffer_like(piece)
                view.copy_(piece)
                _write_all(self._bytes, buffer)
        if item.leaf is not None:
            leaf = summary_of(item.leaf)
        shape, summary = tuple(tensor.shape), summary_of(tensor)
        return Entry(item.name, item.is_gradient, shape, tensor.dtype, summary, leaf, offset)

    def add_backward(self, entries: list[Entry]) -> None:
        _write_all(self._index, pickle.dumps(entries))

    def add_variables(self, entries: list[Entry]) -> None:
        (self._folder / "variables").write_bytes(pickle.dumps(entries))

    def close(self) -> None:
        self._index.close()
        self._bytes.close()


class StoreReader:
    """Reads them back in the same order."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = (folder / "backwards").open("rb")
        self._bytes = (folder / "tensors").open("rb")

    def next_backward(self) -> list[Entry] | None:
        """None after the last."""
        if not self._index.peek(1):
            return None
        entries: list[Entry] = pickle.load(self._index)
        return entries

    def variables(self) -> list[Entry] | None:
        """None if the run was stopped before an effect."""
        if not (self._folder / "variables").exists():
            return None
        entries: list[Entry] = pickle.loads((self._folder / "variables").read_bytes())
        return entries

    def pieces_at(self, offset: int, like: Tensor) -> Iterator[Tensor]:
        """A kept tensor, cut as this one of the same shape and dtype is."""
        self._bytes.seek(offset)
        for piece in pieces(like):
            buffer, view = _buffer_like(piece)
            self._bytes.readinto(buffer)
            yield view

    def close(self) -> None:
        self._index.close()
        self._bytes.close()


def _buffer_like(piece: Tensor) -> tuple[bytearray, Tensor]:
    buffer = bytearray(piece.nbytes)
    return buffer, torch.frombuffer(buffer, dtype=piece.dtype)


def _write_all(file: io.FileIO, content: bytes | bytearray) -> None:
    """A full disk takes a part without complaint, and raises at the next try."""
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]
