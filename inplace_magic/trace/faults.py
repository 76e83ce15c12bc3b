"""One frozen type for each kind of fault, and the parts that they share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from inplace_magic.report import Severity, TensorInfo
from inplace_magic.source.lookup import Place
from inplace_magic.source.names import AccessPath
from inplace_magic.trace.calls import TorchCall, Write
from inplace_magic.traits import Kind, Traits, traits_of

# What was observed.
Symptom = Literal[
    "no-graph",  # PyTorch raised, since the loss does not require grad
    "unused",  # PyTorch raised, since an input of `autograd.grad` is not in the graph
    "unreduced",  # DistributedDataParallel raised, since some parameters got no gradient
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
]

# What a call of `torch.tensor` was given, if its result has their dtype and their device.
Items = Literal["scalars", "singles", "tensor", ""]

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


@dataclass(frozen=True, slots=True)
class TensorFacts:
    """A spoiled or refused tensor, as it was when the fault was met."""

    info: TensorInfo
    nbytes: int = 0
    names: tuple[AccessPath, ...] = ()  # expressions that gave this very tensor
    aliases: tuple[
        AccessPath, ...
    ] = ()  # expressions that gave another tensor or array on its memory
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

    @property
    def traits(self) -> Traits:
        return traits_of(self.kind)


@dataclass(frozen=True, kw_only=True)
class Overwritten(BaseFault):
    """What the two kinds have in common in which a tensor changed after it was saved."""

    tensor: TensorFacts | None = None  # None where the tensor was out of reach
    saving: Saving = Saving()
    writes: tuple[Write, ...] = ()  # earliest first; empty when the write was not seen
    log_overflowed: bool = False  # more lines wrote to it than the log keeps
    older_graph: OlderGraph | None = None
    true_gradient: bool = False  # backward got the values as saved, from --keep-going's copy

    @property
    def write_calls(self) -> tuple[TorchCall, ...]:
        return tuple(write.call for write in self.writes)


@dataclass(frozen=True, kw_only=True)
class SavedMutated(Overwritten):
    """The version of a saved tensor has moved, so PyTorch raises when backward needs it."""

    kind: ClassVar[Kind] = "saved-mutated"
    expected: int | None = None  # its version when it was saved
    found: int | None = None
    unseen_writes: bool = False  # the version moved more often than `writes` explain
    intact: bool | None = None  # whether the saved values are unchanged, where that is known


@dataclass(frozen=True, kw_only=True)
class SilentWrite(Overwritten):
    """The values that backward uses have changed, and PyTorch does not notice."""

    kind: ClassVar[Kind] = "silent"
    route: Route
    suspects: tuple[TorchCall, ...] = ()  # ran while another thread may have written
    # Of the saving op's gradient, at its worst, relative to the true one. None if not measured.
    error_size: float | None = None


@dataclass(frozen=True, kw_only=True)
class FreedGraph(BaseFault):
    """Backward needs saved tensors that an earlier backward has freed."""

    kind: ClassVar[Kind] = "freed-graph"
    saving: Saving = Saving()
    freed_by: TorchCall | None = None
    suspects: tuple[TorchCall, ...] = ()  # backwards that may have freed it, where none is certain
    older_graph: OlderGraph | None = None


@dataclass(frozen=True, kw_only=True)
class LeafWrite(BaseFault):
    """PyTorch refused a write to a leaf that requires grad, or to a view of one."""

    kind: ClassVar[Kind] = "leaf-write"
    refusal: Refusal
    tensor: TensorFacts | None = None
    write: Write


@dataclass(frozen=True, kw_only=True)
class ViewWrite(BaseFault):
    """PyTorch refused a write to a tensor that is no leaf, usually because it is a view."""

    kind: ClassVar[Kind] = "view-write"
    refusal: Refusal
    tensor: TensorFacts | None = None
    writes: tuple[Write, ...] = ()  # the refused one, or those to the base, earliest first
    made: TorchCall | None = None  # the call that made the view
    noticed_at_read: bool = False  # the base was written to, and PyTorch refused a later read
    unseen_writes: bool = False  # the base's version moved more often than `writes` explain


@dataclass(frozen=True, kw_only=True)
class UnsavedWrite(BaseFault):
    """A write misleads backward, although no op has saved the tensor. PyTorch does not notice."""

    kind: ClassVar[Kind] = "silent"
    harm: Harm
    tensor: TensorFacts | None = None
    write: Write
    # The op that shared the gradient, or the Function that did not mark the tensor.
    origin: TorchCall | None = None
    misled: TorchCall | None = None  # the op that gets the changed gradient, or uses the tensor
    error_size: float | None = None  # of the shared gradient, relative to the true one
    # The hook or custom backward that was given the gradient, and its parameter for that.
    receiver: tuple[Place, str] | None = None


@dataclass(frozen=True, kw_only=True)
class DroppedHook(UnsavedWrite):
    """The one such write for which PyTorch raises, though only later and about something else."""

    kind: ClassVar[Kind] = "view-write"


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


Fault = SavedMutated | SilentWrite | UnsavedWrite | FreedGraph | LeafWrite | ViewWrite | NoGradient
