"""Which call is to blame, where several cut the same parameters off from a loss."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from inplace_magic.capture.calls.sites import Call, Instruction, Site
from inplace_magic.capture.evidence import lines, outline
from inplace_magic.capture.evidence.names import describe
from inplace_magic.capture.evidence.outline import Mark, Strand
from inplace_magic.capture.learning.culprits import Culprit, Explanation, Loss, Origin, blamed_frame
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.learning.window import Origins
from inplace_magic.capture.torch_api import cuts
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


class Blame:
    """Reads one window. `losses` are those that should have reached the parameters."""

    def __init__(self, follower: Follower, losses: Sequence[Loss]) -> None:
        self._follower = follower
        self._origins = follower.origins
        self._routes = [Route(loss, follower.origins) for loss in losses]

    def of_loss(self) -> Explanation:
        """For a loss that reaches nothing: the last cuts that took a graph away.

        A cut that keeps back no optimizer's parameters is a teacher's or a target's.
        """
        route = self._routes[0]
        firsts = [cut for cut in route.cuts if cut.parameters]
        if len({cut.line for cut in firsts}) > 1:
            trained = outline.bits_of(
                set().union(*outline.every_optimizer(self._follower.parameters))
            )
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
        for bit in (1 << number for number in outline.numbers_in(parameters)):
            candidates = list(self._cuts_of(bit))
            ends = tuple(end for end in self._dead_ends if end.parameters & bit)
            key = tuple(origin for _, origin in candidates), ends
            if key not in known:
                known[key] = self._verdict(candidates, ends, parameters, certain)
            verdict = known[key]
            lines = frozenset(culprit.line for culprit in verdict.culprits)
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
        behind = [cut for cut in route.cuts if strand in set(outline.nearest_first(cut.strands))]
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
        leaves = map(self._follower.parameters.get, outline.numbers_in(parameters))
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
        """As `z.max().item()` is, where another cut takes all of `z` on to the loss.

        Or as a baseline is, which shifts the whole batch that another network has given.
        """
        if origin.way != "number":
            return False
        behind = set(outline.nearest_first(origin.strands)).difference(origin.strands)
        for other in route.cuts:
            is_whole = other.way in ("detach", "data") and not self._is_target(other)
            is_beside = not route.behind[origin] & other.bit
            is_a_batch = other.given is not None and math.prod(other.given.shape) > 1
            is_anothers = other.parameters and not other.parameters & origin.parameters
            is_of_it = not behind.isdisjoint(other.strands)
            if is_whole and is_beside and (is_of_it or (is_a_batch and is_anothers)):
                return True
        return False

    def _ranked(self, candidates: list[Candidate], wanted: int | None = None) -> Explanation:
        verdict = Explanation(0)
        candidates = sorted(candidates, key=lambda each: self._rank(*each))
        by_line: dict[Instruction, Candidate] = {}
        for route, origin in candidates:
            by_line.setdefault(origin.line, (route, origin))
        for route, origin in list(by_line.values())[:_MOST_LINES]:
            culprit = self._culprit(route, origin, wanted)
            if self._rank(route, origin) == self._rank(*candidates[0]):
                verdict.culprits.append(culprit)
                verdict.loss = verdict.loss or route.loss
            else:
                verdict.suspects.append(culprit)
        return verdict

    def _culprit(self, route: Route, origin: Origin, wanted: int | None) -> Culprit:
        later: dict[Instruction, Origin] = {}
        for same in route.on_line_of(origin):
            for cut in route.past(same):
                later.setdefault(cut.line, cut)
        culprit = replace(origin, way=way_of(origin), loss=route.loss)
        culprit.later = [replace(cut, way=way_of(cut)) for cut in later.values()]
        culprit.relied_on = self._is_relied_on(culprit, route, wanted)
        culprit.rival = self._rival(culprit, route)
        return culprit

    def _rival(self, culprit: Culprit, route: Route) -> Call | None:
        """Without the cut, two backwards would need one graph, and the first would free it."""
        roots = [strand for cut in route.on_line_of(culprit) for strand in cut.strands]
        behind = set(outline.nearest_first(roots))
        for loss in self._follower.losses:
            is_another = loss.accumulates and loss.call is not route.loss.call
            if is_another and not behind.isdisjoint(outline.nearest_first(loss.strands)):
                return loss.call
        return None

    def _is_relied_on(self, culprit: Origin, route: Route, wanted: int | None) -> bool:
        """Whether anything in the run speaks against taking the cut away."""
        on_route = {cut.call.site for cut in route.on_line_of(culprit)}
        if culprit.switch is not None:  # the function that switched has a part in the forward
            return any(code is culprit.switch.code for site in on_route for code, _ in site.frames)
        runs = [each for each in self._origins.every if each.line == culprit.line]
        bits = sum(run.bit for run in runs)
        for run in runs:
            if run.call.site not in on_route or self._is_target(run):
                return True
            is_unlike = run.leaves_torch and run.given != culprit.given
            if run.parameters and (is_unlike or run.items != culprit.items):
                return True
        if not set(route.loss.call.site.loops) <= set(culprit.call.site.loops):
            return True  # it is made outside the loop, whose first backward would free its graph
        latest = self._follower.latest_backward
        if latest is not None and culprit.call.time < latest.time < route.loss.call.time:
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
            if end.call:
                by_line.setdefault(end.call.site.instruction, Culprit("dropped", end.call, [end]))
        if not by_line or not self._routes:
            return Explanation(0)
        # A result that is logged has some use.
        culprit = max(by_line.values(), key=lambda x: (not x.strands[0].is_cut, x.call.time))
        return Explanation(0, [culprit], loss=self._routes[0].loss)


def way_of(origin: Origin) -> Way:
    """What the user did, where torch's own code has made the cut for them."""
    if any(code.co_name == "__deepcopy__" for code, _ in origin.call.site.frames):
        return "copy"
    if origin.switch is not None and cuts.is_sampler(origin.switch.callee):
        return "sample"
    return origin.way


