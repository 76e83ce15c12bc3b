"""Writes that the user has declared deliberate."""

from __future__ import annotations

import re

from inplace_magic.code.source import Place
from inplace_magic.options import Options
from inplace_magic.trace import Fault, Step

_IGNORE = re.compile(r"#.*\bautograd-check:\s*ignore\b")


def is_accepted(fault: Fault, options: Options) -> bool:
    """What PyTorch raises for cannot be accepted: the run stops there regardless."""
    if not fault.writes or (fault.kind != "silent" and fault.severity == "error"):
        return False
    return all(_is_deliberate(write.step, options) for write in fault.writes)


def _is_deliberate(step: Step, options: Options) -> bool:
    if any(_has_comment(place) for place in (step.place, step.user_place) if place):
        return True
    return any(_is_within(step, name) for name in options.ignore)


def _has_comment(place: Place) -> bool:
    statement = place.statement
    lines = range(place.line, place.line + 1)
    if statement is not None and not hasattr(statement, "body"):
        lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    document = place.document
    return document is not None and any(_IGNORE.search(document.line(line)) for line in lines)


def _is_within(step: Step, name: str) -> bool:
    """`name` is a Python module or package, or an `nn.Module` by its class or its path."""
    if any(name == each.kind or f"{each.path}.".startswith(f"{name}.") for each in step.modules):
        return True
    place = step.place
    # From the line that is blamed inwards: the package that merely calls it is not the writer.
    inner = step.stack[step.stack.index(place) :] if place else step.stack
    return any(f"{each.module}.".startswith(f"{name}.") for each in inner)
