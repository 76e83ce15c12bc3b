"""The running thread's frames, a site, which is one op under one stack, and a call of a site."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from inplace_magic.capture.calls.loops import Counts, Loop, Move, can_follow, starts_of_loops_around
from inplace_magic.capture.safety import OWN_FOLDER
from inplace_magic.capture.torch_api.frames import MODULE_CALL, members_of, passes_call_on
from inplace_magic.source import lookup
from inplace_magic.trace import BadValues

# A frame's code and offset, and the module that it is calling, if it is `module(x)`.
FramePattern = tuple[CodeType, int, weakref.ref[Any] | None]

LESSONS = 3  # runs of a site that must make the same nodes, before the journal takes over
MAX_FRAMES = 150  # the innermost. Without a bound, a recursion costs the square of its depth
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Instruction = tuple[int, int]  # the id of a code object, and an offset in it

tick = itertools.count(1).__next__  # the clock that orders calls


def outward_from(frame: FrameType | None, boundary: CodeType | None = None) -> Iterator[FrameType]:
    """This frame and its callers, up to and including the first that runs `boundary`."""
    while frame is not None:
        yield frame
        if frame.f_code is boundary:
            return
        frame = frame.f_back


def calling_frame() -> FrameType:
    """The innermost frame that is not one of capture's."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(OWN_FOLDER) and frame.f_back is not None:
        frame = frame.f_back
    return frame


class Stretch:
    """The frames of a stack up to the next one that is in a loop, and so will be met again.

    That frame gets the stretch outside it as a bookmark. Its callers cannot change while it runs,
    so an op then costs the same at any depth. A frame must not be held, and its id is soon reused:
    `f_trace` is its one slot that dies with it. A debugger takes this for no trace function.
    """

    def __init__(self, frames: Sequence[FramePattern], outer: Stretch | None) -> None:
        self.frames = frames  # innermost first. They keep the ids in this stretch's key in use
        self.outer = outer

    def __call__(self, *_: object) -> None:
        return None

    def __bool__(self) -> bool:
        return False

    def is_at(self, frame: Any) -> bool:
        """Whether the stack from this frame outward is this stretch and those outside it."""
        looping: Any = None
        for code, offset, module in self.frames:
            if frame is None or frame.f_code is not code or frame.f_lasti != offset:
                return False
            if module is not None and frame.f_locals["self"] is not module():
                return False
            looping = frame
            frame = frame.f_back
        outer = self.outer
        if outer is None or looping.f_trace is outer:
            return True
        if not outer.is_at(frame):
            return False
        if not looping.f_trace and sys.gettrace() is None:
            looping.f_trace = outer
        return True


_stretches: weakref.WeakValueDictionary[Hashable, Stretch] = weakref.WeakValueDictionary()


def _innermost_stretch(patterns: list[FramePattern]) -> Stretch:
    """`patterns` are innermost first. Stacks with the same outer frames share their stretches."""
    groups: list[list[FramePattern]] = [[]]
    for pattern in patterns:
        code, offset, _ = pattern
        groups[-1].append(pattern)
        # A generator's frame can be resumed from elsewhere.
        if starts_of_loops_around(code, offset) and not code.co_flags & _RESUMABLE:
            groups.append([])
    outer = None
    for frames in filter(None, reversed(groups[1:])):
        key = outer, *((id(code), offset, id(module)) for code, offset, module in frames)
        outer = _stretches.setdefault(key, Stretch(frames, outer))
    return Stretch(groups[0], outer)


def remove_bookmarks() -> None:
    for frame in outward_from(calling_frame()):
        if isinstance(frame.f_trace, Stretch):
            frame.f_trace = None


class Callee(NamedTuple):
    """A module that was being called, with what must be known of it if it dies."""

    reference: weakref.ref[Any]
    kind: str
    inplace: bool
    attribute: str | None  # of the module that called it. Looked up only for an in-place one

    @classmethod
    def of(cls, module: Any, caller: Any) -> Callee:
        inplace = vars(module).get("inplace") is True
        attribute = None
        if inplace and caller is not None:
            children = members_of(caller).modules.items()
            attribute = next((name for name, child in children if child is module), None)
        return cls(weakref.ref(module), type(module).__name__, inplace, attribute)


