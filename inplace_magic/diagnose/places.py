"""Which frame of a call's stack the reader knows as the step, the backward or the forward."""

from __future__ import annotations

import ast

from inplace_magic.code import syntax
from inplace_magic.code.imports import path_of
from inplace_magic.code.source import Place
from inplace_magic.trace import TorchCall

BACKWARDS = ("backward", "manual_backward")


def shown_place(call: TorchCall) -> Place | None:
    """The innermost line outside torch, or the user's own call of a wrapped step or backward.

    A line like `trainer.fit()` is neither, so there the library's line stands.
    """
    place, own = call.place, call.user_place
    if own is None or place is None or own is place:
        return place
    if call.op == "backward" and syntax.called(own.node) in BACKWARDS:
        return own
    is_in_optimizer = any(depth > call.stack.index(own) for depth in call.depths_of("optimizer"))
    if is_in_optimizer and syntax.called(own.node) == "step":
        return own
    return place


def pass_place(forward: TorchCall, backward: TorchCall) -> Place | None:
    """The user's line at which an op's stack parts from a backward's: the call of its pass."""
    frames = forward.source_frames
    shared = 0
    for one, other in zip(frames, backward.source_frames, strict=False):
        if not is_same(one, other):
            break
        shared += 1
    return next((each for each in frames[shared:] if each.origin == "user"), None)


def is_same(one: Place, other: Place) -> bool:
    return (one.filename, one.line, one.node) == (other.filename, other.line, other.node)


def loss_of(place: Place) -> ast.expr | None:
    """What the backward at this place starts from, if its call shows that."""
    call, name = place.node, syntax.called(place.node)
    if not isinstance(call, ast.Call) or name not in (*BACKWARDS, "grad"):
        return None
    if not call.args:
        is_method = isinstance(call.func, ast.Attribute) and name == "backward"
        return getattr(call.func, "value", None) if is_method else None
    # In `y.backward(x)`, either can be the loss: `y` may be an accelerator.
    if name != "backward" or path_of(call.func) == "torch.autograd.backward":
        return call.args[0]
    return None
