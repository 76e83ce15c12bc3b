"""The search of a graph whose edges are given by a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

_Node = TypeVar("_Node")


def reachable(start: Iterable[_Node], next_of: Callable[[_Node], Iterable[_Node]]) -> set[_Node]:
    """The given nodes, and all that some way leads to from them."""
    seen = set(start)
    waiting = list(seen)
    while waiting:
        for node in next_of(waiting.pop()):
            if node not in seen:
                seen.add(node)
                waiting.append(node)
    return seen
