"""The ledger of parameters: which backwards give each a gradient, and which steps use that.

A loop repeats itself, so all accounts are kept only while some line is in its first runs. A
backward's graph is walked once. After that, a parameter was reached if its `.grad` has changed.
Later on, only the parameters that somebody waits for are looked at.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.names import Namespace
from inplace_magic.capture.evidence.outline import ParameterIndex, numbers_in, parameters_of
from inplace_magic.capture.saved import values
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.tensors import storage_of, version_or_none
from inplace_magic.trace import BackwardFlow, Flows, StepFlow

FIRST_RUNS = 3
MAX_WAIT = 256  # backwards and steps after the newest line, for one that runs seldom or only once
MAX_SITES = 200  # of backwards, and of steps. Later ones are missing from the flows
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
class _Account:
    """One parameter's `.grad`, as it was when it was last looked at."""

    stamp: _Stamp
    weight_version: int | None = None  # when a backward last added to the gradient
    sites: dict[Site, None] = field(default_factory=dict)  # those backwards, until it is cleared


@dataclass(eq=False)
class Wait:
    """Some parameters that should get a gradient. The ledger strikes each off as it gets one."""

    parameters: int = 0


class Ledger:
    """That of the checks on one thread."""

    def __init__(self, namespaces: Callable[[], Sequence[Namespace]]) -> None:
        self.parameters = ParameterIndex()
        self.namespaces = namespaces
        self.recent: deque[Call] = deque(maxlen=RECENT)  # the latest backwards and steps
        self.waits: set[Wait] = set()
        self._backwards: dict[Site, _Line] = {}
        self._steps: dict[Site, _Line] = {}
        self._accounts: dict[int, _Account] = {}
        self._zeroed: set[int] = set()  # the ids of storages, since the latest backward
        self._unfamiliar = 0  # lines that are in their first runs
        self._waited = 0
        self._is_keeping_all = False
        self._running: _Line | None = None

    def wait_for(self, leaves: Iterable[Tensor], wait: Wait) -> None:
        for leaf in leaves:
            number = self.parameters.number(leaf)
            self._look(number, leaf)
            wait.parameters |= 1 << number
        if wait.parameters:
            self.waits.add(wait)

    def look_at_awaited(self) -> None:
        for wait in list(self.waits):
            for number in numbers_in(wait.parameters):
                if (leaf := self.parameters.get(number)) is not None:
                    self._look(number, leaf)
            if not wait.parameters:
                self.waits.discard(wait)

    def begin_backward(self, call: Call, roots: list[Node], *, to_every_leaf: bool) -> None:
        """An outermost backward is about to add to `.grad`s."""
        self._running = self._count_run(self._backwards, call)
        if self._running is None:
            return
        for number, leaf in self._alive().items():
            account = self._accounts[number]
            if account.sites and version_or_none(leaf) != account.weight_version:
                self._mark_used(number)  # by an update that is no optimizer's
            self._look(number, leaf)
        self.add_graph(roots, to_every_leaf=to_every_leaf)

    def add_graph(self, roots: list[Node], *, to_every_leaf: bool) -> None:
        """The running backward's own graph, or one inside it, as of a reentrant checkpoint."""
        line = self._running
        if line is None or line.runs > 1:
            return
        for leaf in reversed(graph.leaves_behind(roots)):
            number = self.parameters.number(leaf)
            if number not in self._accounts:
                self._look(number, leaf)
            if to_every_leaf:
                line.parameters.add(number)

    def end_backward(self, call: Call) -> None:
        self.recent.append(call)
        self._zeroed.clear()
        line, self._running = self._running, None
        if line is None:
            self.look_at_awaited()
            return
        alive = self._alive()
        for number, leaf in alive.items():
            if self._has_new_gradient(number, leaf):
                line.parameters.add(number)
                self._accounts[number].weight_version = version_or_none(leaf)
                self._accounts[number].sites[call.site] = None
        if line.runs == 1:  # a reentrant checkpoint makes leaves of its inputs, which are gone now
            line.parameters &= alive.keys()
        self.name_new()

    def after_step(self, call: Call, optimizer: torch.optim.Optimizer) -> None:
        if not self.recent or self.recent[-1].site is not call.site:
            self.recent.append(call)
        self.look_at_awaited()
        line = self._count_run(self._steps, call)
        if line is None:
            return
        for leaf in parameters_of(optimizer):
            if not leaf.requires_grad:
                continue
            number = self.parameters.number(leaf)
            self._look(number, leaf)
            if leaf.grad is not None:
                line.parameters.add(number)
                line.uses.update(self._accounts[number].sites)
                self._mark_used(number)
        self.name_new()

    def note_zeroed(self, targets: Sequence[Tensor]) -> None:
        """Where values cannot be read for free, this is how a `.grad` is seen to be cleared."""
        if self._is_keeping_all:
            self._zeroed.update(id(storage_of(target)) for target in targets)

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
        if self._is_keeping_all and not is_looked_at:
            for account in self._accounts.values():
                account.sites.clear()
        self._is_keeping_all = bool(is_looked_at)
        return line if is_looked_at else None

    def _alive(self) -> dict[int, Tensor]:
        """The leaves that have an account. Those of the dead are closed."""
        alive = {number: x for number, x in self.parameters.alive() if number in self._accounts}
        self._accounts = {number: self._accounts[number] for number in alive}
        return alive

    def _has_new_gradient(self, number: int, leaf: Tensor) -> bool:
        """Whether its `.grad` has been set or written to since the last look."""
        stamp = _stamp(leaf)
        account = self._accounts.setdefault(number, _Account(stamp))
        before, account.stamp = account.stamp, stamp
        if stamp is None or stamp == before:
            return False
        for wait in self.waits:
            wait.parameters &= ~(1 << number)
        return True

    def _look(self, number: int, leaf: Tensor) -> None:
        """Between backwards, where a change to a `.grad` can be its clearing."""
        has_changed = self._has_new_gradient(number, leaf)
        sites = self._accounts[number].sites
        if sites and self._is_cleared(leaf, has_changed):
            for site in sites:
                self._backwards[site].cleared.add(number)
            sites.clear()

    def _is_cleared(self, leaf: Tensor, has_changed: bool) -> bool:
        if not leaf.is_leaf or leaf.grad is None:
            return True
        if has_changed and values.is_free_to_read(leaf.grad):
            return values.is_all_zero(leaf.grad)
        storage = storage_of(leaf.grad)
        return storage is not None and id(storage) in self._zeroed

    def _mark_used(self, number: int) -> None:
        for site in self._accounts[number].sites:
            self._backwards[site].used.add(number)

    def name_new(self) -> None:
        """Now, since the function that has the model may have returned by the end."""
        if self.parameters.has_new:
            self.parameters.name_new(self.namespaces())


def _stamp(leaf: Tensor) -> _Stamp:
    gradient = leaf.grad if leaf.is_leaf else None
    return None if gradient is None else (id(gradient), version_or_none(gradient))
