"""Which call is to blame, where several cut the same parameters off from a loss."""

from __future__ import annotations

import sysconfig
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType

from inplace_magic.capture.calls.sites import Call, Instruction, Site
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.names import describe
from inplace_magic.capture.evidence.outline import (
    Mark,
    Strand,
    bits_of,
    every_optimizer,
    nearest_first,
    numbers_in,
)
from inplace_magic.capture.learning.follower import Follower, Loss
from inplace_magic.capture.learning.window import Origin, Origins
from inplace_magic.capture.torch_api import cuts
from inplace_magic.capture.torch_api.frames import passes_call_on
from inplace_magic.source import lookup
from inplace_magic.source.lookup import Place
from inplace_magic.source.value_flow import ValueFlow
from inplace_magic.trace import Way

# Nobody writes the first of these in order to stop a gradient, and the last are seldom a slip.
_LIKELIEST_FIRST: tuple[tuple[Way, ...], ...] = (
    ("number", "numpy", "tensor", "leaf", "checkpoint", "assigned", "op"),
    ("detach", "data", "derivative"),
    ("copy",),
    ("integer", "sample"),
    ("grad-mode", "inference"),
    ("frozen",),
)
_RANKS = {way: rank for rank, ways in enumerate(_LIKELIEST_FIRST) for way in ways}
_AS_NUMBERS = ("number", "numpy", "tensor")
_UNRECORDED = ("grad-mode", "inference")
_MOST_LINES = 4


@dataclass
class Culprit:
    """One line's part in a gradient that did not arrive."""

    way: Way
    call: Call
    origin: Origin | None = None
    strands: Sequence[Strand] = ()  # what lies behind it
    later: list[Culprit] = field(default_factory=list)
    relied_on: bool = False
    rival: Call | None = None  # another backward, which goes through the graph behind it
    loss: Loss | None = None  # on the way to which it lies
    module: int | None = None  # it is the call of this one of the site's modules, and not the op

    @property
    def key(self) -> Hashable:
        if self.origin is not None:
            return _line_of(self.origin)
        return self.call.site.instruction


@dataclass
class Explanation:
    """Some parameters, and why they go without."""

    parameters: int
    culprits: list[Culprit] = field(default_factory=list)
    suspects: list[Culprit] = field(default_factory=list)  # these cut too, and may be meant to
    loss: Loss | None = None


