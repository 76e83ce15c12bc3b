"""The cuts that lie on the way to a loss."""

from __future__ import annotations

from dataclasses import dataclass

from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.outline import Mark
from inplace_magic.capture.training.cuts.follower import Loss
from inplace_magic.capture.training.cuts.origins import Origin, Origins
from inplace_magic.code.source import Place
from inplace_magic.code.value_flow import ValueFlow


@dataclass
class Route:
    """All the cuts whose values one loss is computed from."""

    loss: Loss
    cuts: list[Origin]  # oldest first
    parameters: int  # those that they cut off
    behind: dict[Origin, int]  # for each cut, the earlier ones whose values it was given

    def after(self, cut: Origin) -> list[Origin]:
        return [each for each in self.cuts if each is not cut and self.behind[each] & cut.bit]


class Routes:
    """A number or an array carries no mark, so the source has to show where it comes back."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._flows: dict[Site, ValueFlow] = {}
        self._escapes = [each for each in origins.every if each.leaves_torch]

    def to(self, loss: Loss) -> Route:
        # A loss from `FloatTensor([x])` goes through no op before its backward.
        mark = self._with_escapes(loss.mark, None if loss.strands else loss.call)
        cuts = [each for each in self._origins.among(mark.origins) if each.way is not None]
        behind = {}
        for cut in cuts:
            last = cut.call if cut.way in ("forced", "leaf", "tensor") else None
            behind[cut] = self._with_escapes(cut.before, last).origins
        return Route(loss, cuts, mark.parameters, behind)

    def _with_escapes(self, mark: Mark, last: Call | None) -> Mark:
        for escape in reversed(self._escapes):
            entries = [each for each in self._origins.among(mark.origins) if each.way is None]
            calls = [each.call for each in entries]
            if last is not None:
                calls.append(last)
            if self._comes_back(escape, calls) or self._comes_back_as_array(escape, entries):
                mark = mark.joined(escape.before).joined(Mark(escape.bit, escape.parameters))
        return mark

    def _comes_back(self, escape: Origin, calls: list[Call]) -> bool:
        later = [call for call in calls if call.time > escape.call.time]
        if not later:
            return False
        site = escape.call.site
        if site not in self._flows:
            self._flows[site] = ValueFlow(_stack(escape.call))
        return any(self._flows[site].reaches(_stack(call)) for call in later)

    def _comes_back_as_array(self, escape: Origin, entries: list[Origin]) -> bool:
        """The very next call that was recorded after it takes an array, in the same module."""
        if escape.way != "numpy" or not escape.call.site.modules:
            return False
        module = escape.call.site.modules[-1].reference
        for entry in entries:
            modules = [each.reference for each in entry.call.site.modules]
            if entry.took_array and entry.bit == escape.bit << 1 and module in modules:
                return True
        return False


def _stack(call: Call) -> list[Place]:
    return list(lines.places_of(call.site).values())
