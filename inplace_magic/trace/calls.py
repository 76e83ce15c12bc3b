"""A call into torch, with its lines and iterations, and what the run showed about a write."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from inplace_magic.source import syntax
from inplace_magic.source.aliasing import Aliasing
from inplace_magic.source.lookup import Document, Place
from inplace_magic.source.names import AccessPath

# The parts of torch that a diagnosis must recognise on a call stack.
TorchPart = Literal[
    "optimizer",  # code of `torch.optim`, unless the call is in a closure that this has called
    "checkpoint",  # `torch.utils.checkpoint`
    "distributed-data-parallel",
    "compiler",  # the code that runs a graph from `torch.compile`
    "tracing",  # `torch.compile`, while it reads the user's code to make a graph
    "module-call",  # between `module(x)` and its `forward`
    "module-hooks",  # the frame that calls a module's hooks, and its `forward` if it has any
]


@dataclass(frozen=True, slots=True)
class CalledModule:
    """An `nn.Module` that was being called."""

    path: AccessPath  # such as `model.layer1.0.relu`
    kind: str  # its class's name
    inplace: bool = False


@dataclass(frozen=True, slots=True)
class Iteration:
    """Which iteration of a loop was running, from 1."""

    loop: int  # equal for the same loop under the same callers
    depth: int  # the index in the stack of the frame that loops
    number: int


@dataclass(frozen=True, slots=True)
class TorchCall:
    """One call into torch, with the lines that led to it."""

    op: str
    stack: tuple[Place, ...]  # outermost first, torch's frames included
    modules: tuple[CalledModule, ...] = ()  # outermost first
    iterations: tuple[Iteration, ...] = ()  # outermost first; none for torch's own loops
    time: int = 0  # orders calls; also the same number for the same call
    box: int | None = None  # its box in the trace's graph
    parts: tuple[tuple[int, TorchPart], ...] = ()  # each with the index of its frame in `stack`
    site: int = 0  # equal for the same op under the same call stack
    thread: int = 0  # 0 for the check's own, and equal for the calls of another thread or task

    @property
    def place(self) -> Place | None:
        """The innermost line outside torch. None if its text is gone, for an edit to its file."""
        if self.edited_place:
            return None
        for place in reversed(self.stack):
            if place.document:
                return place
        return None

    @property
    def edited_place(self) -> Place | None:
        """The innermost line outside torch, if its file has changed since it was imported."""
        for place in reversed(self.stack):
            if place.document or place.edited:
                return place if place.edited else None
        return None

    @property
    def user_place(self) -> Place | None:
        """The innermost line outside torch and outside installed packages."""
        for place in reversed(self.stack):
            if place.document and place.origin == "user":
                return place
        return None

    @property
    def node(self) -> ast.expr | ast.stmt | None:
        """The expression or statement at `place`."""
        return self.place.node if self.place else None

    @property
    def forwards_below(self) -> list[Place]:
        """The `forward`s that lie between `place` and the op."""
        if self.place is None:
            return []
        below = self.stack[self.stack.index(self.place) + 1 :]
        return [place for place in below if place.function.endswith(".forward")]

    @property
    def is_called_by_name(self) -> bool:
        """Whether the line calls the op itself, and not a layer that happens to have its name."""
        return syntax.called(self.node) == self.op and not self.forwards_below

    @property
    def loops(self) -> set[int]:
        return {iteration.loop for iteration in self.iterations}

    @property
    def source_frames(self) -> list[Place]:
        """The frames whose source is known, outermost first."""
        return [place for place in self.stack if place.document]

    @property
    def module(self) -> CalledModule | None:
        """The innermost module that was being called."""
        if not self.modules:
            return None
        return self.modules[-1]

    @property
    def in_inplace_module(self) -> bool:
        """Whether the innermost module has `inplace=True`."""
        return self.module is not None and self.module.inplace

    def differing_iterations(self, other: TorchCall) -> tuple[int, int] | None:
        """This call's iteration and the other's, in the outermost loop where they differ."""
        theirs = {each.loop: each.number for each in other.iterations}
        for each in self.iterations:
            if theirs.get(each.loop, each.number) != each.number:
                return each.number, theirs[each.loop]
        return None

    def depths_of(self, part: TorchPart) -> list[int]:
        """The indices in `stack` of the frames that belong to this part of torch."""
        return [depth for depth, each in self.parts if each == part]

    def runs_inside(self, part: TorchPart) -> bool:
        return bool(self.depths_of(part))


@dataclass(frozen=True, slots=True)
class Holder:
    """An expression that gave a tensor or an array on the memory that was being written to."""

    name: AccessPath
    depth: int | None  # in frames outside torch, from the one that writes; None for a global
    same: bool  # the written tensor itself, not another view of its memory
    assignable: bool = True  # unlike an item of a tuple, or a field of a frozen dataclass


UNNAMED = Holder(
    AccessPath("<unnamed>"), None, False
)  # torch's use counts show that there is another
MODULE_HOOKS = Holder(
    AccessPath("<hooks>"), None, False
)  # a module's hooks, as its input or its output


class Operands(NamedTuple):
    """The ways in which a write can differ from its out-of-place form."""

    promotes: bool = False  # that form would have a wider dtype
    mixed: bool = False  # some operand has another dtype
    autocast: bool = False
    integral: bool = False  # the tensor holds integers or booleans
    strided: bool = False  # the tensor is not contiguous
    partial_mask: bool = False  # the first operand is no boolean mask of the tensor's own shape

    @classmethod
    def of_any(cls, passes: Iterable[Operands]) -> Operands:
        return cls(*map(any, zip(*passes, strict=True)))


@dataclass(frozen=True, slots=True)
class WriteContext:
    """One run of a write that did harm or was refused."""

    holders: tuple[Holder, ...] = ()
    frames: tuple[Place, ...] = ()  # outside torch, innermost first
    aliasing: tuple[Aliasing | None, ...] = ()  # of the first few frames, with their real callees
    cells: tuple[Aliasing, ...] = ()  # likewise of the other cells that name a global holder
    operands: Operands = Operands()  # noqa: RUF009
    gets_new_input: bool = False  # in a Sequential, the layers before always make a new tensor
    # At a refusal: the variables that are or view leaves, as code. True for a `Parameter`.
    leaves: Mapping[str, bool] = field(default_factory=dict)
    nbytes: int = 0
    base_bytes: int = 0  # of the tensor that the written one is a view of
    requires_grad: bool = False
    is_parameter: bool = False
    has_gradient: bool = False  # it is a leaf, or a view of one, whose `.grad` is set
    other_leaves: bool = False  # a refused write's value depends on some other leaf
    filled_dimension: int | None = None  # `x[:, t] = y` has 1, if `y` is just like that slice
    knows_torch: bool = False  # the name `torch` is bound at that line


class Passes(NamedTuple):
    """All runs of a write's line, also those that did no harm."""

    operands: Operands = Operands()  # what held on any of them
    some_harmless: bool = False  # and so its holders were not looked at
    documents: tuple[Document, ...] = ()  # under a module: each in which the same op wrote


@dataclass(frozen=True, slots=True)
class Write:
    """A call that wrote to the tensor, or tried to."""

    call: TorchCall
    before: int | None = None  # the version counter, where the write moved it
    after: int | None = None
    recorded: bool = False  # autograd recorded it, as opposed to a write under no_grad or detach
    grad_enabled: bool = True
    contexts: tuple[WriteContext, ...] = ()  # one for each way in which its line did harm
    passes: Passes = Passes()  # noqa: RUF009

    def aliasing_of(self, scope: ast.AST) -> Aliasing | None:
        """With its real callees, if that scope was running at the write."""
        running = (aliasing for context in self.contexts for aliasing in context.aliasing)
        return next(
            (aliasing for aliasing in running if aliasing and aliasing.scope is scope), None
        )
