"""Records of the tensors that some backward will need, filed under their storages."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.values import Strides
from inplace_magic.capture.saved.write_log import LoggedWrite, Reach, Select, WeakList, WriteLog
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.nodes import node_number
from inplace_magic.capture.torch_api.slots import Slot
from inplace_magic.trace import Route

MAX_WRITES = 16  # distinct lines that are blamed for one tensor
MAX_COUNTED = 1000  # records on one storage, past which its holders are not counted
MANY = 32  # records on one storage, from which a `Reach` is quicker than a look at each
# A program that keeps its graphs has one more for each step, and every update spoils them all.
MAX_REWRITES = 4  # changes of one record that are blamed, while its storage has many
COPIES = 4  # times a storage's size, past which the default check copies no more of it
SMALL = 1 << 16  # bytes of copies that any storage may have
MAX_ALIASES = 256


class Saver(NamedTuple):
    """The op that keeps a tensor for backward, as far as it is known."""

    call: Call | None = None  # None for a graph that was built outside a check
    node: str | None = None
    node_number: int | None = None
    slot: str | None = None
    is_result: bool = False


class SavedRecord:
    """A tensor that backward will need, and what has been written over it since.

    Most fields stay at the class's defaults, which keeps the pack hook cheap.
    """

    # The fields of its `Saver`.
    call: Call | None = None
    node: str | None = None
    node_number: int | None = None
    slot: str | None = None
    is_result = False

    # For the text of PyTorch's error.
    output_number = 0
    producer: str | None = None  # the name of the node that made a saved result

    tensor: Tensor | None = None  # held only where autograd or `ctx` would hold it too
    layout: Strides | None = None  # otherwise, where to find it in the storage
    storage: TrackedStorage | None = None  # None while no write to it is of interest
    version: int | None = None  # None where PyTorch would not check it
    route: Route | None = None  # why PyTorch would not check it
    values_unused = False  # such as the running statistics that BatchNorm saves in training
    read_only_if_replayed = False  # autograd did not save it, so backward may never read it

    original: Tensor | None = None  # a copy of the values as saved, once they are at risk
    latest: Tensor | None = None  # a copy of the values after the last write that was seen
    digest: Tensor | None = None  # in place of `original`, when the storage has too many copies
    rewrites = 0  # writes that changed its values
    is_given_up = False  # further writes are not looked at
    protected = False  # --keep-going hands `original` to backward

    writes: tuple[LoggedWrite, ...] = ()
    suspects: tuple[Call, ...] = ()  # lines that ran while another thread may have written
    doomed = False  # a write that we saw moved its version
    reported = False  # a backward has needed it since it was spoiled
    hidden_from: frozenset[int] = frozenset()  # the checks of other tasks than the writer's
    exposed = False  # code outside torch can reach it, so --deep compares it after every line

    @property
    def saver(self) -> Saver:
        return Saver(self.call, self.node, self.node_number, self.slot, self.is_result)

    @classmethod
    def of_slot(cls, slot: Slot, call: Call | None) -> Self:
        """Describe what an intact, unhooked slot holds."""
        record = cls()
        record.call = call
        record.node = slot.node.name()
        record.node_number = node_number(slot.node)
        record.slot = slot.name
        record.tensor = slot.content
        record.version = tensors.version(slot.content)
        record.values_unused = slot.values_unused
        number = slot.result_number()
        if number is not None:
            record.is_result, record.producer, record.output_number = True, record.node, number
        return record

    def follow(self, tensor: Tensor) -> TrackedStorage:
        """Be told of writes to this tensor's storage."""
        self.storage = tracked_storage(tensor)
        self.storage.add(self)
        if self.tensor is None and tensors.is_dense(tensor):
            self.layout = Strides.of(tensor)
        return self.storage

    def stop_following(self) -> None:
        self.storage = None

    def release(self) -> None:
        """Drop every tensor, once no backward can need it."""
        self.storage = self.tensor = self.original = self.latest = None

    def current(self) -> Tensor | None:
        """The tensor as it is now, if its memory is still there."""
        if self.tensor is not None:
            return self.tensor
        if self.storage is None or self.layout is None:
            return None
        return self.storage.view(self.layout)

    def keep_copy(self) -> None:
        if self.original is None:
            tensor = self.current()
            if tensor is not None:
                self.original = tracked_storage(tensor).copy_of(tensor)

    def keep_copy_or_digest(self) -> None:
        tensor = None if self.was_read else self.current()
        if tensor is None:
            return
        if tracked_storage(tensor).has_room_for_a_copy():
            self.keep_copy()
        else:
            self.digest = values.digest_of(tensor)

    @property
    def was_read(self) -> bool:
        """Whether there is something to compare its values with."""
        return self.original is not None or self.digest is not None

    def blame(self, write: LoggedWrite) -> None:
        self.rewrites += 1
        instruction = write.call.site.instruction
        is_new = all(each.call.site.instruction != instruction for each in self.writes)
        if is_new and len(self.writes) < MAX_WRITES:
            self.writes += (write,)

    def doom(self, write: LoggedWrite) -> None:
        """Note the write that moved its version. Later ones can make nothing worse."""
        self.writes = (write,)
        self.doomed = True
        self.storage = self.latest = None

    def is_stale(self) -> bool:
        """Whether PyTorch's own check would fail."""
        if self.tensor is None or self.version is None:
            return False
        return tensors.version(self.tensor) != self.version

    def differs_from(self, tensor: Tensor) -> bool:
        """Whether these are other values than were saved. False without a copy to compare."""
        if self.values_unused:
            return False
        if self.original is not None:
            return values.differ(self.original, tensor)
        return self.digest is not None and values.differ(self.digest, values.digest_of(tensor))

    def has_changed_again(self) -> bool:
        """Whether it has new wrong values since this was last asked, or since it was saved."""
        tensor = self.current()
        if tensor is None or (self.latest is not None and not values.differ(self.latest, tensor)):
            return False
        if not self.differs_from(tensor):
            # It was put back, as by gradcheck, so whatever wrote so far has done no harm.
            self.latest = None
            self.writes, self.rewrites = (), 0
            return False
        self.latest = tracked_storage(tensor).copy_of(tensor)
        return True


