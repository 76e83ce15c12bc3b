"""The loops in a code object, and how their iterations are counted."""

from __future__ import annotations

import bisect
import dis
import functools
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from inplace_magic.search import reachable

_BACKWARD_JUMPS = frozenset(code for name, code in dis.opmap.items() if "JUMP_BACKWARD" in name)

Counts = tuple[int, ...]  # the iteration of each loop around a call, outermost first, from 1
# From one call to the next: the index of the last loop that goes on, or -1, what is added to its
# count, and the counts of the loops that are entered. A named tuple would unpack more slowly.
Move = tuple[int, int, Counts]

_JUMPS = frozenset(dis.hasjrel) - {dis.opmap["END_ASYNC_FOR"]}  # its target is only for debuggers
_NEVER_FALL_THROUGH = frozenset(
    {
        "JUMP_BACKWARD",
        "JUMP_BACKWARD_NO_INTERRUPT",
        "JUMP_FORWARD",
        "RAISE_VARARGS",
        "RERAISE",
        "RETURN_CONST",
        "RETURN_VALUE",
    }
)


class Loop(NamedTuple):
    """One loop on a call stack."""

    key: int  # equal for the same loop under the same callers
    depth: int  # of its frame, from the outermost


class _Body(NamedTuple):
    """The instructions of one loop."""

    start: int
    offsets: frozenset[int]
    entries: frozenset[int]  # where an iteration can begin
    end: int  # of the stretch that runs when nothing is raised


def starts_of_loops_around(code: CodeType, offset: int) -> list[int]:
    """The first offset of each loop that holds this instruction, outermost first."""
    if not _jumps_backward(code):
        return []
    flow, bodies = _analysed(code)
    offset = flow.start_of(offset)
    return [body.start for body in bodies if offset in body.offsets]


def can_follow(code: CodeType, earlier: int, later: int) -> bool:
    """Whether one iteration of the loops around `later` can run the two in this order."""
    flow, bodies = _analysed(code)
    first, second = flow.start_of(earlier), flow.start_of(later)
    if first == second:
        return earlier < later
    entries: set[int] = set()
    for body in bodies:
        if first in body.offsets and second in body.offsets:
            entries |= body.entries
    # The test of a `while` leads on to the body, where its other iterations begin.
    entries = {entry for entry in entries if entry <= first}
    return second in flow.after(first, avoiding=entries)


def _jumps_backward(code: CodeType) -> bool:
    """Most frames have no loop, and this is much quicker than an analysis."""
    return not _BACKWARD_JUMPS.isdisjoint(code.co_code[::2])


@functools.lru_cache(maxsize=512)
def _analysed(code: CodeType) -> tuple[ControlFlow, list[_Body]]:
    """The loops are outermost first."""
    flow = ControlFlow(code)
    bodies: list[_Body] = []
    for start, jumps in sorted(flow.backward_jumps.items()):
        body = _body_of(flow, start, jumps)
        if body is None:
            continue
        if bodies and _is_same_while(flow, bodies[-1], body, jumps):
            test = bodies.pop()
            body = _Body(
                test.start, test.offsets | body.offsets, test.entries | body.entries, body.end
            )
        bodies.append(body)
    return flow, sorted(bodies, key=lambda body: -len(body.offsets))


def _body_of(flow: ControlFlow, start: int, jumps: list[int]) -> _Body | None:
    """None if these backward jumps make no loop."""
    first = flow.operation_at(start)
    if first.opname == "SEND":
        return None  # an `await` or a `yield from`
    # From Python 3.12, the handlers of `with` and `try` lie at the end of the code, and jump back
    # to the statement that follows theirs. Unlike a loop's jump, theirs is reached without it.
    outside = set(flow.after(0, avoiding=[start])) if start else set()
    jumps = [jump for jump in jumps if jump not in outside]
    if not jumps:
        return None
    usual = set(flow.after_without_errors(start))
    end = max([start, *usual.intersection(jumps)])
    if first.opname == "FOR_ITER":
        end = max(end, first.argval - 1)
    # The stretch has the branches that end in `break`, and the search has the handlers.
    offsets = {*flow.between(start, end), *flow.before(jumps, avoiding=[start])}
    return _Body(start, frozenset(offsets), frozenset([start]), end)


def _is_same_while(flow: ControlFlow, outer: _Body, inner: _Body, jumps: list[int]) -> bool:
    """Before Python 3.14, a `while` repeats its test at its end, and only `continue` goes back."""
    test = flow.operation_at(outer.start)
    if test.opname == "FOR_ITER" or inner.start not in outer.offsets or outer.end >= inner.end:
        return False
    return _line(test) in {_line(flow.instructions[jump]) for jump in jumps}


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


class ControlFlow:
    """The instructions of one code object, by offset, and the ways from each to the next."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = {each.offset: each for each in bytecode}
        self.offsets = list(self.instructions)
        self._usual: dict[int, list[int]] = {offset: [] for offset in self.offsets}
        self.backward_jumps: dict[int, list[int]] = {}  # by their target
        for offset, following in zip(self.offsets, [*self.offsets[1:], None], strict=True):
            instruction = self.instructions[offset]
            if following is not None and instruction.opname not in _NEVER_FALL_THROUGH:
                self._usual[offset].append(following)
            if instruction.opcode in _JUMPS:
                self._usual[offset].append(instruction.argval)
                if instruction.argval <= offset:
                    self.backward_jumps.setdefault(instruction.argval, []).append(offset)
        self._next = {offset: list(usual) for offset, usual in self._usual.items()}  # errors too
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            for offset in self.between(entry.start, entry.end - 1):
                self._next[offset].append(entry.target)
        self._earlier: dict[int, list[int]] = {offset: [] for offset in self.offsets}
        for offset in self.offsets:
            for following in self._next[offset]:
                self._earlier[following].append(offset)

    def start_of(self, offset: int) -> int:
        """A frame's `f_lasti` can point into the cache that follows an instruction."""
        return self.offsets[max(bisect.bisect_right(self.offsets, offset) - 1, 0)]

    def between(self, first: int, last: int) -> list[int]:
        offsets = self.offsets
        return offsets[bisect.bisect_left(offsets, first) : bisect.bisect_right(offsets, last)]

    def operation_at(self, offset: int) -> dis.Instruction:
        """The instruction that a jump to this offset runs, past any prefix of a long argument."""
        while self.instructions[offset].opname == "EXTENDED_ARG":
            offset += 2
        return self.instructions[offset]

    def after(self, start: int, avoiding: Collection[int] = ()) -> Iterator[int]:
        """`start`, and all that can run after it without passing one of `avoiding`."""
        return reachable([start], self._next.__getitem__, avoiding)

    def after_without_errors(self, start: int) -> Iterator[int]:
        return reachable([start], self._usual.__getitem__)

    def before(self, ends: Iterable[int], avoiding: Collection[int]) -> Iterator[int]:
        return reachable(ends, self._earlier.__getitem__, avoiding)
