"""Fixes for a backward through a graph that has been freed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from inplace_magic.diagnose.causes import SharedGraph
from inplace_magic.diagnose.kinds.freed_graph import FreedGraphDiagnosis
from inplace_magic.fixes import loop_choices
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.repair import Choice
from inplace_magic.trace import TorchCall


@dataclass
class FreedGraphPlan(Plan):
    """Every way out changes what is learned or what it costs, so the author has to choose."""

    diagnosis: FreedGraphDiagnosis

    @property
    def needs_a_choice(self) -> bool:
        return True

    def choices(self, writes: Sequence[TorchCall]) -> list[Choice]:
        reuse = self.diagnosis.reuse
        if isinstance(reuse, SharedGraph):
            return loop_choices.for_shared_graph(
                reuse, self.diagnosis.graph, self.diagnosis.fault.freed_by
            )
        return loop_choices.for_older_graph(reuse, was_freed=True)
