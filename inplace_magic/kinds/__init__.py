"""One module for each kind of fault: its causes, its words and its plan of fixes.

`overwritten.py` and `refused.py` hold what two kinds share.
"""

from typing import assert_never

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
    match fault:
        case SavedMutated():
            return SavedMutatedDiagnosis(fault, trace)
        case SilentWrite():
            return SilentDiagnosis(fault, trace)
        case UnsavedWrite():
            return UnsavedDiagnosis(fault, trace)
        case FreedGraph():
            return FreedGraphDiagnosis(fault, trace)
        case LeafWrite():
            return LeafWriteDiagnosis(fault, trace)
        case ViewWrite():
            return ViewWriteDiagnosis(fault, trace)
        case NoGradient():
            return NoGradientDiagnosis(fault, trace)
        case WrongStep():
            return WrongStepDiagnosis(fault, trace)
        case NonFinite():
            return NonFiniteDiagnosis(fault, trace)
        case _:
            assert_never(fault)
