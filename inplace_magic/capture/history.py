"""The log of writes, kept under each storage for as long as the storage lives."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from inplace_magic.capture import torch_private
from inplace_magic.capture.sites import Call, Site
from inplace_magic.trace import Route

if TYPE_CHECKING:
    from inplace_magic.capture.watch import Watch

MAX_WRITERS = 64  # remembered for one storage, each a call stack and a version counter
EARLIEST, LATEST = 2, 6  # writes remembered for one of them


@dataclass(frozen=True, slots=True)
class WriteEvent:
    call: Call
    before: int | None
    after: int | None
    recorded: bool = False
    grad_enabled: bool = True
    route: Route | None = None


class Writer:
    """The writes that one site made through one version counter."""

    __slots__ = ("counter", "earliest", "latest", "total")

    def __init__(self, counter: Tensor | None) -> None:
        self.counter = counter
        self.earliest: list[WriteEvent] = []
        self.latest: deque[WriteEvent] = deque(maxlen=LATEST)
        self.total = 0

    @property
    def events(self) -> list[WriteEvent]:
        return [*self.earliest, *self.latest]

    def is_on(self, tensor: Tensor) -> bool:
        return self.counter is None or torch_private.shares_counter(self.counter, tensor)

    def goes_on_with(self, tensor: Tensor, event: WriteEvent) -> bool:
        """A counter only rises, which soon rules out most others. One that is reset starts anew."""
        last = (self.latest or self.earliest)[-1]
        return (last.after or 0) <= (event.before or 0) and self.is_on(tensor)


class History:
    def __init__(self, storage: torch.UntypedStorage | None = None) -> None:
        self._storage = None
        if storage is not None:
            # A callback written in Python could swallow the user's Ctrl-C.
            self._storage = weakref.ref(storage, functools.partial(_histories.pop, id(storage)))
        self.writers: dict[Site, list[Writer]] = {}  # the longest idle first
        self.watches: list[weakref.ref[Watch]] = []
        self.overflowed = False
        self._prune_at = 16

    @property
    def storage(self) -> torch.UntypedStorage | None:
        return None if self._storage is None else self._storage()

    @property
    def is_in_use(self) -> bool:
        return bool(self.writers or self.watching())

    def add(self, watch: Watch) -> None:
        self.watches.append(weakref.ref(watch))
        if len(self.watches) > self._prune_at:
            self._prune_at = 2 * len(self.watching()) + 16

    def watching(self) -> list[Watch]:
        """The saved tensors on this storage that a write could still spoil."""
        if not self.watches:
            return []
        alive = [watch for ref in self.watches if (watch := ref()) and watch.history is self]
        self.watches = [weakref.ref(watch) for watch in alive]
        return alive

    def log(self, tensor: Tensor, event: WriteEvent) -> None:
        if self._storage is None:
            return
        # One site can write through several counters, as a loop over a flat buffer's parts does.
        site = event.call.site
        own = self.writers.pop(site, [])
        writer = next((each for each in own if each.goes_on_with(tensor, event)), None)
        if writer is None:
            writer = Writer(torch_private.counter_handle(tensor))
        else:
            own.remove(writer)
        (writer.earliest if writer.total < EARLIEST else writer.latest).append(event)
        writer.total += 1
        self.writers[site] = [*own, writer]
        if sum(map(len, self.writers.values())) > MAX_WRITERS:
            self._drop_a_writer()

    def _drop_a_writer(self) -> None:
        """Each `.data` has a new counter. A line that used many must not push out the others."""
        site = max(self.writers, key=lambda each: len(self.writers[each]))
        del self.writers[site][0]
        if not self.writers[site]:
            del self.writers[site]
        self.overflowed = True

    def every_writer(self) -> Iterator[Writer]:
        return itertools.chain.from_iterable(self.writers.values())

    def writes_since(self, tensor: Tensor, version: int) -> tuple[list[WriteEvent], bool]:
        """What moved `tensor`'s counter past `version`, and whether some of that was not seen."""
        writers = [writer for writer in self.every_writer() if writer.is_on(tensor)]
        events = sorted((e for w in writers for e in w.events), key=lambda event: event.call.time)
        kept: list[WriteEvent] = []
        ceiling = torch_private.version(tensor)
        for event in reversed(events):
            # A write above the ceiling was taken back by a reset of the counter, as FSDP does.
            if version < (event.after or 0) <= ceiling:
                kept.insert(0, event)
                ceiling = event.before or 0
        whole = not self.overflowed and all(w.total == len(w.events) for w in writers)
        return kept, not kept or (whole and leave_a_gap(kept, tensor, version))


def leave_a_gap(writes: list[WriteEvent], tensor: Tensor, version: int) -> bool:
    """Whether `tensor`'s counter has moved further past `version` than these writes moved it."""
    seen = sum((write.after or 0) - max(write.before or 0, version) for write in writes)
    return seen < torch_private.version(tensor) - version


_histories: dict[int, History] = {}
_WITHOUT_STORAGE = History()  # sparse tensors and the like, which only their watches tell apart


def history_of(tensor: Tensor) -> History:
    storage = torch_private.storage_of(tensor)
    if storage is None:
        return _WITHOUT_STORAGE
    history = _histories.get(id(storage))
    if history is None:
        history = _histories[id(storage)] = History(storage)
    return history


def existing_history(storage: torch.UntypedStorage | None) -> History | None:
    return _histories.get(id(storage))


def counters_at(version: int) -> Iterator[tuple[History, Tensor]]:
    """Every logged counter that stands at this version now."""
    for history in list(_histories.values()):
        for writer in history.every_writer():
            if writer.counter is not None and torch_private.version(writer.counter) == version:
                yield history, writer.counter
