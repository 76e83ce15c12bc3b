"""Records which parameters each backward reaches, and which backwards feed each step.

A loop repeats itself, so this looks only while some line is in its first runs. It walks a
backward's graph once. After that, a parameter was reached if its `.grad` has changed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.variables import Namespace
from inplace_magic.capture.saved import values
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.tensors import storage_of, version_or_none
from inplace_magic.capture.training.parameters import ParameterIndex, parameters_of
from inplace_magic.trace import BackwardFlow, Flows, StepFlow

FIRST_RUNS = 3
MAX_WAIT = 256  # backwards and steps after the newest line, for one that runs seldom or only once
MAX_SITES = 200
RECENT = 12

_Stamp = tuple[int, int | None] | None  # the id and the version of a `.grad`


@dataclass
class _Line:
    """One backward or step, under one call stack."""

    latest: Call
    runs: int = 0
    parameters: set[int] = field(default_factory=set)  # reached, or updated
    uses: dict[Site, None] = field(default_factory=dict)  # a step's backwards, in order
    used: set[int] = field(default_factory=set)  # the gradients of a backward that a step took
    cleared: set[int] = field(default_factory=set)  # and those that were cleared


@dataclass
class _Gradient:
    """A `.grad` that has not been cleared, and the backwards that have added to it."""

    stamp: _Stamp
    weight_version: int | None
    sites: dict[Site, None] = field(default_factory=dict)


class FlowLog:
    """The flows of the checks on one thread."""

    def __init__(self, namespaces: Callable[[], Sequence[Namespace]]) -> None:
        self.parameters = ParameterIndex()
        self.recent: deque[Call] = deque(maxlen=RECENT)  # the latest backwards and steps
        self._namespaces = namespaces
        self._backwards: dict[Site, _Line] = {}
        self._steps: dict[Site, _Line] = {}
        self._gradients: dict[int, _Gradient] = {}
        self._zeroed: set[int] = set()  # the ids of storages, since the latest backward
        self._unfamiliar = 0  # lines that are in their first runs
        self._waited = 0
        self._running: _Line | None = None
        self._before: dict[int, _Stamp] = {}

    def begin_backward(self, call: Call, roots: list[Node], *, to_every_leaf: bool) -> None:
        """An outermost backward is about to add to `.grad`s."""
        self._running = self._count_run(self._backwards, call)
        if self._running is None:
            return
        self._forget_cleared()
        self._before = {number: _stamp(leaf) for number, leaf in self.parameters.alive()}
        self.add_graph(roots, to_every_leaf=to_every_leaf)

    def add_graph(self, roots: list[Node], *, to_every_leaf: bool) -> None:
        """The running backward's own graph, or one inside it, as of a reentrant checkpoint."""
        line = self._running
        if line is None or line.runs > 1:
            return
        for leaf in reversed(graph.leaves_behind(roots)):
            number = self.parameters.number(leaf)
            self._before.setdefault(number, _stamp(leaf))
            if to_every_leaf:
                line.parameters.add(number)

    def end_backward(self, call: Call) -> None:
        self.recent.append(call)
        self._zeroed.clear()
        line, self._running = self._running, None
        if line is None:
            return
        for number, leaf in self.parameters.alive():
            stamp = _stamp(leaf)
            if stamp is not None and stamp != self._before.get(number, stamp):
                line.parameters.add(number)
                gradient = self._gradients.setdefault(number, _Gradient(None, None))
                gradient.stamp = stamp
                gradient.weight_version = version_or_none(leaf)
                gradient.sites[call.site] = None
        if line.runs == 1:  # a reentrant checkpoint makes leaves of its inputs, which are gone now
            line.parameters &= {number for number, _ in self.parameters.alive()}
        self.name_new()

    def after_step(self, call: Call, optimizer: torch.optim.Optimizer) -> None:
        if not self.recent or self.recent[-1].site is not call.site:
            self.recent.append(call)
        line = self._count_run(self._steps, call)
        if line is None:
            return
        for leaf in parameters_of(optimizer):
            if not leaf.requires_grad:
                continue
            number = self.parameters.number(leaf)
            if leaf.grad is None:
                continue
            line.parameters.add(number)
            gradient = self._gradients.get(number)
            if gradient and self._is_cleared(leaf, gradient.stamp):
                self._forget(number)
            elif gradient:
                line.uses.update(gradient.sites)
                self._mark_used(number)
        self.name_new()

    def note_zeroed(self, targets: Sequence[Tensor]) -> None:
        """Where values cannot be read for free, this is how a `.grad` is seen to be cleared."""
        if self._gradients:
            self._zeroed.update(id(storage_of(each)) for each in targets)

    def flows(self, since: int) -> Flows:
        """Of the lines that have run after this time."""
        backwards = []
        for site, line in self._backwards.items():
            if line.latest.time > since:
                reaches = frozenset(line.parameters)
                discarded = frozenset(line.cleared - line.used)
                backwards.append(BackwardFlow(id(site), lines.own_place(site), reaches, discarded))
        steps = []
        for site, line in self._steps.items():
            if line.latest.time > since:
                updates = frozenset(line.parameters)
                uses = tuple(map(id, line.uses))
                steps.append(StepFlow(id(site), lines.own_place(site), updates, uses))
        return Flows(tuple(backwards), tuple(steps), dict(self.parameters.names))

    def _count_run(self, known: dict[Site, _Line], call: Call) -> _Line | None:
        """The call's line, if this run of it is to be looked at."""
        line = known.get(call.site)
        if line is None:
            if len(known) >= MAX_SITES:
                return None
            line = known[call.site] = _Line(call)
            self._unfamiliar += 1
            self._waited = 0
        line.latest = call
        line.runs += 1
        self._waited += 1
        # Gradients may be accumulated over many backwards before the first step.
        is_looked_at = (self._unfamiliar or not self._steps) and self._waited <= MAX_WAIT
        if line.runs == FIRST_RUNS:
            self._unfamiliar -= 1
        if not is_looked_at:
            self._gradients.clear()
            return None
        return line

    def _forget_cleared(self) -> None:
        for number, gradient in list(self._gradients.items()):
            leaf = self.parameters.get(number)
            if leaf is not None and version_or_none(leaf) != gradient.weight_version:
                self._mark_used(number)  # by an update that is no optimizer's
            if leaf is None or self._is_cleared(leaf, gradient.stamp):
                self._forget(number)

    def _is_cleared(self, leaf: Tensor, stamp: _Stamp) -> bool:
        now = _stamp(leaf)
        if now is None or leaf.grad is None:
            return True
        if now != stamp and values.is_free_to_read(leaf.grad):
            return values.is_all_zero(leaf.grad)
        storage = storage_of(leaf.grad)
        return storage is not None and id(storage) in self._zeroed

    def _forget(self, number: int) -> None:
        for site in self._gradients.pop(number).sites:
            self._backwards[site].cleared.add(number)

    def _mark_used(self, number: int) -> None:
        for site in self._gradients[number].sites:
            self._backwards[site].used.add(number)

    def name_new(self) -> None:
        """Now, since the function that has the model may have returned by the end."""
        if self.parameters.has_new:
            self.parameters.name_new(self._namespaces())


def _stamp(leaf: Tensor) -> _Stamp:
    gradient = leaf.grad if leaf.is_leaf else None
    return None if gradient is None else (id(gradient), version_or_none(gradient))
