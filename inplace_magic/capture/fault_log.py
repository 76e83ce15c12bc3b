"""The faults of each running check, from the moment that they are met, and their evidence."""

from __future__ import annotations

import abc
import os
import sys
import textwrap
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import torch

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.graph import NodeCalls
from inplace_magic.capture.calls.recorder import BackwardLog, CallRecorder, EngineRun
from inplace_magic.capture.calls.sites import Call, tick
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.evidence.graph_builder import GraphBuilder, has_spoiled_tensor
from inplace_magic.capture.evidence.names import Names, Namespace, visible_namespaces
from inplace_magic.capture.evidence.write_contexts import WriteContexts
from inplace_magic.capture.learning import snapshot
from inplace_magic.capture.learning.ledger import Ledger
from inplace_magic.capture.saved.records import Saver
from inplace_magic.capture.torch_api.modes import has_compiled
from inplace_magic.capture.torch_api.nodes import Node, node_number
from inplace_magic.options import Options
from inplace_magic.report import Severity
from inplace_magic.trace import Fault, FreedGraph, Overwritten, TorchCall, Trace

# Gets a trace of each silent fault alone, when it is first met. Nothing else would stop the run.
SilentFaultListener = Callable[[Trace], None]

MAX_FAULTS = 200  # distinct ones, by their lines
MAX_GRAPHS = 8
MAX_UNEXPLAINED = 3
MAX_QUOTED = 120  # characters of an error

# When each check began that the running task has started, or that it was started under.
_around: ContextVar[frozenset[int]] = ContextVar("inplace_magic_checks", default=frozenset())


@dataclass(kw_only=True)
class Incident(abc.ABC):
    """Cheap to make, since a fault can come back on every iteration. It may hold tensors."""

    severity: Severity = "error"
    saver: Saver = field(default_factory=Saver)
    backward: Call | None = None  # the one that met it. For a latent one, the one that would have
    error_size: float | None = None  # of a gradient that is silently wrong, if it was measured

    @property
    @abc.abstractmethod
    def culprits(self) -> Sequence[Call]:
        """The calls that are to blame."""

    @abc.abstractmethod
    def to_fault(self, evidence: Evidence) -> Fault:
        """Work out the plain data for the trace. This is asked once for each `key`."""

    def also_broken(self, behind: NodeCalls) -> set[Node]:
        """The other nodes in its backward's graph that have the same fault, if it can tell."""
        return set()

    @property
    def occasion(self) -> Hashable:
        """Equal for the incidents that one run of the user's line has caused."""
        call = self.culprits[0] if self.culprits else self.backward
        return None if call is None else call.run_of_line

    @property
    def key(self) -> Hashable:
        """Equal for the same fault, met again."""
        saved_at = self.saver.call.site.instruction if self.saver.call else None
        culprits = frozenset(call.site.instruction for call in self.culprits)
        return type(self), self.severity, saved_at, self.saver.slot, culprits


