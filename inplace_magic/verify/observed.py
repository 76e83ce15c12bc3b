"""One run, from the inside: checked or plain, with its backwards recorded, and stopped in time."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from inplace_magic import capture
from inplace_magic.capture import EndedBackward
from inplace_magic.errors import own_fault_note
from inplace_magic.report import Report
from inplace_magic.run.program import Failure
from inplace_magic.run.watcher import VerifiableWatcher
from inplace_magic.source import lookup
from inplace_magic.trace import Overwritten
from inplace_magic.verify import side_values, values
from inplace_magic.verify.origins import TextLine
from inplace_magic.verify.record import Comparer, Keeper
from inplace_magic.verify.runs import AFTER_FAULT, Order, RunResult


class ObservedRun:
    """Carries out an order around code that its host runs between `start` and `finish`.

    `on_due` is called after the backward at which the order stops the run, and must not return.
    """

    def __init__(
        self,
        order: Order,
        on_due: Callable[[], None],
        on_finding: Callable[[Report], None] | None = None,
    ) -> None:
        self.result = RunResult()
        self._order, self._on_due = order, on_due
        self._owner = 0, 0  # the process and the thread, while it runs
        self._undo = contextlib.ExitStack()
        self._record: Keeper | Comparer | None = None
        self._nested: list[Tensor] = []
        self._was_due = False
        self._counts: list[int] = []  # how often each error has been met
        self._began = time.monotonic()
        self._watcher = None
        if order.options is not None:
            self._watcher = VerifiableWatcher(order.options, on_finding)

    def start(self, boundary: CodeType, namespace: Mapping[str, Any]) -> None:
        order = self._order
        self._owner = os.getpid(), threading.get_ident()
        with contextlib.ExitStack() as undo:
            if order.keep:
                self._record = Keeper(order.keep, self.result, undo)
            elif order.compare:
                self._record = Comparer(order.compare, self.result, undo)
            # On CUDA only the out-of-place form is fused, so the two draw different masks.
            if self._record and (accelerator := torch.accelerator.current_accelerator()):
                undo.enter_context(capture.dropout_drawn_alike(accelerator.type))
            if self._watcher:
                self._watcher.start(boundary, namespace)
                undo.callback(self._watcher.stop)
            undo.enter_context(capture.backwards_observed(self._after_backward))
            if order.traced:
                undo.enter_context(_lines_noted(order.traced, self.result.lines_run))
            self._undo = undo.pop_all()

    def explains(self, error: BaseException) -> bool:
        return self._watcher is not None and self._watcher.explains(error)

    def add_variables(self, variables: Mapping[str, Any]) -> None:
        """Keep or compare the tensors that the run has ended with. Only the first call counts.

        At an effect it is in the middle of an iteration, where no other run is stopped.
        """
        if self._record and not self._effect():
            self._unseen(self._note_variables, self._record, variables)
        self._record = None

    def finish(self, failure: Failure | None) -> RunResult:
        result = self.result
        try:
            self._count_errors()
        finally:
            self._undo.close()
        result.effect = self._effect() or self._refusal(failure)
        if result.effect:
            result.stopped = True
        else:
            result.failure = failure
        if self._watcher:
            result.report, result.unproven = self._watcher.report, self._watcher.unproven
            result.trace = self._watcher.trace
        return result

    def abandon(self) -> None:
        """For a run whose thread is stuck. The user's later backwards are none of its business."""
        self._owner = 0, 0

    def _effect(self) -> str:
        return self._order.scratch.effect() if self._order.scratch else ""

    def _refusal(self, failure: Failure | None) -> str:
        """The effect of compiled code, which shows only in the error that it raises."""
        if not (failure and failure.was_refused and self._order.scratch):
            return ""
        refusal = "where the system refused a compiled library's write or connection"
        return (
            f"at line {failure.line[1]} of {failure.label}, {refusal}" if failure.line else refusal
        )

    def _after_backward(self, ended: EndedBackward) -> None:
        process, thread = self._owner
        if os.getpid() != process:  # a forked worker, which shares our files
            return
        # The code has caught what was to stop it, or that has ended only a thread or a worker.
        if self.result.stopped or self._effect():
            self._on_due()
        self._unseen(self._note_backward, ended)
        if ended.nested or threading.get_ident() != thread:
            return
        result, was_due = self.result, self._was_due
        stop, seconds = self._order.stop, time.monotonic() - self._began
        self._was_due = stop.is_due(result.backwards, result.errors, result.last_error, seconds)
        # A backward that raised will most likely end the run, and that tells more than a stop.
        if self._was_due and (was_due or ended.returned is not None):
            result.stopped = True
            self._on_due()

    def _note_backward(self, ended: EndedBackward) -> None:
        if ended.nested:
            if self._record:
                self._nested += values.receivers_of(ended)
            return
        result = self.result
        result.backwards += 1
        result.has_own_check |= self._watcher is None and capture.is_checking()
        faults = self._count_errors()
        nested, self._nested = self._nested, []
        _note_loss(result.losses, ended)
        if self._record:
            items = values.of_backward(ended, result.backwards, nested)
            self._record.add(replace(items, faults=faults))

    def _note_variables(self, record: Keeper | Comparer, variables: Mapping[str, Any]) -> None:
        record.add(values.of_variables(variables))
        self.result.side_values |= side_values.in_variables(variables)

    def _count_errors(self) -> set[int]:
        """Gives the numbers of the spoiled tensors that have been met since the last call."""
        errors = self._watcher.errors_so_far() if self._watcher else []
        if len(errors) > self.result.errors:
            self.result.errors = len(errors)
            self.result.last_error = self.result.backwards
        before, self._counts = dict(enumerate(self._counts)), [error.count for error in errors]
        met = set()
        for number, error in enumerate(errors):
            if isinstance(error, Overwritten) and error.count != before.get(number):
                met.add(number)
        return met

    def _unseen(self, work: Callable[..., None], *arguments: object) -> None:
        """An exception of ours must not reach the code, or it would count against the edit."""
        try:
            capture.unobserved(work)(*arguments)
        except (OSError, MemoryError, torch.OutOfMemoryError) as error:
            self.result.doubt = f"there is no room to keep the values: {error}"
            self._record = None
        except Exception as error:
            self.result.doubt = own_fault_note(error)
            self._record = None


