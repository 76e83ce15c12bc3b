"""From a diagnosis to edits and advice. An edit is offered only where the trace shows it is safe.

`kinds/` says which strategies apply to each kind of fault, and `strategies/` has one file for
each. A strategy gives a `Repair`, which is an edit, or advice with example code. `joining` makes
one fix of the repairs of several faults. What happened is read from the diagnosis, and the rest
of this package only asks whether an edit is safe and how it is spelled.
"""

from inplace_magic.diagnose import Diagnosis
from inplace_magic.fixes import joining
from inplace_magic.fixes.kinds import plan_for
from inplace_magic.report import Fix
from inplace_magic.trace import Trace


def suggest(diagnosis: Diagnosis, trace: Trace) -> tuple[Fix, ...]:
    """The fixes for one finding, best first. Any document they edit joins `trace.documents`."""
    faults = diagnosis.faults
    if diagnosis.lead.fault.needed:
        faults = tuple(each for each in faults if each.fault.needed)
    plans = [plan_for(each, trace) for each in faults]
    for plan in plans:
        choices = plan.choices()
        if choices:
            return tuple(choices)
    following = []
    if diagnosis.lead.fault.severity == "error":
        following = [each for each in diagnosis.others if each.fault.needed]
    edits = joining.local_fixes(plans, following, trace)
    return tuple(plans[0].with_advice(edits))
