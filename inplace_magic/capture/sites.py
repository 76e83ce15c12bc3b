"""Where a call came from: its stack, and the loops around it."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple

from inplace_magic.capture import bookmarks
from inplace_magic.capture.torch_private import MODULE_CALL, module_members
from inplace_magic.code import source

LESSONS = 3  # runs of a site that must make the same nodes, before the journal takes over
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Counts = tuple[int, ...]
Line = tuple[int, int]
# From one site to the next: the index of the last loop that goes on, or -1, what is added to its
# count, and the counts of the loops that are entered. A named tuple would unpack more slowly.
Move = tuple[int, int, Counts]


class Loop(NamedTuple):
    key: int
    depth: int


class Callee(NamedTuple):
    """A module that was being called, with what must be known of it if it dies."""

    reference: weakref.ref[Any]
    kind: str
    inplace: bool
    attribute: str | None  # of the module that called it. Looked up only for an in-place one

    @classmethod
    def of(cls, module: Any, caller: Any) -> Callee:
        inplace = vars(module).get("inplace") is True
        members = module_members(caller)[0] if inplace and caller is not None else {}
        attribute = next((name for name, each in members.items() if each is module), None)
        return cls(weakref.ref(module), type(module).__name__, inplace, attribute)


class Site:
    """One op under one call stack. It holds no frame, and its modules only weakly."""

    def __init__(self, op: str, frame: FrameType | None, boundary: CodeType | None) -> None:
        self.op = op
        self.boundary = boundary
        self.moves: dict[Site, Move | None] = {}
        self.successor: tuple[Site, Move | None] = UNKNOWN if op else (self, None)
        self.backwards = 0
        self.nodes: tuple[type | None, ...] = ()  # what a run of it makes, in order
        self.span = 0  # how many those are, once it has made the same ones often enough
        self.lessons_left = LESSONS
        self.whole_statement = False  # only the innermost frame's line is known
        self.read(frame)
        self.frames: list[tuple[CodeType, int]] = [
            (code, offset) for code, offset, _ in reversed(self.expected)
        ]
        self._path = [
            (id(code if module is None else module()), offset)
            for code, offset, module in reversed(self.expected)
        ]
        self.loops = tuple(
            Loop(hash((*self._path[:depth], id(code), start)), depth)
            for depth, (code, offset) in enumerate(self.frames)
            for start, end in _loops_in(code)
            if start <= offset <= end
        )

    def read(self, frame: FrameType | None) -> None:
        self.expected: list[bookmarks.Expected] = []  # innermost first
        called: list[Any] = []
        while frame is not None:
            code, reference = frame.f_code, None
            if code is MODULE_CALL:
                called.insert(0, frame.f_locals["self"])
                reference = weakref.ref(called[0])
            self.expected.append((code, frame.f_lasti, reference))
            frame = None if code is self.boundary else frame.f_back
        self.modules = list(map(Callee.of, called, [None, *called]))  # outermost first
        depths = (n for n, (code, at, _) in enumerate(self.expected, 1) if _can_be_marked(code, at))
        split = next(depths, len(self.expected))
        self.inner, self.bookmark = self.expected[:split], bookmarks.of(self.expected[split:])

    def learn(self, nodes: tuple[type | None, ...]) -> None:
        agrees = nodes == (self.nodes or nodes)
        self.nodes, self.lessons_left = nodes, self.lessons_left - 1 if agrees else 0
        self.span = len(nodes) if agrees and not self.lessons_left else 0

    @functools.cached_property
    def line(self) -> Line:
        """Identifies the innermost instruction outside torch, which is where a label stands."""
        for code, offset in reversed(self.frames):
            passes_on = code.co_name == "__torch_function__"
            if not passes_on and source.origin_of(code.co_filename) != "torch":
                return id(code), offset
        return 0, 0

    def move_from(self, earlier: Site) -> Move | None:
        pairs = zip(earlier.loops, self.loops, strict=False)
        kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        step = int(kept > 0 and self._starts_again(earlier, self.loops[kept - 1]))
        if kept == len(self.loops) == len(earlier.loops) and not step:
            return None
        return kept - 1, step, (1,) * (len(self.loops) - kept)

    def _starts_again(self, earlier: Site, loop: Loop) -> bool:
        for depth, (old, new) in enumerate(zip(earlier._path, self._path, strict=False)):
            if old[0] != new[0]:
                return depth == loop.depth + 1  # one call in the loop's body, another callee
            if old[1] != new[1]:
                return new[1] < old[1]
        if earlier is not self:
            return False
        # `sum(losses)` adds again and again from one instruction, within one pass.
        code, offset = self.frames[-1]
        is_operator: bool = dis.opname[code.co_code[offset]] == "BINARY_OP"
        return is_operator or self.op not in ("add", "mul")


class Call:
    """One run of a site. It lives in the metadata of the nodes that it made, and dies with them."""

    __slots__ = ("counts", "first_node", "site", "time")
    site: Site
    counts: Counts
    first_node: int  # the number of the first node that it can have made
    time: int


UNKNOWN: tuple[Site, Move | None] = Site("", None, None), None
tick = itertools.count(1).__next__


def _can_be_marked(code: CodeType, offset: int) -> bool:
    """A frame that is in a loop will be met again. A generator's can be resumed from elsewhere."""
    in_loop = any(start <= offset <= end for start, end in _loops_in(code))
    return in_loop and not code.co_flags & _RESUMABLE


@functools.lru_cache(maxsize=4096)
def _loops_in(code: CodeType) -> list[tuple[int, int]]:
    """The range of offsets of each loop, outermost first."""
    ends: dict[int, int] = {}
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if "JUMP_BACKWARD" in name and "NO_INTERRUPT" not in name:
            ends[instruction.argval] = instruction.offset
    return sorted(ends.items())
