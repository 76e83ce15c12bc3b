"""What an edit takes for granted until `--verify` has run it."""

from __future__ import annotations

import dataclasses

from inplace_magic.report import Fix

OUT_OF_PLACE = "make a new tensor instead"
FLAG_OFF = "with `inplace=False`"
_OPENING = " It assumes "


def sentence(assumed: str) -> str:
    """The end of an explanation."""
    return f"{_OPENING}{assumed}."


def without_assumptions(fix: Fix) -> Fix:
    """For a fix that has been verified."""
    return dataclasses.replace(fix, explanation=fix.explanation.partition(_OPENING)[0])


def preferred_if_verified(fix: Fix) -> bool:
    """Whether it removes the write, as a maintainer would, where the others add a clone."""
    return bool(fix.edits) and fix.title.endswith((OUT_OF_PLACE, FLAG_OFF))