def _is_in_library(origin: Origin) -> bool:
    switch = origin.switch
    if switch is None or cuts.is_decorator(switch.callee):
        code, _ = blamed_frame(origin.call.site)
    else:
        code = switch.code
    return code is None or lookup.origin_of(code.co_filename) != "user"


class Route:
    """All the cuts whose values one loss is computed from."""

    def __init__(self, loss: Loss, origins: Origins) -> None:
        self.loss = loss
        self._origins = origins
        self._escapes = [origin for origin in origins.every if origin.leaves_torch]
        # A loss from `FloatTensor([x])` goes through no op before its backward.
        mark = self._with_escapes(loss.mark, None if loss.strands else loss.call)
        self.cuts = [origin for origin in origins.among(mark.origins) if not origin.is_entry]
        self.parameters = mark.parameters  # those that they cut off
        self.behind: dict[Origin, int] = {}  # the earlier cuts whose values each was given
        for cut in self.cuts:
            last = cut.call if cut.way in ("forced", "leaf", "tensor") else None
            self.behind[cut] = self._with_escapes(cut.before, last).origins

    def after(self, cut: Origin) -> list[Origin]:
        return [each for each in self.cuts if each is not cut and self.behind[each] & cut.bit]

    def past(self, cut: Origin) -> list[Origin]:
        """The cuts of other lines that its value goes through."""
        return [later for later in self.after(cut) if later.line != cut.line]

    def is_cut_again(self, cut: Origin) -> bool:
        """Whether its value goes into a `no_grad` that would keep the same parameters back."""
        unrecorded = (later for later in self.past(cut) if way_of(later) in _UNRECORDED)
        return any(later.parameters & cut.parameters for later in unrecorded)

    def on_line_of(self, culprit: Culprit) -> list[Origin]:
        return [cut for cut in self.cuts if cut.line == culprit.line]

    def _with_escapes(self, mark: Mark, last: Call | None) -> Mark:
        """A number or an array carries no mark, so the source has to show where it comes back."""
        for escape in reversed(self._escapes):
            entries = [origin for origin in self._origins.among(mark.origins) if origin.is_entry]
            calls = [entry.call for entry in entries]
            if last is not None:
                calls.append(last)
            if _comes_back(escape, calls) or _comes_back_as_array(escape, entries):
                mark = mark.joined(escape.before).joined(Mark(escape.bit, escape.parameters))
        return mark


Candidate = tuple[Route, Origin]  # a cut, with the route on which it lies


def _comes_back(escape: Origin, calls: list[Call]) -> bool:
    later = (call.site for call in calls if call.time > escape.call.time)
    return any(_flow_from(escape.call.site).reaches(_stack(site)) for site in later)


def _comes_back_as_array(escape: Origin, entries: list[Origin]) -> bool:
    """The very next call that was recorded after it takes an array, in the same module."""
    if escape.way != "numpy" or not escape.call.site.modules:
        return False
    module = escape.call.site.modules[-1].reference
    for entry in entries:
        modules = [module.reference for module in entry.call.site.modules]
        if entry.took_array and entry.bit == escape.bit << 1 and module in modules:
            return True
    return False


@lru_cache(maxsize=256)
def _flow_from(site: Site) -> ValueFlow:
    return ValueFlow(_stack(site))


def _stack(site: Site) -> list[Place]:
    return list(lines.places_of(site).values())
