"""Advice that carries no edit, and its example code in the user's own words."""

from __future__ import annotations

import ast

from inplace_magic.code import syntax
from inplace_magic.code.source import Place
from inplace_magic.report import Fix
from inplace_magic.trace import TorchCall

MAX_CODE = 100


def advice(title: str, explanation: str, *lines: str) -> Fix:
    """Empty lines are left out of the example."""
    return Fix(title, "structural", explanation=explanation, example="\n".join(filter(None, lines)))


def beside(call: TorchCall | None, other: TorchCall | None) -> Place | None:
    """The call's line in the innermost function that it shares with the other call."""
    if call is None:
        return None
    if other is not None:
        for own, that in zip(call.source_frames, other.source_frames, strict=False):
            if own.node is not that.node:
                return own
    return call.user_place


def code(place: Place | None) -> str:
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
