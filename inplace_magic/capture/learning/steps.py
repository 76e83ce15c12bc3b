"""What an optimizer's steps leave out: all gradients, a parameter that is cut, or a new one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.outline import bits_of, held_by_any, registered_among
from inplace_magic.capture.learning.accounts import Account, Stepper, gradient_of
from inplace_magic.capture.learning.blame import Blame, Culprit, Explanation
from inplace_magic.capture.learning.follower import Loss
from inplace_magic.capture.learning.shortfall import Shortfall
from inplace_magic.capture.learning.table import Table
from inplace_magic.capture.learning.window import Replacement
from inplace_magic.trace import IdleOptimizer

STEPS = 3  # without a gradient, before anything is said. All but the first are followed
_CONVERSIONS = {"to", "cuda", "cpu", "float", "double", "half", "bfloat16", "type", "type_as"}


@dataclass(eq=False)
class _Watch:
    """What has been seen around one optimizer's first steps."""

    stepper: Stepper
    latest: int  # the time of its latest step
    replacements: int = 0  # how many there had been, when its parameters were last looked up
    # The times between which the backwards of its second and its third step ran.
    stretches: list[tuple[int, int]] = field(default_factory=list)
    cuts: list[Explanation] = field(default_factory=list)  # which nobody makes on purpose
    any_cut: Explanation | None = None  # if it has had no gradient at all
    wiped: Account | None = None  # got a gradient from such a backward, which was cleared

    def owns(self, call: Call) -> bool:
        return any(start < call.time < end for start, end in self.stretches)


