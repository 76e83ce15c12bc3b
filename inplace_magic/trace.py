"""What happened in a checked run, as `capture/` wrote it down. Nothing here holds a tensor.

A parameter is any leaf that requires grad. Each has a number, which holds for one check.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from inplace_magic.options import Options
from inplace_magic.report import Graph, Kind, Severity, State, TensorInfo, Traits, traits_of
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

# What was observed.
Symptom = Literal[
    "no-graph",  # PyTorch raised, since the loss does not require grad
    "unused",  # PyTorch raised, since an input of `autograd.grad` is not in the graph
    "unreduced",  # DistributedDataParallel raised, since some parameters got no gradient
    "non-leaf",  # an optimizer raised, since it was given the result of an op
    "numpy",  # PyTorch raised, since NumPy was given a tensor that requires grad
    "inference",  # PyTorch raised, since an op would have saved an inference tensor
    "none",  # Python raised, since a `.grad` was `None`
    "intermediate",  # the `.grad` of a result was read, which is `None`
    "idle",  # no step of an optimizer had any new gradient
    "constant",  # a term of the loss is a number that was taken off its graph
    "orphan",  # a `Parameter` gets gradients, and is in no module and no optimizer
    "forced",  # backward started from a loss that was made to require grad
    "starved",  # a stepped parameter takes part in the forward, and gets no gradient
    "replaced",  # a stepped parameter is no longer in the model
    "lost",  # the backward of an earlier, failing run reached the parameter, and none does now
]

# How a call keeps a gradient back.
Way = Literal[
    "detach",
    "data",
    "number",  # `item`, `float`, `tolist`
    "numpy",
    "tensor",  # `torch.tensor([a, b])`
    "integer",  # its result is an integer or a boolean
    "op",  # any other op that has no derivative
    "grad-mode",
    "inference",
    "sample",  # of a distribution
    "leaf",  # `nn.Parameter(x)`, `Variable(x)`
    "copy",  # a deep copy
    "assigned",  # `weight.data = x`
    "checkpoint",  # a reentrant one, none of whose inputs requires grad
    "derivative",  # `autograd.grad` without `create_graph`
    "frozen",  # `requires_grad` was switched off
    "forced",  # or on, for a tensor that has no graph
    "dropped",  # no backward passes through its result
    "replaced",  # it puts another parameter or module in the model
    "sibling",  # it makes a copy or a view, and the loss is computed from the original
    "unconnected",  # it makes a tensor require grad, and the loss is not computed from that one
    "cleared",  # it clears a gradient before its step
    "constant",  # it makes the number that stands in for a loss
    "unflagged",  # it makes a tensor that does not require grad
    "computed",  # its result is taken for a leaf, and nobody keeps the real one
    "intermediate",  # it makes a result between the leaves and the loss
    "rebound",  # it updates a leaf by making a new tensor
    "converted",  # it makes a plain tensor of a `Parameter`
    "inference-tensor",  # it makes a tensor in inference mode
    "refused",  # it hands NumPy a tensor that has a graph
    "early",  # it reads a `.grad` before the backward
    "flagless",  # or that of a tensor which does not require grad
    "unreached",  # or one that no backward has reached
]

# What a call of `torch.tensor` was given, if its result has their dtype and their device.
# "mixed" is Python's numbers beside tensors without a dimension.
Items = Literal["scalars", "singles", "mixed", "tensor", ""]

LARGEST_ERROR = 1e6  # stands for any larger one too, as when the true gradient is zero

# How a write got past PyTorch's version check.
Route = Literal[
    "data",  # through `.data`, or another alias with a version counter of its own
    "rebind",  # `x.data = y`
    "fused",  # by a fused or collective kernel
    "statistics",  # by BatchNorm, to its running statistics
    "outside",  # from outside torch, as by NumPy
    "hooks",  # under the user's saved-tensor hooks
    "checkpoint",  # to what a checkpoint reads or recomputes
    "attribute",  # to what a custom Function keeps on `ctx`
]

# How a write to a tensor that nobody saved can mislead backward.
Harm = Literal[
    "shared-gradient",  # another branch of the graph holds the same gradient
    "stale-cast",  # autocast goes on with its copy of the weight
    "unmarked",  # a custom Function wrote to its input without `mark_dirty`
    "collective",  # such as `all_reduce`, which autograd does not differentiate
    "dropped-hook",  # it was a view, on which FSDP2 had its hook
]

# Those that write in place, and have a namesake in `torch.distributed.nn.functional`.
DIFFERENTIABLE_COLLECTIVES = ("all_reduce", "broadcast", "reduce")

# Why PyTorch refused a write.
Refusal = Literal[
    "leaf",
    "leaf-view",
    "leaf-dirty",
    "multi-view",
    "function-view",
    "no-grad-view",
    "inference-view",
    "inference",
    "expanded",
    "overlap",
    "out",
    "resize",
    "detach-view",
    "captured",  # by a `torch.func` transform
    "unbatched",  # under `vmap`
    "unbatched-statistics",
]

# Which of a written tensor's elements another one has: "all" and more, or just the "same" ones.
Overlap = Literal["none", "some", "all", "same"]

Parameters = frozenset[int]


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
        for place in reversed(self.stack):
            if place.document or place.edited:
                return None if place.edited else place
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

    def differing_iterations(self, other: TorchCall) -> tuple[Iteration, Iteration] | None:
        """This call's iteration and the other's, in the outermost loop where they differ."""
        theirs = {iteration.loop: iteration for iteration in other.iterations}
        for iteration in self.iterations:
            if theirs.get(iteration.loop, iteration).number != iteration.number:
                return iteration, theirs[iteration.loop]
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
    overlap: Overlap = "same"


# Torch's use counts show that there is another holder.
UNNAMED = Holder(AccessPath("<unnamed>"), None, False)
# A module's hooks have the tensor, as its input or its output.
MODULE_HOOKS = Holder(AccessPath("<hooks>"), None, False)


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

    def frame_of(self, holder: Holder) -> Place | None:
        """The one whose variable it is, if that was recorded."""
        if holder.depth is not None:
            return self.frames[holder.depth] if holder.depth < len(self.frames) else None
        return next((frame for frame in self.frames if frame.function == "<module>"), None)


class Passes(NamedTuple):
    """All runs of a write's line, also those that did no harm."""

    operands: Operands = Operands()  # what held on any of them
    some_harmless: bool = False  # and so its holders were not looked at
    documents: tuple[Document, ...] = ()  # under a module: each in which the same op wrote


