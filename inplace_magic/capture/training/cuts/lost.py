"""The parameters that an earlier, failing run reached, and that no backward reaches now."""

from __future__ import annotations

from collections.abc import Collection

from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.training.cuts.blame import Blame, Verdict
from inplace_magic.capture.training.cuts.follower import Follower
from inplace_magic.capture.training.cuts.shortfall import Shortfall
from inplace_magic.capture.training.cuts.unfed import Unfed
from inplace_magic.capture.training.parameters import leaves_named

BACKWARDS = 4  # that are followed, unless every parameter has been reached before
MAX_SITES = 16  # backward lines at which the names are looked up


class LostParameters:
    """Looks the earlier run's names up while a backward runs, since they may be a function's."""

    def __init__(self, names: Collection[str], follower: Follower) -> None:
        self.not_found = set(names)
        self._follower = follower
        self._unfed = Unfed(follower.parameters)
        self._watched = 0
        self._sites: set[Site] = set()
        self._backwards = 0
        self._latest: Call | None = None
        self._verdicts: list[Verdict] = []
        follower.window.hold(self)

    def before_backward(self, call: Call) -> None:
        self._latest = call
        if not self.not_found or call.site in self._sites or len(self._sites) >= MAX_SITES:
            return
        self._sites.add(call.site)
        for name, leaf in leaves_named(self.not_found, self._follower.namespaces()).items():
            self.not_found.discard(name)
            self._watched |= self._unfed.watch([leaf])
            self._follower.parameters.names[self._follower.parameters.number(leaf)] = name

    def after_backward(self, reached: int) -> None:
        self._unfed.feed(reached)
        self._unfed.look()
        self._backwards += 1
        is_settled = not (self.not_found or self._watched & self._unfed.bits)
        if is_settled or self._backwards >= BACKWARDS:
            self.before_window_closes()

    def before_window_closes(self) -> None:
        follower = self._follower
        if self in follower.window.holders:
            losses = [each for each in follower.losses if each.accumulates]
            wanted = self._watched & self._unfed.bits
            self._verdicts = Blame(follower, losses).of_parameters(wanted, certain=True)
            follower.window.holders.discard(self)
            if wanted:
                follower.name(())

    def shortfalls(self) -> list[Shortfall]:
        rest = self._watched & self._unfed.bits
        found = []
        for verdict in (*self._verdicts, Verdict(rest)):
            verdict.parameters &= rest
            rest &= ~verdict.parameters
            if verdict.parameters:
                backward = verdict.loss.call if verdict.loss else self._latest
                found.append(Shortfall("lost", verdict, backward))
        return found