@dataclass(eq=False)
class FaultLog:
    """Turns each distinct incident into a fault once, and counts the repeats."""

    trace: Trace
    namespace: Namespace
    reached_before: Collection[str]  # by the backwards of an earlier, failing run
    _calls: CallRecorder
    _backwards: BackwardLog
    _ledger: Ledger
    _listener: SilentFaultListener | None

    def __post_init__(self) -> None:
        self.began = tick()
        self.has_ended = False
        self.write_contexts = WriteContexts()
        self.lock = threading.RLock()  # the threads that the checked code starts report here too
        self._operations_before = self._calls.operations
        self._backwards_before = self._backwards.count
        self._faults: dict[Hashable, Fault] = {}  # by the key of their incidents
        self._builder = GraphBuilder()
        self._graphs = 0

    def has(self, incident: Incident) -> bool:
        return incident.key in self._faults

    def note(self, text: str) -> None:
        if text not in self.trace.notes:
            self.trace.notes.append(text)

    def note_unexplained(self, message: str) -> None:
        first_line = textwrap.shorten(message.partition("\n")[0], MAX_QUOTED, placeholder=" …")
        unexplained = self.trace.unexplained
        if first_line not in unexplained and len(unexplained) < MAX_UNEXPLAINED:
            unexplained.append(first_line)

    def names(self) -> Names:
        """What the check's namespace and the running frames hold now."""
        return Names([self.namespace, *visible_namespaces(self._calls.boundary)])

    def add(
        self,
        incidents: Sequence[Incident],
        roots: Sequence[Node | None],
        ended: EngineRun | None = None,
    ) -> None:
        """Take in incidents that were met together, in the graph behind `roots`.

        `ended` is the backward that met them, if one did.
        """
        by_key: dict[Hashable, list[Incident]] = defaultdict(list)
        for incident in incidents:
            by_key[incident.key].append(incident)
        with self.lock:
            evidence, fresh = None, []
            for key, alike in by_key.items():
                if key in self._faults:
                    self._faults[key] = _counted(self._faults[key], alike)
                elif len(self._faults) >= MAX_FAULTS:
                    self.note(f"Only the first {MAX_FAULTS} distinct faults are reported.")
                else:
                    evidence = evidence or self._gather_evidence(roots)
                    self._faults[key] = _first_met(alike, evidence)
                    fresh.append(self._faults[key])
            if ended is not None and any(map(_concerns_training, fresh)):
                self._take_snapshot(incidents, ended)
            for fault in fresh:
                self._announce(fault)

    def so_far(self) -> Trace:
        return replace(self.trace, faults=list(self._faults.values()), documents={}, notes=[])

    def close(self) -> Trace:
        with self.lock:
            trace = self.trace
            trace.faults = list(map(self.write_contexts.brought_up_to_date, self._faults.values()))
            trace.flows = self._ledger.flows(since=self.began)
            trace.graph = self._builder.build()
            trace.documents = self._builder.documents
            trace.rank = _rank()
            trace.operations += self._calls.operations - self._operations_before
            trace.backwards += self._backwards.count - self._backwards_before
            if trace.graph and trace.graph.truncated:
                self.note(f"The graph is cut off at {graph.MAX_NODES:,} autograd nodes.")
            self.namespace = {}
            self._listener = None
            return trace

    def _gather_evidence(self, roots: Sequence[Node | None]) -> Evidence:
        self.trace.compiled |= has_compiled()
        names = self.names()
        self._graphs += 1
        if self._graphs <= MAX_GRAPHS:
            self._builder.add_graph(roots, self._calls.journal, names)
        else:
            self.note(f"The graph is drawn for the first {MAX_GRAPHS} faults only.")
        return Evidence(
            roots, names, self._calls, self._backwards, self._builder, self.write_contexts
        )

    def _take_snapshot(self, incidents: Sequence[Incident], ended: EngineRun) -> None:
        if ended.calls is not self._calls:
            return  # the flows are those of the check's own thread
        if len(self.trace.snapshots) >= MAX_GRAPHS or len(ended.graph) > snapshot.MAX_NODES:
            return
        # A backward that failed stopped at the first, and one that went on has freed them all.
        broken = set(filter(has_spoiled_tensor, graph.inner_nodes(ended.graph)))
        numbers = {incident.saver.node_number for incident in incidents}
        savers = {incident.saver.call for incident in incidents} - {None}
        for node, call in ended.graph.items():
            if node_number(node) in numbers or call in savers:
                broken.add(node)
        broken |= incidents[-1].also_broken(ended.graph)
        met = (self._faults[incident.key] for incident in incidents if self.has(incident))
        by_hand = list(filter(None, map(_use_of_weight_set_by_hand, met)))
        self.trace.snapshots[ended.outermost.time] = snapshot.take(
            ended, broken, by_hand, self._ledger, since=self.began
        )

    def _announce(self, fault: Fault) -> None:
        if self._listener and not fault.traits.raises and fault.severity == "error":
            self._listener(replace(self.so_far(), faults=[fault], copied_bytes=0, rank=_rank()))


def _first_met(alike: list[Incident], evidence: Evidence) -> Fault:
    fault = alike[0].to_fault(evidence)
    savers = (incident.saver for incident in alike)
    found = (evidence.builder.of_op(saver.call, saver.node_number) for saver in savers)
    boxes = tuple(box for box in found if box is not None)
    return _counted(replace(fault, count=0, runs=0, boxes=boxes), alike)


