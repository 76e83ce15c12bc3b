"""What every cause can be asked."""

from __future__ import annotations

from dataclasses import dataclass

from inplace_magic.report import Cause


@dataclass(frozen=True)
class TypedCause:
    """One story behind a fault, with the evidence that its fixes need."""

    def reported(self) -> Cause | None:
        """Its entry in the report. None where the finding says as much already."""
        return None

    def advice(self) -> str | None:
        """What to do about it. None leaves that to the next cause, or to the kind of fault."""
        return None