@dataclass(frozen=True, slots=True)
class Write:
    """A call that wrote to the tensor, or tried to."""

    call: TorchCall
    after: int | None = None  # the version counter, where the write moved it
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


@dataclass(frozen=True, slots=True)
class Cut:
    """One call after which autograd cannot follow a value."""

    way: Way
    call: TorchCall | None  # None where grad mode went off outside the check
    given: TensorInfo | None = None  # its first input, if that was alike in every run
    items: Items = ""
    later: tuple[Cut, ...] = ()  # the further cuts that its value meets on the way to the loss
    # Something else in the run relies on it: its value is a target, is written to, goes to NumPy,
    # to another backward or to the next iteration, or it shields parameters that do learn.
    relied_on: bool = False
    rival: TorchCall | None = None  # another backward, which goes through the graph behind it


@dataclass(frozen=True, slots=True)
class TensorFacts:
    """A spoiled or refused tensor, as it was when the fault was met."""

    info: TensorInfo
    nbytes: int = 0
    names: tuple[AccessPath, ...] = ()  # expressions that gave this very tensor
    aliases: tuple[AccessPath, ...] = ()  # those that gave another tensor or array on its memory
    owner: Literal["parameter", "buffer", ""] = ""  # of the memory, in an nn.Module
    is_leaf: bool = False  # a leaf that requires grad, or a view of one
    requires_grad: bool = False
    is_part: bool = False  # its storage has other elements too


@dataclass(frozen=True, slots=True)
class Saving:
    """How a tensor came to be kept for backward."""

    call: TorchCall | None = None  # None when the graph was built outside a check
    node: str | None = None  # autograd's name for the node that saved
    slot: str | None = None  # autograd's name for what it saved, or the `ctx` attribute's
    is_result: bool = False  # the op saved its own result, not an input
    gave_several: bool = False  # on some pass, the op's result was not one tensor


