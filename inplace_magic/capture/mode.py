"""The function mode, through which every torch call of a checked run passes."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from types import MethodType
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from inplace_magic.capture import hooks, nodes, ops, refusals, torch_private
from inplace_magic.capture.careful import CarefulCall
from inplace_magic.capture.harmless import is_harmless
from inplace_magic.capture.journal import TIDY_EVERY
from inplace_magic.capture.ops import Args, Kwargs, Op
from inplace_magic.capture.safety import guarded, hide_own_frames, note_own_fault
from inplace_magic.capture.sites import Call, Site, tick
from inplace_magic.capture.state import Run, context
from inplace_magic.capture.torch_private import (
    next_node_number,
    overrides_disabled,
    pop_hooks,
    push_hooks,
    top_hooks,
)

Function = Callable[..., Any]
_known_op = ops.known.get


class Mode(torch.overrides.TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        self.inplace_magic_run = run

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        run = self.inplace_magic_run
        op = _known_op(func) or ops.classify(func)
        try:
            if op.role == "inspect":
                return func(*args, **kwargs) if kwargs else func(*args)
            reads = op.plain and not (kwargs and ("out" in kwargs or kwargs.get("inplace")))
            usual = run.fast and top_hooks(False) is None
            if not (usual and (reads or is_harmless(run, op, args, kwargs or {}))):
                return _call_with_care(run, op, func, args, kwargs or {})
            # From here on is the hot path: an op that can spoil nothing.
            first_node = next_node_number()
            if run.hooking and _can_hook():
                return _call_hooked(run, op, first_node, func, args, kwargs or {})
            result = func(*args, **kwargs) if kwargs else func(*args)
            if span := next_node_number() - first_node:
                _record(run, op, first_node, span, result)
        except BaseException as error:
            if isinstance(error, RuntimeError) and run.sessions:
                _explain(run, op, error, args, kwargs or {})
            hide_own_frames(error)
            raise
        return result


torch_private.never_compile(Mode.__torch_function__)


def own_mode_on_top() -> Mode | None:
    stack = torch_private.modes()
    return stack[-1] if stack and isinstance(stack[-1], Mode) else None


def _can_hook() -> bool:
    # `jit.trace` compares two runs, with and without grad, down to the line that made each call.
    return hooks.are_wanted() and not torch_private.is_jit_tracing()


def _call_hooked(
    run: Run, op: Op, first_node: int, func: Function, args: Args, kwargs: Kwargs
) -> Any:
    call = Call()
    call.first_node = first_node
    try:
        push_hooks(MethodType(hooks.pack, call), hooks.unpack)
        result = func(*args, **kwargs)
    finally:
        if top_hooks(False) is not None:  # an interrupt can come before the push
            pop_hooks()
    if next_node_number() != first_node:
        _record_hooked(run, op, call, result)
    return result


def _record(run: Run, op: Op, first_node: int, span: int, result: Any) -> None:
    try:
        run.operations += 1
        tracker = run.tracker
        site = tracker.advance(op.name, _getframe(2))
        if span != site.span or type(result) is not Tensor:
            _tag_and_learn(run, site, first_node, span, result)
            return
        journal = run.journal
        journal.entries += first_node, site, tracker.counts, tick()
        journal.outputs.append(ref(result))
        if not len(journal.entries) % TIDY_EVERY:
            journal.prune()
            if journal.is_full:
                nodes.settle(journal)
    except Exception as error:
        note_own_fault(error)


@guarded
def _tag_and_learn(run: Run, site: Site, first_node: int, span: int, result: Any) -> None:
    call = Call()
    call.first_node = first_node
    run.tracker.stamp(call, site)
    run.journal.remember(nodes.tag(result, call))
    if site.lessons_left and type(result) is Tensor:
        site.learn(nodes.types_made(result, call, span))


def _record_hooked(run: Run, op: Op, call: Call, result: Any) -> None:
    try:
        run.operations += 1
        run.tracker.place(call, op.name, _getframe(3))
        with overrides_disabled():
            nodes.tag(result, call)
    except Exception as error:
        note_own_fault(error)


def _explain(run: Run, op: Op, error: RuntimeError, args: Args, kwargs: Kwargs) -> None:
    arguments = ops.tensor_arguments(args, kwargs)
    refusals.explain(run, error, op.name, arguments, op.written(args, kwargs), _getframe(1))


def _call_with_care(run: Run, op: Op, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not run.sessions or _is_being_traced():
        return func(*args, **kwargs)
    if op.role == "backward":
        return _call_backward(run, func, args, kwargs)
    if op.role == "expose" and run.tracer is not None:
        run.tracer.watch_storage_of(args[0])
    careful = CarefulCall(run, op, args, kwargs)
    packer, result = careful.packer, None
    try:
        if packer is not None:
            push_hooks(packer.pack, hooks.unpack)
        result = func(*args, **kwargs)
    finally:
        # Also after an exception, which is how a checkpoint ends its recomputation early.
        careful.finish(result, hooks.pop(packer), _getframe(2))
    return result


def _is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch_private.is_jit_tracing()


def _call_backward(run: Run, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The mode is off until `func` returns, so the engine's stand-in must find the run this way."""
    outer, context.run = context.run, run
    try:
        return func(*args, **kwargs)
    finally:
        context.run = outer
