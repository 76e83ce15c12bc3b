"""What happened in a checked run, as `capture/` wrote it down. Nothing here holds a tensor."""

from __future__ import annotations

from dataclasses import dataclass, field

from inplace_magic.options import Options
from inplace_magic.report import Graph
from inplace_magic.source.lookup import Document
from inplace_magic.trace.calls import (
    MODULE_HOOKS,
    UNNAMED,
    CalledModule,
    Holder,
    Iteration,
    Operands,
    Passes,
    TorchCall,
    TorchPart,
    Write,
    WriteContext,
)
from inplace_magic.trace.faults import (
    DIFFERENTIABLE_COLLECTIVES,
    LARGEST_ERROR,
    BaseFault,
    Cut,
    DroppedHook,
    Fault,
    FreedGraph,
    Harm,
    Items,
    LeafWrite,
    NoGradient,
    OlderGraph,
    Overwritten,
    Refusal,
    Route,
    SavedMutated,
    Saving,
    SilentWrite,
    Symptom,
    TensorFacts,
    UnsavedWrite,
    ViewWrite,
    Way,
)
from inplace_magic.trace.training import (
    BackwardFlow,
    Flows,
    GeneratorValue,
    GraphOp,
    GroupValue,
    OwnerValue,
    Parameters,
    Snapshot,
    StepFlow,
    TensorValue,
    Value,
    Values,
)

__all__ = [
    "DIFFERENTIABLE_COLLECTIVES",
    "LARGEST_ERROR",
    "MODULE_HOOKS",
    "UNNAMED",
    "BackwardFlow",
    "BaseFault",
    "CalledModule",
    "Cut",
    "DroppedHook",
    "Fault",
    "Flows",
    "FreedGraph",
    "GeneratorValue",
    "GraphOp",
    "GroupValue",
    "Harm",
    "Holder",
    "Items",
    "Iteration",
    "LeafWrite",
    "NoGradient",
    "OlderGraph",
    "Operands",
    "Overwritten",
    "OwnerValue",
    "Parameters",
    "Passes",
    "Refusal",
    "Route",
    "SavedMutated",
    "Saving",
    "SilentWrite",
    "Snapshot",
    "StepFlow",
    "Symptom",
    "TensorFacts",
    "TensorValue",
    "TorchCall",
    "TorchPart",
    "Trace",
    "UnsavedWrite",
    "Value",
    "Values",
    "ViewWrite",
    "Way",
    "Write",
    "WriteContext",
]


@dataclass(slots=True)
class Trace:
    """All that one check recorded."""

    options: Options = field(default_factory=Options)
    faults: list[Fault] = field(default_factory=list)
    flows: Flows = field(default_factory=Flows)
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
