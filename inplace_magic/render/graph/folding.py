"""The part that each box plays in the findings, and so which are drawn and which folded away."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from inplace_magic.render.graph.outline import Outline, Span
from inplace_magic.report import CULPRIT_ROLES, STEP_ROLES, Finding, numbered
from inplace_magic.search import reachable

MOST_BOXES = 300  # dot gets slow, and the picture useless, beyond this
_SMALLEST_FOLD = 3
_MOST_TRIES = 60  # of boxes to show around the fault
_MOST_ARROWS = 4  # for one finding

_OTHER_ROLES = {"needed": "", "carried": "takes in the older graph", "mask": "hides it"}


class Folding:
    """Cuts an outline into spans. Only `members`, which are sorted positions, are drawn."""

    def __init__(self, outline: Outline, members: Sequence[int]) -> None:
        self.outline = outline
        self.members = members

    def __contains__(self, position: int) -> bool:
        return bool(self.inside((position, position + 1)))

    def inside(self, span: Span) -> Sequence[int]:
        return self.members[bisect_left(self.members, span[0]) : bisect_left(self.members, span[1])]

    def spans(self, cuts: set[int]) -> list[Span]:
        """What is drawn for these cuts. A span of one position is a box, and any other a fold."""
        spans: list[Span] = []
        bounds = [bisect_left(self.members, cut) for cut in sorted(cuts)]
        for first, end in itertools.pairwise([0, *bounds, len(self.members)]):
            if end - first < _SMALLEST_FOLD:
                spans += [(at, at + 1) for at in self.members[first:end]]
            else:
                spans.append((self.members[first], self.members[end - 1] + 1))
        return spans

    def unfolded(self) -> set[int]:
        return set(self.members)

    def around(
        self, wanted: Iterable[int], fits: Callable[[list[Span]], bool], cuts: Iterable[int] = ()
    ) -> set[int]:
        """Cuts that show as many of the wanted boxes as fit, the first ones first."""
        cuts = set(cuts)
        for at in itertools.islice(wanted, _MOST_TRIES):
            more = cuts | self.outline.cuts_around((at, at + 1))
            if fits(self.spans(more)):
                cuts = more
        return cuts

    def overview(self, cuts: set[int], budget: int) -> set[int]:
        """Open the largest folds, for as long as the result fits. Like layers open all or none."""
        while folds := [(start, end) for start, end in self.spans(cuts) if end - start > 1]:
            least = 0.8 * max(end - start for start, end in folds)
            largest = [(start, end) for start, end in folds if end - start >= least]
            more = cuts.union(*map(self.outline.cuts_inside, largest))
            if cuts and len(self.spans(more)) > budget:
                break
            cuts = more
        return cuts

    def opened(self, cuts: set[int], spans: Sequence[Span]) -> set[int]:
        """Open these spans. When the picture gets too large, the earliest ones close again."""
        for count, span in enumerate(reversed(spans)):
            more = cuts | self.outline.cuts_inside(span)
            if count and len(self.spans(more)) > MOST_BOXES:
                break
            cuts = more
        return cuts


def story(finding: Finding, outline: Outline) -> list[int]:
    """The positions of a finding's own boxes: one of each role first, since writes can be many."""
    by_role = [boxes_of(finding, role) for role in STEP_ROLES]
    boxes = [box for some in by_role for box in some[:1]] + list(finding.damaged[:1])
    boxes += [label.box for label in finding.labels if label.box is not None]
    return [outline.position[box] for box in dict.fromkeys(boxes)]


def neighbours(outline: Outline, start: Sequence[int], reach: int) -> list[int]:
    """The boxes within `reach` edges of the given ones, nearest first."""
    found = dict.fromkeys(start)
    for _ in range(reach):
        for at in list(found):
            found |= dict.fromkeys(outline.inputs[at][:3] + outline.users[at][:3])
    return list(found)[len(start) :]


