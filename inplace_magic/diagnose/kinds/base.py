"""What the diagnosis of every kind of fault holds, and what it must be able to say."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from inplace_magic.diagnose.aliases import Link
from inplace_magic.diagnose.causes import TypedCause
from inplace_magic.diagnose.causes.graphs import Carrier
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.target import Target
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.diagnose.variables import Variables
from inplace_magic.diagnose.wording import op_name, quoted
from inplace_magic.options import Options
from inplace_magic.trace import BaseFault, OlderGraph, TensorFacts, TorchCall, Trace, Write

FaultT = TypeVar("FaultT", bound=BaseFault, covariant=True)
CauseT = TypeVar("CauseT", bound=TypedCause)

WRITE_NOT_SEEN = "changed by something that was not seen"


@dataclass(frozen=True, eq=False, kw_only=True)
class FaultDiagnosis(ABC, Generic[FaultT]):
    """What happened in one fault. The fields are the decisions, and the methods word them."""

    fault: FaultT
    variables: Variables
    causes: tuple[TypedCause, ...]  # the deepest comes first, and decides the advice
    culprits: tuple[TorchCall, ...]  # the calls to blame, earliest first
    target: Target | None = None
    tensor: TensorFacts | None = None
    saved_by: TorchCall | None = None
    true_gradient: bool = False
    graph: BackwardGraph | None = None  # of the backward, where the fault concerns training

    @property
    def calls(self) -> list[TorchCall]:
        """Those that saved, wrote and needed the tensor, as far as they were seen."""
        return list(filter(None, (self.saved_by, *self.culprits, self.fault.needed)))

    def cause(self, kind: type[CauseT]) -> CauseT | None:
        """The cause of this type, if the fault has one."""
        for each in self.causes:
            if isinstance(each, kind):
                return each
        return None

    @abstractmethod
    def headline(self) -> str:
        """What happened."""

    @abstractmethod
    def reason(self) -> str:
        """Why it matters to autograd."""

    @abstractmethod
    def advice(self) -> str:
        """What to do, in one sentence."""

    def saved_label(self) -> Event:
        """The label of `saved_by`. A finding shows that of each of its faults."""
        return Event("saved", self.saved_by, "saved here")

    @abstractmethod
    def labels(self) -> Iterator[Event | Link]:
        """The other labels, in the order in which things happened."""

    @abstractmethod
    def timeline(self) -> Iterator[Event]:
        """The tensor's history."""

    @abstractmethod
    def notes(self, trace: Trace) -> Iterator[str]:
        """What else the reader should know."""

    def is_accepted(self, options: Options) -> bool:
        """What PyTorch raises for cannot be accepted: the run stops there regardless."""
        return False


def joining_label(older: OlderGraph, carrier: Carrier) -> Event:
    text = f"{quoted(carrier.name)} brings the older graph in here"
    return Event("carried", older.joined_at, text)


def write_moments(writes: Sequence[Write], found: int | None = None) -> Iterator[Event]:
    """`found` is the version that the tensor had in the end."""
    for write in writes:
        yield Event("write", write.call, f"overwritten by {op_name(write.call)}", write.after)
    if not writes:
        yield Event("write", None, WRITE_NOT_SEEN, found)
