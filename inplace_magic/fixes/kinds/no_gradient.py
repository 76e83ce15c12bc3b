"""Fixes for a gradient that did not arrive. None of them only silences PyTorch's error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from inplace_magic.diagnose.kinds.no_gradient import NoGradientDiagnosis
from inplace_magic.fixes import changes
from inplace_magic.fixes.kinds.base import Plan
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.strategies import uncut
from inplace_magic.report import Fix
from inplace_magic.trace import TorchCall


@dataclass
class NoGradientPlan(Plan):
    """An edit where one line alone cuts and nothing relies on that. Otherwise the advice stands."""

    diagnosis: NoGradientDiagnosis

    @property
    def needs_a_choice(self) -> bool:
        """Every edit changes what is learned, so none is joined with those of other faults."""
        return True

    def choices(self, writes: Sequence[TorchCall]) -> list[Choice]:
        fault = self.diagnosis.fault
        edit = uncut.edit_for(fault)
        if edit is None or not changes.are_sound(edit.changes):
            return []
        documents = tuple({change.document: None for change in edit.changes})
        if any(document.source.library for document in documents):
            return []
        effect = edit.effect or "The line computes what it did, and the gradient passes."
        fix = Fix(edit.title, "local", edits=changes.to_edits(edit.changes), explanation=effect)
        return [Choice(fix, documents)]
