"""What an optimizer's steps leave out: all gradients, a parameter that is cut, or a new one."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.outline import bits_of, held_by_any, registered_by_any
from inplace_magic.capture.learning.accounts import Account, Stepper, gradient_of
from inplace_magic.capture.learning.blame import Blame
from inplace_magic.capture.learning.culprits import Culprit, Explanation
from inplace_magic.capture.learning.shortfall import Shortfall
from inplace_magic.capture.learning.table import Table
from inplace_magic.capture.torch_api.nodes import CASTS
from inplace_magic.trace import IdleOptimizer

STEPS = 3  # without a gradient, before anything is said. All but the first are followed


class Steps:
    """Follows two steps after one that left a parameter out. The ledger tells how that ends."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._follower = table.follower
        self._ledger = table.follower.ledger
        # For each old parameter its optimizer, the assignment, and those that are in its place,
        # each with whether it had a gradient at the next step.
        self._replaced: dict[Account, tuple[Stepper, Call, dict[Account, bool]]] = {}
        self._orphans: list[Account] | None = None
        self._latest_step = (0, 0)  # of any optimizer: the backwards before it, and its time

    def after_step(self, call: Call, stepper: Stepper) -> None:
        follower = self._follower
        if stepper.replacements != follower.replacements.count:
            self._look_for_replaced(stepper)
        if follower.window.is_open and follower.marks:
            follower.marks.forget(*stepper.leaves)  # where their first values came from is moot
        if stepper.steps <= STEPS:
            self._after_early_step(stepper)
        self._latest_step = stepper.backwards, call.time

    def shortfalls(self) -> Iterator[Shortfall]:
        """Once the ledger is settled."""
        yield from self._replacements()
        for stepper in self._ledger.steppers:
            if stepper.steps < STEPS:
                continue
            if not stepper.fed:
                yield from self._idle(stepper)
                continue
            # An average of other weights is meant to have no gradient.
            unfed = [x for x in stepper.unfed if not (x.is_written or x.stepped)]
            for verdict in stepper.cuts:
                verdict.parameters &= _bits(unfed)
                if verdict.parameters and verdict.loss:
                    yield Shortfall("starved", verdict, verdict.loss.call, stepper)
        yield from self._without_a_module()

    def _after_early_step(self, stepper: Stepper) -> None:
        # Its own backwards are those since another optimizer's step, if there are any.
        since = stepper.previous_time
        if stepper.backwards > self._latest_step[0]:
            since = self._latest_step[1]
        follower, unfed = self._follower, stepper.unfed
        if stepper in follower.window.holders:
            stepper.losses += (loss for loss in follower.losses if loss.call.time > since)
        if stepper.steps > 1:
            wipes = (x.wipe for x in unfed if x.wipe and x.wipe.backward.time > since)
            stepper.wipe = next(wipes, stepper.wipe)
        if stepper.steps == 1 and unfed and stepper.backwards:
            follower.window.hold(stepper, functools.partial(self._judge, stepper))
        elif stepper.steps == STEPS or not unfed:
            follower.window.release(stepper)
        if stepper.steps == STEPS and not stepper.fed:
            follower.parameters.name_all()
        if stepper.steps == STEPS and self._orphans is None:
            self._orphans = self._find_orphans()

    def _judge(self, stepper: Stepper) -> None:
        follower = self._follower
        losses, stepper.losses = stepper.losses, []
        if stepper.steps == 1 and len(self._ledger.steppers) == 1:
            losses = follower.losses  # the window ends before its second step
        blame = Blame(follower, [loss for loss in losses if loss.accumulates])
        unfed = _bits(stepper.unfed)
        for verdict in blame.of_parameters(unfed, certain=True):
            self._allow_for_other_losses(verdict)
            self._table.note_starved(verdict)
            if stepper.any_cut is None and (verdict.culprits or verdict.suspects):
                stepper.any_cut = verdict
        stepper.cuts = [x for x in blame.of_parameters(unfed, certain=False) if x.culprits]
        for verdict in stepper.cuts:
            self._allow_for_other_losses(verdict)
        if stepper.cuts:
            follower.parameters.name_all()

    def _allow_for_other_losses(self, verdict: Explanation) -> None:
        """A cut is right on the way to another optimizer's loss, and whose is which is unknown."""
        sites = {culprit.loss.call.site for culprit in verdict.culprits if culprit.loss}
        if len(sites) > 1 and len(self._ledger.steppers) > 1:
            verdict.culprits, verdict.suspects = [], verdict.culprits + verdict.suspects

    def _idle(self, stepper: Stepper) -> Iterator[Shortfall]:
        ledger = self._ledger
        # It needs no gradients, or clears them itself. Or the steps only drive a scheduler.
        if any(
            account.is_written and (account.stepped or not ledger.backwards)
            for account in stepper.held
        ):
            return
        if not ledger.backwards and self._table.forwards.uses.keys().isdisjoint(stepper.held):
            return
        verdict = stepper.any_cut or Explanation(0)
        backward = verdict.loss.call if verdict.loss else None
        if stepper.wipe:
            backward, clearing = stepper.wipe
            verdict = Explanation(0, [Culprit("cleared", clearing)] if clearing else [])
        verdict.parameters = _bits(stepper.held)
        unstepped = [
            x for x in self._table.accounts(since=0) if x.fed and not (x.stepped or x.is_held)
        ]
        idle = IdleOptimizer(
            had_backward=bool(ledger.backwards),
            was_cleared=stepper.wipe is not None,
            is_frozen=not any(account.requires_grad for account in stepper.held),
            holds_parameters=any(account.is_parameter for account in stepper.held),
            unstepped=frozenset(account.number for account in unstepped),
        )
        yield Shortfall("idle", verdict, backward, stepper, idle=idle)

    def _look_for_replaced(self, stepper: Stepper) -> None:
        follower, ledger = self._follower, self._ledger
        stepper.replacements = follower.replacements.count
        for leaf in stepper.leaves:
            replacement, old = follower.replacements.of.get(leaf), ledger.account_of(leaf)
            if replacement is None or not leaf.requires_grad or old in self._replaced:
                continue
            occupants = replacement.occupants()
            newcomers = {ledger.account_of(new): gradient_of(new) is not None for new in occupants}
            old.has_changed(leaf)  # a `.grad` that is left over from before is no new one
            self._replaced[old] = stepper, replacement.call, newcomers
            follower.parameters.name_all()
            if stepper.steps > 1:
                ledger.renew()  # familiar lines are about to send their gradients elsewhere

    def _replacements(self) -> Iterator[Shortfall]:
        found: dict[Call, Shortfall] = {}
        for old, (stepper, call, newcomers) in self._replaced.items():
            if old.stepped and old.stepped.time > call.time:
                continue
            # A target network that is renewed gets no gradients.
            fed = [x for x in newcomers if newcomers[x] or 0 < x.first_fed < stepper.latest_time]
            if all(new.is_held or new.stepped for new in fed):
                continue
            verdict = Explanation(0, [Culprit("replaced", call)])
            shortfall = Shortfall("replaced", verdict, None, stepper)
            found.setdefault(call, shortfall).verdict.parameters |= 1 << old.number
        yield from found.values()

    def _find_orphans(self) -> list[Account]:
        """While they are alive. To search the heap is dear, so that comes last."""
        members = self._table.forwards.members
        found = [x for x in self._ledger.accounts.values() if _is_forgotten(x) and x not in members]
        leaves = {account: leaf for account in found if (leaf := account.leaf()) is not None}
        if not leaves:
            return []
        owned = held_by_any() | registered_by_any()
        return [account for account, leaf in leaves.items() if id(leaf) not in owned]

    def _without_a_module(self) -> Iterator[Shortfall]:
        found: dict[object, Shortfall] = {}
        for account in filter(_is_forgotten, self._orphans or ()):
            uses = self._table.forwards.uses.get(account)
            call = uses and uses.recorded
            culprits = [Culprit("converted", call)] if call and call.site.op in CASTS else []
            verdict = Explanation(0, culprits)
            shortfall = Shortfall("orphan", verdict, account.fed, self._ledger.steppers[0])
            line = culprits[0].line if culprits else None
            found.setdefault(line, shortfall).verdict.parameters |= 1 << account.number
        yield from found.values()


def _is_forgotten(account: Account) -> bool:
    """It gets gradients, which nobody uses, looks at or clears."""
    is_used = account.is_held or account.stepped or account.is_tended or account.is_written
    lasts = account.fed is not None and account.fed.time > account.first_fed
    return account.is_parameter and lasts and not is_used


def _bits(accounts: list[Account]) -> int:
    return bits_of(account.number for account in accounts)
