"""What the extra runs of `--verify` need of torch: its backwards, its dropout and its effects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin

from inplace_magic.capture.torch_api import modes, patches
from inplace_magic.capture.torch_api.nodes import EngineRequest
from inplace_magic.capture.torch_api.patches import Attribute

_C: Any = torch._C

_VF: Any = torch._VF  # where `F.dropout` looks its kernels up
_device_types: list[str] = []

# Each with the position of the path among its arguments.
PATH_WRITERS = {
    Attribute("torch._C", "__init__", "PyTorchFileWriter"): 1,
    Attribute("torch._C", "save", "ScriptModule"): 1,
    Attribute("torch._C", "save", "ScriptFunction"): 1,
}
PATH_READERS = {
    Attribute("torch._C", "__init__", "PyTorchFileReader"): 1,
    Attribute("torch._C", "import_ir_module"): 1,
}
# It maps a file into memory, and writes through to it if its second argument, `shared`, is true.
MAP_FILE = Attribute("torch", "from_file", "UntypedStorage")
# It takes a host, a port, a rank and the size of the group, and gives the group's store.
RENDEZVOUS = Attribute("torch.distributed.rendezvous", "_create_c10d_store")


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
        for listener in listeners:
            nested = _C._current_graph_task_id() != -1
            listener(EndedBackward(EngineRequest.of(args, kwargs), returned, nested))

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
    try:
        with patches.patched({patches.ENGINE: observed}):
            yield
    finally:
        listeners.clear()  # ours stays in place if somebody has wrapped it in turn


def _dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    if input.device.type in _device_types and train and 0 < p < 1 and input.numel():
        return input.copy_(torch.dropout(input, p, train))
    return torch.dropout_(input, p, train)


_register_builtin(_dropout_, "aten::dropout_")  # or TorchScript could not compile `F.dropout`


@contextlib.contextmanager
def dropout_drawn_alike(device_type: str) -> Iterator[None]:
    """On this type of device, `inplace=True` then writes what `inplace=False` would return."""
    _device_types.append(device_type)
    _VF.dropout_ = _dropout_
    try:
        yield
    finally:
        _device_types.pop()
        if not _device_types:
            del _VF.dropout_


def compiling_without_workers() -> AbstractContextManager[object]:
    """Inductor keeps its worker processes for as long as this process lives."""
    from torch._inductor import config

    patched: AbstractContextManager[object] = config.patch(compile_threads=1)
    return patched


def kept_iterator(loader: object) -> object:
    """What holds a DataLoader's `persistent_workers`. With None there, it starts new ones."""
    return vars(loader).get("_iterator")
