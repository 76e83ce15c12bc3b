"""Runs autograd's engine with the mode on, and sees to what went wrong in it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from inplace_magic.capture import adopt, carried, freed, incidents, nodes, stale, torch_private
from inplace_magic.capture.error_texts import FREED, STALE
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.sites import Call
from inplace_magic.capture.state import Pass, Run, context, current_run
from inplace_magic.capture.torch_private import Node

Engine = Callable[..., Any]


def watched(engine: Engine) -> Engine:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        try:
            run = current_run()
            return engine(*args, **kwargs) if run is None else _run(run, engine, args, kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    torch_private.never_compile(run_backward, callees=False)
    return run_backward


def _run(run: Run, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outputs, _, keeps_graph, makes_graph, inputs = args[:5]
    this = _begin(run, bool(keeps_graph))
    if this is None:
        return engine(*args, **kwargs)
    outer, replaying = run.backward, context.replaying
    # The mode is off here, and would miss hooks, custom backward code and recomputation.
    push = not any(mode is run.mode for mode in torch_private.modes())
    result = failure = None
    try:
        run.backward, run.fast, run.tracker.counting = outer or this, False, False
        if push:
            torch_private.push_mode(run.mode)
        result = engine(*args, **kwargs)
    except RuntimeError as error:
        failure = error
        raise
    finally:
        if push:
            torch_private.remove_mode(run.mode)
        run.backward, context.replaying = outer, replaying
        run.tracker.counting = outer is None
        run.choose_path()
        _end(run, this, outputs, inputs, failure)
        failure = None  # its traceback holds this frame
    if makes_graph:
        _tag_gradients(run, this.call, result)
    return result


torch_private.never_compile(_run, callees=False)


@guarded
def _begin(run: Run, keeps_graph: bool) -> Pass:
    call = Call()
    call.first_node = torch_private.next_node_number()
    run.tracker.place(call, "backward", sys._getframe(2))
    run.backwards += run.backward is None
    run.journal.saw_backward = True
    return Pass(call, keeps_graph)


@guarded
def _tag_gradients(run: Run, call: Call, gradients: Any) -> None:
    run.journal.remember(nodes.tag(gradients, call))


@guarded
def _end(
    run: Run, this: Pass, outputs: Sequence[Any], inputs: Sequence[Any], error: RuntimeError | None
) -> None:
    roots = [node for node in map(_node_of, outputs) if node is not None]
    try:
        if error is not None:
            _explain(run, this, error, roots, inputs)
        elif not this.keeps_graph:
            freed.mark(run, this, roots, partial=bool(inputs))
        if run.backward is None and run.incidents:
            carried.add_history(run, this, roots)
            incidents.publish(run, run.incidents, roots)
    finally:
        run.retry = None
        if run.backward is None:
            run.incidents = []
            run.passes.append(this)
            adopt.relax(run)


def _explain(
    run: Run, this: Pass, error: RuntimeError, roots: list[Node], inputs: Sequence[Any]
) -> None:
    message = str(error)
    if STALE not in message and FREED not in message:
        return
    graph = nodes.walk(roots)
    if inputs:
        wanted = {_node_of(each) for each in inputs if not _is_leaf(each)}
        leaves = {id(each) for each in inputs}
        wanted |= {n for n in graph if torch_private.is_leaf_node(n) and id(n.variable) in leaves}
        needed = nodes.leading_to(graph, wanted)
        graph = {node: call for node, call in graph.items() if node in needed}
    outermost = (run.backward or this).call
    run.unreached = {call.time: outermost for call in graph.values() if call is not None}
    if getattr(error, "inplace_magic_seen", False):
        return
    error.inplace_magic_seen = True  # type: ignore[attr-defined]
    incident = stale.find(graph, message, run.retry) if STALE in message else freed.find(run, graph)
    incident.needed = outermost
    run.incidents.append(incident)


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is None


def _node_of(value: Any) -> Node | None:
    return value.grad_fn if isinstance(value, Tensor) else value.node
