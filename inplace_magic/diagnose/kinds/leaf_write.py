"""PyTorch refused a write to a leaf that requires grad, or to a view of one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.diagnose import variables
from inplace_magic.diagnose.causes.writes import inplace_flag
from inplace_magic.diagnose.kinds.refused import RefusedDiagnosis
from inplace_magic.diagnose.target import target_of
from inplace_magic.trace import LeafWrite, Trace


@dataclass(frozen=True, eq=False, kw_only=True)
class LeafWriteDiagnosis(RefusedDiagnosis[LeafWrite]):
    """The diagnosis of "a leaf Variable that requires grad is being used in an in-place …"."""

    @classmethod
    def of(cls, fault: LeafWrite) -> LeafWriteDiagnosis:
        writes = [fault.write]
        return cls(
            fault=fault,
            variables=variables.of_refused(writes, fault.tensor),
            causes=tuple(filter(None, [inplace_flag(writes)])),
            culprits=(fault.write.call,),
            target=target_of(writes, fault.tensor, refusal=fault.refusal),
            tensor=fault.tensor,
        )

    def notes(self, trace: Trace) -> Iterator[str]:
        return self._notes(trace, further_writes=False)