class TrackedStorage:
    """The records on one storage, and the writes to it. It lives as long as the storage does."""

    def __init__(self, storage: torch.UntypedStorage | None) -> None:
        self._storage = None
        if storage is not None:
            # A callback written in Python could swallow the user's Ctrl-C.
            self._storage = weakref.ref(storage, functools.partial(_tracked.pop, id(storage)))
        self._records: WeakList[SavedRecord] = WeakList()
        self.every_record: WeakList[SavedRecord] = WeakList()  # also those that are spoiled
        self.write_log = WriteLog()
        self._reach: Reach | None = None  # only once there are many records
        self._not_in_reach: WeakList[SavedRecord] = WeakList()
        self._copies: dict[Strides, weakref.ref[Tensor]] = {}  # the latest of each region
        self._copied_bytes = 0
        self._sizes: dict[weakref.ref[Tensor], int] = {}
        self._freed: list[weakref.ref[Tensor]] = []  # of copies that are still counted

    def add(self, record: SavedRecord) -> None:
        self._records.add(record)
        if self._reach is not None:
            self._not_in_reach.add(record)
        self.every_record.add(record)

    def records(self) -> list[SavedRecord]:
        """Those that a write could still spoil."""
        following = [record for record in self._records.alive() if record.storage is self]
        if len(following) > MAX_REWRITES * 2:
            for record in following:
                if record.rewrites >= MAX_REWRITES:
                    record.is_given_up, record.latest = True, None
            following = [record for record in following if not record.is_given_up]
        self._records.replace(following)
        return following

    def within_reach_of(self, target: Tensor, select: Select) -> list[SavedRecord]:
        """`records`, or none if a write to that part of the target is sure to spare them all."""
        if len(self._records) < MANY or not tensors.is_dense(target):
            self._reach = None
            return self.records()
        fresh = self._not_in_reach.drain()
        if self._reach is None:
            self._reach, fresh = Reach(target), self.records()
        for record in fresh:
            tensor = record.current()
            if tensor is not None:
                self._reach.add(tensor, has_version=record.tensor is not None)
        if self._reach.is_spared_by(target, select):
            return []
        self._reach = None  # it may have marks for records that have died
        return self.records()

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        """A copy that nobody may write to: a weight that 200 steps have saved gets only one."""
        if not tensors.is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            return values.copy_of(tensor)
        layout = Strides.of(tensor)
        latest = self._copies.get(layout)
        copy = None if latest is None else latest()
        if copy is None or values.differ(copy, tensor):
            copy = values.copy_of(tensor)
            if copy is None:
                return None
            self._copies[layout] = weakref.ref(copy, functools.partial(self._copies.pop, layout))
            size = copy.untyped_storage().nbytes()
            self._sizes[weakref.ref(copy, self._freed.append)] = size
            self._copied_bytes += size
            self._count_freed_copies()
        return copy

    def has_room_for_a_copy(self) -> bool:
        self._count_freed_copies()
        storage = self._storage() if self._storage else None
        return storage is None or self._copied_bytes < max(COPIES * storage.nbytes(), SMALL)

    def _count_freed_copies(self) -> None:
        while self._freed:
            self._copied_bytes -= self._sizes.pop(self._freed.pop())

    def is_followed(self) -> bool:
        """Whether a record needs to hear of its writes. A doomed one takes them from the log."""
        for record in self.every_record:
            if record.storage is self or (record.doomed and record.tensor is not None):
                return True
        return False

    def log(self, tensor: Tensor, write: LoggedWrite) -> None:
        if self._storage is not None:
            self.write_log.add(tensor, write)

    def view(self, layout: Strides) -> Tensor | None:
        storage = self._storage() if self._storage else None
        return None if storage is None else layout.view(storage)


