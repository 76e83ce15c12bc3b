"""Tells the writes that no backward can need, which most are, from those that must be watched."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import calling_frame
from inplace_magic.capture.evidence.names import variables_of
from inplace_magic.capture.monitor import Monitor
from inplace_magic.capture.safety import note_own_fault
from inplace_magic.capture.saved.records import is_followed, may_be_saved
from inplace_magic.capture.torch_api import ops
from inplace_magic.capture.torch_api.modes import has_override, in_transform, is_jit_tracing
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op
from inplace_magic.capture.torch_api.tensors import PLAIN, base_of, has_only_idle_views

MAX_VARIABLES = 500  # that are looked through for a write


def spoils_nothing(monitor: Monitor, op: Op, args: Args, kwargs: Kwargs, caller: FrameType) -> bool:
    """Whether this call can be treated as one that only reads."""
    if op.role not in ("compute", "rebind") or not args or "out" in kwargs or op.name == "detach_":
        return False
    if not (op.targets or op.plain):
        return False  # its nodes may hide what they save
    # Only the full path tells the hooks that BatchNorm will not use its statistics.
    if (monitor.hooking and op.route) or is_jit_tracing() or in_transform():
        return False
    try:
        targets = op.written(args, kwargs)
        for target in targets:
            # `p.data -= step` ends by assigning the alias to `p`.
            twin = args[1] if op.role == "rebind" else monitor.aliases.source_of(target)
            if not _is_ordinary(target) or not (twin is None or _is_ordinary(twin)):
                return False
            if may_be_saved(target, twin=twin) and not _has_only_idle_views(target):
                return False
        arguments = ops.tensor_arguments(args, kwargs)
        if torch.is_grad_enabled() and not _can_be_recorded(op, targets, args, arguments):
            return False
        monitor.note_write(op, targets, args, arguments, caller)
        return True
    except Exception as error:
        note_own_fault(error)
        return False


def can_be_updated(monitor: Monitor, parameters: Iterable[Any]) -> bool:
    """Whether writes to these need nobody to watch them."""
    for parameter in parameters:
        # A node that saves a parameter also keeps its accumulator alive, unless it was frozen
        # then. So after one full look, and until a thaw, a single holder is that accumulator.
        is_proven = id(parameter) in monitor.proven and parameter.requires_grad
        if not (takes_any_write(parameter, owners=is_proven) and parameter.is_leaf):
            return False
        monitor.proven.add(id(parameter))
    return True


def gradients_take_any_write(parameters: Iterable[Any]) -> bool:
    for parameter in parameters:
        if not (_is_ordinary(parameter) and parameter.is_leaf):
            return False
        if parameter.grad is not None and not takes_any_write(parameter.grad, owners=1):
            return False
    return True


def _can_be_recorded(op: Op, targets: list[Tensor], args: Args, arguments: list[Tensor]) -> bool:
    if op.name in ops.THROUGH_A_VIEW:
        return ops.assigns_a_slice(op, args)
    given = list(map(id, arguments))
    # `x *= x` saves what it overwrites.
    return max(map(given.count, map(id, targets)), default=0) <= 1


def takes_any_write(tensor: Any, owners: int = 0) -> bool:
    if not _is_ordinary(tensor) or may_be_saved(tensor, owners):
        return False
    # PyTorch refuses a write to an inference tensor or an expanded one, and the mode must be there
    # to explain that.
    if tensor.is_inference():
        return False
    return bool(tensor.is_contiguous() or not (tensor.is_nested or 0 in tensor.stride()))


def _has_only_idle_views(tensor: Tensor) -> bool:
    """A buffer that is filled row by row often has a view in a variable, which nothing saved."""
    variables = variables_of(calling_frame())
    if len(variables) > MAX_VARIABLES:
        return False
    views = {id(x): x for x in variables.values() if type(x) is Tensor and base_of(x) is tensor}
    if not (views and has_only_idle_views(tensor, list(views.values()))):
        return False
    return not is_followed(tensor.untyped_storage())


def _is_ordinary(tensor: Any) -> bool:
    """Nothing here is `guarded`, so this first makes sure that nobody would see its questions.

    A write to a view makes a node that hides what it saves.
    """
    return type(tensor) in PLAIN and not has_override(tensor) and base_of(tensor) is None
