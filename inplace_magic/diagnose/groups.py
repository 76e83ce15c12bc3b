"""Which faults make one finding."""

from __future__ import annotations

from collections.abc import Sequence

from inplace_magic.diagnose.flows import SourceLine
from inplace_magic.diagnose.kinds.base import AnyDiagnosis
from inplace_magic.diagnose.places import shown_place
from inplace_magic.trace import NoGradient, SavedMutated, SilentWrite

Group = Sequence[AnyDiagnosis]


def grouped(examined: Group) -> list[Group]:
    """One group for each set of lines to change: a `step()` spoils a tensor in every layer.

    The steps that spoil one backward's graph are one group too, since one repair serves them all.
    """
    groups: list[tuple[set[SourceLine], list[AnyDiagnosis]]] = []
    for each in sorted(_without_lesser_warnings(_without_echoes(examined)), key=_claim_to_lead):
        lines = lines_to_change(each)
        if isinstance(each.fault, NoGradient):  # each has parameters of its own
            groups.append((set(), [each]))
            continue
        for known, group in groups:
            alike = type(group[0]) is type(each) and bool(group[0].culprits) == bool(each.culprits)
            if alike and (lines == known or (lines and lines <= known)):
                group.append(each)
                break
        else:
            groups.append((lines, [each]))
    return _steps_folded(sorted((group for _, group in groups), key=_order))


def _without_echoes(examined: Group) -> Group:
    """One op can save memory twice, as cuDNN's RNN does its weights and their flat buffer.

    The buffer has a version counter of its own, but the write is one that PyTorch notices.
    """
    noticed = {_story(each) for each in examined if isinstance(each.fault, SavedMutated)}
    kept = []
    for each in examined:
        by_alias = isinstance(each.fault, SilentWrite) and each.fault.route == "data"
        if not (by_alias and each.saved_by and _story(each) in noticed):
            kept.append(each)
    return kept


def _without_lesser_warnings(examined: Group) -> Group:
    """A collective that has also spoiled a saved tensor is an error, with the same fixes."""
    errors = [
        lines_to_change(each)
        for each in examined
        if each.collective and each.fault.severity == "error"
    ]
    return [
        each
        for each in examined
        if not (
            each.fault.severity == "warning" and each.culprits and lines_to_change(each) in errors
        )
    ]


def _story(diagnosis: AnyDiagnosis) -> tuple[object, ...]:
    saved_at = diagnosis.saved_by.time if diagnosis.saved_by else None
    return saved_at, frozenset(lines_to_change(diagnosis))


def _claim_to_lead(diagnosis: AnyDiagnosis) -> tuple[bool, int, float]:
    fault = diagnosis.fault
    size = fault.error_size if isinstance(fault, SilentWrite) else None
    return fault.severity != "error", -len(diagnosis.culprits), -(size or 0)


def _steps_folded(groups: Sequence[Group]) -> list[Group]:
    """Errors come first in `groups`, so each is met before the latent faults that join it."""
    folded: list[list[AnyDiagnosis]] = []
    by_backward: dict[int | None, list[AnyDiagnosis]] = {}
    for group in groups:
        backwards = [time for time in map(_spoiled_backward, group) if time is not None]
        is_error = group[0].fault.severity == "error"
        if is_error:
            backwards = [time for time in backwards if time == _spoiled_backward(group[0])]
        host = next((by_backward[time] for time in backwards if time in by_backward), None)
        if host is not None:
            host.extend(group)
            continue
        folded.append(list(group))
        if is_error and backwards:
            by_backward[backwards[0]] = folded[-1]
    return list(folded)


def _spoiled_backward(diagnosis: AnyDiagnosis) -> int | None:
    """The time of the backward that needs the tensor, if it is a weight that was updated."""
    fault, tensor = diagnosis.fault, diagnosis.tensor
    if not (isinstance(fault, SavedMutated) and fault.needed and diagnosis.culprits):
        return None
    write = diagnosis.culprits[0]
    is_weight = tensor is not None and (tensor.is_leaf or tensor.owner == "parameter")
    if not write.modules and (is_weight or write.runs_inside("optimizer")):
        return fault.needed.time
    return None


def _order(group: Group) -> tuple[bool, int]:
    lead = group[0]
    first = next(iter(lead.culprits), lead.fault.needed)
    return lead.fault.severity != "error", first.time if first else 0


def lines_to_change(diagnosis: AnyDiagnosis) -> set[SourceLine]:
    lines = set()
    for call in diagnosis.culprits or [diagnosis.saved_by]:
        place = shown_place(call) if call else None
        if place and place.document:
            lines.add((place.document.key, place.line))
    return lines
