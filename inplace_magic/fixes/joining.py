"""Joins the repairs of a finding's faults into fixes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from inplace_magic.diagnose.kinds import KindDiagnosis
from inplace_magic.fixes import assumptions, changes
from inplace_magic.fixes.changes import Change
from inplace_magic.fixes.kinds import plan_for
from inplace_magic.fixes.repair import Rank, Repair
from inplace_magic.quantities import counted
from inplace_magic.report import Fix
from inplace_magic.trace import Trace

MAX_EDITED_WAYS = 3
_REMOVALS = ("out-of-place", "flag")


# Each finding asks for the repairs of the others' faults too.
_repairs: weakref.WeakKeyDictionary[KindDiagnosis, list[Repair]] = weakref.WeakKeyDictionary()


def local_fixes(
    faults: Sequence[KindDiagnosis],
    following: Sequence[KindDiagnosis],
    trace: Trace,
    to_verify: bool,
) -> list[Fix]:
    """`following` are the faults of other findings that a backward needs."""
    leading, *rest = (_offered(_repairs_of(each, trace), to_verify) for each in faults)
    must_be_whole = plan_for(faults[0], trace).must_be_whole
    if not leading or (must_be_whole and not all(rest)):
        return []
    fixes: dict[object, Fix] = {}
    for first in leading:
        chosen = [first]
        joined = [_join(chosen, _same_way(first, repairs)) for repairs in rest if repairs]
        if must_be_whole and not all(joined):
            continue
        own = len(chosen)
        for diagnosis in following:
            repairs = _repairs_of(diagnosis, trace)
            best = next((each for each in repairs if each.rank < Rank.UNPROVEN), None)
            if best and _belongs(chosen, diagnosis, best):
                _join(chosen, best)
        fix = _fix(chosen, len(chosen) - own, trace)
        fixes.setdefault(fix.edits, fix)
    return list(fixes.values())


def _repairs_of(diagnosis: KindDiagnosis, trace: Trace) -> list[Repair]:
    if diagnosis not in _repairs:
        _repairs[diagnosis] = plan_for(diagnosis, trace).repairs()
    return _repairs[diagnosis]


def _offered(repairs: list[Repair], to_verify: bool) -> list[Repair]:
    """The best in the user's own code, and the best patch for an installed package."""
    own = _worth_showing([each for each in repairs if not each.in_library])
    upstream = _worth_showing([each for each in repairs if each.in_library])
    offered = [*own[:MAX_EDITED_WAYS], *upstream[: 1 if own else MAX_EDITED_WAYS]]
    if to_verify:
        offered += (each for each in repairs if each.way in _REMOVALS and each not in offered)
    return offered


def _worth_showing(repairs: list[Repair]) -> list[Repair]:
    good = [each for each in repairs if each.rank < Rank.LAST_RESORT]
    return good or [each for each in repairs if each.rank < Rank.UNPROVEN]


def _changes_of(repairs: list[Repair]) -> list[Change]:
    return [change for each in repairs for change in each.changes]


def _same_way(first: Repair, repairs: list[Repair]) -> Repair:
    return next((each for each in repairs if each.way == first.way), repairs[0])


def _join(chosen: list[Repair], repair: Repair) -> bool:
    """Add the repair unless it collides with one that is there, and say whether it is covered."""
    present = _changes_of(chosen)
    if set(repair.changes) <= set(present):
        return True
    fits = changes.are_sound([*present, *repair.changes])
    if fits:
        chosen.append(repair)
    return fits


def _belongs(chosen: list[Repair], diagnosis: KindDiagnosis, repair: Repair) -> bool:
    """What the failed backward would have met next is repaired too, so the cell comes out clean.

    Another error's repair joins only if it is on the same line: an edit replaces whole lines, so
    two findings must agree on that line's text.
    """
    if diagnosis.fault.severity == "latent":
        return True
    return bool(changes.lines_of(_changes_of(chosen)) & changes.lines_of(repair.changes))


def _fix(chosen: list[Repair], further: int, trace: Trace) -> Fix:
    every = _changes_of(chosen)
    for change in every:
        trace.documents.setdefault(change.key, change.document)
    explanation = chosen[0].explanation
    if further:
        faults = counted(further, "more fault")
        explanation += f" It also repairs {faults} that this backward would meet."
    if any(each.in_library for each in chosen):
        explanation += " The line is in an installed package: this is the patch for its authors."
    assumed = dict.fromkeys(each.assumes for each in chosen if each.assumes)
    if assumed:
        explanation += assumptions.sentence(", and ".join(assumed))
    sizes = [each.extra_bytes for each in chosen]
    return Fix(
        chosen[0].title,
        "local",
        edits=changes.to_edits(every),
        explanation=explanation,
        extra_bytes=None if None in sizes else sum(filter(None, sizes)),
    )
