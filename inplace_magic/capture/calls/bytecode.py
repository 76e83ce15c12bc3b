"""Which instruction of a code object can run after which."""

from __future__ import annotations

import bisect
import dis
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType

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


class ControlFlow:
    """The instructions of one code object, by offset, and the ways from each to the next."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = {each.offset: each for each in bytecode}
        self.offsets = list(self.instructions)
        self._usual: dict[int, list[int]] = {offset: [] for offset in self.offsets}
        self._handler: dict[int, int] = {}
        for offset, following in zip(self.offsets, [*self.offsets[1:], None], strict=True):
            instruction = self.instructions[offset]
            if following is not None and instruction.opname not in _NEVER_FALL_THROUGH:
                self._usual[offset].append(following)
            if instruction.opcode in _JUMPS:
                self._usual[offset].append(instruction.argval)
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            for offset in self.between(entry.start, entry.end - 1):
                self._handler[offset] = entry.target
        self._earlier: dict[int, list[int]] = {offset: [] for offset in self.offsets}
        for offset in self.offsets:
            for following in self._next(offset):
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

    def backward_jumps(self) -> Iterator[tuple[int, int]]:
        """The offset and the target of each."""
        for offset, targets in self._usual.items():
            for target in targets:
                if target <= offset:
                    yield offset, target

    def after(self, start: int, avoiding: Collection[int] = ()) -> Iterator[int]:
        """`start`, and all that can run after it without passing one of `avoiding`."""
        return _search([start], self._next, avoiding)

    def after_without_errors(self, start: int) -> Iterator[int]:
        return _search([start], self._usual.__getitem__, ())

    def before(self, ends: Iterable[int], avoiding: Collection[int]) -> Iterator[int]:
        return _search(ends, self._earlier.__getitem__, avoiding)

    def _next(self, offset: int) -> list[int]:
        if offset in self._handler:
            return [*self._usual[offset], self._handler[offset]]
        return self._usual[offset]


def _search(
    starts: Iterable[int], neighbours: Callable[[int], list[int]], avoiding: Collection[int]
) -> Iterator[int]:
    """Nearest first, so that a caller who looks for one instruction can stop early."""
    queue = list(starts)
    seen = {*queue, *avoiding}
    for offset in queue:
        yield offset
        for neighbour in neighbours(offset):
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