class Site:
    """One op under one call stack. It holds no frame, and its modules only weakly."""

    def __init__(self, op: str, frame: FrameType | None, boundary: CodeType | None) -> None:
        self.op = op
        self.boundary = boundary
        self.whole_statement = False  # only the innermost frame's line is known
        self.gave_several = False  # some run's result was not one tensor
        self.is_traced = False  # `torch.compile` has read the innermost frames, and not run them

        # What the tracker has seen: how the loops move on from each earlier site, and the site
        # that came next last time.
        self.moves: dict[Site, Move | None] = {}
        self.successor: tuple[Site, Move | None] | None = None

        # What the journal needs: the classes of the nodes that a run makes, in order.
        self.node_types: tuple[type | None, ...] = ()
        self.node_count = 0  # set once it has made the same ones often enough
        self.lessons_left = LESSONS

        patterns = self.read(frame)[::-1]
        self.frames = [(code, offset) for code, offset, _ in patterns]  # outermost first
        # As `frames`, but two modules that share their code are told apart.
        self.path = [
            (id(code if module is None else module()), offset) for code, offset, module in patterns
        ]
        self.is_cut_off = len(patterns) == MAX_FRAMES
        self.loops = () if self.is_cut_off else self._find_loops()  # outermost first

    def read(self, innermost: FrameType | None) -> list[FramePattern]:
        """Learn to recognise this stack and its modules. Gives its frames, innermost first."""
        patterns: list[FramePattern] = []
        called: list[Any] = []
        for frame in itertools.islice(outward_from(innermost, self.boundary), MAX_FRAMES):
            reference = None
            if frame.f_code is MODULE_CALL:
                called.insert(0, frame.f_locals["self"])
                reference = weakref.ref(called[0])
            patterns.append((frame.f_code, frame.f_lasti, reference))
        self.modules = list(map(Callee.of, called, [None, *called]))  # outermost first
        self.stretch = _innermost_stretch(patterns)
        return patterns

    def go_on_into(self, frames: list[tuple[CodeType, int]]) -> None:
        """Put these in place of torch's innermost frames. Only for a site that is never met."""
        kept = self.depth_outside_torch
        del self.depth_outside_torch
        self.is_traced = True
        self.frames = [*self.frames[:kept], *frames]
        self.path = [*self.path[:kept], *((id(code), offset) for code, offset in frames)]

    def learn(self, node_types: tuple[type | None, ...]) -> None:
        """Note what a run made. A site whose runs differ never goes into the journal.

        The first may make fewer nodes, as when the tensor that it writes to has no history yet.
        """
        follows_the_first = self.lessons_left == LESSONS - 1
        has_grown = follows_the_first and len(node_types) > len(self.node_types)
        if self.node_types and node_types != self.node_types and not has_grown:
            self.lessons_left = 0
            return
        self.node_types = node_types
        self.lessons_left -= 1
        if not self.lessons_left:
            self.node_count = len(node_types)

    @functools.cached_property
    def instruction(self) -> Instruction:
        """The innermost instruction outside torch, which is where a label stands."""
        if not self.depth_outside_torch:
            return 0, 0
        code, offset = self.frames[self.depth_outside_torch - 1]
        return id(code), offset

    @functools.cached_property
    def depth_outside_torch(self) -> int:
        """How many frames there are up to that of `instruction`."""
        for depth, (code, _) in reversed(list(enumerate(self.frames, 1))):
            if not passes_call_on(code) and lookup.origin_of(code.co_filename) != "torch":
                return depth
        return 0

    def depth_of_module(self, position: int) -> int:
        """How many frames there are before the call of this one of `modules`."""
        return [at for at, (code, _) in enumerate(self.frames) if code is MODULE_CALL][position]

    def call_of_module(self, position: int) -> Hashable:
        """Equal for the sites inside the same call of it. None if there is no such module."""
        if position >= len(self.modules):
            return None
        return tuple(self.path[: self.depth_of_module(position)])

    def move_from(self, earlier: Site) -> Move | None:
        """What happens to the loops' counts when this site follows that one. None for nothing."""
        kept = 0
        for old, new in zip(earlier.loops, self.loops, strict=False):
            if old != new:
                break
            kept += 1
        starts_again = kept > 0 and self._starts_again(earlier, self.loops[kept - 1])
        if kept == len(self.loops) == len(earlier.loops) and not starts_again:
            return None
        return kept - 1, int(starts_again), (1,) * (len(self.loops) - kept)

    def _find_loops(self) -> tuple[Loop, ...]:
        loops, callers = [], 0
        for depth, (code, offset) in enumerate(self.frames):
            for start in starts_of_loops_around(code, offset):
                loops.append(Loop(hash((callers, id(code), start)), depth))
            callers = hash((callers, self.path[depth]))
        return tuple(loops)

    def _starts_again(self, earlier: Site, loop: Loop) -> bool:
        """Whether a new iteration of the loop has begun since the earlier site."""
        for depth, (old, new) in enumerate(zip(earlier.path, self.path, strict=False)):
            (old_callee, old_offset), (new_callee, new_offset) = old, new
            if old_callee != new_callee:
                return depth == loop.depth + 1  # one call in the loop's body, another callee
            if old_offset != new_offset:
                return not can_follow(self.frames[depth][0], old_offset, new_offset)
        if earlier is not self:
            return False
        # `sum(losses)` adds again and again from one instruction, within one iteration.
        code, offset = self.frames[-1]
        is_operator: bool = dis.opname[code.co_code[offset]] == "BINARY_OP"
        return is_operator or self.op not in ("add", "mul")


class Call:
    """One run of a site. It lives in the metadata of the nodes that it made, and dies with them.

    All but its nodes' numbers is set when the call is placed, which a call of no interest never is.
    """

    __slots__ = ("bad_values", "counts", "end_node", "first_node", "site", "thread", "time")
    site: Site
    counts: Counts
    time: int

    def __init__(self, first_node: int) -> None:
        self.first_node = first_node  # the number of the first node that it can have made
        self.end_node = first_node  # and of the first that it cannot, once it has been tagged
        self.thread = 0  # of the check, or else a number for the thread that the check has followed
        self.bad_values: BadValues | None = None  # of its result, under --deep

    def covers(self, number: int) -> bool:
        """Each thread numbers its own nodes, so another's can be higher as well as lower."""
        return self.first_node <= number < self.end_node

    @property
    def run_of_line(self) -> Hashable:
        """Equal for the calls that torch makes for one run of a line, as in an optimizer's step."""
        depth = self.site.depth_outside_torch
        loops = sum(loop.depth < depth for loop in self.site.loops)
        return tuple(self.site.path[:depth]), self.counts[:loops]