class Blame:
    """Reads one window. `losses` are those that should have reached the parameters."""

    def __init__(self, follower: Follower, losses: Sequence[Loss]) -> None:
        self._follower = follower
        self._origins = follower.origins
        self._routes = list(map(Routes(follower.origins).to, losses))

    def of_loss(self) -> Explanation:
        """For a loss that reaches nothing: the last cuts that took a graph away.

        A cut that keeps back no optimizer's parameters is a teacher's or a target's.
        """
        route = self._routes[0]
        firsts = [cut for cut in route.cuts if cut.parameters]
        if len(set(map(_line_of, firsts))) > 1:
            trained = bits_of(set().union(*every_optimizer(self._follower.parameters)))
            firsts = [cut for cut in firsts if cut.parameters & trained] or firsts
        lasts = [cut for cut in firsts if not any(later.parameters for later in route.past(cut))]
        verdict = self._ranked([(route, cut) for cut in lasts or firsts])
        for culprit in verdict.culprits:
            for cut in route.on_line_of(culprit):
                verdict.parameters |= cut.parameters & route.parameters
        verdict.loss = route.loss
        return verdict

    def of_parameters(self, parameters: int, *, certain: bool) -> list[Explanation]:
        """One verdict for each set of lines. Those that nothing explains have no culprit.

        Unless it is `certain` that they are meant to learn, what healthy code does explains none.
        """
        found: dict[Hashable, Explanation] = {}
        known: dict[Hashable, Explanation] = {}
        for bit in (1 << number for number in numbers_in(parameters)):
            candidates = list(self._cuts_of(bit))
            ends = tuple(end for end in self._dead_ends if end.parameters & bit)
            key = tuple(origin for _, origin in candidates), ends
            if key not in known:
                known[key] = self._verdict(candidates, ends, parameters, certain)
            verdict = known[key]
            lines = frozenset(culprit.key for culprit in verdict.culprits)
            found.setdefault(lines, verdict).parameters |= bit
        return list(found.values())

    def of_term(self) -> Explanation:
        """The losses are what joins a sum, and its other terms, in which a number is a weight."""
        route, others = self._routes
        firsts = []
        for cut in route.cuts:
            is_baseline = cut.call.time < route.loss.previous
            if not cut.parameters or cut in others.cuts or is_baseline or _is_in_library(cut):
                continue
            ways = {cut.way, *(later.way for later in route.after(cut))}
            if cut.way in _AS_NUMBERS and ways <= {*_AS_NUMBERS, "leaf", "forced"}:
                firsts.append(cut)
        verdict = self._ranked([(route, cut) for cut in firsts])
        for cut in firsts:
            verdict.parameters |= cut.parameters
        return verdict

    def of_result(self, strand: Strand) -> Explanation:
        """For the result of an op, which the loss should depend on."""
        route = self._routes[0]
        behind = [cut for cut in route.cuts if strand in set(nearest_first(cut.strands))]
        return self._ranked([(route, cut) for cut in behind])

    def _verdict(
        self, candidates: list[Candidate], ends: Sequence[Strand], wanted: int, certain: bool
    ) -> Explanation:
        if not certain:
            candidates = [pair for pair in candidates if not self._is_ordinary(*pair, wanted)]
        elif not candidates:
            return self._dropped(ends)
        return self._ranked(candidates, wanted)

    def _cuts_of(self, bit: int) -> Iterator[Candidate]:
        for route in self._routes:
            if route.parameters & bit:
                yield from ((route, cut) for cut in route.cuts if cut.parameters & bit)

    def _is_target(self, origin: Origin) -> bool:
        """Given to a loss function as one, or else a network's result that meets a prediction."""
        origins = self._origins
        if origin.bit & origins.as_target & ~origins.as_input:
            return True
        if not any(strand.meets_data for strand in origin.strands) and origin.way != "grad-mode":
            return False
        if origin.bit & origins.subtracted:
            return True
        return bool(origin.bit & origins.multiplied) and self._has_a_twin(origin)

    def _has_a_twin(self, origin: Origin) -> bool:
        """Whether parameters of the very same shapes learn, as a teacher's student does."""
        learning = 0
        for route in self._routes:
            learning |= route.loss.parameters
        own = self._shapes(origin.parameters)
        return own.total() > 1 and own <= self._shapes(learning & ~origin.parameters)

    def _shapes(self, parameters: int) -> Counter[tuple[int, ...]]:
        leaves = map(self._follower.parameters.get, numbers_in(parameters))
        return Counter(describe(leaf).shape for leaf in leaves if leaf is not None)

    def _is_ordinary(self, route: Route, origin: Origin, wanted: int) -> bool:
        """People write `no_grad`, targets and cached features on purpose, and so do libraries."""
        way = way_of(origin)
        if way == "checkpoint":
            return False
        if way in _UNRECORDED or route.is_cut_again(origin):
            return True
        if _RANKS.get(way, 0) and self._is_target(origin):
            return True
        began = min(other.loss.previous for other in self._routes)
        later = (x for x in self._origins.every if x.call.time > began)
        runs_again = any(x.parameters & origin.parameters & wanted for x in later)
        return _is_in_library(origin) or not runs_again

    def _rank(self, route: Route, origin: Origin) -> tuple[bool, bool, bool, bool, int]:
        is_carried = origin.call.time < route.loss.previous
        rank = _RANKS.get(way_of(origin), 0)
        if self._is_a_statistic(route, origin):
            rank = len(_LIKELIEST_FIRST)
        is_moot = route.is_cut_again(origin)
        return is_moot, self._is_target(origin), is_carried, _is_in_library(origin), rank

    def _is_a_statistic(self, route: Route, origin: Origin) -> bool:
        """As `z.max().item()` is, where another cut takes all of `z` on to the loss."""
        if origin.way != "number":
            return False
        behind = set(nearest_first(origin.strands)).difference(origin.strands)
        for other in route.cuts:
            is_whole = other.way in ("detach", "data") and not self._is_target(other)
            is_beside = not route.behind[origin] & other.bit
            if is_whole and is_beside and not behind.isdisjoint(other.strands):
                return True
        return False

    def _ranked(self, candidates: list[Candidate], wanted: int | None = None) -> Explanation:
        verdict = Explanation(0)
        seen: set[Hashable] = set()
        candidates = sorted(candidates, key=lambda each: self._rank(*each))
        for route, origin in candidates:
            if _line_of(origin) in seen or len(seen) >= _MOST_LINES:
                continue
            seen.add(_line_of(origin))
            culprit = self._culprit(route, origin, wanted)
            if self._rank(route, origin) == self._rank(*candidates[0]):
                verdict.culprits.append(culprit)
                verdict.loss = verdict.loss or route.loss
            else:
                verdict.suspects.append(culprit)
        return verdict

    def _culprit(self, route: Route, origin: Origin, wanted: int | None) -> Culprit:
        culprit = Culprit(way_of(origin), origin.call, origin, origin.strands, loss=route.loss)
        later: dict[Hashable, Origin] = {}
        for same in route.on_line_of(culprit):
            for cut in route.past(same):
                later.setdefault(_line_of(cut), cut)
        culprit.later = [Culprit(way_of(cut), cut.call, cut) for cut in later.values()]
        culprit.relied_on = self._is_relied_on(culprit, route, wanted)
        culprit.rival = self._rival(culprit, route)
        return culprit

    def _rival(self, culprit: Culprit, route: Route) -> Call | None:
        """Without the cut, two backwards would need one graph, and the first would free it."""
        roots = [strand for cut in route.on_line_of(culprit) for strand in cut.strands]
        behind = set(nearest_first(roots))
        for loss in self._follower.losses:
            is_another = loss.accumulates and loss.call is not route.loss.call
            if is_another and not behind.isdisjoint(nearest_first(loss.strands)):
                return loss.call
        return None

    def _is_relied_on(self, culprit: Culprit, route: Route, wanted: int | None) -> bool:
        """Whether anything in the run speaks against taking the cut away."""
        assert culprit.origin is not None
        first, on_the_way = culprit.origin, route.on_line_of(culprit)
        if first.switch is not None:  # the function that switched has a part in the forward
            codes = [code for each in on_the_way for code, _ in each.call.site.frames]
            return any(code is first.switch.code for code in codes)
        runs = [each for each in self._origins.every if _line_of(each) == culprit.key]
        bits = sum(run.bit for run in runs)
        on_route = {each.call.site for each in on_the_way}
        for run in runs:
            if run.call.site not in on_route or self._is_target(run):
                return True
            if run.parameters and (run.items, _shape(run)) != (first.items, _shape(first)):
                return True
        latest = self._follower.latest_backward
        if latest is not None and first.call.time < latest.time < route.loss.call.time:
            return True  # another backward has come in between, and may have used its value
        if bits & self._origins.written:
            return True
        if any(each.way == "numpy" and each.before.origins & bits for each in self._origins.every):
            return True
        for loss in (*self._follower.losses, route.loss):
            for origin in self._origins.among(loss.mark.origins & bits):
                if loss.call.site is not route.loss.call.site or origin.call.time < loss.previous:
                    return True
        shields_others = wanted is not None and any(run.parameters & ~wanted for run in runs)
        return shields_others and culprit.way in ("detach", "data")

    @cached_property
    def _dead_ends(self) -> list[Strand]:
        """The results that nothing has taken further, from before the window's last backward."""
        follower = self._follower
        last = len(follower.losses) - (not follower.window.is_spent)
        early = dict.fromkeys(strand for strand, number in follower.results if number <= last)
        return [strand for strand in early if not strand.is_used]

    def _dropped(self, ends: Sequence[Strand]) -> Explanation:
        by_line: dict[Instruction, Culprit] = {}
        for end in ends:
            if end.call and end.call.site.instruction not in by_line:
                by_line[end.call.site.instruction] = Culprit("dropped", end.call, strands=[end])
        if not by_line or not self._routes:
            return Explanation(0)
        # A result that is logged has some use.
        culprit = max(by_line.values(), key=lambda x: (not x.strands[0].is_cut, x.call.time))
        return Explanation(0, [culprit], loss=self._routes[0].loss)


