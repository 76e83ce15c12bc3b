"""One file for each kind of fault. `overwritten` and `refused` hold what two kinds share."""

from typing import assert_never

from inplace_magic.diagnose.kinds.freed_graph import FreedGraphDiagnosis
from inplace_magic.diagnose.kinds.leaf_write import LeafWriteDiagnosis
from inplace_magic.diagnose.kinds.saved_mutated import SavedMutatedDiagnosis
from inplace_magic.diagnose.kinds.silent import SilentDiagnosis
from inplace_magic.diagnose.kinds.view_write import ViewWriteDiagnosis
from inplace_magic.trace import Fault, FreedGraph, LeafWrite, SavedMutated, SilentWrite, ViewWrite

KindDiagnosis = (
    SavedMutatedDiagnosis
    | SilentDiagnosis
    | FreedGraphDiagnosis
    | LeafWriteDiagnosis
    | ViewWriteDiagnosis
)


def examine(fault: Fault) -> KindDiagnosis:
    """Decide what happened in one fault."""
    match fault:
        case SavedMutated():
            return SavedMutatedDiagnosis.of(fault)
        case SilentWrite():
            return SilentDiagnosis.of(fault)
        case FreedGraph():
            return FreedGraphDiagnosis.of(fault)
        case LeafWrite():
            return LeafWriteDiagnosis.of(fault)
        case ViewWrite():
            return ViewWriteDiagnosis.of(fault)
        case _:
            assert_never(fault)
