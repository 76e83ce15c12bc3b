"""One way to repair one fault, before it is joined with those of the other faults."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from inplace_magic.fixes.changes import Changes

SAME_VALUES = "The forward values stay the same, and backward gets the values that were saved."
REACHES_BASE = "The write still reaches the whole tensor, and autograd can follow it."


class Rank(IntEnum):
    """Lower is better."""

    NATURAL = 0  # what an expert would write, and the trace shows it to be safe
    COPY = 1  # safe whoever else holds the tensor
    CLUMSY = 2  # safe, but longer or dearer
    LAST_RESORT = 3  # others hold the tensor, and none of the code that we can see reads them


@dataclass(frozen=True)
class Repair:
    """The changes to the text that repair one fault, with their cost and their effect."""

    way: str  # repairs of several faults that go the same way make one fix
    rank: Rank
    title: str
    changes: Changes
    extra_bytes: int | None = None
    explanation: str = SAME_VALUES

    @property
    def in_library(self) -> bool:
        return any(change.document.source.library for change in self.changes)
