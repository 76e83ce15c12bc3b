"""Stands in for the entry to autograd's engine, and runs it with the mode on."""

from __future__ import annotations

from typing import Any

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import Backward, EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import BackwardError, Detector
from inplace_magic.capture.intercept import adopt, listening
from inplace_magic.capture.monitor import Monitor, current_monitor
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.torch_api import messages, modes, nodes
from inplace_magic.capture.torch_api.nodes import EngineRequest
from inplace_magic.capture.torch_api.ops import Args, Function, Kwargs, tensors_in


def watched(engine: Function) -> Function:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        try:
            running = _begin(args, kwargs)
            if running is None:
                return engine(*args, **kwargs)
            return running.run(engine, args, kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    modes.never_compile(run_backward, callees=False)
    return run_backward


@guarded
def _begin(args: Args, kwargs: Kwargs) -> _RunningBackward | None:
    monitor = current_monitor()
    return None if monitor is None else _RunningBackward(monitor, EngineRequest.of(args, kwargs))


class _RunningBackward:
    """One run of the engine."""

    def __init__(self, monitor: Monitor, request: EngineRequest) -> None:
        self._monitor = monitor
        self._request = request
        self._outer = monitor.backwards.running
        call = Call(nodes.next_node_number())
        monitor.calls.place(call, "backward")
        monitor.calls.journal.saw_backward = True
        others = monitor.checks.of_other_tasks()
        self._backward = Backward(call, bool(request.keeps_graph), request.accumulates, others)
        if self._outer is None:
            monitor.backwards.count += 1
        roots = [node for node in map(nodes.node_of, request.outputs) if node is not None]
        outermost = (self._outer or self._backward).call
        self._run = EngineRun(self._backward, outermost, roots, request.inputs, monitor.calls)
        self._run.outputs = request.outputs
        if request.accumulates and self._outer is None:
            monitor.ledger.begin_backward(call, roots, to_every_leaf=not request.inputs)
        elif request.accumulates:
            monitor.ledger.add_graph(roots, to_every_leaf=not request.inputs)

    def run(self, engine: Function, args: Args, kwargs: Kwargs) -> Any:
        monitor = self._monitor
        outer_runs = monitor.backwards.runs
        # The mode is off here, and would miss hooks, custom backward code and recomputation.
        mode_was_off = not modes.is_on_stack(monitor.mode)
        failure = None
        try:
            self._set_running(self._outer or self._backward)
            monitor.backwards.runs = [*outer_runs, self._run]
            self._announce()
            if mode_was_off:
                modes.push_mode(monitor.mode)
            gradients = engine(*args, **kwargs)
        except RuntimeError as error:
            failure = error
            raise
        finally:
            if mode_was_off:
                modes.remove_mode(monitor.mode)
            try:
                while self._run.hook_removals:
                    self._run.hook_removals.pop()()
                self._tell_detectors(failure)
            finally:
                failure = None  # its traceback holds this frame
                monitor.backwards.runs = outer_runs
                self._set_running(self._outer)
                self._end()
        if self._request.makes_graph:
            self._tag(gradients)
        if gradients and self._outer is None:
            listening.after_derivative(monitor, self._request, gradients, self._backward.call)
        return gradients

    def _set_running(self, backward: Backward | None) -> None:
        monitor = self._monitor
        monitor.backwards.running = backward
        monitor.calls.tracker.counting = backward is None
        monitor.choose_path()

    @guarded
    def _announce(self) -> None:
        self._monitor.hear_of_other_threads()
        for detector in self._monitor.listeners[Detector.before_backward]:
            detector.before_backward(self._run)

    @guarded
    def _tell_detectors(self, error: RuntimeError | None) -> None:
        monitor = self._monitor
        retry, monitor.backwards.retry = monitor.backwards.retry, None
        if self._outer is None:
            monitor.ledger.end_backward(self._backward.call)
        if error is None:
            for detector in monitor.listeners[Detector.after_backward]:
                detector.after_backward(self._run)
            return
        raised = BackwardError(str(error), messages.is_explained(error), retry)
        for detector in monitor.detectors:
            if detector.on_backward_error(self._run, raised):
                messages.mark_explained(error)
        if self._outer is None and not messages.is_explained(error):
            monitor.checks.note_unexplained(str(error))

    @guarded
    def _end(self) -> None:
        if self._outer is not None:
            return
        monitor = self._monitor
        try:
            for detector in monitor.listeners[Detector.at_backward_end]:
                detector.at_backward_end()
            monitor.checks.hand_out_waiting(self._run)
        finally:
            monitor.backwards.ended.append(self._backward)
            adopt.relax(monitor)

    @guarded
    def _tag(self, gradients: Any) -> None:
        calls, call = self._monitor.calls, self._backward.call
        made_here = nodes.next_node_number() != call.first_node
        if made_here and all(tensor.is_cpu for tensor in tensors_in(gradients)):
            calls.tag(call, gradients)
        else:  # an accelerator's part of a backward runs on a thread of its own
            given = map(nodes.anchor, tensors_in(self._request.gradients))
            older = calls.walk([*self._run.roots, *given])
            calls.journal.remember(graph.tag_all_but(older, gradients, call))


modes.never_compile(_RunningBackward.run, callees=False)
