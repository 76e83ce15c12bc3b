"""Tells a listener of each run of autograd's engine, with or without a check."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from inplace_magic.capture.torch_api import modes, patches
from inplace_magic.capture.torch_api.nodes import EngineRequest

_C: Any = torch._C


class EndedBackward(NamedTuple):
    """A run of the engine that has just returned or raised."""

    request: EngineRequest
    returned: Sequence[Any] | None  # what `autograd.grad` gives. None if it raised
    nested: bool  # it ran inside another backward, as a reentrant checkpoint's does


@contextlib.contextmanager
def backwards_observed(listener: Callable[[EndedBackward], None]) -> Iterator[None]:
    """Enter this inside a check, and the listener is called once that has taken in the faults.

    Replacing `torch.autograd.grad` would miss a `from torch.autograd import grad`.
    """
    listeners = [listener]

    def tell(args: Sequence[Any], kwargs: dict[str, Any], returned: Sequence[Any] | None) -> None:
        for each in listeners:
            nested = _C._current_graph_task_id() != -1
            each(EndedBackward(EngineRequest.of(args, kwargs), returned, nested))

    def observed(engine: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            try:
                returned = engine(*args, **kwargs)
            except Exception as error:
                tell(args, kwargs, None)
                if error.__traceback__ is not None:  # a bare `raise` does not add this frame again
                    error.__traceback__ = error.__traceback__.tb_next
                raise
            tell(args, kwargs, returned or ())
            return returned

        modes.never_compile(run_backward, callees=False)
        return run_backward

    modes.never_compile(tell)
    replaced = patches.Patches({patches.ENGINE: observed})
    try:
        replaced.install(listener)
        yield
    finally:
        listeners.clear()  # ours stays in place if somebody has wrapped it in turn
        replaced.uninstall(listener)
