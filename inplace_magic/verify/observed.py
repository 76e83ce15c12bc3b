"""One run, from the inside: checked or plain, with its backwards recorded, and stopped in time."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from inplace_magic import capture
from inplace_magic.capture import EndedBackward
from inplace_magic.errors import own_fault_note
from inplace_magic.render.diff import apply_edits, diff_lines, growth
from inplace_magic.report import Report
from inplace_magic.run.program import Failure
from inplace_magic.run.watcher import VerifiableWatcher
from inplace_magic.source import lookup
from inplace_magic.source.lookup import Document
from inplace_magic.trace import Overwritten, Trace
from inplace_magic.verify import losses, side_values, store
from inplace_magic.verify.origins import Edits, TextLine
from inplace_magic.verify.record import Comparer, Keeper
from inplace_magic.verify.runs import Order, RunResult


class ObservedRun:
    """Carries out an order around code that its host runs between `start` and `finish`.

    `on_due` is called after the backward at which the order stops the run, and must not return.
    """

    def __init__(
        self,
        order: Order,
        boundary: CodeType,
        namespace: Mapping[str, Any],
        on_due: Callable[[], None],
        on_finding: Callable[[Report], None] | None = None,
    ) -> None:
        self.result = RunResult()
        self._order, self._on_due = order, on_due
        self._owner = 0, 0  # the process and the thread, while it runs
        self._undo = contextlib.ExitStack()
        self._values: Keeper | Comparer | None = None
        self._nested: list[Tensor] = []
        self._was_due = False
        self._counts: list[int] = []  # how often each error has been met
        self._began = time.monotonic()
        self._coverage = EditCoverage(order.covered) if order.covered else None
        self._watcher = None
        if order.options is not None:
            self._watcher = VerifiableWatcher(
                order.options,
                boundary=boundary,
                namespace=namespace,
                on_finding=on_finding,
                on_trace=self._keep_trace,
            )

    def start(self) -> None:
        order = self._order
        self._owner = os.getpid(), threading.get_ident()
        with contextlib.ExitStack() as undo:
            if order.keep:
                self._values = Keeper(order.keep, self.result)
            elif order.compare:
                self._values = Comparer(order.compare, self.result)
            if self._values:
                undo.callback(self._values.close)
                # On CUDA only the out-of-place form is fused, so the two draw different masks.
                if accelerator := torch.accelerator.current_accelerator():
                    undo.enter_context(capture.dropout_drawn_alike(accelerator.type))
            if self._watcher:
                self._watcher.start()
                undo.callback(self._watcher.stop)
            undo.enter_context(capture.backwards_observed(self._after_backward))
            if self._coverage:
                undo.enter_context(self._coverage.tracing())
            self._undo = undo.pop_all()

    def explains(self, error: BaseException) -> bool:
        return self._watcher is not None and self._watcher.explains(error)

    def add_variables(self, variables: Mapping[str, Any]) -> None:
        """Keep or compare the tensors that the run has ended with. Only the first call counts.

        At an effect it is in the middle of an iteration, where no other run is stopped.
        """
        if self._values and not self._effect():
            with self._recording():
                capture.unobserved(self._variables)(self._values, variables)
        self._values = None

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
        if self._coverage:
            result.missed = self._coverage.missed()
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

    def _keep_trace(self, trace: Trace) -> None:
        self.result.trace = trace

    def _after_backward(self, ended: EndedBackward) -> None:
        process, thread = self._owner
        if os.getpid() != process:  # a forked worker, which shares our files
            return
        # The code has caught what was to stop it, or that has ended only a thread or a worker.
        if self.result.stopped or self._effect():
            self._on_due()
        with self._recording():
            capture.unobserved(self._record)(ended)
        if ended.nested or threading.get_ident() != thread:
            return
        result, was_due = self.result, self._was_due
        stop, seconds = self._order.stop, time.monotonic() - self._began
        self._was_due = stop.is_due(result.backwards, result.errors, result.last_error, seconds)
        # A backward that raised will most likely end the run, and that tells more than a stop.
        if self._was_due and (was_due or ended.returned is not None):
            result.stopped = True
            self._on_due()

    def _record(self, ended: EndedBackward) -> None:
        if ended.nested:
            if self._values:
                self._nested += store.receivers_of(ended)
            return
        result = self.result
        result.backwards += 1
        result.has_own_check |= self._watcher is None and capture.is_checking()
        faults = self._count_errors()
        nested, self._nested = self._nested, []
        losses.note(result.losses, ended)
        if self._values:
            items = store.of_backward(ended, result.backwards, nested)
            self._values.backward(items, faults)

    def _variables(self, values: Keeper | Comparer, variables: Mapping[str, Any]) -> None:
        values.variables(store.of_variables(variables))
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

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """An exception of ours must not reach the code, or it would count against the edit."""
        try:
            yield
        except (OSError, MemoryError, torch.OutOfMemoryError) as error:
            self.result.doubt = f"there is no room to keep the values: {error}"
            self._values = None
        except Exception as error:
            self.result.doubt = own_fault_note(error)
            self._values = None


class EditCoverage:
    """Traces the frames of the edited sources. A check uses `f_trace` too, so this runs alone."""

    def __init__(self, edits: Edits) -> None:
        self._added: dict[str, set[TextLine]] = {}  # by the words for each edit
        self._ran: set[TextLine] = set()
        self._documents: dict[int, tuple[CodeType, Document | None]] = {}
        for text, changes in edits.items():
            edited, shift = apply_edits(text.text, changes).strip(), 0
            for edit in sorted(changes, key=lambda edit: edit.line):
                lines = {
                    (edited, line.number + shift)
                    for line in diff_lines(text.text, [edit])
                    if line.sign == "+" and line.text.partition("#")[0].strip()
                }
                if lines:
                    self._added[f"line {edit.line} of {text.label}"] = lines
                shift += growth(edit)
        self._texts = {text for lines in self._added.values() for text, _ in lines}

    def missed(self) -> str | None:
        """The first edit none of whose new lines ran."""
        return next((name for name, lines in self._added.items() if not lines & self._ran), None)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        document = self._edited_document(frame.f_code)
        if document is None:
            return None
        text = document.source.text.strip()

        def on_line(frame: FrameType, event: str, _argument: object) -> Any:
            if event == "line":
                self._ran.add((text, document.typed_line(frame.f_lineno)))
            return on_line

        return on_line

    def _edited_document(self, code: CodeType) -> Document | None:
        if id(code) not in self._documents:
            document = None
            if lookup.origin_of(code.co_filename) == "user":
                document = lookup.document_of(code)
            if document and document.source.text.strip() not in self._texts:
                document = None
            self._documents[id(code)] = code, document  # holding the code keeps its id its own
        return self._documents[id(code)][1]
