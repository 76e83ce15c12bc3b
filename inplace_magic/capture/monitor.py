"""What nested checks on one thread share: the records, the detectors, and the path of each op."""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections import deque
from types import CodeType, FrameType
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from inplace_magic.capture.calls.recorder import BackwardLog, CallRecorder
from inplace_magic.capture.calls.sites import Call, tick
from inplace_magic.capture.detectors.base import Detector
from inplace_magic.capture.detectors.changed_values import ChangedReads, ChangedValues
from inplace_magic.capture.detectors.distributed import Collectives, DroppedHooks
from inplace_magic.capture.detectors.freed_graph import FreedNodes
from inplace_magic.capture.detectors.missing_gradient import MissingGradient
from inplace_magic.capture.detectors.non_finite import NonFiniteValues
from inplace_magic.capture.detectors.old_history import StaleCasts, UnmarkedWrites
from inplace_magic.capture.detectors.outside_writes import OutsideWrites
from inplace_magic.capture.detectors.refused_write import RefusedWrite
from inplace_magic.capture.detectors.shared_gradients import SharedGradients
from inplace_magic.capture.detectors.stale_version import StaleVersion
from inplace_magic.capture.detectors.unused_spoiled import UnusedSpoiled
from inplace_magic.capture.detectors.wrong_step import WrongSteps
from inplace_magic.capture.evidence.names import Namespace, own_namespaces, with_lasting_names
from inplace_magic.capture.fault_log import FaultLog, OpenChecks
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.learning.ledger import Ledger
from inplace_magic.capture.learning.table import Table
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.reads import inside
from inplace_magic.capture.saved.records import Aliases, SavedRecord
from inplace_magic.capture.torch_api.modes import mode_stack
from inplace_magic.capture.torch_api.ops import Args, Function, Op, tensors_in
from inplace_magic.capture.torch_api.tensors import local_part

DETECTORS = (
    StaleVersion,
    ChangedValues,
    ChangedReads,
    UnusedSpoiled,
    FreedNodes,
    RefusedWrite,
    SharedGradients,
    StaleCasts,
    UnmarkedWrites,
    Collectives,
    DroppedHooks,
    MissingGradient,
    WrongSteps,
    NonFiniteValues,
)
DEEP_DETECTORS = (OutsideWrites,)  # these run only while some check has --deep
_OF_BACKWARDS = (Detector.before_backward, Detector.after_backward, Detector.at_backward_end)
_EVENTS = [  # dataclass and Python add functions of their own, under dunder names
    member
    for name, member in vars(Detector).items()
    if inspect.isfunction(member) and not name.startswith("__")
]
MAX_UNHEARD = 10_000


