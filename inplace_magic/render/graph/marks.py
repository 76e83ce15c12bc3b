"""The part that each box plays in the findings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from inplace_magic.report import Finding, Label

STEP_ROLES = ("saved", "write", "cut", "needed")
_MOST_ARROWS = 4  # for one finding

_OTHER_ROLES = {"needed": "", "carried": "takes in the older graph"}


@dataclass(frozen=True, slots=True)
class Mark:
    """What a box says of its part in a finding."""

    finding: int
    role: str
    text: str
    number: int | None = None  # only in the finding that is being shown
    latent: bool = False
    is_cut: bool = False


@dataclass(frozen=True, slots=True)
class Arrow:
    """From a write to the box whose saved tensor it spoiled."""

    write: int
    saved: int
    text: str
    latent: bool


def numbered(finding: Finding) -> list[tuple[Label, int | None]]:
    """Each label, with its number if it is a step of the story."""
    labels: list[tuple[Label, int | None]] = []
    steps = 0
    for label in finding.labels:
        if label.role in STEP_ROLES:
            steps += 1
            labels.append((label, steps))
        else:
            labels.append((label, None))
    return labels


def boxes_of(finding: Finding, *roles: str) -> list[int]:
    return [x.box for x in finding.labels if x.box is not None and x.role in roles]


def marks_by_position(
    findings: Sequence[Finding], shown: int, position: Mapping[int, int]
) -> dict[int, list[Mark]]:
    """At most one mark for each role of a box. The finding that is shown has the first say."""
    marks: dict[int, dict[str, Mark]] = defaultdict(dict)
    for index in sorted(range(len(findings)), key=lambda index: index != shown):
        for box, mark in _marks(findings[index], index, index == shown):
            marks[position[box]].setdefault(mark.role, mark)
    return {at: list(by_role.values()) for at, by_role in marks.items()}


def arrows(finding: Finding, position: Mapping[int, int]) -> list[Arrow]:
    text, latent = finding.traits.words.arrow, finding.severity == "latent"
    spoiled = (boxes_of(finding, "saved") or finding.damaged)[:1]
    pairs = [(w, s) for w in boxes_of(finding, "write") for s in spoiled if w != s]
    return [Arrow(position[w], position[s], text, latent) for w, s in pairs[:_MOST_ARROWS]]


def _marks(finding: Finding, index: int, shown: bool) -> Iterator[tuple[int, Mark]]:
    words, latent = finding.traits.words, finding.severity == "latent"
    saved = f"✕ {words.saved}"
    if latent:
        saved = f"▲ latent: {words.latent}"
    for label, number in numbered(finding):
        texts = {"saved": saved, "write": f"✎ {words.write} · line {label.line}", **_OTHER_ROLES}
        step = number if shown else None
        if label.box is not None and label.role == "cut":  # it is drawn as a write is
            text = f"✂ {words.write} · line {label.line}"
            yield label.box, Mark(index, "write", text, step, is_cut=True)
        elif label.box is not None and label.role in texts:
            yield label.box, Mark(index, label.role, texts[label.role], step, latent)
    for box in finding.damaged:
        yield box, Mark(index, "saved", saved, None, latent)