@dataclass(frozen=True, slots=True)
class OlderGraph:
    """Where the failing backward enters a graph that an earlier backward went through."""

    joined_at: TorchCall | None = None  # the first newer op that took the older graph in
    made_at: TorchCall | None = None  # the older op whose result it took
    holders: tuple[AccessPath, ...] = ()  # expressions that still held that result
    retained_by: TorchCall | None = None  # the earlier backward, if it had `retain_graph=True`


@dataclass(frozen=True, kw_only=True)
class BaseFault:
    """What every kind of fault has. Repeats at the same lines are counted on the first."""

    kind: ClassVar[Kind]
    severity: Severity = "error"
    # The backward that met the fault. For a latent fault, the failed one that would have. For a
    # view whose base was written to, the read that PyTorch refused.
    needed: TorchCall | None = None
    count: int = 1  # of the saved tensors that it spoiled
    runs: int = 1  # of the line that is to blame
    boxes: tuple[int, ...] = ()  # of the ops whose saved tensors it spoiled
    # Of a silently wrong gradient, at its worst, relative to the true one. None if not measured.
    error_size: float | None = None
    tensor: TensorFacts | None = None  # the one that was written to, unless it was out of reach
    unseen_writes: bool = False  # its version, or its base's, moved more often than writes explain
    true_gradient: bool = False  # backward got the values as saved, from --keep-going's copy

    @property
    def traits(self) -> Traits:
        return traits_of(self.kind)


@dataclass(frozen=True, kw_only=True)
class Overwritten(BaseFault):
    """What the two kinds have in common in which a tensor changed after it was saved."""

    saving: Saving = Saving()
    writes: tuple[Write, ...] = ()  # earliest first; empty when the write was not seen
    log_overflowed: bool = False  # more lines wrote to it than the log keeps
    older_graph: OlderGraph | None = None
    suspects: tuple[TorchCall, ...] = ()  # ran while another thread may have written
    expected: int | None = None  # its version when it was saved, if that has moved
    found: int | None = None
    intact: bool | None = None  # whether the saved values are unchanged, where that is known

    @property
    def write_calls(self) -> tuple[TorchCall, ...]:
        return tuple(write.call for write in self.writes)

    @property
    def is_activation(self) -> bool:
        """Whether an op has made the tensor. What is kept of an op's own result is detached."""
        if self.tensor is None or self.tensor.is_leaf:
            return False
        return self.tensor.requires_grad or self.saving.is_result


@dataclass(frozen=True, kw_only=True)
class SavedMutated(Overwritten):
    """The version of a saved tensor has moved, so PyTorch raises when backward needs it."""

    kind: ClassVar[Kind] = "saved-mutated"


@dataclass(frozen=True, kw_only=True)
class SilentWrite(Overwritten):
    """The values that backward uses have changed, and PyTorch does not notice."""

    kind: ClassVar[Kind] = "silent"
    route: Route


@dataclass(frozen=True, kw_only=True)
class FreedGraph(BaseFault):
    """Backward needs saved tensors that an earlier backward has freed."""

    kind: ClassVar[Kind] = "freed-graph"
    saving: Saving = Saving()
    freed_by: TorchCall | None = None
    suspects: tuple[TorchCall, ...] = ()  # backwards that may have freed it, where none is certain
    older_graph: OlderGraph | None = None
    same_loss: bool = False  # `freed_by` started from the loss that this backward does


@dataclass(frozen=True, kw_only=True)
class LeafWrite(BaseFault):
    """PyTorch refused a write to a leaf that requires grad, or to a view of one."""

    kind: ClassVar[Kind] = "leaf-write"
    refusal: Refusal
    write: Write


@dataclass(frozen=True, kw_only=True)
class ViewWrite(BaseFault):
    """PyTorch refused a write to a tensor that is no leaf, usually because it is a view."""

    kind: ClassVar[Kind] = "view-write"
    refusal: Refusal
    writes: tuple[Write, ...] = ()  # the refused one, or those to the base, earliest first
    made: TorchCall | None = None  # the call that made the view
    noticed_at_read: bool = False  # the base was written to, and PyTorch refused a later read


@dataclass(frozen=True, kw_only=True)
class UnsavedWrite(BaseFault):
    """A write misleads backward, although no op has saved the tensor. PyTorch does not notice."""

    kind: ClassVar[Kind] = "silent"
    harm: Harm
    write: Write
    # The op that shared the gradient, or the Function that did not mark the tensor.
    origin: TorchCall | None = None
    misled: TorchCall | None = None  # the op that gets the changed gradient, or uses the tensor
    # The hook or custom backward that was given the gradient, and its parameter for that.
    receiver: tuple[Place, str] | None = None