def _counted(fault: Fault, alike: list[Incident]) -> Fault:
    """With these further incidents of it, which were met together."""
    worst = max(incident.error_size or 0 for incident in alike)
    if worst > (fault.error_size or 0):
        fault = replace(fault, error_size=worst)
    occasions = {incident.occasion for incident in alike}
    return replace(fault, count=fault.count + len(alike), runs=fault.runs + len(occasions))


def _concerns_training(fault: Fault) -> bool:
    if not isinstance(fault, Overwritten):
        return isinstance(fault, FreedGraph)
    is_weight = fault.tensor is None or fault.tensor.is_leaf or fault.tensor.owner == "parameter"
    return is_weight or fault.older_graph is not None


def _use_of_weight_set_by_hand(fault: Fault) -> TorchCall | None:
    """The call which saved a weight, if something other than an optimizer overwrote that."""
    if not (isinstance(fault, Overwritten) and fault.tensor and fault.tensor.is_leaf):
        return None
    if not fault.writes or any(write.call.runs_inside("optimizer") for write in fault.writes):
        return None
    return fault.saving.call


def _rank() -> int | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    # The launcher's word, for a script that has already destroyed its process group.
    rank = os.environ.get("RANK", "")
    if rank.isdigit() and "WORLD_SIZE" in os.environ:
        return int(rank)
    return None


class OpenChecks:
    """The fault logs of nested checks, and the options that they ask for together."""

    def __init__(self, backwards: BackwardLog) -> None:
        self.logs: list[FaultLog] = []  # outermost first
        self.options = Options()
        self._in_tasks: set[int] = set()  # when each began that was started in a task
        self._backwards = backwards
        self._waiting: list[Incident] = []
        self._copied_bytes = 0
        self._counted: set[int] = set()

    def set_logs(self, logs: list[FaultLog]) -> None:
        self.logs = logs
        self._in_tasks &= {log.began for log in logs}
        self.options = Options(
            deep=any(log.trace.options.deep for log in logs),
            keep_going=any(log.trace.options.keep_going for log in logs),
        )
        if not logs:
            self._waiting = []

    def note_task_of(self, log: FaultLog) -> None:
        """As its check starts."""
        if _is_in_a_task():
            self._in_tasks.add(log.began)
            _around.set(_around.get() & self._in_tasks | {log.began})

    def of_other_tasks(self) -> frozenset[int]:
        """The checks that the running code is no part of. Code under none is a part of all."""
        own = _around.get() & self._in_tasks
        return frozenset(self._in_tasks - own if own else ())

    def concerned(self) -> list[FaultLog]:
        """The checks that the running code is under."""
        running = self._backwards.running
        others = self.of_other_tasks() if running is None else running.hidden_from
        return [log for log in self.logs if log.began not in others]

    @property
    def goes_on(self) -> bool:
        """Whether the running code is under --keep-going."""
        return any(log.trace.options.keep_going for log in self.concerned())

    def report(self, incident: Incident, roots: Sequence[Node | None] = ()) -> None:
        """Inside a backward it waits, since the user's frames may be on another thread."""
        running = self._backwards.running
        if running is None:
            for log in self.concerned():
                log.add([incident], roots)
        else:
            incident.backward = running.call
            self._waiting.append(incident)

    def hand_out_waiting(self, ended: EngineRun) -> None:
        """Once the outermost backward has ended."""
        waiting, self._waiting = self._waiting, []
        if waiting:
            for log in self.concerned():
                log.add(waiting, ended.roots, ended)

    def note(self, text: str) -> None:
        for log in self.logs:
            log.note(text)

    def note_unexplained(self, message: str) -> None:
        for log in self.concerned():
            log.note_unexplained(message)

    def count_copy(self, copy: object, size: int) -> None:
        """Count memory that --keep-going takes, once, and for as long as the copy lives."""
        if id(copy) in self._counted:
            return
        self._counted.add(id(copy))
        self._copied_bytes += size
        weakref.finalize(copy, self._uncount_copy, id(copy), size).atexit = False
        for log in self.logs:
            log.trace.copied_bytes = max(log.trace.copied_bytes, self._copied_bytes)

    def _uncount_copy(self, identity: int, size: int) -> None:
        self._counted.discard(identity)
        self._copied_bytes -= size


def _is_in_a_task() -> bool:
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio is not None and asyncio.current_task() is not None
    except RuntimeError:  # no loop is running
        return False
