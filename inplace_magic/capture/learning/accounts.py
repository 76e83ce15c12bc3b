"""What is known of one parameter, and of one optimizer. The ledger keeps both up to date."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence.outline import ParameterIndex, parameters_of
from inplace_magic.capture.learning.culprits import Explanation, Loss
from inplace_magic.capture.saved import values
from inplace_magic.capture.torch_api.tensors import version_or_none

LOOKS_PER_DOUBLING = 4  # at gradients that were all zero: the 8th, 10th, 12th, 14th, 16th, 20th

Stamp = tuple[int, int | None] | None  # the id and the version of a `.grad`


class Update(NamedTuple):
    """An optimizer's step, or a write by code that has just read the gradient."""

    call: Call
    backwards: int  # how many had run before it
    by_hand: bool = False


class Wipe(NamedTuple):
    """A gradient was cleared before any step had used it."""

    backward: Call
    call: Call | None


@dataclass(eq=False, slots=True)
class Account:
    """It outlives its parameter, since a model can be gone by the end of the check."""

    number: int
    index: ParameterIndex
    is_parameter: bool  # an `nn.Parameter`, and not just a leaf
    title: str = ""  # by its module's class or by its optimizer, for want of a variable
    size: int = 0
    requires_grad: bool = True
    is_held: bool = False  # by an optimizer that has stepped
    met_at: int = 0  # the latest time at which the run had to do with it

    # Its `.grad`, as it was at the latest look.
    stamp: Stamp = None
    is_assigned: bool = False  # since that look
    arrived: int = 0  # the time of its newest part. 0 if it is cleared, or older than the check
    is_pending: bool = False  # a backward has added to it since the latest update
    spent: Update | None = None  # has used what it still holds
    sites: dict[Site, None] = field(default_factory=dict)  # the backwards that have added to it
    weight_version: int | None = None  # when the latest of them did
    is_read: bool = False  # outside torch, since then

    # Its history.
    fed: Call | None = None  # the latest backward that gave it a gradient
    first_fed: int = 0  # the time of the first
    wipe: Wipe | None = None
    stepped: Call | None = None  # the latest update that had a new gradient
    paused: Call | None = None  # the latest step that had one, and a learning rate of 0
    is_tended: bool = False  # its gradient has been read outside torch, or cleared
    is_written: bool = False  # after the first backward, by something other than torch's optimizers

    # Whether a step has had a gradient that was not all zero.
    is_nonzero: bool = False
    looks: int = 0
    probe: Tensor | None = None  # the same, on a device that must not be waited for yet

    def leaf(self) -> Tensor | None:
        return self.index.get(self.number)

    def describe(self, leaf: Tensor) -> None:
        self.requires_grad = leaf.requires_grad
        if not (self.size or nn.parameter.is_lazy(leaf) or leaf.is_nested):
            self.size = int(leaf.numel())

    def has_changed(self, leaf: Tensor) -> bool:
        """Whether its `.grad` has been set or written to since the last look."""
        before, self.stamp = self.stamp, stamp_of(leaf)
        was_assigned, self.is_assigned = self.is_assigned, False
        return self.stamp is not None and (self.stamp != before or was_assigned)

    def feed(self, backward: Call) -> None:
        self.fed, self.met_at = backward, backward.time
        self.first_fed = self.first_fed or backward.time

    def clear(self, call: Call | None) -> None:
        if self.is_pending and self.fed:
            self.wipe = Wipe(self.fed, call)
        self.is_tended |= bool(self.arrived)
        self.arrived, self.is_pending, self.spent = 0, False, None
        self.sites.clear()

    def weigh(self, gradient: Tensor, *, may_wait: bool) -> None:
        """Look for a value that is not zero, in a gradient that a step has used."""
        self.looks += 1
        stride = (1 << self.looks.bit_length() - 1) // LOOKS_PER_DOUBLING
        if self.is_nonzero or (stride and self.looks % stride):
            return
        if may_wait or values.is_free_to_read(gradient) or not values.is_readable(gradient):
            self.is_nonzero = not values.is_all_zero(gradient)
        else:
            self.probe = values.any_of(gradient, self.probe)

    def settle(self) -> None:
        """At the end of a check, where the device can be waited for."""
        if self.probe is not None:
            self.is_nonzero |= not values.is_all_zero(self.probe)
            self.probe = None


def gradient_of(leaf: Tensor) -> Tensor | None:
    """PyTorch would warn of a tensor that a write has given a history."""
    return leaf.grad if leaf.is_leaf else None


def stamp_of(leaf: Tensor) -> Stamp:
    gradient = gradient_of(leaf)
    return None if gradient is None else (id(gradient), version_or_none(gradient))


@dataclass(eq=False)
class Stepper:
    """One optimizer."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    first: Call
    latest_time: int = 0  # of its latest step
    steps: int = 0
    backwards: int = 0  # how many had run by then
    held: list[Account] = field(default_factory=list)
    waiting: set[Account] = field(default_factory=set)  # for a gradient that is not all zero
    fed: set[Account] = field(default_factory=set)  # one of its steps has had a new gradient
    doubtful: dict[Account, Call] = field(default_factory=dict)  # unless it was only zeroed again
    paused: set[int] = field(default_factory=set)  # the ids of leaves whose learning rate is 0
    replacements: int = 0  # how many there had been, when its parameters were last looked up

    # What has been seen around its first steps.
    previous_time: int = 0  # of the step before the latest
    losses: list[Loss] = field(default_factory=list)  # those of its second and its third step
    cuts: list[Explanation] = field(default_factory=list)  # which nobody makes on purpose
    any_cut: Explanation | None = None  # if it has had no gradient at all
    wipe: Wipe | None = None  # of a gradient that one of those losses gave

    @property
    def leaves(self) -> list[Tensor]:
        optimizer = self.optimizer()
        return [] if optimizer is None else parameters_of(optimizer)

    @property
    def unfed(self) -> list[Account]:
        """Those that require grad, and for which no step has had a new gradient."""
        return [x for x in self.held if x.requires_grad and x not in self.fed]

    def count(self, call: Call, backwards: int) -> bool:
        """False for a step around the one just counted, as of a subclass that calls its base's."""
        is_another = backwards > self.backwards or call.site is self.first.site
        self.steps += is_another
        self.previous_time = self.latest_time
        self.backwards, self.latest_time = backwards, call.time
        return is_another
