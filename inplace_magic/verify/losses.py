"""The first values of a run's losses, by which the two sides of a choice can be told apart."""

from __future__ import annotations

import traceback

from torch import Tensor

from inplace_magic.capture import EndedBackward, is_own
from inplace_magic.quantities import counted
from inplace_magic.source import lookup
from inplace_magic.verify.runs import AFTER_FAULT, RunResult

MOST_LOSSES = 3


def note(losses: dict[int, list[float]], ended: EndedBackward) -> None:
    """Every run goes on for `AFTER_FAULT` backwards, so that many are alike in all of them."""
    outputs = ended.request.outputs
    if ended.returned != () or len(outputs) != 1 or sum(map(len, losses.values())) >= AFTER_FAULT:
        return
    loss = outputs[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        return
    frames = (frame for frame, _ in traceback.walk_stack(None) if not is_own(frame.f_code))
    users = (frame for frame in frames if lookup.origin_of(frame.f_code.co_filename) == "user")
    stack = hash(tuple((id(frame.f_code), frame.f_lineno) for frame in users))
    losses.setdefault(stack, []).append(loss.item())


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
