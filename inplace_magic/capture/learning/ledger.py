"""The ledger of parameters: which backwards give each a gradient, and which steps use that.

A loop repeats itself, so all accounts are kept only while some line is in its first runs. A
backward's graph is walked once. After that, a parameter was reached if its `.grad` has changed.
Later on, a step looks only at those of its parameters that have yet to learn.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.calls.sites import Call, Instruction, Site, tick
from inplace_magic.capture.evidence import lines, outline
from inplace_magic.capture.evidence.names import Namespace, is_tensor, variable_for
from inplace_magic.capture.evidence.outline import ParameterIndex
from inplace_magic.capture.learning.accounts import Account, Stepper, Update, gradient_of, stamp_of
from inplace_magic.capture.saved import values
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.tensors import storage_of, version_or_none
from inplace_magic.trace import BackwardFlow, Flows, StepFlow

FIRST_RUNS = 3
MAX_WAIT = 256  # backwards and steps after the newest line, for one that runs seldom or only once
MAX_SITES = 200  # of backwards, and of steps. Later ones are missing from the flows
MAX_OPTIMIZERS = 64  # that have died. A program that makes one for each task would never get cheap
SYNCED_STEPS = 8  # in which a step may wait for its device
RECENT = 12


@dataclass
class _Line:
    """One backward or step, under one call stack."""

    latest: Call
    runs: int = 0  # since the latest check began
    parameters: set[int] = field(default_factory=set)  # reached, or updated
    uses: dict[Site, None] = field(default_factory=dict)  # a step's backwards, in order
    used: set[int] = field(default_factory=set)  # the gradients of a backward that a step took
    cleared: set[int] = field(default_factory=set)  # and those that were cleared


class Reuse(NamedTuple):
    """An update whose gradients still held what an earlier update had used."""

    update: Update
    backward: Call | None  # has added to them in between
    accounts: set[Account]


class Ledger:
    """That of the checks on one thread."""

    def __init__(self, calls: CallRecorder, namespaces: Callable[[], Sequence[Namespace]]) -> None:
        self.parameters = ParameterIndex(namespaces)
        self.recent: deque[Call] = deque(maxlen=RECENT)  # the latest backwards and steps
        self.accounts: dict[int, Account] = {}  # by number
        self.steppers: list[Stepper] = []
        self.reuses: dict[Instruction, Reuse] = {}
        self.backwards = 0  # that have added to `.grad`s
        self.steps = 0
        self.is_listening = True  # for who reads and who sets a `.grad`
        self.gave_up_at: int | None = None  # the time of the first optimizer that was one too many
        self._calls = calls
        self._backwards: dict[Site, _Line] = {}
        self._steps: dict[Site, _Line] = {}
        self._steppers: dict[int, Stepper] = {}  # by the optimizer's id
        self._closed: dict[str, Account] = {}  # the latest of each name whose parameter has died
        # By the ids of storages.
        self._weights: dict[int, set[Account]] = {}
        self._written: dict[int, Call | None] = {}  # since the latest look, with a call that zeroed
        self._unfamiliar = 0  # lines that are in their first runs
        self._waited = 0
        self._is_keeping_all = False
        self._running: _Line | None = None

    def renew(self) -> None:
        """A check begins, perhaps inside another, and has to see for itself who learns."""
        for line in (*self._backwards.values(), *self._steps.values()):
            line.runs = 0
        self._unfamiliar, self.is_listening = 0, True

    def account_of(self, leaf: Tensor) -> Account:
        number = self.parameters.number(leaf)
        if number not in self.accounts:
            is_parameter = issubclass(type(leaf), torch.nn.Parameter)
            account = Account(number, self.parameters, is_parameter, stamp=stamp_of(leaf))
            account.describe(leaf)
            self.accounts[number] = account
        return self.accounts[number]

    def name_of(self, account: Account) -> str:
        return self.parameters.names.get(account.number, account.title)

    def begin_backward(self, call: Call, roots: list[Node], *, to_every_leaf: bool) -> None:
        """An outermost backward is about to add to `.grad`s."""
        self.backwards += 1
        self._running = self._count_run(self._backwards, call)
        if self._running is None:
            return
        for account, leaf in self._alive():
            self._look_for_update(account, leaf)
            self._look(account, leaf)
            account.is_read = False
        self.add_graph(roots, to_every_leaf=to_every_leaf)

    def add_graph(self, roots: list[Node], *, to_every_leaf: bool) -> None:
        """The running backward's own graph, or one inside it, as of a reentrant checkpoint."""
        line = self._running
        if line is None or line.runs > 1:
            return
        for leaf in reversed(graph.leaves_behind(roots)):
            account = self.account_of(leaf)
            account.met_at = line.latest.time
            if to_every_leaf:
                line.parameters.add(account.number)

    def end_backward(self, call: Call) -> None:
        self.recent.append(call)
        line, self._running = self._running, None
        if line is None:
            return
        self._written.clear()
        alive = self._alive()
        for account, leaf in alive:
            if account.has_changed(leaf):
                line.parameters.add(account.number)
                account.feed(call)
                account.arrived, account.is_pending = tick(), True
                account.weight_version = version_or_none(leaf)
                account.sites[call.site] = None
        if line.runs == 1:  # a reentrant checkpoint makes leaves of its inputs, which are gone now
            line.parameters &= {account.number for account, _ in alive}
        if self.is_listening:
            self._listen_for_updates(alive)
        self.parameters.name_new()

    def after_derivative(
        self, call: Call, inputs: Sequence[object], gradients: Iterable[object]
    ) -> None:
        """`autograd.grad` has handed these gradients to its caller."""
        if not (self.is_listening and self._count_derivative()):
            return
        given = []
        for leaf, gradient in zip(inputs, gradients, strict=False):
            if isinstance(leaf, Tensor) and leaf.is_leaf and is_tensor(gradient):
                account = self.account_of(leaf)
                account.feed(call)
                account.is_read = account.is_tended = True
                given.append((account, leaf))
        self._listen_for_updates(given)
        self.parameters.name_new()

    def after_step(self, call: Call, optimizer: torch.optim.Optimizer) -> Stepper | None:
        """Gives the optimizer's record, unless this step is a part of the one before."""
        if not self.recent or self.recent[-1].site is not call.site:
            self.recent.append(call)
        line = self._count_run(self._steps, call)
        stepper = self._stepper_of(optimizer, call)
        if stepper is None:
            return None
        if line is not None:
            self._take_all(stepper, line, call)
        elif stepper.waiting:
            self._take_awaited(stepper, call)
        self.steps += 1
        return stepper if stepper.count(call, self.backwards) else None

    def after_step_in_backward(self, call: Call, optimizer: torch.optim.Optimizer) -> None:
        """A hook has stepped, as it does to save the memory of the gradients."""
        if stepper := self._stepper_of(optimizer, call):
            self._take_awaited(stepper, call)
            self.steps += 1

    def note_write(self, op: str, targets: Sequence[Tensor]) -> None:
        """A write through `.data` moves no version, and a device's values are dear to read."""
        if not (self._is_keeping_all or self._weights):
            return
        zeroing = None
        if self._is_keeping_all and op in ("zero_", "_foreach_zero_"):
            zeroing = self._calls.glimpse(op)
        for storage in map(storage_of, targets):
            if storage is None:
                continue
            if self._is_keeping_all:
                self._written[id(storage)] = zeroing
            for account in self._weights.pop(id(storage), ()):
                leaf = account.leaf()
                if leaf is not None and storage_of(leaf) is storage:
                    self._after_weight_write(account, leaf, op)

    def note_read(self, leaf: Tensor) -> None:
        """Code outside torch has got its `.grad`."""
        account = self.account_of(leaf)
        account.is_read = account.is_tended = True

    def note_assignment(self, leaf: Tensor, gradient: object) -> None:
        """Its `.grad` has been set, outside any backward."""
        account = self.account_of(leaf)
        if gradient is None:
            self._look_for_update(account, leaf)
            self._clear(account, self._calls.glimpse("grad") if account.is_pending else None)
            account.stamp = None
        else:
            account.is_assigned = True

    def every_account(self) -> list[Account]:
        """Oldest first."""
        return sorted([*self._closed.values(), *self.accounts.values()], key=lambda x: x.number)

    def settle(self) -> None:
        """The last look of a check."""
        for account, leaf in self._alive():
            account.describe(leaf)
            # A branch can have reached it for the first time after the first runs.
            is_unseen = account.fed is None and not (account.is_held or self._is_keeping_all)
            if is_unseen and self._backwards and account.has_changed(leaf):
                account.feed(
                    max((x.latest for x in self._backwards.values()), key=lambda x: x.time)
                )
        for account in self.every_account():
            account.settle()
        for stepper in self.steppers:
            for account, call in stepper.doubtful.items():
                if account.is_nonzero:
                    stepper.fed.add(account)
                    account.stepped = call
        self.parameters.name_new()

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
        if not line.runs:
            self._unfamiliar += 1
            self._waited = 0
        line.latest = call
        line.runs += 1
        self._waited += 1
        self.is_listening = bool(self._unfamiliar) and self._waited <= MAX_WAIT
        # Gradients may be accumulated over many backwards before the first step.
        is_looked_at = self.is_listening or (not self._steps and self._waited <= MAX_WAIT)
        if line.runs == FIRST_RUNS:
            self._unfamiliar -= 1
        if self._is_keeping_all and not is_looked_at:
            for account in self.accounts.values():
                account.sites.clear()
                account.spent, account.is_pending, account.is_read = None, False, False
        self._is_keeping_all = is_looked_at
        return line if is_looked_at else None

    def _count_derivative(self) -> bool:
        """A loop that calls only `autograd.grad` has no line whose runs would end the listening."""
        if not (self._backwards or self._steps):
            self._waited += 1
            self.is_listening = self._waited <= SYNCED_STEPS
        return self.is_listening

    def _alive(self) -> list[tuple[Account, Tensor]]:
        """The accounts of the dead are closed."""
        alive = []
        for account in list(self.accounts.values()):
            leaf = account.leaf()
            if leaf is not None:
                alive.append((account, leaf))
                continue
            del self.accounts[account.number]
            if name := self.name_of(account):
                self._closed[name] = account
        return alive

    def _look(self, account: Account, leaf: Tensor, *, at_step: bool = False) -> None:
        """Between backwards, where a `.grad` can have been cleared, or set by hand."""
        is_replaced = account.is_assigned
        has_changed = account.has_changed(leaf)
        account.describe(leaf)
        gradient = gradient_of(leaf)
        if gradient is None:
            self._clear(account, None)
            return
        storage = id(storage_of(gradient)) if self._written else 0
        if not (has_changed or storage in self._written):
            return
        zeroing = self._written.get(storage)
        # At its step, zeros may be what the backward gave, and the change only their clipping.
        may_be_cleared = not (at_step and (account.is_pending or is_replaced))
        is_zero = (
            may_be_cleared and values.is_free_to_read(gradient) and values.is_all_zero(gradient)
        )
        if zeroing or is_zero:
            self._clear(account, zeroing)
            return
        account.arrived = tick()
        if is_replaced or not account.is_pending:
            account.spent = None

    def _look_for_update(self, account: Account, leaf: Tensor) -> None:
        """One by hand, or in the middle of a step with a closure, has used the gradient too."""
        if account.sites and version_or_none(leaf) != account.weight_version:
            self._mark_used(account)

    def _clear(self, account: Account, call: Call | None) -> None:
        for site in account.sites:
            self._backwards[site].cleared.add(account.number)
        account.clear(call)

    def _mark_used(self, account: Account) -> None:
        for site in account.sites:
            self._backwards[site].used.add(account.number)

    def _stepper_of(self, optimizer: torch.optim.Optimizer, call: Call) -> Stepper | None:
        stepper = self._steppers.get(id(optimizer))
        if stepper is None or stepper.optimizer() is not optimizer:
            if (
                self.gave_up_at is None
                and sum(x.optimizer() is None for x in self.steppers) >= MAX_OPTIMIZERS
            ):
                self.gave_up_at = call.time
            if self.gave_up_at is not None:
                return None
            stepper = self._steppers[id(optimizer)] = Stepper(weakref.ref(optimizer), call)
            self.steppers.append(stepper)
        if self._is_keeping_all or len(stepper.held) != outline.count_held(optimizer):
            self._read_groups(stepper, optimizer)
        if self._is_keeping_all or stepper.waiting:
            stepper.paused = outline.held_at_rate_zero(optimizer)
        return stepper

    def _read_groups(self, stepper: Stepper, optimizer: torch.optim.Optimizer) -> None:
        known, unmet = set(stepper.held), self.parameters.count
        stepper.held = [self.account_of(leaf) for leaf in outline.parameters_of(optimizer)]
        self.parameters.name_new()
        owner = ""
        for position, account in enumerate(stepper.held):
            if account in known:
                continue
            account.is_held = True
            stepper.waiting.add(account)
            # Only at a check's first step can the gradient of a stranger be from an earlier run.
            if account.number >= unmet and (self.steps or not self.backwards):
                account.stamp = None
            if not self.name_of(account):
                owner = owner or variable_for(optimizer, self.parameters.namespaces())
                account.title = f"<held by {owner}>[{position}]"

    def _take_all(self, stepper: Stepper, line: _Line, call: Call) -> None:
        if self._written:
            for alive in self._alive():
                self._look(*alive, at_step=True)
            self._written.clear()
        for account in stepper.held:
            leaf = account.leaf()
            if leaf is None:
                continue
            self._look(account, leaf, at_step=True)
            account.met_at = call.time
            gradient = gradient_of(leaf)
            if gradient is None:
                continue
            if leaf.requires_grad:
                line.parameters.add(account.number)
                line.uses.update(account.sites)
                self._mark_used(account)
            # With no backward in the check, it is the gradient of an earlier cell's.
            if account.arrived > stepper.latest_time or not (self.backwards or stepper.steps):
                self._take(stepper, account, gradient, call)
            self._spend(account, Update(call, self.backwards))

    def _take_awaited(self, stepper: Stepper, call: Call) -> None:
        for account in list(stepper.waiting):
            leaf = account.leaf()
            gradient = None if leaf is None else gradient_of(leaf)
            if leaf is None or gradient is None:
                continue
            is_first = account.stamp is None
            if not account.has_changed(leaf):
                continue
            if not is_first and id(leaf) not in stepper.paused:
                stepper.doubtful[account] = call
                account.weigh(gradient, may_wait=False)
                if not account.is_nonzero:
                    continue
            self._take(stepper, account, gradient, call)

    def _take(self, stepper: Stepper, account: Account, gradient: Tensor, call: Call) -> None:
        """A step has had a new gradient for it."""
        account.met_at = call.time
        stepper.fed.add(account)
        if id(account.leaf()) in stepper.paused:
            account.paused = call
            return
        account.stepped = call
        stepper.doubtful.pop(account, None)
        account.weigh(gradient, may_wait=self.steps < SYNCED_STEPS)
        if account.is_nonzero:
            stepper.waiting.discard(account)

    def _spend(self, account: Account, update: Update) -> None:
        earlier = account.spent
        if not account.arrived:
            return
        # Code that perturbs a weight by its gradient, before the step, has not used that up.
        if earlier and earlier.by_hand == update.by_hand and earlier.backwards < update.backwards:
            backward = account.fed if account.is_pending else None
            line = update.call.site.instruction
            self.reuses.setdefault(line, Reuse(update, backward, set())).accounts.add(account)
        account.spent, account.is_pending = update, False

    def _listen_for_updates(self, alive: list[tuple[Account, Tensor]]) -> None:
        for account, leaf in alive:
            storage = storage_of(leaf) if account.size else None
            if storage is not None:
                self._weights.setdefault(id(storage), set()).add(account)

    def _after_weight_write(self, account: Account, leaf: Tensor, op: str) -> None:
        account.is_written = True
        if not account.is_read:
            return
        update = Update(self._calls.glimpse(op), self.backwards, by_hand=True)
        account.stepped, account.met_at = update.call, update.call.time
        gradient = gradient_of(leaf)
        if gradient is None:
            account.is_nonzero = True  # it came from `autograd.grad`, and is out of our sight
        else:
            account.weigh(gradient, may_wait=self.backwards < SYNCED_STEPS)
        if not self.steppers:
            self._spend(account, update)
