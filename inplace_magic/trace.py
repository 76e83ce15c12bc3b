"""What happened in a checked run, as `capture/` wrote it down. Nothing here holds a tensor."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Literal

from inplace_magic.code.source import Document, Place
from inplace_magic.options import Options
from inplace_magic.report import Graph, Kind, Severity, TensorInfo

# How a write got past PyTorch's version check.
Route = Literal[
    "data", "rebind", "fused", "statistics", "outside", "hooks", "checkpoint", "attribute"
]


@dataclass(frozen=True, slots=True)
class Module:
    """An `nn.Module` that was being called."""

    path: str  # such as `model.layer1.0.relu`
    kind: str  # its class's name
    inplace: bool = False


@dataclass(frozen=True, slots=True)
class Iteration:
    """Which pass of a loop was running, from 1."""

    loop: int  # equal for the same loop under the same callers
    depth: int  # the index in the stack of the frame that loops
    number: int


@dataclass(frozen=True, slots=True)
class Step:
    """One call into torch."""

    op: str
    stack: tuple[Place, ...]  # outermost first, torch's frames included
    modules: tuple[Module, ...] = ()  # outermost first
    iterations: tuple[Iteration, ...] = ()  # outermost first; none for torch's own loops
    time: int = 0  # orders steps; also the same number for the same call
    box: int | None = None

    @property
    def place(self) -> Place | None:
        """The innermost line outside torch."""
        return next((place for place in reversed(self.stack) if place.document), None)

    @property
    def user_place(self) -> Place | None:
        """The innermost line outside torch and outside installed packages."""
        own = (place for place in reversed(self.stack) if place.origin == "user")
        return next((place for place in own if place.document), None)

    @property
    def forwards_below(self) -> list[Place]:
        """The `forward`s that lie between `place` and the op."""
        below = self.stack[self.stack.index(self.place) + 1 :] if self.place else ()
        return [place for place in below if place.function.endswith(".forward")]

    @property
    def loops(self) -> set[int]:
        return {iteration.loop for iteration in self.iterations}

    def inside(self, path_part: str) -> bool:
        """Whether a frame's file has this in its path, as in `torch/optim/`."""
        return any(path_part in place.filename.replace("\\", "/") for place in self.stack)

    @property
    def node(self) -> ast.expr | ast.stmt | None:
        return self.place.node if self.place else None


@dataclass(frozen=True, slots=True)
class TensorFacts:
    info: TensorInfo
    nbytes: int = 0
    names: tuple[str, ...] = ()  # expressions that gave this very tensor when the fault was met
    aliases: tuple[str, ...] = ()  # expressions that gave another tensor or array on its memory
    owner: Literal["parameter", "buffer", ""] = ""  # of the memory, in an nn.Module
    is_leaf: bool = False  # a leaf that requires grad, or a view of one
    requires_grad: bool = False
    is_view: bool = False


@dataclass(frozen=True, slots=True)
class Holder:
    """An expression that gave a tensor or an array on the memory that was being written to."""

    name: str
    depth: int | None  # in frames outside torch, from the one that writes; None for a global
    same: bool  # the written tensor itself, not another view of its memory


@dataclass(frozen=True, slots=True)
class Scene:
    """What stood around one run of a write that did harm or was refused."""

    holders: tuple[Holder, ...] = ()
    frames: tuple[Place, ...] = ()  # outside torch, innermost first
    nbytes: int = 0
    base_bytes: int = 0  # of the tensor that the written one is a view of
    promotes: bool = False  # the out-of-place form could have a wider dtype
    mixed: bool = False  # some operand has another dtype
    full_mask: bool = False  # the first operand is a boolean mask of the tensor's own shape
    requires_grad: bool = False
    is_parameter: bool = False
    has_gradient: bool = False  # it is a leaf, or a view of one, whose `.grad` is set
    other_leaves: bool = False  # a refused write's value depends on some other leaf
    knows_torch: bool = False  # the name `torch` is bound at that line


@dataclass(frozen=True, slots=True)
class Write:
    step: Step
    before: int | None = None  # the version counter, where the write moved it
    after: int | None = None
    recorded: bool = False  # autograd recorded it, as opposed to a write under no_grad or detach
    grad_enabled: bool = True
    scenes: tuple[Scene, ...] = ()  # of the first few runs of its line


@dataclass(slots=True)
class Fault:
    """One spoiled or refused tensor. Capture counts repeats at the same lines on the first."""

    kind: Kind
    severity: Severity
    tensor: TensorFacts | None = None
    saved: Step | None = None  # None when the graph was built outside a check
    writes: tuple[Write, ...] = ()  # earliest first; empty when the write was not seen
    needed: Step | None = None  # the backward, or the read that PyTorch refused
    node: str | None = None  # autograd's name for the node that saved
    slot: str | None = None  # autograd's name for what it saved, or the `ctx` attribute's
    is_result: bool = False  # the op saved its own result, not an input
    expected: int | None = None
    found: int | None = None
    unseen_writes: bool = False  # the version moved more often than `writes` explain
    log_overflowed: bool = False  # more call stacks wrote to it than the log keeps
    intact: bool | None = None  # whether the saved values are unchanged, where that is known
    route: Route | None = None
    refusal: str | None = None  # the key in `REFUSALS` of PyTorch's message
    made: Step | None = None  # the call that made the guarded view
    suspects: tuple[Step, ...] = ()  # possible culprits, where none is certain
    retained_by: Step | None = None  # an earlier backward that kept this part with retain_graph
    carried_into: Step | None = None  # the first new op that took the older graph in
    carried_from: Step | None = None  # the older op whose result it took
    carriers: tuple[str, ...] = ()  # expressions that still held that result
    true_gradient: bool = False  # backward got the values as saved, from --keep-going's copy
    compiled: bool = False  # compiled code ran in this check
    count: int = 1
    boxes: list[int] = field(default_factory=list)


STALE = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)
FREED = "Trying to backward through the graph a second time"

# What PyTorch says when it refuses a write. The first match wins.
REFUSALS = {
    "leaf-view": "a view of a leaf Variable that requires grad is being used in an in-place",
    "leaf": "a leaf Variable that requires grad is being used in an in-place",
    "leaf-dirty": "a leaf Variable that requires grad has been used in an in-place",
    "multi-view": "output of a function that returns multiple views",
    "function-view": "This view was created inside a custom Function",
    "no-grad-view": "view was created in no_grad mode",
    "inference-view": "view was created in inference mode",
    "inference": "Inplace update to inference tensor",
    "expanded": "more than one element of the written-to tensor refers to a single memory",
    "overlap": "some elements of the input tensor and the written-to tensor refer to a single",
    "out": "functions with out=... arguments don't support automatic differentiation",
    "resize": "cannot resize variables that require grad",
    "detach-view": "Can't detach views in-place",
}


@dataclass(slots=True)
class Trace:
    options: Options = field(default_factory=Options)
    faults: list[Fault] = field(default_factory=list)
    graph: Graph | None = None
    documents: dict[str, Document] = field(default_factory=dict)  # those that the graph cites
    notes: list[str] = field(default_factory=list)
    operations: int = 0
    backwards: int = 0
    copied_bytes: int = 0  # the most that --keep-going's copies held at one time
    rank: int | None = None


def refusal_in(message: str) -> str | None:
    return next((key for key, words in REFUSALS.items() if words in message), None)


def is_autograd_error(error: BaseException) -> bool:
    """Whether this is one of the errors that a check explains."""
    if not isinstance(error, RuntimeError):
        return False
    message = str(error)
    return STALE in message or FREED in message or refusal_in(message) is not None
