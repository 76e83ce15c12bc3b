"""The loops in a code object, and how their iterations are counted."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

Counts = tuple[int, ...]  # the iteration of each loop around a call, outermost first, from 1
# From one call to the next: the index of the last loop that goes on, or -1, what is added to its
# count, and the counts of the loops that are entered. A named tuple would unpack more slowly.
Move = tuple[int, int, Counts]


class Loop(NamedTuple):
    """One loop on a call stack."""

    key: int  # equal for the same loop under the same callers
    depth: int  # of its frame, from the outermost


def starts_of_loops_around(code: CodeType, offset: int) -> list[int]:
    """The first offset of each loop that holds this instruction, outermost first."""
    return [start for start, end in _loops_in(code) if start <= offset <= end]


@functools.lru_cache(maxsize=4096)
def _loops_in(code: CodeType) -> list[tuple[int, int]]:
    """The first and last offset of each loop, outermost first."""
    ends: dict[int, int] = {}
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if "JUMP_BACKWARD" in name and "NO_INTERRUPT" not in name:
            ends[instruction.argval] = instruction.offset
    return sorted(ends.items())
