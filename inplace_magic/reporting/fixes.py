"""The fixes of one finding: the proposals of its kind, or the repairs of its faults, joined."""

from inplace_magic.diagnose.write_causes import OTHER_THREAD, EarlyStep
from inplace_magic.edits import changes
from inplace_magic.edits.changes import Change
from inplace_magic.edits.repair import Proposal, Rank, Repair
from inplace_magic.kinds.base import AnyDiagnosis
from inplace_magic.quantities import counted
from inplace_magic.report import Fix
from inplace_magic.reporting.findings import Diagnosis, Group
from inplace_magic.trace import TorchCall, Trace

MAX_EDITED_WAYS = 3
_REMOVALS = ("out-of-place", "flag")


def suggest(diagnosis: Diagnosis, trace: Trace, *, to_verify: bool = False) -> tuple[Fix, ...]:
    """The fixes for one finding, best first. Any document they edit joins `trace.documents`.

    `to_verify` adds a removal of the write that only a run can show to be safe.
    """
    proposals = _proposals(diagnosis, to_verify)
    for proposal in proposals:
        for document in proposal.documents:
            trace.documents.setdefault(document.key, document)
    return tuple(proposal.fix for proposal in proposals)


def _proposals(diagnosis: Diagnosis, to_verify: bool) -> list[Proposal]:
    faults = diagnosis.faults
    if any(place.edited for fault in faults for call in fault.calls for place in call.stack):
        diagnosis.lead.attempt.decline("a file has changed since it was imported")
        return []
    if any(OTHER_THREAD in fault.causes for fault in faults):
        diagnosis.lead.attempt.decline("the source does not show in which order the threads run")
        return []
    if diagnosis.lead.fault.needed:
        faults = tuple(fault for fault in faults if fault.fault.needed)
    for fault in faults:
        if fault.needs_restructuring:
            return fault.proposals(_writes_before(fault.fault.needed, diagnosis) or fault.culprits)
    following = []
    if diagnosis.lead.fault.severity == "error":
        following = [each for each in diagnosis.others if each.fault.needed]
    return faults[0].with_advice(_local_fixes(faults, following, to_verify))


def _writes_before(backward: TorchCall | None, diagnosis: Diagnosis) -> list[TorchCall]:
    """The updates that spoiled this backward's graph. One edit must come after them all."""
    writes: list[TorchCall] = []
    for each in (*diagnosis.faults, *diagnosis.others):
        needed = each.fault.needed
        if backward and needed and needed.time == backward.time and each.cause(EarlyStep):
            writes += each.culprits
    return writes


def why_no_edit(diagnosis: Diagnosis) -> str:
    """Once `suggest` has tried the strategies, and found none. Only where the code is broken."""
    if diagnosis.finding.severity == "latent" or diagnosis.accepted:
        return ""
    tried = next((fault for fault in diagnosis.faults if fault.attempt.refusals), diagnosis.lead)
    reason = tried.attempt.reason
    return f"{reason[0].upper()}{reason[1:]}."


def _local_fixes(faults: Group, following: Group, to_verify: bool) -> list[Proposal]:
    """`following` are the faults of other findings that a backward needs."""
    leading, *rest = (_offered(fault.repairs, to_verify) for fault in faults)
    must_be_whole = faults[0].must_be_whole
    if faults[0].repairs and not leading:
        faults[0].attempt.decline("the source does not show that no other code needs the write")
    if leading and must_be_whole and not all(rest):
        faults[0].attempt.decline("it would leave another tensor spoiled, and the gradient wrong")
        return []
    fixes: dict[object, tuple[bool, Proposal]] = {}  # each with whether it needs hooks
    for first in leading:
        chosen = [first]
        joined = [_join(chosen, _same_way(first, repairs)) for repairs in rest if repairs]
        if must_be_whole and not all(joined):
            continue
        own = len(chosen)
        for diagnosis in following:
            repairs = diagnosis.repairs
            best = next((repair for repair in repairs if repair.rank < Rank.UNPROVEN), None)
            if best and _belongs(chosen, diagnosis, best):
                _join(chosen, best)
        further = len(chosen) - own
        chosen = _without_redundant_clones(chosen)
        proposal = _proposal(chosen, further)
        fixes.setdefault(proposal.fix.edits, (any(map(_copies_all, chosen)), proposal))
    return [proposal for _, proposal in sorted(fixes.values(), key=lambda pair: pair[0])]


