"""The stack of function modes, and the other things that can be watching or tracing a call."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._guards import _TLS

_P = ParamSpec("_P")
_R = TypeVar("_R")

_C: Any = torch._C
_eval_frame = _C._dynamo.eval_frame
_count_modes: Callable[[], int] = _C._len_torch_function_stack
_mode_at = _C._get_function_stack_at

push_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
has_override: Callable[[Any], bool] = _C._has_torch_function_unary
in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = _C._is_tracing
set_grad_mode: Callable[[bool], None] = _C._set_grad_enabled
overrides_disabled = _C.DisableTorchFunction


def mode_stack() -> list[Any]:
    """The function modes of this thread, the innermost last."""
    return [_mode_at(index) for index in range(_count_modes())]


def top_mode() -> object:
    depth = _count_modes()
    return _mode_at(depth - 1) if depth else None


def is_on_stack(mode: object) -> bool:
    depth = _count_modes()
    while depth:
        depth -= 1
        if _mode_at(depth) is mode:
            return True
    return False


def remove_mode(mode: object) -> None:
    """Remove a mode by identity. An interrupt, or `set_default_device`, can bury it."""
    above = []
    try:
        while is_on_stack(mode):
            above.append(_C._pop_torch_function_stack())
    finally:
        for other in reversed(above):
            if other is not mode:
                push_mode(other)


def without_mode(mode: object, work: Callable[..., _R], /, *args: Any, **kwargs: Any) -> _R:
    """Call `work` with this mode, which is the innermost, taken off."""
    try:
        _C._pop_torch_function_stack()
        return work(*args, **kwargs)
    finally:
        if not is_on_stack(mode):  # an interrupt can come before the pop
            push_mode(mode)


def recall_mode(mode: object) -> None:
    """Put a mode that torch has set aside back on the stack.

    Torch does that in a generator, which an interrupt can leave open in a traceback. It would
    push the mode again whenever the traceback is dropped.
    """
    if is_on_stack(mode):
        return
    for holder in gc.get_referrers(mode):
        if inspect.isgenerator(holder) and holder.__name__ == "_pop_mode_temporarily":
            holder.close()


def unobserved(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Hide our own tensor operations from autograd and from the user's modes and transforms.

    It is no context manager, since an interrupt could leave a generator behind a `with` open.
    """

    @functools.wraps(function)
    def unseen(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with (
            overrides_disabled(),
            _C._DisableTorchDispatch(),
            _C._DisableFuncTorch(),
            _C._InferenceMode(False),  # puts the grad mode back too
        ):
            _C._set_grad_enabled(False)
            return function(*args, **kwargs)

    return unseen


def is_watched_below_autograd() -> bool:
    """Whether a dispatch mode or a `torch.func` transform would see an op."""
    return bool(_C._len_torch_dispatch_stack()) or in_transform()


def never_compile(function: Callable[..., Any], *, callees: bool = True) -> None:
    """Keep dynamo off a function that runs between the graphs of compiled code."""
    action = _eval_frame._FrameAction
    for_callees = action.SKIP if callees else action.DEFAULT
    strategy = _eval_frame._FrameExecStrategy(action.SKIP, for_callees)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)


def is_compiling() -> bool:
    """Also while a backend traces with fake tensors, for which torch 2.11's own flag is not set.

    Only for code that dynamo keeps off. Hooks on those tensors can crash the process.
    """
    # `CompileContext.try_get()` says the same, by way of an exception that costs more than an op.
    return torch.compiler.is_compiling() or _TLS.__dict__.get("compile_context") is not None


def has_compiled() -> bool:
    """Whether `torch.compile` has made any graph in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    if utilities is None:
        return False
    return bool(utilities.counters.get("stats", {}).get("unique_graphs"))