def way_of(origin: Origin) -> Way:
    """What the user did, where torch's own code has made the cut for them."""
    assert origin.way is not None
    if any(code.co_name == "__deepcopy__" for code, _ in origin.call.site.frames):
        return "copy"
    switch = origin.switch
    if switch is not None and switch.callee is not None and cuts.is_sampler(switch.callee):
        return "sample"
    return origin.way


def _shape(origin: Origin) -> tuple[int, ...] | None:
    """Only as far as an edit depends on it."""
    if origin.given is None or not origin.leaves_torch:
        return None
    return origin.given.shape


def _line_of(origin: Origin) -> Hashable:
    if origin.switch is not None:
        return id(origin.switch.code), origin.switch.offset
    code, offset = _blamed_frame(origin.call.site)
    return id(code), offset


def _blamed_frame(site: Site) -> tuple[CodeType | None, int]:
    for code, offset in reversed(site.frames):
        is_torch = passes_call_on(code) or lookup.origin_of(code.co_filename) == "torch"
        if not (is_torch or is_pythons_own(code.co_filename)):
            return code, offset
    return None, 0


def is_pythons_own(filename: str) -> bool:
    """As `copy.py` is, which only passes the user's call on."""
    return filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename


def _is_in_library(origin: Origin) -> bool:
    switch = origin.switch
    if switch is None or (switch.callee is not None and cuts.is_decorator(switch.callee)):
        code, _ = _blamed_frame(origin.call.site)
    else:
        code = switch.code
    return code is None or lookup.origin_of(code.co_filename) != "user"


