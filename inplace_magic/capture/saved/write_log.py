"""The writes to one storage, and which of its saved tensors each can reach.

To look at each saved tensor for each write would take time in the square of the rows, in a loop
that fills a buffer row by row while the earlier rows are saved.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call, Instruction, Site
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.modes import unobserved
from inplace_magic.trace import Route, WriteContext

MAX_WRITERS = 64  # remembered for one storage, each a call stack and a version counter
EARLIEST = 2  # the first writes of each writer that are remembered
LATEST = 6  # and the last

Select = Callable[[Tensor], Tensor]  # gives the part of a target that a call writes to

_T = TypeVar("_T")
_SLACK = 64


@dataclass(slots=True)
class LoggedWrite:
    """One call's write to one tensor."""

    call: Call
    before: int | None = None  # the version counter
    after: int | None = None
    recorded: bool = False  # by autograd
    grad_enabled: bool = True
    route: Route = "data"  # how it got past the version check, if it did
    # If it did harm, what its own check saw at this line. A later check may run the backward.
    contexts: Sequence[WriteContext] = ()


class Culprits(NamedTuple):
    """The writes that moved a version counter."""

    writes: list[LoggedWrite]  # earliest first
    unseen: int  # how much further it moved than they explain, unless the log has forgotten some
    crowded_out: bool  # it moved further, and the log has had no room for some writers


@dataclass(slots=True)
class _Writer:
    """The writes that one site made through one version counter."""

    site: Site
    counter: Tensor | None
    writes: list[LoggedWrite]
    forgot_some: bool = False

    def is_on(self, tensor: Tensor) -> bool:
        return self.counter is None or tensors.shares_counter(self.counter, tensor)


class WriteLog:
    """A bounded log, which keeps the first and the last writes of each call stack."""

    def __init__(self) -> None:
        self._writers: list[_Writer] = []  # oldest first
        self._overflowed = False

    def add(self, tensor: Tensor, write: LoggedWrite) -> None:
        # One site can write through several counters, as a loop over a flat buffer's parts does.
        for writer in self._writers:
            # A counter only rises, which soon rules out most others. One that is reset starts anew.
            can_follow = (writer.writes[-1].after or 0) <= (write.before or 0)
            if can_follow and writer.site is write.call.site and writer.is_on(tensor):
                writer.writes.append(write)
                if len(writer.writes) > EARLIEST + LATEST:
                    del writer.writes[EARLIEST]
                    writer.forgot_some = True
                return
        self._writers.append(_Writer(write.call.site, tensors.counter_handle(tensor), [write]))
        if len(self._writers) > MAX_WRITERS:
            # Each `.data` has a new counter. A line that used many must not push out the others.
            sites = [writer.site for writer in self._writers]
            ((commonest, _),) = Counter(sites).most_common(1)
            del self._writers[sites.index(commonest)]
            self._overflowed = True

    def since(self, tensor: Tensor, version: int) -> Culprits:
        """What moved this tensor's counter past `version`."""
        writers = [writer for writer in self._writers if writer.is_on(tensor)]
        culprits: list[LoggedWrite] = []
        ceiling = tensors.version(tensor)
        for write in _latest_first(writers):
            # A write above the ceiling was taken back by a reset of the counter, as FSDP does.
            if version < (write.after or 0) <= ceiling:
                culprits.insert(0, write)
                ceiling = write.before or 0
        seen = sum((write.after or 0) - max(write.before or 0, version) for write in culprits)
        gap = tensors.version(tensor) - version - seen
        forgot_some = self._overflowed or any(writer.forgot_some for writer in writers)
        unseen = 0 if culprits and forgot_some else gap
        return Culprits(culprits, unseen, gap > 0 and self._overflowed)

    def add_bump(self, tensor: Tensor, call: Call) -> None:
        """`mark_dirty` has moved the counter once more, for whatever wrote during this call."""
        now = tensors.version(tensor)
        writes = _latest_first(writer for writer in self._writers if writer.is_on(tensor))
        if writes and writes[0].call.time > call.time and writes[0].after == now - 1:
            writes[0].after = now
        else:
            self.add(tensor, LoggedWrite(call, now - 1, now, recorded=True))

    def counters(self) -> list[Tensor]:
        """A handle on the version counter of each writer."""
        return [writer.counter for writer in self._writers if writer.counter is not None]


def _latest_first(writers: Iterable[_Writer]) -> list[LoggedWrite]:
    writes = [write for writer in writers for write in writer.writes]
    return sorted(writes, key=lambda write: write.call.time)[::-1]


def one_per_instruction(writes: Iterable[LoggedWrite]) -> list[LoggedWrite]:
    """The first write of each place in the user's code."""
    first: dict[Instruction, LoggedWrite] = {}
    for write in writes:
        first.setdefault(write.call.site.instruction, write)
    return list(first.values())


class WeakList(Generic[_T]):
    """Items in order. Unlike a `WeakSet` it runs no callback, which could swallow a Ctrl-C."""

    def __init__(self) -> None:
        self.refs: list[weakref.ref[_T]] = []
        self._prune_at = _SLACK

    def __len__(self) -> int:
        """Items that have died may still be counted."""
        return len(self.refs)

    def add(self, item: _T) -> None:
        self.refs.append(weakref.ref(item))
        if len(self.refs) > self._prune_at:
            self.refs = [ref for ref in self.refs if ref() is not None]
            self._prune_at = 2 * len(self.refs) + _SLACK

    def __iter__(self) -> Iterator[_T]:
        """Newest first, and only as far as it is asked."""
        return (item for ref in reversed(self.refs) if (item := ref()) is not None)

    def alive(self) -> list[_T]:
        return [item for ref in self.refs if (item := ref()) is not None]

    def drain(self) -> list[_T]:
        """Empty the list, and give the items that are still alive."""
        if not self.refs:
            return []
        refs, self.refs = self.refs, []
        return [item for ref in refs if (item := ref()) is not None]

    def replace(self, items: list[_T]) -> None:
        self.refs = list(map(weakref.ref, items))


class Reach:
    """Which elements of one storage are saved, and under which version counters."""

    @unobserved
    def __init__(self, on_storage: Tensor) -> None:
        self._bytes = on_storage.untyped_storage().nbytes()
        self._width = on_storage.element_size()
        elements = self._bytes // self._width
        self._saved = torch.zeros(elements, dtype=torch.bool, device=on_storage.device)
        self._counters: list[Tensor] = []
        self._is_complete = True

    @unobserved
    def add(self, tensor: Tensor, *, has_version: bool) -> None:
        marks = self._marks_of(tensor)
        if marks is None:
            self._is_complete = False
            return
        marks.fill_(True)
        if has_version and not self._knows_counter_of(tensor):
            handle = tensors.counter_handle(tensor)
            if handle is not None:
                self._counters.append(handle)

    @unobserved
    def is_spared_by(self, target: Tensor, select: Select) -> bool:
        """Whether a write to that part of it changes no saved element and no saved version."""
        marks = self._marks_of(target)
        if marks is None or not self._is_complete or self._knows_counter_of(target):
            return False
        try:
            return not select(marks).any()
        except (IndexError, RuntimeError, TypeError, ValueError):  # the write will raise it too
            return False

    def _knows_counter_of(self, tensor: Tensor) -> bool:
        return any(tensors.shares_counter(counter, tensor) for counter in reversed(self._counters))

    def _marks_of(self, tensor: Tensor) -> Tensor | None:
        if not tensors.is_dense(tensor) or tensor.element_size() != self._width:
            return None
        if tensor.untyped_storage().nbytes() != self._bytes:
            return None
        return self._saved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
