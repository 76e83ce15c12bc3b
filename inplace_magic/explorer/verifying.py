"""One press of the Verify button, which tells of its progress. An interrupt cancels it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from inplace_magic.report import Report, ReportError
from inplace_magic.verify.cells import Cancelled, Judged, RunControl, verifier_for

_CANCELLED = "Cancelled. Your variables are as they were."
_NO_VERIFIER = (
    "This report has no cell here that can be run again. To verify the fix, run its code "
    "under `%%autograd_check --verify`."
)
_SECONDS_BETWEEN_NEWS = 0.25
_LONGEST_SILENCE = 5  # seconds. The page gives up on a kernel that says nothing


def verify_fix(report: Report, finding: int, fix: int, tell: Callable[[str], None]) -> Judged:
    """`tell` is given the progress. Raises `ReportError`, with words for the user."""
    verifier = verifier_for(report)
    if verifier is None:
        raise ReportError(_NO_VERIFIER)
    control = RunControl()
    try:
        with control.taking_interrupts(), _telling_progress(control, tell):
            return verifier(finding, fix, control)
    except Cancelled:
        raise ReportError(_CANCELLED) from None


@contextlib.contextmanager
def _telling_progress(control: RunControl, tell: Callable[[str], None]) -> Iterator[None]:
    """From a thread, so that cancelling cannot break off a message that is half sent."""
    ended = threading.Event()

    def tell_changes() -> None:
        told, due = "", 0.0
        while not ended.is_set():
            progress = control.progress()
            if progress != told or time.monotonic() > due:
                tell(progress)
                told, due = progress, time.monotonic() + _LONGEST_SILENCE
            ended.wait(_SECONDS_BETWEEN_NEWS)

    thread = threading.Thread(target=tell_changes, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