class Steps:
    """Follows two steps after one that left a parameter out. The ledger tells how that ends."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._follower = table.follower
        self._ledger = table.follower.ledger
        self._watches: dict[Stepper, _Watch] = {}
        self._replaced: dict[Account, tuple[Stepper, Replacement, int]] = {}
        self._orphans: list[Account] | None = None
        self._latest_step = (0, 0)  # of any optimizer: the backwards before it, and its time

    def after_step(self, call: Call, stepper: Stepper) -> None:
        watch = self._watches.get(stepper)
        if watch is None:
            watch = self._watches[stepper] = _Watch(stepper, call.time)
        if watch.replacements != self._follower.replacements.count:
            self._look_for_replaced(watch)
        for _, replacement, _ in self._replaced.values():
            replacement.look_for_gradients()
        if self._follower.marks:  # where their first values came from no longer matters
            self._follower.marks.forget(*stepper.leaves)
        if stepper.steps <= STEPS:
            self._after_early_step(watch, call)
        self._latest_step = stepper.backwards, call.time

    def before_window_closes(self) -> None:
        for watch in self._watches.values():
            self._judge(watch)

    def shortfalls(self) -> Iterator[Shortfall]:
        """Once the ledger is settled."""
        yield from self._replacements()
        for stepper, watch in self._watches.items():
            if stepper.steps < STEPS:
                continue
            if not stepper.fed:
                yield from self._idle(watch)
                continue
            # An average of other weights is meant to have no gradient.
            unfed = [
                x for x in stepper.unfed if x.requires_grad and not (x.is_written or x.stepped)
            ]
            for verdict in watch.cuts:
                verdict.parameters &= _bits(unfed)
                if verdict.parameters and verdict.loss:
                    backward = verdict.loss.call
                    yield Shortfall("starved", verdict, backward, stepper.first, stepper.steps)
        yield from self._without_a_module()

    def _after_early_step(self, watch: _Watch, call: Call) -> None:
        stepper = watch.stepper
        # Its own backwards are those since another optimizer's step, if there are any.
        since = watch.latest
        if stepper.backwards > self._latest_step[0]:
            since = self._latest_step[1]
        watch.latest = call.time
        unfed = [account for account in stepper.unfed if account.requires_grad]
        if stepper.steps > 1:
            watch.stretches.append((since, call.time))
            wiped = (x for x in unfed if x.wipe and watch.owns(x.wipe.backward))
            watch.wiped = next(wiped, None)
        if stepper.steps == 1 and unfed and stepper.backwards:
            self._follower.window.hold(watch)
        elif stepper.steps == STEPS or not unfed:
            self._judge(watch)
        if stepper.steps == STEPS and not stepper.fed:
            self._follower.name(stepper.leaves)
        if stepper.steps == STEPS and self._orphans is None:
            self._orphans = self._find_orphans()

    def _judge(self, watch: _Watch) -> None:
        follower, stepper = self._follower, watch.stepper
        if watch not in follower.window.holders:
            return
        follower.window.holders.discard(watch)
        unfed = _bits([account for account in stepper.unfed if account.requires_grad])
        blame = Blame(follower, self._own_losses(watch))
        for verdict in blame.of_parameters(unfed, certain=True):
            self._allow_for_other_losses(verdict)
            self._table.note_starved(verdict)
            if watch.any_cut is None and (verdict.culprits or verdict.suspects):
                watch.any_cut = verdict
        watch.cuts = [x for x in blame.of_parameters(unfed, certain=False) if x.culprits]
        for verdict in watch.cuts:
            self._allow_for_other_losses(verdict)
        if watch.cuts:
            follower.name(stepper.leaves)

    def _allow_for_other_losses(self, verdict: Explanation) -> None:
        """A cut is right on the way to another optimizer's loss, and whose is which is unknown."""
        sites = {culprit.loss.call.site for culprit in verdict.culprits if culprit.loss}
        if len(sites) > 1 and len(self._watches) > 1:
            verdict.culprits, verdict.suspects = [], verdict.culprits + verdict.suspects

    def _own_losses(self, watch: _Watch) -> list[Loss]:
        losses = [loss for loss in self._follower.losses if loss.accumulates]
        if not watch.stretches:  # the window ends before its second step
            return losses if len(self._watches) == 1 else []
        return [loss for loss in losses if watch.owns(loss.call)]

    def _idle(self, watch: _Watch) -> Iterator[Shortfall]:
        stepper, ledger = watch.stepper, self._ledger
        # It needs no gradients, or clears them itself. Or the steps only drive a scheduler.
        if any(
            account.is_written and (account.stepped or not ledger.backwards)
            for account in stepper.held
        ):
            return
        if not ledger.backwards and self._table.forwards.uses.keys().isdisjoint(stepper.held):
            return
        verdict = watch.any_cut or Explanation(0)
        backward = verdict.loss.call if verdict.loss else None
        if watch.wiped and watch.wiped.wipe:
            backward, clearing = watch.wiped.wipe
            verdict = Explanation(0, [Culprit("cleared", clearing)] if clearing else [])
        verdict.parameters = _bits(stepper.held)
        unstepped = [
            x for x in self._table.accounts(since=0) if x.fed and not (x.stepped or x.is_held)
        ]
        idle = IdleOptimizer(
            had_backward=bool(ledger.backwards),
            was_cleared=watch.wiped is not None,
            is_frozen=not any(account.requires_grad for account in stepper.held),
            holds_parameters=any(account.is_parameter for account in stepper.held),
            unstepped=frozenset(account.number for account in unstepped),
        )
        yield Shortfall("idle", verdict, backward, stepper.first, stepper.steps, idle=idle)

    def _look_for_replaced(self, watch: _Watch) -> None:
        replacements, stepper = self._follower.replacements, watch.stepper
        watch.replacements = replacements.count
        held = stepper.leaves
        for leaf in held:
            replacement = replacements.of(leaf)
            account = self._ledger.account_of(leaf)
            if replacement is None or not leaf.requires_grad or account in self._replaced:
                continue
            # A `.grad` may be left over from before. Then the next step has to tell.
            due = stepper.steps + (gradient_of(leaf) is not None)
            self._replaced[account] = stepper, replacement, due
            account.has_changed(leaf)
            stepper.waiting.add(account)
            self._follower.name(held)
        for _, replacement, _ in self._replaced.values():
            replacement.note_stepped(held)

    def _replacements(self) -> Iterator[Shortfall]:
        found: dict[Replacement, Shortfall] = {}
        held = [leaf for stepper in self._watches for leaf in stepper.leaves]
        for account, (stepper, replacement, due) in self._replaced.items():
            if account.stepped and account.stepped.time > replacement.call.time:
                continue
            if replacement not in found:
                replacement.note_stepped(held)
            if stepper.steps < due or not replacement.leaves_one_out:
                continue
            verdict = Explanation(0, [Culprit("replaced", replacement.call)])
            shortfall = Shortfall("replaced", verdict, None, stepper.first, stepper.steps)
            found.setdefault(replacement, shortfall).verdict.parameters |= 1 << account.number
        yield from found.values()

    def _find_orphans(self) -> list[Account]:
        """While they are alive. To search the heap is dear, so that comes last."""
        members = self._table.forwards.members
        found = [x for x in self._ledger.accounts.values() if _is_forgotten(x) and x not in members]
        leaves = {account: leaf for account in found if (leaf := account.leaf()) is not None}
        if not leaves:
            return []
        owned = held_by_any() | registered_among(leaves.values())
        return [account for account, leaf in leaves.items() if id(leaf) not in owned]

    def _without_a_module(self) -> Iterator[Shortfall]:
        found: dict[object, Shortfall] = {}
        first = next(iter(self._watches), None)
        for account in filter(_is_forgotten, self._orphans or ()):
            assert first is not None
            uses = self._table.forwards.uses.get(account)
            call = uses and uses.recorded
            culprits = [Culprit("converted", call)] if call and call.site.op in _CONVERSIONS else []
            verdict = Explanation(0, culprits)
            shortfall = Shortfall("orphan", verdict, account.fed, first.first, first.steps)
            line = culprits[0].key if culprits else None
            found.setdefault(line, shortfall).verdict.parameters |= 1 << account.number
        yield from found.values()


def _is_forgotten(account: Account) -> bool:
    """It gets gradients, which nobody uses, looks at or clears."""
    is_used = account.is_held or account.stepped or account.is_tended or account.is_written
    lasts = account.fed is not None and account.fed.time > account.first_fed
    return account.is_parameter and lasts and not is_used


def _bits(accounts: list[Account]) -> int:
    return bits_of(account.number for account in accounts)
