"""Finds latent faults: tensors that were spoiled, and that no backward has needed yet."""

from __future__ import annotations

from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import BackwardError, Detector, OverwrittenIncident
from inplace_magic.capture.detectors.changed_values import SilentIncident
from inplace_magic.capture.detectors.stale_version import StaleIncident
from inplace_magic.capture.fault_log import FaultLog
from inplace_magic.capture.saved.records import SavedRecord, Saver
from inplace_magic.capture.saved.write_log import WeakList
from inplace_magic.capture.torch_api import messages
from inplace_magic.capture.torch_api.nodes import Node, anchor, node_number
from inplace_magic.capture.torch_api.slots import CUSTOM_FUNCTION_SLOT


class UnusedSpoiled(Detector):
    """Keeps track of the spoiled tensors, and reports those that are still alive at the end."""

    def __post_init__(self) -> None:
        self._spoiled: WeakList[SavedRecord] = WeakList()
        self._failed: dict[int, Call] = {}  # the latest failed backward, by its calls' times

    def after_write(self, record: SavedRecord) -> None:
        record.hidden_from = self.services.checks.of_other_tasks()
        self._spoiled.add(record)

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        if messages.VERSION_ERROR in error.message or messages.FREED_ERROR in error.message:
            self._failed = {call.time: ended.outermost for call in ended.graph.values() if call}
        return False

    def at_check_end(self, log: FaultLog) -> None:
        incidents = []
        for record in self._spoiled.alive():
            if log.began in record.hidden_from:
                continue
            incident = _incident_of(record)
            if incident is not None and not _has_raised(incident, log):
                incident.severity = "latent"
                if record.call is not None:
                    incident.backward = self._failed.get(record.call.time)
                incidents.append(incident)
        if not incidents:
            return
        roots = _graphs_in_variables(incidents, log)
        behind = self.services.calls.walk(roots)
        reachable = {*filter(None, behind.values()), *map(node_number, behind)}
        incidents = [x for x in incidents if _is_still_in_use(x.saver, reachable, log)]
        roots += [anchor(incident.tensor) for incident in incidents if incident.tensor is not None]
        log.add(incidents, roots)


def _incident_of(record: SavedRecord) -> OverwrittenIncident | None:
    tensor = record.current()
    if record.reported or record.read_only_if_replayed or tensor is None:
        return None
    if record.is_stale():
        return StaleIncident.of_record(record)
    if not record.doomed and record.route is None and record.differs_from(tensor):
        return SilentIncident.of_record(record, tensor)
    return None


def _has_raised(incident: OverwrittenIncident, log: FaultLog) -> bool:
    """A custom Function's tensors have no hooks, so PyTorch raises and the record is not told."""
    if incident.saver.slot != CUSTOM_FUNCTION_SLOT:
        return False
    return isinstance(incident, StaleIncident) and log.has(incident)


def _is_still_in_use(saver: Saver, reachable: set[object], log: FaultLog) -> bool:
    """A shell keeps a failed cell's graph in its traceback, where no backward can follow.

    `reachable` has the calls and the numbers of the nodes that the user's variables lead to.
    """
    if saver.call is None:
        return saver.node_number in reachable
    return saver.call.time > log.began or saver.call in reachable


def _graphs_in_variables(incidents: list[OverwrittenIncident], log: FaultLog) -> list[Node]:
    """The nodes of the user's tensors that are new enough to lead to one of the incidents."""
    oldest = min(each.saver.call.first_node if each.saver.call else 0 for each in incidents)
    held = (anchor(tensor) for _, tensor in log.names().tensors)
    return [node for node in held if node is not None and node_number(node) >= oldest]
