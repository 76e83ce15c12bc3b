"""The events that a detector can listen to, and the parts that several detectors share.

An op that only reads causes no event.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from inplace_magic.capture.calls.recorder import BackwardLog, CallRecorder, EngineRun
from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.fault_log import FaultLog, Incident, OpenChecks
from inplace_magic.capture.learning.accounts import Stepper
from inplace_magic.capture.learning.table import Table
from inplace_magic.capture.saved.reads import Reads
from inplace_magic.capture.saved.records import SavedRecord, Saver
from inplace_magic.capture.saved.write_log import LoggedWrite, WeakList
from inplace_magic.capture.torch_api import nodes, slots
from inplace_magic.capture.torch_api.nodes import Node, node_number
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op, tensor_arguments
from inplace_magic.source.lookup import Place
from inplace_magic.trace import DroppedHook, Harm, OlderGraph, UnsavedWrite

_T = TypeVar("_T")

FIRST_BACKWARDS = 8  # in which a harmless line is looked at. Later harm is not found


@dataclass(slots=True)
class WatchedCall:
    """A call on the full path, or any that has raised. Detectors are shown it once it is over."""

    op: Op
    call: Call  # placed, if there is a `checkpoint`
    args: Args
    kwargs: Kwargs
    targets: list[Tensor]  # what it may have written to
    checkpoint: Reads | None = None  # the one in whose forward it ran
    result: Any = None
    made_nodes: bool = False

    @property
    def given(self) -> Args:
        return *self.args, *self.kwargs.values()

    @property
    def arguments(self) -> list[Tensor]:
        return tensor_arguments(self.args, self.kwargs)


class Use(NamedTuple):
    """Backward is about to be given a saved tensor that is stale, or that has a copy."""

    record: SavedRecord
    tensor: Tensor
    packed: object  # what the slot holds. For a checkpoint, that is not the record
    gets_true_values: bool  # if it is spoiled, --keep-going will make up for that

    @property
    def saver(self) -> Saver:
        """A pack hook cannot tell which node it packs for. Now that node is running."""
        saver = self.record.saver
        node = nodes.running_node()
        if node is None:
            return saver
        slot = saver.slot
        if slot is None:  # our hooks are on all of this node's slots, so a look runs no others
            holding = (each for each in slots.slots_of(node) or () if each.content is self.packed)
            slot = next((each.name for each in holding), None)
        return saver._replace(node=node.name(), node_number=nodes.node_number(node), slot=slot)


class BackwardError(NamedTuple):
    """What a backward raised."""

    message: str
    explained: bool  # already, by our unpack hook or in a backward that ran inside this one
    retry: Callable[[], object] | None  # raises it again, if no node of the graph would


class Services(Protocol):
    """The part of the monitor that detectors share. Anything else, each keeps for itself."""

    calls: CallRecorder
    backwards: BackwardLog
    checks: OpenChecks
    table: Table  # of who learns, with the ledger and the follower of values without a graph

    def protect(self, record: SavedRecord) -> None: ...
    def tell_spoiled(self, record: SavedRecord) -> None: ...
    def wake(self, detector: Detector) -> None: ...


@dataclass(eq=False)
class Detector:
    """One way of finding a fault. It gives what it finds to `checks.report`.

    Each event is called inside `guarded`, so the user's modes see nothing of what it does.
    """

    services: Services
    # Most runs never give it cause, so it hears of backwards only once it has called `wake`.
    sleeps = False

    def __post_init__(self) -> None:
        """Set up its own state."""

    def at_check_start(self, log: FaultLog) -> None:
        """One check is beginning. Outer ones may be running."""

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        """A torch call is about to write to these tensors, whether or not anybody saved them."""

    def before_write(self, record: SavedRecord) -> None:
        """A torch call is about to write to this saved tensor's memory."""

    def after_write(self, record: SavedRecord) -> None:
        """A write has spoiled this saved tensor, by its version or by its values."""

    def on_copy(self, record: SavedRecord) -> None:
        """--deep or --keep-going has copied this saved tensor."""

    def after_call(self, finished: WatchedCall) -> None:
        """It has made nodes, written, exposed memory, or run in a checkpoint or a replay."""

    def on_result(self, call: Call, arguments: Sequence[Any], results: list[Tensor]) -> None:
        """Under --deep, autograd has recorded a call. `results` include what it wrote to."""

    def on_unrecorded(self, op: str, arguments: Sequence[Any], results: list[Tensor]) -> None:
        """As `on_result`, for a call outside backward that has made no node."""

    def before_function(self, call: Call, arguments: list[Tensor]) -> None:
        """The forward of a custom Function is about to run."""

    def after_function(self, call: Call) -> None:
        """It has returned or raised."""

    def on_call_error(self, failed: WatchedCall, message: str) -> bool:
        """For an error that nobody has explained yet. Says whether it has now."""
        return False

    def before_backward(self, run: EngineRun) -> None:
        """The engine is about to run, perhaps inside another backward."""

    def on_use(self, use: Use) -> bool:
        """Says whether it has found the tensor spoiled."""
        return False

    def after_backward(self, ended: EngineRun) -> None:
        """A backward has succeeded."""

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        """Says whether it has explained the error."""
        return False

    def at_backward_end(self) -> None:
        """The outermost backward has ended, in whatever way."""

    def after_step(self, call: Call, stepper: Stepper) -> None:
        """An optimizer has stepped."""

    def on_empty_gradient(self, tensor: Tensor) -> None:
        """The user's code has read its `.grad`, and got `None`."""

    def on_uncaught(self, error: BaseException) -> bool:
        """This error has ended the checked code. Says whether it has explained that just now."""
        return False

    def on_distributed_forward(self, model: nn.Module, error: str | None) -> None:
        """DistributedDataParallel has prepared for a forward, or has raised this error instead."""

    def at_check_end(self, log: FaultLog) -> None:
        """One check is ending, and its frames are still there. Outer ones may go on."""

    def close(self) -> None:
        """No check needs this detector any more. Safe to repeat."""


