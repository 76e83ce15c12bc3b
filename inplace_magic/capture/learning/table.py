"""Whether each parameter learns, and if not, why: the facts behind a report's `learning`."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator

from torch import nn

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.outline import bits_of, numbers_in
from inplace_magic.capture.learning import shortfall
from inplace_magic.capture.learning.accounts import Account, gradient_of
from inplace_magic.capture.learning.blame import Blame
from inplace_magic.capture.learning.culprits import Culprit, Explanation
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.learning.forwards import Forwards, Uses
from inplace_magic.capture.saved import values
from inplace_magic.report import State
from inplace_magic.source.lookup import Place
from inplace_magic.trace import ParameterState

_NO_USES = Uses()


class Table:
    """Keeps what each window shows of the parameters that have had no gradient."""

    def __init__(self, follower: Follower) -> None:
        self.forwards = Forwards(follower)
        self.follower = follower
        self._ledger = follower.ledger
        self._cuts: dict[int, Culprit] = {}  # by the parameter's number
        self._starved: dict[int, Culprit] = {}  # cut off the loss of its own step
        self._frozen: dict[int, Call] = {}
        self._places: dict[object, Place | None] = {}
        self._own_place = functools.cache(lines.own_place)  # most parameters share their step
        follower.before_close = self.read_window

    def note_starved(self, verdict: Explanation) -> None:
        """The gradient of another loss may reach these, and be cleared."""
        if verdict.culprits and verdict.culprits[0].way != "dropped":
            self._starved.update(dict.fromkeys(numbers_in(verdict.parameters), verdict.culprits[0]))

    def read_window(self) -> None:
        follower = self.follower
        cut_off = through_numpy = 0  # where a value comes back from NumPy is not always seen
        for origin in follower.origins.every:
            cut_off |= origin.parameters
            if origin.way == "frozen":
                self._frozen.update(dict.fromkeys(numbers_in(origin.parameters), origin.call))
            elif origin.way == "numpy":
                through_numpy |= origin.parameters | origin.before.parameters
        if follower.losses:
            self._explain(cut_off)
        backwards = [loss.call for loss in follower.losses] + [follower.latest_backward]
        latest = max((call.time for call in backwards if call), default=0)
        for account, uses in self.forwards.uses.items():
            is_followed = uses.recorded_at > follower.window.began
            is_early = uses.recorded and uses.recorded.time < latest
            if is_followed and is_early and not through_numpy >> account.number & 1:
                uses.is_unused = True

    def _explain(self, cut_off: int) -> None:
        idle = []
        for number in numbers_in(cut_off):
            leaf = self.follower.parameters.get(number)
            account = self._ledger.accounts.get(number)
            if account is None and isinstance(leaf, nn.Parameter):
                account = self._ledger.account_of(leaf)
            if account and not (account.fed or account.stepped or number in self._cuts):
                idle.append(account)
        if not idle:
            return
        blame = Blame(self.follower, self.follower.losses)
        for verdict in blame.of_parameters(bits_of(x.number for x in idle), certain=True):
            if verdict.culprits and verdict.culprits[0].way not in ("dropped", "frozen"):
                culprit = verdict.culprits[0]
                self._cuts.update(dict.fromkeys(numbers_in(verdict.parameters), culprit))
        for account in idle:
            if account.number in self._cuts:
                account.met_at = max(account.met_at, self._cuts[account.number].call.time)

    def accounts(self, since: int) -> list[Account]:
        """Of the parameters that the run has had to do with after this time."""
        return [x for x in self._ledger.every_account() if x.met_at > since and self._is_listed(x)]

    def states(self, since: int) -> Iterator[ParameterState]:
        """Once the ledger is settled."""
        ledger, accounts = self._ledger, self.accounts(since)
        is_updated = any(x.latest_time > since for x in ledger.steppers)
        is_updated |= any(x.stepped and x.stepped.time > since for x in accounts)
        # Compiled code, another thread or an earlier cell has run a part of the forward.
        is_blind = any(x.fed and x.is_parameter and x not in self.forwards.uses for x in accounts)
        for account, name in self._named(accounts):
            by_gradient = self._by_gradient(account, since, is_updated)
            state, place = by_gradient or self._by_forward(account)
            if state == "not-called" and (is_blind or not _can_be_heard(account)):
                state = "unknown"
            model = ledger.parameters.models.get(account.number, "")
            model = model if name.startswith(model) else ""
            yield ParameterState(name, model, account.size, state, place)

    def _is_listed(self, account: Account) -> bool:
        """An input that requires grad, as for a gradient penalty, is no parameter to its author."""
        ledger, forwards = self._ledger, self.forwards
        if account.is_held:
            return True
        if ledger.gave_up_at is not None and account.met_at > ledger.gave_up_at:
            return False
        if account.stepped:
            return True
        is_named = account.number in ledger.parameters.names
        if account.leaf() is None and not (account.fed or is_named):
            return False  # it lasted for one forward
        if account in forwards.uses or account in forwards.members:
            return True
        if account.is_parameter and account.number in self._cuts:
            return True
        if account.fed is None or not (account.is_parameter or ledger.name_of(account)):
            return False
        lasts = any(account.first_fed < x.first.time < account.fed.time for x in ledger.steppers)
        return account.is_parameter or (lasts and not account.is_tended) or not ledger.steppers

    def _named(self, accounts: list[Account]) -> Iterator[tuple[Account, str]]:
        """A name can pass to another parameter. Of those that had it, the dead are left out."""
        names = [self._ledger.name_of(x) or f"<unnamed>[{x.number}]" for x in accounts]
        latest = dict(zip(names, accounts, strict=True))
        earlier: Counter[str] = Counter()
        for account, name in zip(accounts, names, strict=True):
            if latest[name] is account:
                yield account, name
            elif account.leaf() is not None:
                earlier[name] += 1
                root, dot, rest = name.partition(".")
                count = f" {earlier[name]}" if earlier[name] > 1 else ""
                yield account, f"<earlier {root}{count}>{dot}{rest}"

    def _by_gradient(
        self, account: Account, since: int, is_updated: bool
    ) -> tuple[State, Place | None] | None:
        if account.stepped and account.stepped.time > since:
            if not account.is_nonzero:
                return "zero", None
            return "learns", self._own_place(account.stepped.site)
        is_evaluated = self.forwards.uses.get(account, _NO_USES).is_only_evaluated
        if account.number in self._starved and not is_evaluated:
            return "cut", self._place_of(self._starved[account.number])
        if account.fed is None or account.fed.time < since:
            return None
        if is_updated:
            return "not-stepped", self._own_place(account.fed.site)
        leaf = account.leaf()
        gradient = None if leaf is None else gradient_of(leaf)
        if gradient is not None and account.is_pending and values.is_all_zero(gradient):
            return "zero", None
        return "learns", self._own_place(account.fed.site)

    def _by_forward(self, account: Account) -> tuple[State, Place | None]:
        uses, number = self.forwards.uses.get(account, _NO_USES), account.number
        if not account.requires_grad or (uses.frozen and not uses.recorded):
            freezing = self._frozen.get(number)
            return "frozen", self._own_place(freezing.site) if freezing else None
        if uses.unrecorded and uses.is_only_evaluated:
            return "no-grad", self._place_of(uses.unrecorded)
        if number in self._cuts:
            culprit = self._cuts[number]
            is_evaluated = culprit.way in ("grad-mode", "inference") and not uses.recorded
            return "no-grad" if is_evaluated else "cut", self._place_of(culprit)
        if uses.recorded is None:
            return "not-called", None
        recent = self._ledger.recent
        if uses.is_unused or not recent or recent[-1].time < uses.recorded.time:
            return "unused", lines.locate(uses.recorded).place
        return "unknown", None

    def _place_of(self, culprit: Culprit) -> Place | None:
        key = culprit.way, culprit.line
        if key not in self._places:
            call = shortfall.locate(culprit, None).call or lines.locate(culprit.call)
            self._places[key] = call.place
        return self._places[key]


def _can_be_heard(account: Account) -> bool:
    """Only a plain `nn.Parameter` is looked for among the arguments of a call."""
    leaf = account.leaf()
    return account.is_parameter and (leaf is None or type(leaf) is nn.Parameter)
