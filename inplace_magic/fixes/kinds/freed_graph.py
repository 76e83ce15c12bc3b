"""Fixes for a backward through a graph that has been freed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import assert_never

from inplace_magic.diagnose.causes import CarriedState, ComputedOnce, SharedGraph
from inplace_magic.diagnose.kinds.freed_graph import FreedGraphDiagnosis
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.strategies import detach_state, rerun_forward, two_losses
from inplace_magic.report import Fix


@dataclass
class FreedGraphPlan(Plan):
    """Every way out changes what is learned or what it costs, so the author has to choose."""

    diagnosis: FreedGraphDiagnosis

    def choices(self) -> list[Fix]:
        reuse, save = self.diagnosis.reuse, self.diagnosis.saved_by
        needed = self.diagnosis.fault.needed
        match reuse:
            case CarriedState():
                return detach_state.advice(reuse)
            case ComputedOnce() | SharedGraph():
                rerun = rerun_forward.for_each_backward(reuse.made_at, save, needed)
                first = self.diagnosis.fault.freed_by
                return [rerun, *two_losses.advice(reuse.carrier, first, needed)]
            case _:
                assert_never(reuse)