class Aliases:
    """Whose `.data` or `detach()` a tensor is, so that the use counts of both can be asked.

    An entry can outlast its alias, so whoever uses one compares the storages.
    """

    def __init__(self) -> None:
        self._sources: dict[int, weakref.ref[Tensor]] = {}

    def note(self, alias: Tensor, args: tuple[Any, ...]) -> None:
        if len(self._sources) > MAX_ALIASES:
            self.clear()
        if args:
            self._sources[id(alias)] = weakref.ref(args[0])

    def source_of(self, alias: Tensor) -> Tensor | None:
        reference = self._sources.get(id(alias))
        return None if reference is None else reference()

    def clear(self) -> None:
        self._sources.clear()


# These outlive a check, as graphs do: a later cell can run the backward.
_tracked: dict[int, TrackedStorage] = {}
_WITHOUT_STORAGE = TrackedStorage(None)  # nested tensors and the like, told apart by their records
# Most saved tensors are freed before anything is written, and never need their storage looked up.
unfiled: WeakList[SavedRecord] = WeakList()


def tracked_storage(tensor: Tensor) -> TrackedStorage:
    storage = tensors.storage_of(tensors.dense_part(tensor))
    if storage is None:
        return _WITHOUT_STORAGE
    tracked = _tracked.get(id(storage))
    if tracked is None:
        tracked = _tracked[id(storage)] = TrackedStorage(storage)
    return tracked


def filed_storage(tensor: Tensor) -> TrackedStorage:
    """`tracked_storage`, for one who asks for its records."""
    _file_records()
    return tracked_storage(tensor)


def all_records_on(tensor: Tensor) -> list[SavedRecord] | None:
    """Each that may hold a tensor on this one's storage. None if there are too many."""
    tracked = filed_storage(tensor)
    if tensors.storage_of(tensor) is None or len(tracked.every_record) > MAX_COUNTED:
        return None
    alive = dict.fromkeys(tracked.every_record.alive())
    # `.data =` moves a tensor to another storage, and its record with it.
    found = [
        each for each in alive if each.tensor is None or tracked_storage(each.tensor) is tracked
    ]
    tracked.every_record.replace(found)
    return found


def may_be_saved(tensor: Tensor, owners: int = 0, twin: Tensor | None = None) -> bool:
    """False only if it is certain that no backward needs any of this tensor's storage."""
    storage = tensors.unshared_storage(tensor, owners, twin)
    return storage is None or is_followed(storage)


def is_followed(storage: torch.UntypedStorage) -> bool:
    """Hooks and `ctx` hold tensors from Python, which torch's reference counts do not show."""
    if unfiled.refs:  # seldom, and each step asks this of every tensor
        _file_records()
    return id(storage) in _tracked and _tracked[id(storage)].is_followed()


def forget_contents(storage: torch.UntypedStorage) -> None:
    """Stop comparing the saved tensors on this storage."""
    _file_records()
    tracked = _tracked.get(id(storage))
    if tracked is not None:
        for record in tracked.records():
            record.stop_following()


def write_logs() -> list[WriteLog]:
    return [tracked.write_log for tracked in list(_tracked.values())]


def _file_records() -> None:
    for record in unfiled.drain():
        if record.storage is None and record.tensor is not None and not record.doomed:
            record.follow(record.tensor)
