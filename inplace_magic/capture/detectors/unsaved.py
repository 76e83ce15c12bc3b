"""What the detectors share that look at writes to tensors which nobody saved."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.incident import Incident
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.code.source import Place
from inplace_magic.trace import DroppedHook, Fault, Harm, UnsavedWrite

FIRST_BACKWARDS = 8


@dataclass(kw_only=True)
class UnsavedIncident(Incident):
    """One write, and the op that it has misled."""

    harm: Harm
    write: Call
    tensor: Tensor | None = None
    origin: Call | None = None
    misled: Call | None = None
    error_size: float | None = None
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
            error_size=self.error_size,
            receiver=self.receiver,
        )

    def added_to(self, fault: Fault) -> Fault:
        assert isinstance(fault, UnsavedWrite)
        if (self.error_size or 0) > (fault.error_size or 0):
            return dataclasses.replace(fault, error_size=self.error_size)
        return fault


class Trial:
    """Stops the looks at a line that has done no harm in its first backwards.

    Healthy code makes such writes in every step, and each look walks the graph or takes a copy.
    """

    def __init__(self) -> None:
        self._backwards: Counter[Hashable] = Counter()
        self._looked_at: set[Hashable] = set()
        self._guilty: set[Hashable] = set()

    def admits(self, line: Hashable) -> bool:
        if self._backwards[line] >= FIRST_BACKWARDS and line not in self._guilty:
            return False
        self._looked_at.add(line)
        return True

    def convict(self, line: Hashable) -> None:
        self._guilty.add(line)

    def count_backward(self) -> None:
        if self._looked_at:
            self._backwards.update(self._looked_at)
            self._looked_at.clear()
