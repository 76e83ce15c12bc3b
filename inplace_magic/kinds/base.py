"""What the diagnosis of every kind of fault holds, what it must say, and its plan of fixes."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Final, Generic, TypeVar

from inplace_magic.diagnose import wording
from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.diagnose.frames import shown_place
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.readers import SharedWrite
from inplace_magic.diagnose.target import Target
from inplace_magic.diagnose.variables import Variables
from inplace_magic.diagnose.wording import op_name, quoted
from inplace_magic.diagnose.write_causes import InplaceFlag, TypedCause
from inplace_magic.edits.repair import Attempts, Proposal, Repair, as_choice
from inplace_magic.edits.writes import inplace_flag, new_tensor, unshare
from inplace_magic.source import syntax
from inplace_magic.source.lookup import Place, module_of
from inplace_magic.trace import BaseFault, Fault, OlderGraph, Refusal, TorchCall, Trace, Write

FaultT = TypeVar("FaultT", bound=BaseFault, covariant=True)
CauseT = TypeVar("CauseT", bound=TypedCause)

WRITE_NOT_SEEN = "changed by something that was not seen"

_UNSEEN_ROUTES = (
    "code that ran outside the check, such as an unchecked cell; a thread that was started "
    "before it; TorchScript, compiled code or a C++ extension; `set_`; or backward adding to a "
    "`.grad`"
)
_IGNORE = re.compile(r"#.*\bautograd-check:\s*ignore\b")


class FaultDiagnosis(ABC, Generic[FaultT]):
    """What happened in one fault. `_decide` sets the attributes, and the methods word them."""

    variables: Variables
    culprits: tuple[TorchCall, ...]  # the calls to blame, earliest first
    causes: tuple[TypedCause, ...] = ()  # the deepest comes first, and decides the advice
    target: Target | None = None
    saved_by: TorchCall | None = None
    at_the_save: str  # the label of `saved_by`. A finding shows that of each of its faults
    collective: TorchCall | None = None  # the write, if it is one on a saved tensor in the graph
    needs_restructuring = False  # the author has to decide what was meant, so no repair will do
    must_be_whole = False  # an edit must repair every fault of the finding
    _parameters: Sequence[str] = ()  # those that it concerns. One that has no name is ""
    _unseen_routes = _UNSEEN_ROUTES

    def __init__(self, fault: FaultT, trace: Trace) -> None:
        self.fault: Final = fault
        self.trace = trace
        self.attempt = Attempts()
        self._decide()

    @abstractmethod
    def _decide(self) -> None:
        """Name the tensor, and find the culprits and the causes."""

    @functools.cached_property
    def graph(self) -> BackwardGraph | None:
        """That of the backward, where the fault concerns training."""
        needed = self.fault.needed
        if needed is None or needed.time not in self.trace.snapshots:
            return None
        return BackwardGraph(self.trace.snapshots[needed.time], needed)

    @property
    def calls(self) -> list[TorchCall]:
        """Those that saved, wrote and needed the tensor, as far as they were seen."""
        return list(filter(None, (self.saved_by, *self.culprits, self.fault.needed)))

    @functools.cached_property
    def lines_to_change(self) -> set[wording.SourceLine]:
        lines = set()
        for call in self.culprits or [self.saved_by]:
            place = shown_place(call) if call else None
            if place and place.document:
                lines.add((place.document.key, place.line))
        return lines

    def cause(self, kind: type[CauseT]) -> CauseT | None:
        """The cause of this type, if the fault has one."""
        for cause in self.causes:
            if isinstance(cause, kind):
                return cause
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

    @abstractmethod
    def labels(self) -> Iterator[Event]:
        """Those other than that of `saved_by`, in the order in which things happened."""

    def timeline(self) -> Iterator[Event]:
        """The tensor's history, if it has one to tell."""
        return iter(())

    def notes(self) -> Iterator[str]:
        """What else the reader should know. For a write, that is what was not seen of it."""
        routes, further = self._unseen_routes, self.fault.unseen_writes
        if not self.culprits:
            yield f"The write was not seen, so no line is blamed. It can be from {routes}."
        elif further:
            yield f"There were further writes that were not seen. They can be from {routes}."
        unseen = further or not self.culprits
        yield from wording.hidden_code(self.culprits, self.trace, unseen=unseen)

    def is_accepted(self) -> bool:
        """What PyTorch raises for cannot be accepted: the run stops there regardless."""
        if self.fault.severity == "error" and self.fault.traits.raises:
            return False
        paths = tuple(f"{name}." for name in self.trace.options.ignore)
        if self._parameters and all(f"{name}.".startswith(paths) for name in self._parameters):
            return True
        return self._is_deliberate()

    def proposals(self, writes: Sequence[TorchCall]) -> list[Proposal]:
        """If it needs restructuring. `writes` are those of all faults in its backward."""
        return []

    def candidates(self) -> Iterator[Repair | None]:
        """What each strategy that applies gives, in any order."""
        return iter(())

    def with_advice(self, edits: list[Proposal]) -> list[Proposal]:
        """The finding's fixes, given the edits that could be made."""
        return self._choice_of_sharing(edits) or edits

    @functools.cached_property
    def repairs(self) -> list[Repair]:
        """Best first, and those in the user's own code before any other."""
        if self.needs_restructuring:
            return []
        return sorted(filter(None, self.candidates()), key=lambda x: (x.in_library, x.rank))

    def _is_deliberate(self) -> bool:
        """False where no call was seen, since nobody can have vouched for it."""
        return bool(self.culprits) and all(map(self._is_vouched_for, self.culprits))

    def _is_vouched_for(self, call: TorchCall | None) -> bool:
        if call is None:
            return False
        if _has_comment(call.place) or _has_comment(call.user_place):
            return True
        return any(_is_within(call, name) for name in self.trace.options.ignore)

    def _name_parameters(self, names: Sequence[str], others: Sequence[str]) -> str:
        """For a fault that concerns parameters. Gives them in words, if any has a name."""
        self._parameters = names
        modules = wording.modules_of(list(filter(None, names)), others)
        self.variables = Variables(modules[0] if len(modules) == 1 else None)
        return wording.in_words(modules, unnamed=names.count("")) if modules else ""

    def _links(self) -> Iterator[Event]:
        for link in self.variables.links:
            text = f"`{link.name}` shares memory with `{link.origin}`"
            yield Event("alias", None, text, code=(link.document, link.node))

    def _reads(self) -> Iterator[Event]:
        if shared := self.cause(SharedWrite):
            for read in shared.reads:
                text = "read here, with the new values"
                yield Event("read", None, text, code=(read.document, read.node))

    def _choice_of_sharing(self, edits: list[Proposal]) -> list[Proposal]:
        """First to stop the sharing, then to keep it. `edits` keep it, and the best comes first."""
        shared, flag = self.cause(SharedWrite), self.cause(InplaceFlag)
        if shared is None or not (shared.may_be_accident and edits):
            return []
        apart = self.attempt(unshare.proposal, shared, self.target, flag, self.attempt)
        if apart is None:
            return []
        return as_choice(apart, unshare.keeping(shared, edits[0]))

    def _at_the_write(self, refusal: Refusal | None = None) -> Iterator[Repair | None]:
        """The repairs that send the write to a new tensor."""
        if flag := self.cause(InplaceFlag):
            yield from self.attempt(inplace_flag.repairs, flag, self.target, refusal) or ()
        if self.target:
            yield from new_tensor.repairs(self.target, self.attempt)