@dataclass
class Route:
    """All the cuts whose values one loss is computed from."""

    loss: Loss
    cuts: list[Origin]  # oldest first
    parameters: int  # those that they cut off
    behind: dict[Origin, int]  # for each cut, the earlier ones whose values it was given

    def after(self, cut: Origin) -> list[Origin]:
        return [each for each in self.cuts if each is not cut and self.behind[each] & cut.bit]

    def past(self, cut: Origin) -> list[Origin]:
        """The cuts of other lines that its value goes through."""
        return [later for later in self.after(cut) if _line_of(later) != _line_of(cut)]

    def is_cut_again(self, cut: Origin) -> bool:
        """Whether its value goes into a `no_grad` that would keep the same parameters back."""
        unrecorded = (later for later in self.past(cut) if way_of(later) in _UNRECORDED)
        return any(later.parameters & cut.parameters for later in unrecorded)

    def on_line_of(self, culprit: Culprit) -> list[Origin]:
        return [cut for cut in self.cuts if _line_of(cut) == culprit.key]


Candidate = tuple[Route, Origin]  # a cut, with the route on which it lies


class Routes:
    """A number or an array carries no mark, so the source has to show where it comes back."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._flows: dict[Site, ValueFlow] = {}
        self._escapes = [each for each in origins.every if each.leaves_torch]

    def to(self, loss: Loss) -> Route:
        # A loss from `FloatTensor([x])` goes through no op before its backward.
        mark = self._with_escapes(loss.mark, None if loss.strands else loss.call)
        cuts = [origin for origin in self._origins.among(mark.origins) if origin.way is not None]
        behind = {}
        for cut in cuts:
            last = cut.call if cut.way in ("forced", "leaf", "tensor") else None
            behind[cut] = self._with_escapes(cut.before, last).origins
        return Route(loss, cuts, mark.parameters, behind)

    def _with_escapes(self, mark: Mark, last: Call | None) -> Mark:
        for escape in reversed(self._escapes):
            entries = [origin for origin in self._origins.among(mark.origins) if origin.way is None]
            calls = [entry.call for entry in entries]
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
            modules = [module.reference for module in entry.call.site.modules]
            if entry.took_array and entry.bit == escape.bit << 1 and module in modules:
                return True
        return False


def _stack(call: Call) -> list[Place]:
    return list(lines.places_of(call.site).values())
