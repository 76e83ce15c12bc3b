"""Where a node keeps its saved tensors, the hooks that fill those places, and the version error."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture.torch_api import messages, tensors
from inplace_magic.capture.torch_api.modes import overrides_disabled
from inplace_magic.capture.torch_api.nodes import Node, apply_function, is_custom_node
from inplace_magic.capture.torch_api.tensors import at_version, version

_SavedTensor: Any = torch._C._autograd.SavedTensor
_register_hooks = _SavedTensor.register_hooks
_RAW_PREFIX = "_raw_saved_"

# torch 2.9 shows a slot only by unpacking it, which runs any hooks that it has.
SLOTS_ARE_OPEN = hasattr(_SavedTensor, "unpack_hook")
CUSTOM_FUNCTION_SLOT = "tensors"  # the one name of all that `save_for_backward` was given

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack and unpack

_autograd: Any = torch._C._autograd

push_hooks: Callable[..., None] = _autograd._push_saved_tensors_default_hooks
pop_hooks: Callable[[], None] = _autograd._pop_saved_tensors_default_hooks
hooks_allowed: Callable[[], bool] = _autograd._saved_tensors_hooks_is_enabled
# With False, it gives None while dynamo traces, when hooks do not run.
top_hooks: Callable[[], Hooks | None] = functools.partial(
    _autograd._top_saved_tensors_default_hooks, False
)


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
        if self.name == "dropout_state":
            return True  # cuDNN's generator, which every forward of an RNN moves on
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
        return failure_of(self.unpack)

    def result_number(self) -> int | None:
        """Which of its node's differentiable results an intact slot holds, if it holds one."""
        tensor = self.unpack()
        if tensor is None or tensor.grad_fn is not self.node:
            return None
        return tensor.output_nr

    def put_hooks(self, packed: object, unpack: Callable[[Any], Tensor]) -> None:
        """Make the slot hold `packed`, and hand it to `unpack`. A slot takes hooks only once."""
        # What a late pack hook is given is detached, and would hide a later `.data =`.
        _register_hooks(self.raw, lambda _detached: packed, unpack)


def failure_of(attempt: Callable[[], object]) -> str | None:
    """What PyTorch raises for this attempt to read a saved tensor or a node."""
    try:
        attempt()
    except RuntimeError as error:
        return str(error)
    except (TypeError, Peeked):  # a node takes other arguments, or a slot has our hooks
        pass
    return None


def packed_in(raw: Any) -> object:
    """What a hook has packed in a `_raw_saved_…` attribute. None where that cannot be seen."""
    return raw.data if SLOTS_ARE_OPEN and raw.unpack_hook is not None else None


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
    return any(messages.FREED_ERROR in (slot.failure() or "") for slot in slots)


def is_checkpoint(hooks: Hooks) -> bool:
    """Whether these are the hooks under which a non-reentrant checkpoint runs its body."""
    return getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook.")


def version_error(tensor: Tensor, expected: int, node: str | None, output: int) -> RuntimeError:
    """The error for a tensor that is result number `output` of the node with this name.

    PyTorch gives the number only of an op's own saved result. For a saved input it says 0.
    """
    with ThreadPoolExecutor(1) as pool:  # a new thread has no hooks
        message, sample = pool.submit(_provoke_errors, tensor, expected).result()
    if node is not None:
        # Newer releases name the forward op: `Exp` and `Sum1`, for `ExpBackward0`, `SumBackward1`.
        if "Backward" not in sample:
            node = re.sub(r"Backward(0$|(?=\d*$))", "", node)
        message = message.replace(" is at ", f", which is output {output} of {node}, is at ", 1)
    return RuntimeError(message)


class _Saving(torch.autograd.Function):
    """Saves tensors of any type and layout. They come in a list, since no input can be nested."""

    @staticmethod
    def forward(ctx: Any, differentiable: Tensor, saved: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*saved)
        return differentiable.clone()


def _provoke_errors(tensor: Tensor, expected: int) -> tuple[str, str]:
    """The installed release's own words: for this tensor without its node, and for a result."""
    with overrides_disabled():  # a running check follows the thread
        result = torch.ones(1, requires_grad=True).exp()
        alias = tensor.data  # it has a version counter of its own
        saver = at_version(alias, expected, lambda: apply_function(_Saving, (result, [alias]), {}))
        message = at_version(alias, version(tensor), Slot(saver.grad_fn, "", 0, None).failure)
        result.detach().zero_()
        return message or "", Slot(result.grad_fn, "result", 0, None).failure() or ""
