"""Finds `saved-mutated`: backward needs a tensor whose version has moved since it was saved."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from inplace_magic.capture.calls.backwards import Backward, EngineRun
from inplace_magic.capture.detectors import compiled_search, stale_search
from inplace_magic.capture.detectors.base import BackwardError, Detector, Use
from inplace_magic.capture.detectors.overwritten import OverwrittenIncident
from inplace_magic.capture.evidence.accumulation import backwards_adding_to
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.saved.records import SavedRecord, Saver, tracked_storage
from inplace_magic.capture.saved.write_log import LoggedWrite, leave_a_gap, one_per_instruction
from inplace_magic.capture.torch_api import messages, modes, tensors
from inplace_magic.trace import SavedMutated


@dataclass(kw_only=True)
class StaleIncident(OverwrittenIncident):
    """A saved tensor at another version than backward expects."""

    expected: int | None = None
    found: int | None = None
    unseen_writes: bool = True
    intact: bool | None = None
    running: Backward | None = None  # the one that met it

    @classmethod
    def of_tensor(cls, tensor: Tensor, expected: int, saver: Saver) -> StaleIncident:
        log = tracked_storage(tensor).write_log
        writes, some_unseen = log.since(tensor, expected)
        return cls(
            saver=saver,
            tensor=tensor,
            writes=one_per_instruction(writes),
            expected=expected,
            found=tensors.version(tensor),
            unseen_writes=some_unseen,
            log_overflowed=log.overflowed and leave_a_gap(writes, tensor, expected),
        )

    @classmethod
    def of_record(cls, record: SavedRecord) -> StaleIncident:
        tensor, expected = record.tensor, record.version
        assert tensor is not None and expected is not None
        incident = cls.of_tensor(tensor, expected, record.saver)
        # The log forgets the middle of a long series, and knows nothing of sparse tensors.
        if record.doomed and record.writes[0].before == expected != record.writes[0].after:
            if not incident.writes:
                incident.unseen_writes = False
            incident.writes = one_per_instruction([record.writes[0], *incident.writes])
        if record.original is not None:
            incident.intact = not record.differs_from(tensor)
        return incident

    def to_fault(self, evidence: Evidence) -> SavedMutated:
        writes, unseen_writes = self.writes, self.unseen_writes
        if unseen_writes and (added := self._by_backwards(evidence)):
            writes = one_per_instruction(sorted([*writes, *added], key=lambda x: x.call.time))
            unseen_writes = False
        return SavedMutated(
            severity=self.severity,
            tensor=evidence.tensor(self.tensor),
            saving=evidence.saving(self.saver),
            writes=tuple(map(evidence.write, writes)),
            needed=self.needed(evidence),
            older_graph=self.retained_graph(evidence),
            log_overflowed=self.log_overflowed,
            true_gradient=self.true_gradient,
            expected=self.expected,
            found=self.found,
            unseen_writes=unseen_writes,
            intact=self.intact,
        )

    def _by_backwards(self, evidence: Evidence) -> list[LoggedWrite]:
        tensor, saver = self.tensor, self.saver.node_number
        if tensor is None or saver is None or self.expected is None or self.found is None:
            return []
        if self.backward and self.backward.thread:
            return []  # the evidence has the backwards of the check's own thread
        if self.saver.call and self.saver.call.thread:
            return []
        seen = tracked_storage(tensor).write_log.since(tensor, self.expected).writes
        seen = [write for write in seen if (write.after or 0) <= self.found]
        count = self.found - self.expected - sum((x.after or 0) - (x.before or 0) for x in seen)
        calls = backwards_adding_to(tensor, saver, count, self.running, evidence)
        return [LoggedWrite(call, grad_enabled=False) for call in calls]


class StaleVersion(Detector):
    """A hooked tensor is checked as it is unpacked. For any other, PyTorch raises and we search."""

    def on_use(self, use: Use) -> bool:
        if not use.record.is_stale():
            return False
        incident = StaleIncident.of_record(use.record)
        incident.saver = use.saver
        incident.running = self.services.backwards.running
        incident.true_gradient = use.gets_true_values
        self.services.checks.report(incident)
        return True

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        if error.explained or not messages.is_version_error(error.message):
            return False
        incident = _explain(ended, error)
        incident.running = self.services.backwards.running
        self.services.checks.report(incident)
        return True


def _explain(ended: EngineRun, error: BackwardError) -> StaleIncident:
    versions = messages.versions_in(error.message)
    if versions is None:
        return StaleIncident()
    match = stale_search.find(ended.graph, error.message, versions, error.retry)
    if modes.is_compiling():
        for node in ended.nodes_of(None, match.saver.node_number):
            match = compiled_search.with_lines(match, node, ended.calls)
    if match.tensor is not None and not match.culprits.writes:
        return StaleIncident.of_tensor(match.tensor, versions.expected, match.saver)
    return StaleIncident(
        saver=match.saver,
        tensor=match.tensor,
        writes=one_per_instruction(match.culprits.writes),
        unseen_writes=match.culprits.some_unseen,
        expected=versions.expected,
        found=versions.found,
    )
