"""Finds `silent`: backward is given other values than were saved, and PyTorch does not notice."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.backwards import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors import error_size
from inplace_magic.capture.detectors.base import Detector, Services, Use
from inplace_magic.capture.detectors.error_size import Change, Gradients
from inplace_magic.capture.detectors.overwritten import OverwrittenIncident
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import unpacked
from inplace_magic.capture.saved.records import MAX_WRITES, SavedRecord
from inplace_magic.capture.saved.weak_list import WeakList
from inplace_magic.capture.torch_api import nodes
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.trace import Fault, Route, SilentWrite


@dataclass(kw_only=True)
class SilentIncident(OverwrittenIncident):
    """A tensor that differs from the copy that was taken of it."""

    route: Route
    suspects: Sequence[Call] = ()
    error_size: float | None = None

    @classmethod
    def of_record(cls, record: SavedRecord, tensor: Tensor) -> SilentIncident:
        return cls(
            saver=record.saver,
            tensor=tensor,
            writes=record.writes,
            route=_route(record),
            suspects=record.suspects,
            log_overflowed=len(record.writes) >= MAX_WRITES,
        )

    def to_fault(self, evidence: Evidence) -> SilentWrite:
        return SilentWrite(
            severity=self.severity,
            tensor=evidence.tensor(self.tensor),
            saving=evidence.saving(self.saver),
            writes=tuple(map(evidence.write, self.writes)),
            needed=self.needed(evidence),
            older_graph=self.retained_graph(evidence),
            log_overflowed=self.log_overflowed,
            true_gradient=self.true_gradient,
            route=self.route,
            suspects=evidence.suspects(self.suspects),
            error_size=self.error_size,
        )

    def added_to(self, fault: Fault) -> Fault:
        assert isinstance(fault, SilentWrite)
        if (self.error_size or 0) > (fault.error_size or 0):
            return dataclasses.replace(fault, error_size=self.error_size)
        return fault


@dataclass
class _Watch:
    """A node of the running backward that may be given changed values."""

    hook: RemovableHandle
    given: unpacked.Unpacked
    met: list[tuple[Change, SilentIncident]] = field(default_factory=list)


class ChangedValues(Detector):
    """Compares a saved tensor with its copy as backward uses it, and then measures the harm.

    The measuring needs a hook that is on the node before it runs. A change that nothing has
    announced by then is reported without its size.
    """

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._changed: WeakList[SavedRecord] = WeakList()
        self._watches: dict[Node, _Watch] = {}

    def after_write(self, record: SavedRecord) -> None:
        if record.doomed:
            return
        self._changed.add(record)
        for run in self.services.backwards.runs:
            self._watch_savers(run, [record])

    def before_backward(self, run: EngineRun) -> None:
        changed = [each for each in self._changed.alive() if each.writes or each.suspects]
        self._changed.replace(changed)
        if changed:
            self._watch_savers(run, changed)

    def on_use(self, use: Use) -> bool:
        record = use.record
        if record.doomed or record.is_stale():
            return False  # PyTorch notices, or the user has reset the counter on purpose
        if record.original is None or not record.differs_from(use.tensor):
            return False
        incident = SilentIncident.of_record(record, use.tensor)
        incident.saver = use.saver
        incident.true_gradient = use.gets_true_values
        watch = self._watches.get(nodes.running_node())
        if watch is None:
            self.services.checks.report(incident)
        else:
            watch.met.append((Change(use.packed, record.original, use.tensor), incident))
        return True

    def at_backward_end(self) -> None:
        self.close()

    def close(self) -> None:
        watches, self._watches = self._watches, {}
        for node, watch in watches.items():
            watch.hook.remove()
            unpacked.stop_keeping(node)

    def _watch_savers(self, run: EngineRun, records: list[SavedRecord]) -> None:
        savers: list[Node] = []
        # What a checkpoint recomputes goes to a node of its first run, and nothing says to which.
        if any(each.route == "checkpoint" and not each.read_only_if_replayed for each in records):
            savers += graph.inner_nodes(run.graph)
        for record in records:
            savers += run.nodes_of(record.call, record.node_number)
        running = nodes.running_node()
        for node in savers:
            if node not in self._watches and node is not running and error_size.can_measure(node):
                hook = node.register_hook(self._after_node)
                self._watches[node] = _Watch(hook, unpacked.start_keeping(node))

    @guarded
    def _after_node(self, _results: Gradients, incoming: Gradients) -> None:
        node = nodes.running_node()
        watch = self._watches.get(node)
        if watch is None:  # the graph is shared with a backward on another thread
            return
        met, given = watch.met, dict(watch.given)
        watch.met = []
        watch.given.clear()
        if not met:
            return
        harm = error_size.harm_of([change for change, _ in met], node, incoming, given)
        for change, incident in met:
            if any(change is each for each in harm.changes):
                incident.error_size = harm.size
                self.services.checks.report(incident)


def _route(record: SavedRecord) -> Route:
    if not record.writes or record.writes[0].route == "outside":
        return "outside"
    return record.route or record.writes[0].route
