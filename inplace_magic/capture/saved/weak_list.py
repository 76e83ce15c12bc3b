"""A list that keeps nothing alive."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

_T = TypeVar("_T")
_SLACK = 64


class WeakList(Generic[_T]):
    """Items in order. Unlike a `WeakSet` it runs no callback, which could swallow a Ctrl-C."""

    def __init__(self) -> None:
        self._refs: list[weakref.ref[_T]] = []
        self._prune_at = _SLACK

    def __len__(self) -> int:
        """Items that have died may still be counted."""
        return len(self._refs)

    def add(self, item: _T) -> None:
        self._refs.append(weakref.ref(item))
        if len(self._refs) > self._prune_at:
            self._refs = [ref for ref in self._refs if ref() is not None]
            self._prune_at = 2 * len(self._refs) + _SLACK

    def alive(self) -> list[_T]:
        return [item for ref in self._refs if (item := ref()) is not None]

    def drain(self) -> list[_T]:
        """Empty the list, and give the items that are still alive."""
        if not self._refs:
            return []
        refs, self._refs = self._refs, []
        return [item for ref in refs if (item := ref()) is not None]

    def replace(self, items: list[_T]) -> None:
        self._refs = list(map(weakref.ref, items))
