"""Finds `silent`: backward is given other values than were saved, and PyTorch does not notice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import Detector, Use
from inplace_magic.capture.detectors.overwritten import OverwrittenIncident
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.saved.records import MAX_WRITES, SavedRecord
from inplace_magic.capture.torch_api import gradient_use
from inplace_magic.trace import Route, SilentWrite


@dataclass(kw_only=True)
class SilentIncident(OverwrittenIncident):
    """A tensor that differs from the copy that was taken of it."""

    route: Route
    suspects: Sequence[Call] = ()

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
        )


class ChangedValues(Detector):
    """Compares a saved tensor with its copy, as backward is about to use it."""

    def on_use(self, use: Use) -> bool:
        record = use.record
        if record.doomed or record.is_stale():
            return False  # PyTorch notices, or the user has reset the counter on purpose
        if not (record.differs_from(use.tensor) and gradient_use.is_used(use.packed)):
            return False
        incident = SilentIncident.of_record(record, use.tensor)
        incident.saver = use.saver
        incident.true_gradient = use.gets_true_values
        self.services.checks.report(incident)
        return True


def _route(record: SavedRecord) -> Route:
    if not record.writes or record.writes[0].route == "outside":
        return "outside"
    return record.route or record.writes[0].route
