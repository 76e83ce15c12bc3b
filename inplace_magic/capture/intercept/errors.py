"""Offers an error to the detectors. It passes through several of our frames, and counts once."""

from __future__ import annotations

from inplace_magic.capture.detectors.base import FailedCall
from inplace_magic.capture.monitor import Monitor
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.torch_api import messages
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op, tensor_arguments

_MARK = "inplace_magic_seen"


def mark_explained(error: RuntimeError) -> None:
    setattr(error, _MARK, True)


def is_explained(error: RuntimeError) -> bool:
    return hasattr(error, _MARK)


@guarded
def explain_call(
    monitor: Monitor, error: RuntimeError, op: Op, args: Args, kwargs: Kwargs, placed: bool = False
) -> None:
    if is_explained(error):
        return
    arguments = tensor_arguments(args, kwargs)
    failed = FailedCall(str(error), op.name, args, arguments, op.written(args, kwargs), placed)
    for detector in monitor.detectors:
        if detector.on_call_error(failed):
            mark_explained(error)
    if not is_explained(error) and messages.speaks_of_a_write(failed.message):
        monitor.checks.note_unexplained(failed.message)