class Monitor:
    """Lives from the start of a thread's outermost check to its end.

    A thread that checked code starts gets one too, whose `parent` is that of the checked thread.
    """

    def __init__(self, boundary: CodeType | None, parent: Monitor | None = None) -> None:
        self.parent = parent
        self.workers: set[Monitor] = set()  # those whose parent this is
        self.spoiled_by_workers: deque[weakref.ref[SavedRecord]] = deque(maxlen=MAX_UNHEARD)
        self.calls = CallRecorder(boundary, 0 if parent is None else tick())
        self.backwards = BackwardLog()
        self.checks = OpenChecks(self.backwards)
        self.aliases = Aliases()
        # The ids of parameters that a step has found in no graph, since anything was last thawed.
        self.proven: set[int] = set() if parent is None else parent.proven
        self.ledger = Ledger(self.calls, self._namespaces)
        self.follower = Follower(self.calls, self.ledger)
        self.table = Table(self.follower)
        self.detectors: list[Detector] = []
        # For each method of `Detector`, those that override it. The events of every step use this.
        self.listeners: dict[object, list[Detector]] = {event: [] for event in _EVENTS}

        self.mode: object = None  # the function mode, while it is in place
        self.hooks: list[RemovableHandle] = []  # on every optimizer and every module
        self.quick = False  # an op that can spoil nothing may take the quick path
        self.hooking = parent is not None  # ops run under our saved-tensor hooks
        self.adopted_below: int | None = None  # nodes numbered below this have been offered hooks
        self.adopted_at = 0  # the time of that

    def set_checks(self, logs: list[FaultLog]) -> None:
        """Serve these checks from now on. Safe to repeat."""
        self.checks.set_logs(logs)
        options = self.checks.options
        if options.copies_saved_tensors:
            self.hooking = True
            self.calls.settle()
        self.follower.window.always = options.deep
        self.choose_path()
        wanted: list[type[Detector]] = []
        if logs:
            wanted += DETECTORS
        if options.deep and self.parent is None:
            wanted += DEEP_DETECTORS
        self._set_detectors(wanted)

    def choose_path(self) -> None:
        """The quick path takes no copies, and follows no backward or checkpoint."""
        busy = self.backwards.running or inside.first_run
        checks = self.checks
        self.quick = bool(checks.logs) and not (busy or checks.options.copies_saved_tensors)

    def protect(self, record: SavedRecord) -> None:
        """Take the copy that --deep compares with, and that --keep-going gives to backward."""
        record.keep_copy()
        can_be_given = not (record.read_only_if_replayed or record.protected)
        if record.tensor is not None and local_part(record.tensor) is not record.tensor:
            can_be_given = False  # the copy is a plain tensor
        if self.checks.options.keep_going and can_be_given and record.original is not None:
            record.protected = True
            self.checks.count_copy(record.original, values.size_in_bytes(record.original))
        for detector in self.listeners[Detector.on_copy]:
            detector.on_copy(record)

    @guarded
    def note_write(
        self, op: Op, targets: list[Tensor], args: Args, arguments: list[Tensor], caller: FrameType
    ) -> None:
        for detector in self.listeners[Detector.on_write]:
            detector.on_write(op, targets)
        self.ledger.note_write(op.name, targets)
        if len(targets) == 1:  # an edit can be offered only for such a call
            for log in self.checks.logs:
                log.write_contexts.note(op.name, targets[0], args, arguments, caller)

    def note_result(self, call: Call, arguments: Args, results: Any) -> None:
        if self.checks.options.deep:
            for detector in self.listeners[Detector.on_result]:
                detector.on_result(call, arguments, list(tensors_in(results)))

    @guarded
    def note_unrecorded(self, op: str, arguments: Args, results: Any) -> None:
        for detector in self.listeners[Detector.on_unrecorded]:
            detector.on_unrecorded(op, arguments, list(tensors_in(results)))

    def tell_spoiled(self, record: SavedRecord) -> None:
        for detector in self.detectors:
            detector.after_write(record)
        if self.parent is not None:
            self.parent.spoiled_by_workers.append(weakref.ref(record))

    def hear_of_other_threads(self) -> None:
        """Tell the detectors what the workers have spoiled, now that this is their own thread."""
        while self.spoiled_by_workers:
            record = self.spoiled_by_workers.popleft()()
            if record is not None:
                self.tell_spoiled(record)

    def stop_working_for(self, log: FaultLog) -> None:
        """For a worker, from any thread. Safe to repeat."""
        with log.lock:
            if log not in self.checks.logs:
                return
            log.trace.operations += self.calls.operations
            log.trace.backwards += self.backwards.count
            self.checks.set_logs([each for each in self.checks.logs if each is not log])
        self.choose_path()

    def _namespaces(self) -> list[Namespace]:
        checked = [log.namespace for log in self.checks.logs]
        return with_lasting_names(checked + own_namespaces(self.calls.boundary))

    def _set_detectors(self, wanted: list[type[Detector]]) -> None:
        running = {type(detector): detector for detector in self.detectors}
        for kind, detector in running.items():
            if kind not in wanted:
                detector.close()
        self.detectors = [running.get(kind) or kind(self) for kind in wanted]
        self._choose_listeners()

    def wake(self, detector: Detector) -> None:
        if detector.sleeps:
            detector.sleeps = False
            self._choose_listeners()

    def _choose_listeners(self) -> None:
        listeners: dict[object, list[Detector]] = {event: [] for event in _EVENTS}
        for detector in self.detectors:
            kind: type = type(detector)
            for event in _overridden_by(kind):
                if not (detector.sleeps and event in _OF_BACKWARDS):
                    listeners[event].append(detector)
        self.listeners = listeners


@functools.cache
def _overridden_by(kind: type) -> list[object]:
    return [event for event in _EVENTS if getattr(kind, event.__name__) is not event]


class _ThisThread(threading.local):
    """The monitor of the checks that this thread has started."""

    monitor: Monitor | None = None


this_thread = _ThisThread()


def current_monitor() -> Monitor | None:
    """The mode stack is asked too, because autograd carries it over to its own threads."""
    monitor = this_thread.monitor
    if monitor is None:
        monitor = _on_mode_stack()
    if monitor is None or not monitor.checks.logs:
        return None
    return monitor


def call_under(monitor: Monitor | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call with this monitor as the thread's own, whatever mode is on the stack."""
    outer = this_thread.monitor
    try:
        this_thread.monitor = monitor
        return function(*args, **kwargs)
    finally:
        this_thread.monitor = outer


def _on_mode_stack() -> Monitor | None:
    for mode in mode_stack():
        monitor = getattr(mode, "inplace_magic_monitor", None)
        if isinstance(monitor, Monitor):
            return monitor
    return None
