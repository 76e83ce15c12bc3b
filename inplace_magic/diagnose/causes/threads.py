"""A write that comes from another thread than the forward and the backward."""

from __future__ import annotations

from dataclasses import dataclass

from inplace_magic.diagnose.causes.base import TypedCause
from inplace_magic.report import Cause
from inplace_magic.trace import Overwritten


@dataclass(frozen=True)
class OtherThread(TypedCause):
    """The order of the lines in the source then says nothing of the order in which they run."""

    def reported(self) -> Cause:
        return Cause("other-thread", "Another thread wrote to it between the forward and backward.")

    def advice(self) -> str:
        return (
            "Let that thread write only after this backward. If the threads train one model, have "
            "each hold the same lock from its forward until after its step."
        )


def other_thread(fault: Overwritten) -> OtherThread | None:
    own = {call.thread for call in (fault.saving.call, fault.needed) if call is not None}
    if own and any(write.call.thread not in own for write in fault.writes):
        return OtherThread()
    return None