AnyDiagnosis = FaultDiagnosis[Fault]


def joining_label(older: OlderGraph, carrier: str | None) -> Event:
    text = f"{quoted(carrier)} brings the older graph in here"
    return Event("carried", older.joined_at, text)


def write_moments(writes: Sequence[Write], found: int | None = None) -> Iterator[Event]:
    """`found` is the version that the tensor had in the end."""
    for write in writes:
        yield Event("write", write.call, f"overwritten by {op_name(write.call)}", write.after)
    if not writes:
        yield Event("write", None, WRITE_NOT_SEEN, found)


def _has_comment(place: Place | None) -> bool:
    if place is None or place.document is None:
        return False
    statement = place.statement
    lines = range(place.line, place.line + 1)
    if statement is not None and syntax.is_simple(statement):
        lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    return any(_IGNORE.search(place.document.line(line)) for line in lines)


def _is_within(call: TorchCall, name: str) -> bool:
    """`name` is a Python module or package, or an `nn.Module` by its class or its path."""
    if any(name == each.kind or f"{each.path}.".startswith(f"{name}.") for each in call.modules):
        return True
    frames = call.stack
    if call.place:
        # From the line that is blamed inwards: the package that merely calls it is not the writer.
        frames = frames[frames.index(call.place) :]
    return any(f"{module_of(frame.filename)}.".startswith(f"{name}.") for frame in frames)
