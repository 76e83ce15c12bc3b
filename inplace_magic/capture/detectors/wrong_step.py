"""`wrong-step`: a step uses a gradient again, or leaves out a layer that is no submodule."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import Detector
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.evidence.outline import held_by_any
from inplace_magic.capture.fault_log import FaultLog, Incident
from inplace_magic.capture.learning.accounts import Account, Stepper
from inplace_magic.capture.learning.forwards import Stray
from inplace_magic.capture.learning.table import Table
from inplace_magic.report import Severity
from inplace_magic.trace import WrongStep


@dataclass(kw_only=True)
class StepIncident(Incident):
    """`backward` has given the gradients."""

    severity: Severity = "warning"
    step: Call
    by_hand: bool = False
    stray: Stray | None = None
    accounts: set[Account]
    table: Table

    @property
    def culprits(self) -> Sequence[Call]:
        return [self.stray.call if self.stray else self.step]

    def to_fault(self, evidence: Evidence) -> WrongStep:
        stray, name_of = self.stray, self.table.follower.ledger.name_of
        own = sorted(self.accounts, key=lambda account: account.number)
        others = [x for x in self.table.accounts(since=0) if x not in self.accounts]
        return WrongStep(
            severity="warning",
            needed=evidence.mention(self.backward),
            step=lines.locate(self.step, evidence.names),
            by_hand=self.by_hand,
            layer=stray and lines.locate_module(stray.call, stray.depth, evidence.names),
            names=tuple(map(name_of, own)),
            others=tuple(map(name_of, others)),
        )


class WrongSteps(Detector):
    """Reads the ledger when the check ends."""

    def __post_init__(self) -> None:
        self._table = self.services.table
        self._ledger = self.services.table.follower.ledger
        self._held: set[Account] | None = None  # the strays that some optimizer has

    def after_step(self, call: Call, stepper: Stepper) -> None:
        """An optimizer that has not stepped yet may be gone by the end."""
        if self._held is None:
            strays = [account for account, uses in self._table.forwards.uses.items() if uses.stray]
            held = held_by_any() if any(not account.is_held for account in strays) else set()
            self._held = {account for account in strays if id(account.leaf()) in held}

    def at_check_end(self, log: FaultLog) -> None:
        for incident in (*self._reused(), *self._left_out()):
            if incident.step.time > log.began:
                log.add([incident], ())
        for account in self._ledger.every_account():
            if account.paused and account.paused.time > log.began and not account.stepped:
                log.note(
                    f"The step at {lines.own_place(account.paused.site)} had a learning rate of 0 "
                    "each time for the parameters that are not stepped. A warm-up starts at 0, and "
                    "stays there until its scheduler's `step()` is called."
                )
                break

    def _reused(self) -> Iterator[StepIncident]:
        for (step, _, by_hand), backward, accounts in self._ledger.reuses.values():
            # Beside an optimizer, a write may be an average or a projection, and no step.
            if by_hand and self._ledger.steppers:
                continue
            if backward is None:  # `model.zero_grad()` no longer reaches one that was taken out
                taken_out = set(map(id, self._table.follower.replacements.of))
                accounts = {account for account in accounts if id(account.leaf()) not in taken_out}
            if not accounts:
                continue
            yield StepIncident(
                step=step, by_hand=by_hand, backward=backward, accounts=accounts, table=self._table
            )

    def _left_out(self) -> Iterator[StepIncident]:
        by_line: dict[Hashable, StepIncident] = {}
        for account, uses in self._table.forwards.uses.items():
            stray = uses.stray
            is_updated = account.is_held or account.stepped or account.is_written
            if not stray or not account.fed or is_updated or account in (self._held or ()):
                continue
            step = next((host.stepped for host in stray.hosts if host.stepped), None)
            if step is None:  # the module has only been handed a model, as a loss function can be
                continue
            line = stray.call.site.call_of_module(stray.depth)
            incident = StepIncident(step=step, stray=stray, accounts=set(), table=self._table)
            by_line.setdefault(line, incident).accounts.add(account)
        yield from by_line.values()
