"""Words for a run's first losses, by which the two sides of a choice can be told apart."""

from __future__ import annotations

from inplace_magic.quantities import counted
from inplace_magic.verify.runs import RunResult

MOST_LOSSES = 3


def added_to(reason: str, result: RunResult) -> str:
    series = list(result.losses.values())[:MOST_LOSSES]
    if not series:
        return reason
    if len(series) > 1:
        courses = "; ".join(map(_course, series))
        return f"{reason}. The losses, in the order of their backwards, are {courses}"
    (values,) = series
    during = f" over {counted(len(values), 'backward')}" if len(values) > 1 else ""
    return f"{reason}. The loss is {_course(values)}{during}"


def _course(values: list[float]) -> str:
    first, last = f"{values[0]:.4g}", f"{values[-1]:.4g}"
    if len(values) == 1:
        return first
    return f"always {first}" if len(set(values)) == 1 else f"{first} and then {last}"
