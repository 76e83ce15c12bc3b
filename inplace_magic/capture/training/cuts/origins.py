"""The calls that cut, and the marks by which their values are known."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence.outline import UNMARKED, Mark, Strand
from inplace_magic.capture.evidence.parameters import numbers_in
from inplace_magic.capture.torch_api.modes import has_override
from inplace_magic.capture.torch_api.tensors import base_of
from inplace_magic.capture.training.cuts.grad_mode import Switch
from inplace_magic.report import TensorInfo
from inplace_magic.trace import Items, Way

MAX_ORIGINS = 4000
MAX_STRANDS = 8  # that are kept for one origin, to draw what lies behind it


@dataclass(eq=False)
class Origin:
    """The runs of one site between two backwards, at which values left the graph.

    One with no `way` is an entry: an op that took a number or an array, which an earlier cut may
    have given out.
    """

    bit: int
    call: Call
    way: Way | None
    parameters: int = 0  # behind the inputs that had a graph. None for a value that was cut already
    before: Mark = UNMARKED  # of its inputs
    strands: list[Strand] = field(default_factory=list)
    given: TensorInfo | None = None
    items: Items = ""
    switch: Switch | None = None
    runs: int = 0
    took_array: bool = False  # for an entry

    @property
    def leaves_torch(self) -> bool:
        return self.way in ("number", "numpy")


class Origins:
    """Those of one window, each with its bit."""

    def __init__(self) -> None:
        self.every: list[Origin] = []
        self.as_target = 0  # their values were given to a loss function as its target
        self.as_input = 0
        self.subtracted = 0  # their values met a tensor with a graph, in a difference
        self.multiplied = 0  # or in a product
        self.written = 0  # their values were written to in place
        self._current: dict[tuple[Site, Way | None], Origin] = {}

    def at(self, call: Call, way: Way | None) -> Origin:
        key = call.site, way
        if key not in self._current:
            self._current[key] = Origin(1 << len(self.every), call, way)
            self.every.append(self._current[key])
        return self._current[key]

    @property
    def is_full(self) -> bool:
        return len(self.every) >= MAX_ORIGINS

    def among(self, bits: int) -> list[Origin]:
        """Oldest first."""
        return [self.every[number] for number in numbers_in(bits)]

    def after_backward(self) -> None:
        self._current.clear()


class Marks:
    """The marks of the tensors that have no node. It holds them weakly."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Tensor], Mark]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def of(self, tensors: Iterable[Tensor | None]) -> Mark:
        mark = UNMARKED
        for tensor in tensors:
            entry = self._by_id.get(id(tensor))
            if entry is not None:
                mark = mark.joined(entry[1])
        return mark

    def may_be_on(self, argument: object) -> bool:
        """A quick look, which says yes for any list."""
        if id(argument) in self._by_id or isinstance(argument, list | tuple):
            return True
        if type(argument) is not Tensor or has_override(argument):
            return False
        return id(base_of(argument)) in self._by_id

    def add(self, tensor: Tensor, mark: Mark) -> None:
        key, by_id = id(tensor), self._by_id
        reference = weakref.ref(tensor, lambda _: by_id.pop(key, None))
        by_id[key] = reference, self.of([tensor]).joined(mark)

    def forget(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._by_id.pop(id(tensor), None)

    def clear(self) -> None:
        self._by_id.clear()
