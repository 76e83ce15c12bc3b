"""The one search of a graph, be it of nodes, instructions, boxes, functions or cells."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T", bound=Hashable)


def reachable(
    starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]], avoiding: Iterable[_T] = ()
) -> Iterator[_T]:
    """`starts`, then all that they lead to. Nearest first, so that a caller can stop early."""
    queue = list(dict.fromkeys(starts))
    seen = {*queue, *avoiding}
    for current in queue:
        yield current
        for neighbour in neighbours(current):
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
