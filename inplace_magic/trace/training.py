"""Who learns from what, and the state of a training loop when one of its backwards went wrong.

A parameter is any leaf that requires grad. Each has a number, which holds for one check.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from inplace_magic.source.lookup import Place
from inplace_magic.source.names import AccessPath
from inplace_magic.trace.calls import TorchCall

Parameters = frozenset[int]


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
        return next((each for each in self.backwards if each.site == site), None)

    def of_step(self, site: int) -> StepFlow | None:
        return next((each for each in self.steps if each.site == site), None)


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
