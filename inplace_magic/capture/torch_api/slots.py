"""The places in which a node keeps its saved tensors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture.torch_api import messages, tensors
from inplace_magic.capture.torch_api.nodes import Node, is_custom_node

_SavedTensor: Any = torch._C._autograd.SavedTensor
_register_hooks = _SavedTensor.register_hooks
_RAW_PREFIX = "_raw_saved_"

# torch 2.9 shows a slot only by unpacking it, which runs any hooks that it has.
SLOTS_ARE_OPEN = hasattr(_SavedTensor, "unpack_hook")
CUSTOM_FUNCTION_SLOT = "tensors"  # the one name of all that `save_for_backward` was given


class Peeked(Exception):
    """What our unpack hook raises while `peeking` is on. Its argument is what was packed."""


class _Peeking(threading.local):
    """Whether a slot is being unpacked only to see what it holds."""

    on = False


peeking = _Peeking()


class Slot(NamedTuple):
    """One place where a node keeps a tensor. `CopySlices` and C++ Functions show none."""

    node: Node
    name: str
    position: int  # among the tensors of this name
    raw: Any

    @property
    def content(self) -> Any:
        """The tensor, or what a hook packed. None once freed, or if nothing was saved."""
        if SLOTS_ARE_OPEN:
            return self.raw.data
        try:
            tensor = self.unpack()
        except Peeked as peeked:
            return peeked.args[0]
        except RuntimeError:
            return None
        if tensor is not None and tensor.grad_fn is self.node:
            return tensor.detach()
        return tensor

    @property
    def hooked(self) -> bool:
        if SLOTS_ARE_OPEN:
            return self.raw.unpack_hook is not None
        return not isinstance(self.content, Tensor | None)

    @property
    def values_unused(self) -> bool:
        """In training, BatchNorm's backward gets the running statistics and does not use them."""
        if not self.name.startswith("running_"):
            return False
        return any(getattr(self.node, name, False) for name in ("_saved_training", "_saved_train"))

    def unpack(self) -> Tensor | None:
        """Read the slot as backward would."""
        name = "saved_tensors" if is_custom_node(self.node) else f"_saved_{self.name}"
        try:
            peeking.on = True
            found = getattr(self.node, name)
        finally:
            peeking.on = False
        tensor: Tensor | None = found[self.position] if type(found) is tuple else found
        return tensor

    def failure(self) -> str | None:
        """What PyTorch would raise. Do not ask a hooked slot, which would run the user's code."""
        try:
            self.unpack()
        except Peeked:
            return None
        except RuntimeError as error:
            return str(error)
        return None

    def result_number(self) -> int | None:
        """Which of its node's differentiable results an intact slot holds, if it holds one."""
        tensor = self.unpack()
        if tensor is None or tensor.grad_fn is not self.node:
            return None
        return tensor.output_nr

    def put_hooks(self, packed: object, unpack: Callable[[Any], Tensor]) -> None:
        """Make the slot hold `packed`, and hand it to `unpack`. A slot takes hooks only once."""
        _register_hooks(self.raw, functools.partial(_ignore_tensor, packed), unpack)


def packed_in(raw: Any) -> object:
    """What a hook has packed in a `_raw_saved_…` attribute. None where that cannot be seen."""
    return raw.data if SLOTS_ARE_OPEN and raw.unpack_hook is not None else None


def _ignore_tensor(packed: object, _detached: Tensor) -> object:
    """What a late pack hook is given is detached, and would hide a later `.data =`."""
    return packed


def slots_of(node: Node) -> list[Slot] | None:
    """None for a node that says outright that it was freed."""
    slots = []
    for name in _slot_names(node.__class__):
        try:
            raw = getattr(node, _RAW_PREFIX + name)
        except RuntimeError:
            return None
        several = raw if type(raw) is tuple else (raw,)
        for position, each in enumerate(several):
            slots.append(Slot(node, name, position, each))
    return slots


@functools.lru_cache(maxsize=2048)
def _slot_names(node_type: Any) -> tuple[str, ...]:
    raw = (name for name in dir(node_type) if name.startswith(_RAW_PREFIX))
    return tuple(name.removeprefix(_RAW_PREFIX) for name in raw)


def intact_slots(node: Node) -> list[Slot]:
    """Those that hold a tensor which can be given hooks, and which PyTorch would still accept."""
    intact = []
    for slot in slots_of(node) or ():
        if slot.hooked:
            continue
        tensor = slot.content
        if not isinstance(tensor, Tensor) or slot.failure():
            continue
        if not (tensors.is_number(tensor) or tensors.is_wrapped(tensor)):
            intact.append(slot)
    return intact


def is_freed(node: Node) -> bool:
    """Whether a backward has freed what this node saved."""
    slots = slots_of(node)
    if slots is None:
        return True
    if any(slot.content is not None for slot in slots):
        return False
    return any(messages.is_freed_error(slot.failure() or "") for slot in slots)
