"""The parameters that have had no gradient so far, and the optimizers that step them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.torch_api.modes import unobserved
from inplace_magic.capture.torch_api.tensors import is_dense, version_or_none
from inplace_magic.capture.training.cuts.origins import bits_of
from inplace_magic.capture.training.parameters import ParameterIndex, parameters_of

MAX_OPTIMIZERS = 64

_Stamp = tuple[int, int | None] | None  # the id and the version of a `.grad`


@dataclass(eq=False)
class Stepper:
    """One optimizer, and those of its parameters that had no gradient at its first step."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    first: Call
    latest: Call
    parameters: int
    had_gradient: bool  # some parameter of it, at some step
    steps: int = 0  # those that came after a backward
    backwards: int = 0  # how many had run at its latest step
    replacements: int = 0  # how many there had been, when its parameters were last looked up
    # For its first steps, the times between which their own backwards ran.
    stretches: list[tuple[int, int]] = field(default_factory=list)


class Unfed:
    """Watches some parameters until each gets a gradient. In most runs there are none."""

    def __init__(self, parameters: ParameterIndex) -> None:
        self.steppers: list[Stepper] = []
        self._parameters = parameters
        self._stamps: dict[int, _Stamp] = {}
        self._sums: dict[int, object] = {}

    @property
    def bits(self) -> int:
        return bits_of(self._stamps)

    def watch(self, leaves: Iterable[Tensor]) -> int:
        numbers = []
        for leaf in leaves:
            numbers.append(self._parameters.number(leaf))
            self._stamps.setdefault(numbers[-1], _stamp(leaf))
        return bits_of(numbers)

    def feed(self, parameters: int) -> None:
        for number in list(self._stamps):
            if parameters >> number & 1:
                del self._stamps[number]

    def look(self) -> None:
        """Let go of those whose `.grad` has been set or added to."""
        for number, before in list(self._stamps.items()):
            leaf = self._parameters.get(number)
            if leaf is None:
                continue
            self._stamps[number] = stamp = _stamp(leaf)
            if stamp is not None and stamp != before:
                del self._stamps[number]

    def stepper_of(self, optimizer: torch.optim.Optimizer, call: Call) -> Stepper | None:
        for stepper in self.steppers:
            if stepper.optimizer() is optimizer:
                return stepper
        if len(self.steppers) >= MAX_OPTIMIZERS:
            return None
        held = parameters_of(optimizer)
        bare = [each for each in held if each.is_leaf and each.grad is None]
        unfed = self.watch(each for each in bare if each.requires_grad)
        self.steppers.append(
            Stepper(weakref.ref(optimizer), call, call, unfed, len(bare) < len(held))
        )
        return self.steppers[-1]

    def drop_those_that_change(self, stepper: Stepper) -> None:
        """An average of other weights is meant to have no gradient, as is a frozen parameter."""
        for number in self._stamps:
            leaf = self._parameters.get(number)
            if leaf is None or not stepper.parameters >> number & 1:
                continue
            now = _sum(leaf)
            if not leaf.requires_grad or self._sums.setdefault(number, now) != now:
                stepper.parameters &= ~(1 << number)


def _stamp(leaf: Tensor) -> _Stamp:
    gradient = leaf.grad if leaf.is_leaf else None
    return None if gradient is None else (id(gradient), version_or_none(gradient))


@unobserved
def _sum(leaf: Tensor) -> object:
    """Stands for its values. A write through `.data` moves no version counter."""
    # FSDP frees the storage of a parameter between its uses.
    if not is_dense(leaf) or not leaf.untyped_storage().nbytes() or leaf.element_size() < 2:
        return version_or_none(leaf)
    return leaf.sum().item()