@dataclass(frozen=True, kw_only=True)
class DroppedHook(UnsavedWrite):
    """The one such write for which PyTorch raises, though only later and about something else."""

    kind: ClassVar[Kind] = "view-write"


class IdleOptimizer(NamedTuple):
    """What is known of one that has had no gradient."""

    had_backward: bool  # any at all has run
    was_cleared: bool  # its gradients came, and were cleared before the step
    is_frozen: bool  # none of its tensors requires grad
    holds_parameters: bool  # as opposed to plain tensors
    unstepped: Parameters  # those that get gradients, and that no stepped optimizer holds


@dataclass(frozen=True, kw_only=True)
class NoGradient(BaseFault):
    """A gradient did not arrive. `needed` is the backward, or the forward that PyTorch refused."""

    kind: ClassVar[Kind] = "no-gradient"
    symptom: Symptom
    cuts: tuple[Cut, ...] = ()  # those to blame. Empty where the line is not known
    suspects: tuple[Cut, ...] = ()  # these cut the same parameters off, and may be meant to
    parameters: frozenset[int] = frozenset()  # those that go without
    names: Mapping[int, str] = field(default_factory=dict)  # of those that have one
    others: tuple[str, ...] = ()  # the paths of the other trainable parameters
    step: TorchCall | None = None  # of the optimizer that holds them
    steps: int = 0
    forced_at: TorchCall | None = None  # the call that made the loss require grad
    was_followed: bool = True  # the forward ran while values without a graph were followed
    is_frozen: bool = False  # every parameter that ran is
    idle: IdleOptimizer | None = None
    unstepped: tuple[str, ...] = ()  # the paths of `idle.unstepped`


@dataclass(frozen=True, kw_only=True)
class WrongStep(BaseFault):
    """A step uses gradients again, or leaves a layer out. `needed` is the backward that adds."""

    kind: ClassVar[Kind] = "wrong-step"
    step: TorchCall
    by_hand: bool = False  # it is a write, and no optimizer's
    layer: TorchCall | None = None  # the call of one that is no submodule
    names: tuple[str, ...] = ()  # of the parameters that it concerns
    others: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class BadValues:
    """The elements of one result or gradient that are NaN or infinite."""

    count: int
    total: int
    has_nan: bool
    dtype: str
    operands: tuple[float, ...] = ()  # at one of them, for a pointwise op
    in_gradient: bool = False
    in_update: bool = False  # made after the backward, by code that changes a weight or a gradient
    was_given: bool = False  # an operand was not finite either
    nan_from_graph: bool = False  # an operand with a graph had a NaN
    nan_from_data: bool = False  # one without a graph had
    is_of_nothing: bool = False  # an operand had no elements
    has_overflowed: bool = False  # an operand was so large that its square would
    feeders: tuple[str, ...] = ()  # the ops before it, nearest first

    @property
    def is_made(self) -> bool:
        """An infinity that was only handed on can be deliberate, as in an attention mask."""
        return self.has_nan or not self.was_given


NonFinitePlace = Literal[
    "loss", "earlier-loss", "weights", "weights-at-start", "gradients", "scaler"
]


@dataclass(frozen=True, kw_only=True)
class NonFinite(BaseFault):
    """A NaN or an infinity has arrived. Only --deep sees its source."""

    kind: ClassVar[Kind] = "non-finite"
    place: NonFinitePlace
    finite_at: int  # the steps after which all was last seen to be finite
    steps: int  # by the time that it was seen, and likewise
    backwards: int
    names: tuple[str, ...]  # of the parameters that it has reached
    others: tuple[str, ...]
    was_followed: bool  # by --deep
    source: TorchCall | None = None
    values: BadValues | None = None
    mask: TorchCall | None = None
    step: TorchCall | None = None


Fault = (
    SavedMutated
    | SilentWrite
    | UnsavedWrite
    | FreedGraph
    | LeafWrite
    | ViewWrite
    | NoGradient
    | WrongStep
    | NonFinite
)


class ParameterState(NamedTuple):
    """Whether one parameter learns, and the line that is the reason."""

    name: str
    model: str  # the start of that name which gives the outermost module. Empty if it is not known
    size: int
    state: State
    place: Place | None


