"""One way to repair one fault, before it is joined with those of the other faults."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from enum import IntEnum

from inplace_magic.code.source import Document
from inplace_magic.fixes.changes import Changes
from inplace_magic.report import Fix

NO_OTHER_READER = "that no other code needs to see the write"
REACHES_BASE = "The write still reaches the whole tensor, and autograd can follow it."


class Rank(IntEnum):
    """Lower is better."""

    NATURAL = 0  # what an expert would write, and the trace shows it to be safe
    COPY = 1  # safe whoever else holds the tensor
    CLUMSY = 2  # safe, but longer or dearer
    LAST_RESORT = 3  # others hold the tensor, and none of the code that we can see reads them
    BLUNT = 4  # safe, and copies all that a statement saves
    UNPROVEN = 5  # nothing in the run speaks against it. It is offered only to be verified


@dataclass(frozen=True)
class Repair:
    """The changes to the text that repair one fault, with their cost and their effect."""

    way: str  # repairs of several faults that go the same way make one fix
    rank: Rank
    title: str
    changes: Changes
    extra_bytes: int | None
    explanation: str
    assumes: str = ""  # what the run and the source could not show, as a clause

    @property
    def in_library(self) -> bool:
        return any(change.document.source.library for change in self.changes)


@dataclass(frozen=True)
class Choice:
    """A structural fix, which is the author's to choose. It stands alone, and is never joined."""

    fix: Fix
    documents: tuple[Document, ...] = ()  # those that it edits
    draws_anew: bool = False  # it repeats code that draws random numbers

    @classmethod
    def in_words(cls, title: str, explanation: str) -> Choice:
        """For what no edit is shown to do safely. Example code would be pasted, so it has none."""
        return cls(Fix(title, "structural", explanation=explanation))

    def drawing_anew(self) -> Choice:
        return dataclasses.replace(self, draws_anew=True)
