"""What the plan for every kind of fault can be asked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Choice, Repair
from inplace_magic.trace import TorchCall


class Plan:
    """The strategies that apply to one fault. A kind overrides the parts that it has."""

    must_be_whole: ClassVar[bool] = False  # an edit must repair every fault of the finding

    @property
    def needs_a_choice(self) -> bool:
        """Whether the author has to decide what was meant, which rules out any repair."""
        return False

    def choices(self, writes: Sequence[TorchCall]) -> list[Choice]:
        """The ways out, if it needs a choice. `writes` are those of all faults in its backward."""
        return []

    def candidates(self) -> Iterator[Repair]:
        """The repairs of every strategy that applies, in any order."""
        return iter(())

    def with_advice(self, edits: list[Choice]) -> list[Choice]:
        """The finding's fixes, given the edits that could be made."""
        return edits

    def repairs(self) -> list[Repair]:
        """The sound candidates, best first, and those in the user's own code before any other."""
        if self.needs_a_choice:
            return []
        found = [each for each in self.candidates() if changes.are_sound(each.changes)]
        found.sort(key=lambda each: (each.in_library, each.rank))
        return found
