"""From a diagnosis to edits and advice. Each edit says what the trace could not show.

`kinds/` says which strategies apply to each kind of fault, and `strategies/` has one file for
each. A strategy gives a `Repair`, which is a local edit, or a `Choice`, which is structural and
may be in words. `joining` makes one fix of the repairs of several faults, and `loop_choices` ranks
the choices for a training loop. What happened is read from the diagnosis, and the rest of this
package only asks whether an edit is safe and how it is spelled.
"""

from inplace_magic.diagnose import Diagnosis
from inplace_magic.diagnose.causes import EarlyStep, OtherThread
from inplace_magic.fixes import joining
from inplace_magic.fixes.assumptions import preferred_if_verified, without_assumptions
from inplace_magic.fixes.kinds import plan_for
from inplace_magic.fixes.repair import Choice
from inplace_magic.report import Fix
from inplace_magic.trace import TorchCall, Trace

__all__ = ["preferred_if_verified", "suggest", "without_assumptions"]


def suggest(diagnosis: Diagnosis, trace: Trace, *, to_verify: bool = False) -> tuple[Fix, ...]:
    """The fixes for one finding, best first. Any document they edit joins `trace.documents`.

    `to_verify` adds a removal of the write that only a run can show to be safe.
    """
    choices = _choices(diagnosis, trace, to_verify)
    for choice in choices:
        for document in choice.documents:
            trace.documents.setdefault(document.key, document)
    return tuple(choice.fix for choice in choices)


def _choices(diagnosis: Diagnosis, trace: Trace, to_verify: bool) -> list[Choice]:
    faults = diagnosis.faults
    if any(place.edited for each in faults for call in each.calls for place in call.stack):
        return []  # whether an edit is safe depends on code that can no longer be read
    if any(each.cause(OtherThread) for each in faults):
        return []
    if diagnosis.lead.fault.needed:
        faults = tuple(each for each in faults if each.fault.needed)
    plans = [plan_for(each, trace) for each in faults]
    for fault, plan in zip(faults, plans, strict=True):
        if plan.needs_a_choice:
            return plan.choices(_writes_before(fault.fault.needed, diagnosis) or fault.culprits)
    following = []
    if diagnosis.lead.fault.severity == "error":
        following = [each for each in diagnosis.others if each.fault.needed]
    edits = joining.local_fixes(faults, following, trace, to_verify)
    return plans[0].with_advice([Choice(fix) for fix in edits])


def _writes_before(backward: TorchCall | None, diagnosis: Diagnosis) -> list[TorchCall]:
    """The updates that spoiled this backward's graph. One edit must come after them all."""
    writes: list[TorchCall] = []
    for each in (*diagnosis.faults, *diagnosis.others):
        needed = each.fault.needed
        if backward and needed and needed.time == backward.time and each.cause(EarlyStep):
            writes += each.culprits
    return writes