@dataclass(kw_only=True)
class WriteIncident(Incident):
    """A tensor, and the writes to it that are to blame."""

    tensor: Tensor | None = None
    writes: Sequence[LoggedWrite] = ()

    @property
    def culprits(self) -> list[Call]:
        return [write.call for write in self.writes]


@dataclass(kw_only=True)
class OverwrittenIncident(WriteIncident):
    """A saved tensor, and the writes that spoiled it."""

    log_overflowed: bool = False
    true_gradient: bool = False

    def facts(self, evidence: Evidence) -> dict[str, Any]:
        """The fields that every `Overwritten` fault has."""
        return {
            "severity": self.severity,
            "tensor": evidence.tensor(self.tensor),
            "saving": evidence.saving(self.saver),
            "writes": tuple(map(evidence.write, self.writes)),
            # The roots of a latent fault are the user's variables, and no backward's.
            "needed": evidence.backward(self.backward, from_roots=self.severity == "error"),
            "older_graph": self._retained_graph(evidence),
            "log_overflowed": self.log_overflowed,
            "true_gradient": self.true_gradient,
        }

    def _retained_graph(self, evidence: Evidence) -> OlderGraph | None:
        """The part of the graph that an earlier run of the same backward line has retained."""
        number = self.saver.node_number
        if self.backward is None or self.severity != "error" or number is None:
            return None
        retaining = [
            earlier.call
            for earlier in evidence.backwards.since(number)
            if earlier.keeps_graph
            and earlier.call.site.instruction == self.backward.site.instruction
        ]
        node = evidence.node(number) if retaining else None
        if node is None:
            return None
        latest = retaining[-1]
        return evidence.older_graph(
            node, lambda each: node_number(each) < latest.first_node, retained_by=latest
        )


@dataclass(kw_only=True)
class UnsavedIncident(Incident):
    """One write, and the op that it has misled."""

    harm: Harm
    write: Call
    tensor: Tensor | None = None
    origin: Call | None = None
    misled: Call | None = None
    receiver: tuple[Place, str] | None = None

    @property
    def culprits(self) -> list[Call]:
        return [self.write]

    def to_fault(self, evidence: Evidence) -> UnsavedWrite:
        kind = DroppedHook if self.harm == "dropped-hook" else UnsavedWrite
        return kind(
            severity=self.severity,
            harm=self.harm,
            tensor=evidence.tensor(self.tensor),
            write=evidence.write(LoggedWrite(self.write)),
            origin=evidence.mention(self.origin),
            misled=evidence.mention(self.misled),
            needed=evidence.backward(self.backward),
            receiver=self.receiver,
        )


@dataclass(eq=False)
class UnsavedDetector(Detector):
    """Finds an `UnsavedIncident`, and stops looking at a site that does no harm at first.

    Healthy code makes such writes in every step, and each look walks the graph or takes a copy.
    """

    sleeps = True

    _backwards: Counter[Site] = field(default_factory=Counter)
    _looked_at: set[Site] = field(default_factory=set)
    _guilty: set[Site] = field(default_factory=set)

    def admits(self, site: Site) -> bool:
        if self._backwards[site] >= FIRST_BACKWARDS and site not in self._guilty:
            return False
        self._looked_at.add(site)
        return True

    def convict(self, site: Site, incident: UnsavedIncident) -> None:
        self._guilty.add(site)
        self.services.checks.report(incident)

    def at_backward_end(self) -> None:
        if self._looked_at:
            self._backwards.update(self._looked_at)
            self._looked_at.clear()


class Marks(Generic[_T]):
    """Notes on nodes. They live in the metadata under this key, and die with the graph."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._marks: WeakList[_T] = WeakList()

    def put(self, node: Node, mark: _T) -> None:
        node.metadata.setdefault(self._key, []).append(mark)
        self._marks.add(mark)

    def in_graph_of(self, run: EngineRun) -> list[tuple[Node, _T]]:
        """The graph is walked only while some mark is alive."""
        alive = self._marks.alive()
        self._marks.replace(alive)
        if not alive:
            return []
        return [(node, mark) for node in run.graph for mark in node.metadata.get(self._key, ())]


def users_since(run: EngineRun, result: tuple[Node, int], first_node: int) -> list[Node]:
    """The nodes from this number on that have taken this result of a node's op."""
    return [user for user in run.arrivals.get(result, ()) if node_number(user) >= first_node]
