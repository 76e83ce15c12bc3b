"""A write, with what the run showed about who held its tensor and about its operands."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from inplace_magic.code.aliasing import Aliasing
from inplace_magic.code.paths import AccessPath
from inplace_magic.code.source import Document, Place
from inplace_magic.trace.calls import TorchCall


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
