"""What a strategy gives: a `Repair`, a `Proposal`, or the reason why it has neither."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ParamSpec, TypeVar

from inplace_magic.edits.changes import Changes, are_sound, in_library, to_edits
from inplace_magic.report import Fix, Scope
from inplace_magic.source import syntax
from inplace_magic.source.lookup import Document, Place

NO_OTHER_READER = "that no other code needs to see the write"
UNEDITABLE = "a line that would have to change cannot be edited as it is written"
REACHES_BASE = "The write still reaches the whole tensor, and autograd can follow it."

_P = ParamSpec("_P")
_T = TypeVar("_T")

MAX_CODE = 100


class Declined(Exception):
    """Why a strategy gives no edit, as a clause that a report can print."""


class Unfit(Declined):
    """The strategy is for another kind of program, so any other reason tells the reader more."""


def known(value: _T | None, reason: str = "the run does not show each line that matters") -> _T:
    if value is None:
        raise Declined(reason)
    return value


def source_of(place: Place | None) -> tuple[Document, ast.stmt]:
    if place is None or place.document is None or place.statement is None:
        raise Unfit("the source of a line that it would change is not available")
    return place.document, place.statement


class Attempts:
    """Calls the strategies for one fault, and keeps their reasons."""

    def __init__(self) -> None:
        self.refusals: list[Declined] = []

    def __call__(
        self, strategy: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T | None:
        try:
            return strategy(*args, **kwargs)
        except Declined as refusal:
            self.refusals.append(refusal.with_traceback(None))
            return None

    def decline(self, reason: str) -> None:
        self.refusals.append(Declined(reason))

    @property
    def reason(self) -> str:
        """That of the first strategy which fitted the fault."""
        ordered = sorted(self.refusals, key=lambda refusal: isinstance(refusal, Unfit))
        return str(ordered[0]) if ordered else "none is known for this form of the fault"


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

    def __post_init__(self) -> None:
        if not are_sound(self.changes):
            raise Declined(UNEDITABLE)

    @property
    def in_library(self) -> bool:
        return in_library(self.changes)

    def as_side(self) -> Proposal:
        """For a choice, which asks the author in place of assuming what was meant."""
        return Proposal.of(self.changes, "choice", self.title, self.explanation)


@dataclass(frozen=True)
class Proposal:
    """A structural fix, which is the author's to choose. It stands alone, and is never joined."""

    fix: Fix
    documents: tuple[Document, ...] = ()  # those that it edits
    draws_anew: bool = False  # it repeats code that draws random numbers

    @classmethod
    def of(cls, changes: Changes, scope: Scope, title: str, explanation: str) -> Proposal:
        fix = Fix(title, scope, edits=to_edits(changes), explanation=explanation)
        return cls(fix, tuple(change.document for change in changes))

    @classmethod
    def in_words(cls, title: str, explanation: str) -> Proposal:
        """For what no edit is shown to do safely. Example code would be pasted, so it has none."""
        return cls(Fix(title, "structural", explanation=explanation))


def as_choice(likelier: Proposal, other: Proposal) -> list[Proposal]:
    """Two edits that both fit the run, and that compute different things."""
    return [replace(side, fix=replace(side.fix, scope="choice")) for side in (likelier, other)]


def as_written(edit: Proposal, effect: str) -> Proposal:
    """A local edit, as the side of a choice that keeps the values and gradients of the code."""
    explanation = f"{effect} {edit.fix.assumption}".rstrip()
    return replace(edit, fix=replace(edit.fix, explanation=explanation, keeps_values=True))


def with_example(title: str, explanation: str, *lines: str) -> Proposal:
    """Empty lines are left out of the example."""
    example = "\n".join(filter(None, lines))
    return Proposal(Fix(title, "structural", explanation=explanation, example=example))


def code_at(place: Place | None) -> str:
    """The statement at this place, on one line."""
    if place is None:
        return ""
    text = place.code
    if place.statement is not None and syntax.is_simple(place.statement):
        text = ast.unparse(place.statement)
    return shortened(text)


def shortened(text: str) -> str:
    if len(text) > MAX_CODE:
        return f"{text[: MAX_CODE - 3]}..."
    return text
