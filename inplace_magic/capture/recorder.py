"""Starts and stops a check, and leaves torch as it found it."""

from __future__ import annotations

import contextlib
import os
from types import CodeType

import torch
from torch import Tensor

from inplace_magic.capture import bookmarks, hooks, names, nodes, patches, safety, torch_private
from inplace_magic.capture.boxes import GraphBuilder
from inplace_magic.capture.journal import Journal
from inplace_magic.capture.mode import Mode
from inplace_magic.capture.names import Names, Namespace
from inplace_magic.capture.outside import LineTracer
from inplace_magic.capture.session import FaultListener, Session
from inplace_magic.capture.state import Run, context
from inplace_magic.options import Options
from inplace_magic.trace import Trace

torch_private.require_lazy_attributes()


class Recorder:
    """Checks that nest share one mode, and each gets the faults of its own stretch."""

    def __init__(
        self,
        options: Options,
        boundary: CodeType | None,
        namespace: Namespace,
        on_fault: FaultListener | None,
    ) -> None:
        self._run = run = context.run if context.run and context.run.sessions else Run(boundary)
        self._session = Session(run, options, namespace, on_fault)
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        run = self._run
        run.sessions.append(self._session)
        _apply_options(run)
        if self._session.trace.options.eager:
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        if run.mode is None:
            context.run, run.mode = run, Mode(run)
            patches.install(run)
            torch_private.push_mode(run.mode)

    def stop(self) -> Trace:
        run, session = self._run, self._session
        try:
            if session in run.sessions:
                spoiled = run.spoiled.drain()
                session.record_latent(spoiled)
                for watch in spoiled if len(run.sessions) > 1 else ():
                    run.spoiled.add(watch)
                nodes.settle(run.journal)
        finally:
            self.withdraw()
        trace = session.close()
        while safety.own_faults:
            trace.notes.append(safety.own_faults.popleft())
        return trace

    def withdraw(self) -> None:
        """Safe to repeat, and finishes even if it is interrupted."""
        try:
            self._withdraw()
        except KeyboardInterrupt:
            self._withdraw()
            raise

    def _withdraw(self) -> None:
        run = self._run
        run.sessions = [each for each in run.sessions if each is not self._session]
        self._undo.close()
        _apply_options(run)
        if not run.sessions:
            _shut_down(run)


def _apply_options(run: Run) -> None:
    chosen = [session.trace.options for session in run.sessions]
    run.options = Options(any(o.deep for o in chosen), any(o.keep_going for o in chosen))
    if run.options.copies_saved_tensors:
        run.hooking = True
        nodes.settle(run.journal)
    run.choose_path()
    if run.options.deep and run.tracer is None:
        run.tracer = LineTracer(run)
    elif not run.options.deep and run.tracer is not None:
        run.tracer.stop()
        run.tracer = None


def _shut_down(run: Run) -> None:
    if run.mode is not None:
        torch_private.recall_mode(run.mode)
        torch_private.remove_mode(run.mode)
    while hooks.is_ours(torch_private.top_hooks(False)):
        torch_private.pop_hooks()
    patches.uninstall(run)
    bookmarks.remove_all()
    run.journal, run.incidents, run.unreached = Journal(), [], {}
    run.mode = None
    if context.run is run:
        context.run = context.recording = context.replaying = context.recomputed = None


def trace_of(tensor: Tensor) -> Trace:
    """The graph behind a tensor, with lines wherever a check recorded them."""
    with torch_private.overrides_disabled():
        builder = GraphBuilder()
        root = tensor.grad_fn or nodes.leaf_node(tensor)
        builder.add_graph([root], Names(names.visible_namespaces(None, libraries=False)))
    return Trace(graph=builder.build(), documents=builder.documents)


def _leave_the_check_in_child() -> None:
    """A forked DataLoader worker inherits the mode, and has nobody to report to."""
    patches.reset_lock()
    if (run := context.run) is not None:
        run.sessions = []
        _apply_options(run)
        _shut_down(run)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_check_in_child)
