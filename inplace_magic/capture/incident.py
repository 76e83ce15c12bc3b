"""A fault as it is met, before its lines and names are worked out."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inplace_magic.capture.calls.graph import NodeCalls
from inplace_magic.capture.calls.sites import Call, Instruction
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.saved.records import Saver
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.report import Severity
from inplace_magic.trace import Fault


class IncidentKey(NamedTuple):
    """Equal for the same fault, met again."""

    kind: type[Incident]
    severity: Severity
    saved_at: Instruction | None
    slot: str | None
    culprits: frozenset[Instruction]


@dataclass(kw_only=True)
class Incident(abc.ABC):
    """Cheap to make, since a fault can come back on every iteration. It may hold tensors."""

    severity: Severity = "error"
    saver: Saver = field(default_factory=Saver)
    backward: Call | None = None  # the one that met it. For a latent one, the one that would have

    @property
    @abc.abstractmethod
    def culprits(self) -> Sequence[Call]:
        """The calls that are to blame."""

    @abc.abstractmethod
    def to_fault(self, evidence: Evidence) -> Fault:
        """Work out the plain data for the trace. This is asked once for each `key`."""

    def added_to(self, fault: Fault) -> Fault:
        """The fault of an earlier incident with the same `key`, with what this one adds."""
        return fault

    def also_broken(self, behind: NodeCalls) -> set[Node]:
        """The other nodes in its backward's graph that have the same fault, if it can tell."""
        return set()

    @property
    def occasion(self) -> Hashable:
        """Equal for the incidents that one run of the user's line has caused."""
        call = self.culprits[0] if self.culprits else self.backward
        return None if call is None else call.run_of_line

    @property
    def key(self) -> IncidentKey:
        saved_at = self.saver.call.site.instruction if self.saver.call else None
        culprits = frozenset(call.site.instruction for call in self.culprits)
        return IncidentKey(type(self), self.severity, saved_at, self.saver.slot, culprits)
