"""One file for each kind of fault, which says what strategies apply to it."""

from typing import assert_never

from inplace_magic.diagnose.kinds import KindDiagnosis
from inplace_magic.diagnose.kinds.freed_graph import FreedGraphDiagnosis
from inplace_magic.diagnose.kinds.leaf_write import LeafWriteDiagnosis
from inplace_magic.diagnose.kinds.no_gradient import NoGradientDiagnosis
from inplace_magic.diagnose.kinds.saved_mutated import SavedMutatedDiagnosis
from inplace_magic.diagnose.kinds.silent import SilentDiagnosis
from inplace_magic.diagnose.kinds.unsaved import UnsavedDiagnosis
from inplace_magic.diagnose.kinds.view_write import ViewWriteDiagnosis
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.kinds.freed_graph import FreedGraphPlan
from inplace_magic.fixes.kinds.leaf_write import LeafWritePlan
from inplace_magic.fixes.kinds.no_gradient import NoGradientPlan
from inplace_magic.fixes.kinds.saved_mutated import SavedMutatedPlan
from inplace_magic.fixes.kinds.silent import SilentPlan
from inplace_magic.fixes.kinds.unsaved import UnsavedPlan
from inplace_magic.fixes.kinds.view_write import ViewWritePlan
from inplace_magic.trace import Trace


def plan_for(diagnosis: KindDiagnosis, trace: Trace) -> Plan:
    match diagnosis:
        case SavedMutatedDiagnosis():
            return SavedMutatedPlan(diagnosis)
        case SilentDiagnosis():
            return SilentPlan(diagnosis)
        case UnsavedDiagnosis():
            return UnsavedPlan(diagnosis)
        case FreedGraphDiagnosis():
            return FreedGraphPlan(diagnosis)
        case LeafWriteDiagnosis():
            return LeafWritePlan(diagnosis, trace)
        case ViewWriteDiagnosis():
            return ViewWritePlan(diagnosis)
        case NoGradientDiagnosis():
            return NoGradientPlan(diagnosis)
        case _:
            assert_never(diagnosis)
