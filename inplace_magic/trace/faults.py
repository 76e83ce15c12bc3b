"""One frozen type for each kind of fault, and the parts that they share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from inplace_magic.code.source import Place
from inplace_magic.report import Kind, Severity, TensorInfo
from inplace_magic.trace.calls import TorchCall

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
]


@dataclass(frozen=True, slots=True)
class TensorFacts:
    """A spoiled or refused tensor, as it was when the fault was met."""

    info: TensorInfo
    nbytes: int = 0
    names: tuple[str, ...] = ()  # expressions that gave this very tensor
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
class WriteContext:
    """The holders and operands at one run of a write that did harm or was refused."""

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
    filled_dimension: int | None = None  # `x[:, t] = y` has 1, if `y` is just like that slice
    knows_torch: bool = False  # the name `torch` is bound at that line


@dataclass(frozen=True, slots=True)
class Write:
    """A call that wrote to the tensor, or tried to."""

    call: TorchCall
    before: int | None = None  # the version counter, where the write moved it
    after: int | None = None
    recorded: bool = False  # autograd recorded it, as opposed to a write under no_grad or detach
    grad_enabled: bool = True
    contexts: tuple[WriteContext, ...] = ()  # of the first few runs of its line in this check


@dataclass(frozen=True, slots=True)
class Saving:
    """How a tensor came to be kept for backward."""

    call: TorchCall | None = None  # None when the graph was built outside a check
    node: str | None = None  # autograd's name for the node that saved
    slot: str | None = None  # autograd's name for what it saved, or the `ctx` attribute's
    is_result: bool = False  # the op saved its own result, not an input


@dataclass(frozen=True, slots=True)
class OlderGraph:
    """Where the failing backward enters a graph that an earlier backward went through."""

    joined_at: TorchCall | None = None  # the first newer op that took the older graph in
    made_at: TorchCall | None = None  # the older op whose result it took
    holders: tuple[str, ...] = ()  # expressions that still held that result
    retained_by: TorchCall | None = None  # the earlier backward, if it had `retain_graph=True`


@dataclass(frozen=True, kw_only=True)
class BaseFault:
    """What every kind of fault has. Repeats at the same lines are counted on the first."""

    kind: ClassVar[Kind]
    severity: Severity = "error"
    # The backward that met the fault. For a latent fault, the failed one that would have. For a
    # view whose base was written to, the read that PyTorch refused.
    needed: TorchCall | None = None
    count: int = 1
    boxes: tuple[int, ...] = ()  # of the ops whose saved tensors it spoiled


@dataclass(frozen=True, kw_only=True)
class Overwritten(BaseFault):
    """What the two kinds have in common in which a tensor changed after it was saved."""

    tensor: TensorFacts | None = None  # None where the tensor was out of reach
    saving: Saving = Saving()
    writes: tuple[Write, ...] = ()  # earliest first; empty when the write was not seen
    log_overflowed: bool = False  # more lines wrote to it than the log keeps
    older_graph: OlderGraph | None = None
    true_gradient: bool = False  # backward got the values as saved, from --keep-going's copy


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


Fault = SavedMutated | SilentWrite | FreedGraph | LeafWrite | ViewWrite
