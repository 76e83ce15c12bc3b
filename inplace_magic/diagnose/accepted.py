"""Writes and cuts that the user has declared deliberate."""

from __future__ import annotations

import re
from collections.abc import Sequence

from inplace_magic.code import syntax
from inplace_magic.code.source import Place
from inplace_magic.options import Options
from inplace_magic.trace import TorchCall

_IGNORE = re.compile(r"#.*\bautograd-check:\s*ignore\b")


def are_deliberate(writes: Sequence[TorchCall], options: Options) -> bool:
    """False where no write was seen, since nobody can have vouched for it."""
    return bool(writes) and all(_is_deliberate(call, options) for call in writes)


def lie_in_ignored_modules(parameters: Sequence[str], options: Options) -> bool:
    paths = tuple(f"{name}." for name in options.ignore)
    return bool(parameters) and all(f"{each}.".startswith(paths) for each in parameters)


def _is_deliberate(call: TorchCall, options: Options) -> bool:
    if _has_comment(call.place) or _has_comment(call.user_place):
        return True
    return any(_is_within(call, name) for name in options.ignore)


def _has_comment(place: Place | None) -> bool:
    if place is None or place.document is None:
        return False
    statement = place.statement
    lines = range(place.line, place.line + 1)
    if statement is not None and syntax.is_simple(statement):
        lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    return any(_IGNORE.search(place.document.line(line)) for line in lines)


def _is_within(call: TorchCall, name: str) -> bool:
    """`name` is a Python module or package, or an `nn.Module` by its class or its path."""
    if any(name == each.kind or f"{each.path}.".startswith(f"{name}.") for each in call.modules):
        return True
    frames = call.stack
    if call.place:
        # From the line that is blamed inwards: the package that merely calls it is not the writer.
        frames = frames[frames.index(call.place) :]
    return any(f"{each.module}.".startswith(f"{name}.") for each in frames)