def _note_loss(losses: dict[int, list[float]], ended: EndedBackward) -> None:
    """Every run goes on for `AFTER_FAULT` backwards, so that many are alike in all of them."""
    outputs = ended.request.outputs
    if ended.returned != () or len(outputs) != 1 or sum(map(len, losses.values())) >= AFTER_FAULT:
        return
    loss = outputs[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        return
    frames = (frame for frame, _ in traceback.walk_stack(None) if not capture.is_own(frame.f_code))
    users = (frame for frame in frames if lookup.origin_of(frame.f_code.co_filename) == "user")
    stack = hash(tuple((id(frame.f_code), frame.f_lineno) for frame in users))
    losses.setdefault(stack, []).append(loss.item())


@contextlib.contextmanager
def _lines_noted(texts: Collection[str], ran: set[TextLine]) -> Iterator[None]:
    """Which lines of these sources run. A check uses `f_trace` too, so this runs alone."""

    @functools.cache
    def tracer_for(code: CodeType, _filename: str) -> Any:  # equal code can be in two files
        document = lookup.document_of(code)
        if document is None or document.source.text.strip() not in texts:
            return None
        text = document.source.text.strip()

        def on_line(frame: FrameType, event: str, _argument: object) -> Any:
            if event == "line":
                ran.add((text, document.typed_line(frame.f_lineno)))
            return on_line

        return on_line

    def on_call(frame: FrameType, _event: str, _argument: object) -> Any:
        if lookup.origin_of(frame.f_code.co_filename) != "user":
            return None
        return tracer_for(frame.f_code, frame.f_code.co_filename)

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