@dataclass(frozen=True, slots=True)
class BackwardFlow:
    """What one backward, under one call stack, did in its first runs."""

    site: int  # equal for the same call stack
    place: Place | None  # the innermost line of the user's own
    reaches: Parameters
    discarded: Parameters = frozenset()  # their gradients from here were cleared, and never used


@dataclass(frozen=True, slots=True)
class StepFlow:
    """What one optimizer step, under one call stack, did in its first runs."""

    site: int
    place: Place | None
    updates: Parameters  # those of its parameters that had a gradient
    uses: tuple[int, ...] = ()  # the sites of the backwards that had added to those gradients


@dataclass(frozen=True, slots=True)
class Flows:
    """The backwards and steps of a check, in the order in which each first ran."""

    backwards: tuple[BackwardFlow, ...] = ()
    steps: tuple[StepFlow, ...] = ()
    names: Mapping[int, str] = field(default_factory=dict)  # of the parameters that have one

    def of_backward(self, site: int) -> BackwardFlow | None:
        return next((backward for backward in self.backwards if backward.site == site), None)

    def of_step(self, site: int) -> StepFlow | None:
        return next((step for step in self.steps if step.site == site), None)


@dataclass(frozen=True, slots=True)
class GraphOp:
    """One call in the graph of a backward, with all of its autograd nodes."""

    call: TorchCall | None  # None outside a check. It has no modules and no box
    inputs: tuple[int, ...] = ()  # the indices of the ops whose results it took
    parameters: Parameters = frozenset()  # those that it took directly
    broken: bool = False  # something that it saved is overwritten or freed


@dataclass(frozen=True, slots=True)
class TensorValue:
    """A variable that holds a tensor."""

    parameter: int | None = None
    op: int | None = None  # the one in the snapshot that made it
    site: int | None = None  # of the call that made it, which need not be in the snapshot
    time: int = 0  # of that call
    assignable: bool = True


@dataclass(frozen=True, slots=True)
class GroupValue:
    """A variable that holds a plain tuple, list or dict with nothing but tensors in it."""

    kind: Literal["tuple", "list", "dict"]
    assignable: bool = True


@dataclass(frozen=True, slots=True)
class OwnerValue:
    """A variable that holds an `nn.Module` or an optimizer."""

    kind: Literal["module", "optimizer"]
    parameters: Parameters  # those that require grad
    has_frozen: bool = False  # it has others too


@dataclass(frozen=True, slots=True)
class GeneratorValue:
    """A variable that holds Python's or NumPy's generator of random numbers."""


Value = TensorValue | GroupValue | OwnerValue | GeneratorValue
Values = Mapping[AccessPath, Value]  # by an expression that gives each, shortest first


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The program as a backward ended that met a changed weight or an older graph."""

    ops: tuple[GraphOp, ...]  # oldest first
    # For each of the backward's `source_frames`, what it can name. Empty in a library.
    values: tuple[Values, ...]
    optimizers: tuple[Parameters, ...]  # of every optimizer in the process that may step
    # The latest backwards and steps before this backward, oldest first. Their `op` says which.
    earlier: tuple[TorchCall, ...]
    flows: Flows
    draws: tuple[Place, ...] = ()  # each frame under which torch has drawn random numbers
    # What the objects hold whose methods are running, under their classes' names.
    owners: Values = field(default_factory=dict)


@dataclass(slots=True)
class Trace:
    """All that one check recorded."""

    options: Options = field(default_factory=Options)
    faults: list[Fault] = field(default_factory=list)
    flows: Flows = field(default_factory=Flows)
    learning: tuple[ParameterState, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)  # further paths, each with the name
    steps: int = 0  # of optimizers
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by the time of their backward
    graph: Graph | None = None
    documents: dict[str, Document] = field(default_factory=dict)  # those that the graph cites
    notes: list[str] = field(default_factory=list)
    unexplained: list[str] = field(default_factory=list)  # the first lines of autograd's errors
    operations: int = 0
    backwards: int = 0
    copied_bytes: int = 0  # the most that --keep-going's copies held at one time
    compiled: bool = False  # code from `torch.compile` may have run
    rank: int | None = None
    not_found: frozenset[str] = frozenset()  # names from an earlier run that give no leaf now