def _copies_all(repair: Repair) -> bool:
    return repair.rank is Rank.BLUNT


def _without_redundant_clones(chosen: list[Repair]) -> list[Repair]:
    """Hooks around a statement already copy whatever a clone in that statement would."""
    wrapped = changes.lines_of(_changes_of(list(filter(_copies_all, chosen))))
    kept = []
    for repair in chosen:
        is_a_clone = repair.way in ("clone-operand", "clone-result")
        if not (is_a_clone and changes.lines_of(repair.changes) <= wrapped):
            kept.append(repair)
    return kept


def _offered(repairs: list[Repair], to_verify: bool) -> list[Repair]:
    """The best in the user's own code, and the best patch for an installed package."""
    own = _worth_showing([repair for repair in repairs if not repair.in_library])
    upstream = _worth_showing([repair for repair in repairs if repair.in_library])
    offered = [*own[:MAX_EDITED_WAYS], *upstream[: 1 if own else MAX_EDITED_WAYS]]
    if to_verify:
        offered += (each for each in repairs if each.way in _REMOVALS and each not in offered)
    return offered


def _worth_showing(repairs: list[Repair]) -> list[Repair]:
    good = [repair for repair in repairs if repair.rank < Rank.LAST_RESORT]
    return good or [repair for repair in repairs if repair.rank < Rank.UNPROVEN]


def _changes_of(repairs: list[Repair]) -> list[Change]:
    return [change for repair in repairs for change in repair.changes]


def _same_way(first: Repair, repairs: list[Repair]) -> Repair:
    return next((repair for repair in repairs if repair.way == first.way), repairs[0])


def _join(chosen: list[Repair], repair: Repair) -> bool:
    """Add the repair unless it collides with one that is there, and say whether it is covered."""
    present = _changes_of(chosen)
    if set(repair.changes) <= set(present):
        return True
    fits = changes.are_sound([*present, *repair.changes])
    if fits:
        chosen.append(repair)
    return fits


def _belongs(chosen: list[Repair], diagnosis: AnyDiagnosis, repair: Repair) -> bool:
    """What the failed backward would have met next is repaired too, so the cell comes out clean.

    Another error's repair joins only if it is on the same line: an edit replaces whole lines, so
    two findings must agree on that line's text.
    """
    if diagnosis.fault.severity == "latent":
        return True
    return bool(changes.lines_of(_changes_of(chosen)) & changes.lines_of(repair.changes))


def _proposal(chosen: list[Repair], further: int) -> Proposal:
    every = _changes_of(chosen)
    explanation = chosen[0].explanation
    if further:
        faults = counted(further, "more fault")
        explanation += f" It also repairs {faults} that this backward would meet."
    if any(repair.in_library for repair in chosen):
        explanation += " The line is in an installed package: this is the patch for its authors."
    assumed = dict.fromkeys(repair.assumes for repair in chosen if repair.assumes)
    assumption = f"It assumes {', and '.join(assumed)}." if assumed else ""
    sizes = [repair.extra_bytes for repair in chosen]
    fix = Fix(
        chosen[0].title,
        "local",
        edits=changes.to_edits(every),
        explanation=f"{explanation} {assumption}".rstrip(),
        extra_bytes=None if None in sizes else sum(filter(None, sizes)),
        assumption=assumption,
        removes_write=chosen[0].way in _REMOVALS,
    )
    return Proposal(fix, tuple(change.document for change in every))
