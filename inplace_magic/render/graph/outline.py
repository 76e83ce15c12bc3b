"""The boxes in forward order, grouped by module and by loop.

Every group is a run of neighbours in that order, so folding one cannot create a cycle, and a
whole view is just a set of positions at which the order is cut.
"""

import functools
import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from inplace_magic.report import Box

Span = tuple[int, int]  # positions, end excluded

MOST_PARTS = 20  # a fold with more parts than this opens into CHUNKS smaller folds
CHUNKS = 10


@dataclass(eq=False, slots=True)
class Group:
    """A run of neighbouring boxes that belong together, and so can be folded."""

    kind: Literal["root", "module", "loop", "pass", "box"]
    start: int
    end: int
    modules: int = 0  # how many parts of the module path its boxes share
    loops: int = 0  # and how many iteration numbers


class Outline:
    """A graph's boxes in drawing order, as a tree of groups. A *position* is in that order."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        placed = list(_inputs_beside_their_use(boxes))
        self.boxes = [box for box, _ in placed]
        self.position = {box.id: position for position, box in enumerate(self.boxes)}
        self.inputs = [[self.position[i] for i in box.inputs] for box in self.boxes]
        split = functools.cache(lambda module: tuple(module.split(".")) if module else ())
        self.paths: list[tuple[str, ...]] = [split(host.module) for _, host in placed]
        self.passes = [host.iteration for _, host in placed]
        self.users: list[list[int]] = [[] for _ in self.boxes]
        for position, inputs in enumerate(self.inputs):
            for source in inputs:
                self.users[source].append(position)
        self.root = Group("root", 0, len(placed))
        self.children = functools.cache(self._children)  # most groups are never opened

    @functools.cached_property
    def networks(self) -> set[str]:
        """The variables that lead to the modules with parameters."""
        names = {name for box in self.boxes for name in box.parameters}
        return {name.partition(".")[0] for name in names if "." in name}

    def cuts_around(self, span: Span) -> set[int]:
        """The cuts that set this span apart, and leave only whole groups beside it."""
        cuts = set(span)
        for cut in span:
            group = self.root
            while group.start < cut < group.end:
                cuts |= {group.start, group.end}
                (group,) = self._overlapping(group, (cut, cut + 1))
        return cuts

    def cuts_inside(self, span: Span) -> set[int]:
        """The cuts that open this span by one level."""
        _, parts = self.locate(span)
        step = 1
        if len(parts) > MOST_PARTS:
            step = math.ceil(len(parts) / CHUNKS)
        return self.cuts_around(span) | {part.start for part in parts[step::step]}

    def locate(self, span: Span) -> tuple[Group, list[Group]]:
        """The smallest group that holds the span, and those of its children that the span meets."""
        group = self.root
        while len(parts := self._overlapping(group, span)) == 1:
            (group,) = parts
        return group, parts

    def _children(self, group: Group) -> list[Group]:
        if group.kind == "box":
            return []
        if group.kind == "loop":
            return list(self._passes_of(group))
        return list(self._parts_of(group))

    def _overlapping(self, group: Group, span: Span) -> list[Group]:
        children = self.children(group)
        first = bisect_right(children, span[0], key=lambda child: child.end)
        return children[first : bisect_left(children, span[1], key=lambda child: child.start)]

    def _passes_of(self, loop: Group) -> Iterator[Group]:
        positions = range(loop.start, loop.end)
        for _, same in itertools.groupby(positions, lambda at: self.passes[at][loop.loops]):
            run = list(same)
            yield Group("pass", run[0], run[-1] + 1, loop.modules, loop.loops + 1)

    def _parts_of(self, group: Group) -> Iterator[Group]:
        start = group.start
        while start < group.end:
            # Of a module and a loop that start together, the longer is the outer one.
            module_end, loop_end = self._module_end(group, start), self._loop_end(group, start)
            end = max(module_end, loop_end, start + 1)
            if end == module_end:
                yield Group("module", start, end, group.modules + 1, group.loops)
            elif end == loop_end:
                yield Group("loop", start, end, group.modules, group.loops)
            else:
                yield Group("box", start, end, group.modules, group.loops)
            start = end

    def _module_end(self, group: Group, start: int) -> int:
        level = slice(group.modules, group.modules + 1)
        name, end = self.paths[start][level], start
        while name and end < group.end and self.paths[end][level] == name:
            end += 1
        return end

    def _loop_end(self, group: Group, start: int) -> int:
        end, latest = start, 0
        while end < group.end and len(self.passes[end]) > group.loops:
            if self.passes[end][group.loops] < latest:  # the count starts again: another loop
                break
            latest = self.passes[end][group.loops]
            end += 1
        return end


def _inputs_beside_their_use(boxes: Sequence[Box]) -> Iterator[tuple[Box, Box]]:
    """Each box, with the box whose groups it joins.

    An input is in no module and no loop, and would cut in two the one that first reads it.
    """
    waiting = {i for box in boxes if box.kind != "input" for i in box.inputs}
    waiting = {i for i in waiting if boxes[i].kind == "input"}
    moved = frozenset(waiting)
    for box in boxes:
        if box.id in moved:
            continue
        for source in box.inputs:
            if source in waiting:
                waiting.remove(source)
                yield boxes[source], box
        yield box, box