def path_to_damage(findings: Sequence[Finding], outline: Outline) -> list[int]:
    """The faults, what they were computed from, and the way from them to the backward."""
    ends = {outline.position[box] for f in findings for box in boxes_of(f, "needed")}
    faults = {at for finding in findings for at in story(finding, outline)} - ends
    faults |= {outline.position[box] for finding in findings for box in finding.damaged}
    inputs_of, users_of = outline.inputs.__getitem__, outline.users.__getitem__
    to_backward = set(reachable(ends, inputs_of))
    if not faults:
        return sorted(to_backward) or list(range(len(outline.boxes)))
    onward = to_backward.intersection(reachable(faults, users_of))
    return sorted(ends.union(reachable(faults, inputs_of), onward))


def _cut_off(finding: Finding, outline: Outline) -> set[int]:
    """The boxes from which every way to the finding's backward leads through one of its cuts."""
    cuts = {outline.position[box] for box in boxes_of(finding, "cut")}
    if not cuts:
        return set()
    ends = {outline.position[box] for box in boxes_of(finding, "needed")}
    reached = reachable(ends, lambda at: () if at in cuts else outline.inputs[at])
    return set(reachable(cuts, outline.inputs.__getitem__)).difference(reached, cuts)


@dataclass(frozen=True, slots=True)
class Highlight:
    """What a box says of its part in a finding."""

    finding: int
    role: str
    text: str
    number: int | None = None  # only in the finding that is being shown
    latent: bool = False
    is_cut: bool = False


@dataclass(frozen=True, slots=True)
class Arrow:
    """From a write to the box whose saved tensor it spoiled, by their indices in a view."""

    write: int
    saved: int
    text: str
    latent: bool


def boxes_of(finding: Finding, role: str) -> list[int]:
    return [label.box for label in finding.labels if label.box is not None and label.role == role]


def marks_by_position(
    findings: Sequence[Finding], shown: int, outline: Outline
) -> dict[int, list[Highlight]]:
    """At most one mark for each role of a box. The finding that is shown has the first say."""
    marks: dict[int, dict[str, Highlight]] = defaultdict(dict)
    for index in sorted(range(len(findings)), key=lambda index: index != shown):
        for box, mark in _marks(findings[index], index, index == shown):
            marks[outline.position[box]].setdefault(mark.role, mark)
    if findings:
        for at in _cut_off(findings[shown], outline):
            text = "✕ cut off" if outline.boxes[at].parameters else ""
            marks[at]["cut-off"] = Highlight(shown, "cut-off", text)
    return {at: list(by_role.values()) for at, by_role in marks.items()}


def arrows(finding: Finding, drawn: Mapping[int, int]) -> Iterator[Arrow]:
    """`drawn` has the index in the view of each box that is in no fold, by its id."""
    text, latent = finding.traits.arrow, finding.severity == "latent"
    for saved in (boxes_of(finding, "saved") or finding.damaged)[:1]:
        for write in boxes_of(finding, "write")[:_MOST_ARROWS]:
            if write != saved and write in drawn and saved in drawn:
                yield Arrow(drawn[write], drawn[saved], text, latent)


def _marks(finding: Finding, index: int, shown: bool) -> Iterator[tuple[int, Highlight]]:
    traits, latent = finding.traits, finding.severity == "latent"
    saved = f"✕ saved tensor {traits.spoiled}"
    if latent:
        saved = f"▲ latent: {traits.spoiled}"
    for label, number in numbered(finding):
        texts = {"saved": saved, **_OTHER_ROLES}
        step = number if shown else None
        if label.box is not None and label.role in CULPRIT_ROLES:  # each is drawn as a write is
            text = f"{traits.sign} {traits.write} · line {label.line}"
            yield label.box, Highlight(index, "write", text, step, latent, label.role == "cut")
        elif label.box is not None and label.role in texts:
            yield label.box, Highlight(index, label.role, texts[label.role], step, latent)
    for box in finding.damaged:
        yield box, Highlight(index, "saved", saved, None, latent)
