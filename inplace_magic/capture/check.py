"""Starts and stops one check, which leaves torch as it found it, and looks at graphs on request."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable
from types import CodeType

import torch
from torch import Tensor

from inplace_magic.capture import safety
from inplace_magic.capture.calls import graph
from inplace_magic.capture.evidence.graph_builder import GraphBuilder
from inplace_magic.capture.evidence.names import Names, Namespace, own_namespaces
from inplace_magic.capture.fault_log import FaultLog, SilentFaultListener
from inplace_magic.capture.intercept import listening
from inplace_magic.capture.intercept.mode import shut_down, switch_on
from inplace_magic.capture.intercept.replacements import PATCHES
from inplace_magic.capture.monitor import Monitor, current_monitor, this_thread
from inplace_magic.capture.torch_api import messages, nodes
from inplace_magic.capture.torch_api.modes import overrides_disabled
from inplace_magic.options import Options
from inplace_magic.trace import Trace


class Check:
    """One check. Those that nest share a monitor, and each gets the faults of its own stretch.

    Stacks are recorded outward to the frame that runs `boundary`. Names are looked for in the
    running frames and in `namespace`. `reached_before` names the parameters that got a gradient in
    an earlier run, and should get one now.
    """

    def __init__(
        self,
        options: Options,
        boundary: CodeType | None,
        namespace: Namespace,
        on_silent_fault: SilentFaultListener | None,
        reached_before: Collection[str] = (),
    ) -> None:
        monitor = this_thread.monitor
        if monitor is None or not monitor.checks.logs:
            monitor = Monitor(boundary)
        self._monitor = monitor
        records = monitor.calls, monitor.backwards, monitor.ledger
        self._log = FaultLog(Trace(options), namespace, reached_before, *records, on_silent_fault)
        self._steps_before = monitor.ledger.steps
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        """Call `withdraw` if this raises, as it does with `UnsupportedTorch`."""
        monitor = self._monitor
        monitor.checks.note_task_of(self._log)
        monitor.set_checks([*monitor.checks.logs, self._log])
        if self._log.trace.options.eager:
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        PATCHES.install(self._log)
        if monitor.mode is None:
            switch_on(monitor)
            monitor.hooks = listening.global_hooks(monitor)
        self._first_look()

    def stop(self) -> Trace:
        try:
            if self._log in self._monitor.checks.logs:
                self._last_look()
                self._monitor.calls.settle()
        finally:
            self.withdraw()
        trace = self._log.close()
        trace.notes += safety.take_own_faults()
        return trace

    def so_far(self) -> Trace:
        """The faults that have been met until now, without the graph or the flows."""
        return self._log.so_far()

    @safety.guarded
    def explain_uncaught(self, error: BaseException) -> None:
        """Healthy code provokes some errors and catches them, so those count only here."""
        if self._log in self._monitor.checks.logs and not messages.is_explained(error):
            for detector in self._monitor.detectors:
                if detector.on_uncaught(error):
                    messages.mark_explained(error)

    def note_unexplained(self, error: BaseException) -> None:
        """For an error of autograd that has ended the checked code, and that no fault explains."""
        self._log.note_unexplained(str(error))

    def withdraw(self) -> None:
        """Safe to repeat, and finishes even if it is interrupted."""
        try:
            self._withdraw()
        except KeyboardInterrupt:
            self._withdraw()
            raise

    @safety.guarded
    def _first_look(self) -> None:
        self._monitor.ledger.renew()
        self._monitor.table.forwards.renew()
        for detector in self._monitor.detectors:
            detector.at_check_start(self._log)

    @safety.guarded
    def _last_look(self) -> None:
        monitor, log = self._monitor, self._log
        monitor.hear_of_other_threads()
        monitor.ledger.settle()
        for detector in monitor.detectors:
            detector.at_check_end(log)
        monitor.table.read_window()
        log.trace.learning = tuple(monitor.table.states(since=log.began))
        if len({parameter.state for parameter in log.trace.learning}) > 1:
            log.trace.aliases = monitor.ledger.parameters.aliases()
        log.trace.steps = monitor.ledger.steps - self._steps_before

    def _withdraw(self) -> None:
        monitor = self._monitor
        self._log.has_ended = True
        for worker in list((monitor.parent or monitor).workers - {monitor}):
            worker.stop_working_for(self._log)
        monitor.set_checks([log for log in monitor.checks.logs if log is not self._log])
        self._undo.close()
        PATCHES.uninstall(self._log)
        if not monitor.checks.logs:
            shut_down(monitor)


def _leave_the_check_in_child() -> None:
    """A forked DataLoader worker inherits the mode, and has nobody to report to."""
    monitor = this_thread.monitor
    if monitor is not None:
        for log in monitor.checks.logs:
            PATCHES.uninstall(log)
        monitor.set_checks([])
        shut_down(monitor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_check_in_child)


def is_checking() -> bool:
    """Whether a check is running on this thread."""
    return current_monitor() is not None


def trace_of(tensor: Tensor) -> Trace:
    """The graph behind a tensor, with lines wherever a check recorded them."""
    monitor = current_monitor()
    journal = monitor.calls.journal if monitor else None
    builder = GraphBuilder()
    with overrides_disabled():
        root = tensor.grad_fn or nodes.leaf_node(tensor)
        builder.add_graph([root], journal, Names(own_namespaces(None)))
    return Trace(graph=builder.build(), documents=builder.documents)


def leaves_behind(outputs: Iterable[object]) -> list[Tensor]:
    """The leaves that a backward from these tensors or gradient edges reaches."""
    return graph.leaves_behind(map(nodes.node_of, outputs))


def dtypes_behind(outputs: Iterable[object]) -> set[torch.dtype]:
    """Of the results in the graph behind these tensors or gradient edges."""
    behind = graph.walk(map(nodes.node_of, outputs), None)
    return {result.dtype for node in graph.inner_nodes(behind) for result in nodes.results_of(node)}


def named_tensors(namespace: Namespace) -> list[tuple[str, Tensor]]:
    """The tensors in these variables, and in their containers and modules."""
    return [(str(name), tensor) for name, tensor in Names([namespace]).tensors]
