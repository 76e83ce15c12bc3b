"""A quick yes for the writes of healthy code, which go to tensors that no graph holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.capture import ops
from inplace_magic.capture.history import existing_history
from inplace_magic.capture.ops import Args, Kwargs, Op
from inplace_magic.capture.safety import note_own_fault
from inplace_magic.capture.state import Run
from inplace_magic.capture.torch_private import is_jit_tracing, unsaved_storage
from inplace_magic.capture.watch import index_pending, unindexed

_ORDINARY = (Tensor, nn.Parameter)


def is_harmless(run: Run, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether this call can be treated as one that only reads."""
    if op.role != "compute" or not (args and (op.targets or op.plain)) or "out" in kwargs:
        return False
    # Only the careful path tells the hooks that BatchNorm will not use its statistics.
    if (run.hooking and op.route) or is_jit_tracing():
        return False
    try:
        if torch.is_grad_enabled():
            return _can_be_recorded(op, args, kwargs)
        return _is_free(args[0] if op.targets is ops.first else op.written(args, kwargs))
    except Exception as error:
        note_own_fault(error)
        return False


def can_be_updated(parameters: Sequence[Any], *others: Sequence[Any]) -> bool:
    """Whether writes to these, and to the parameters' gradients, need nobody to watch them."""
    if not all(type(each) in _ORDINARY and each.is_leaf for each in parameters):
        return False
    gradients = {
        id(gradient): gradient for each in parameters if (gradient := each.grad) is not None
    }
    rest = (each for tensors in others for each in tensors if id(each) not in gradients)
    return all(_takes_any_write(each, owners=1) for each in gradients.values()) and all(
        each is None or _takes_any_write(each, owners=0) for each in (*parameters, *rest)
    )


def _takes_any_write(tensor: Any, owners: int) -> bool:
    if type(tensor) not in _ORDINARY or not _is_free(tensor, owners):
        return False
    # PyTorch refuses a write to an expanded tensor, and the mode must be there to explain that.
    return bool(tensor.is_contiguous() or not (tensor.is_nested or 0 in tensor.stride()))


def _can_be_recorded(op: Op, args: Args, kwargs: Kwargs) -> bool:
    targets = op.written(args, kwargs)
    if op.name == "__setitem__" or not _is_free(targets):  # its node hides what it saves
        return False
    given = [id(each) for each in ops.tensor_arguments(args, kwargs)]
    # PyTorch refuses a write to a leaf, and `x *= x` saves what it overwrites.
    return not any((t.is_leaf and t.requires_grad) or given.count(id(t)) > 1 for t in targets)


def _is_free(target: Any, owners: int = 0) -> bool:
    if type(target) not in _ORDINARY:
        return type(target) is list and all(map(_is_free, target))
    storage = unsaved_storage(target, owners)
    if storage is None:
        return False
    if unindexed.refs:
        index_pending()
    history = existing_history(storage)  # hooks and `ctx` hold tensors from Python alone
    return history is None or not history.is_in_use
