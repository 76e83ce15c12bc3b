"""One module for each kind of fault: its causes, its words and its plan of fixes.

`overwritten.py` and `refused.py` hold what two kinds share.
"""

from typing import assert_never

from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.kinds.base import AnyDiagnosis
from inplace_magic.kinds.freed_graph import FreedGraphDiagnosis
from inplace_magic.kinds.leaf_write import LeafWriteDiagnosis
from inplace_magic.kinds.no_gradient import NoGradientDiagnosis
from inplace_magic.kinds.non_finite import NonFiniteDiagnosis
from inplace_magic.kinds.saved_mutated import SavedMutatedDiagnosis
from inplace_magic.kinds.silent import SilentDiagnosis
from inplace_magic.kinds.unsaved import UnsavedDiagnosis
from inplace_magic.kinds.view_write import ViewWriteDiagnosis
from inplace_magic.kinds.wrong_step import WrongStepDiagnosis
from inplace_magic.trace import (
    Fault,
    FreedGraph,
    LeafWrite,
    NoGradient,
    NonFinite,
    SavedMutated,
    SilentWrite,
    Trace,
    UnsavedWrite,
    ViewWrite,
    WrongStep,
)


def examine(fault: Fault, trace: Trace) -> AnyDiagnosis:
    """Decide what happened in one fault."""
    graph = None
    if fault.needed is not None and fault.needed.time in trace.snapshots:
        graph = BackwardGraph(trace.snapshots[fault.needed.time], fault.needed)
    match fault:
        case SavedMutated():
            return SavedMutatedDiagnosis.of(fault, graph)
        case SilentWrite():
            return SilentDiagnosis.of(fault, graph)
        case UnsavedWrite():
            return UnsavedDiagnosis.of(fault)
        case FreedGraph():
            return FreedGraphDiagnosis.of(fault, graph)
        case LeafWrite():
            return LeafWriteDiagnosis.of(fault, trace.backwards)
        case ViewWrite():
            return ViewWriteDiagnosis.of(fault)
        case NoGradient():
            return NoGradientDiagnosis.of(fault)
        case WrongStep():
            return WrongStepDiagnosis.of(fault)
        case NonFinite():
            return NonFiniteDiagnosis.of(fault)
        case _:
            assert_never(fault)
