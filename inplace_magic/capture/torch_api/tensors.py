"""A tensor's version counter, its storage, and who else holds them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.modes import is_watched_below_autograd, unobserved

_R = TypeVar("_R")

_C: Any = torch._C
_set_versions = _C._autograd._unsafe_set_version_counter
_storage_users = _C._storage_Use_Count
_tensor_users: Callable[[Tensor], int] = _C.TensorBase._use_count
_creation = _C._autograd._get_creation_meta
_ORDINARY_VIEW = _C._autograd.CreationMeta.DEFAULT
PLAIN = (Tensor, torch.nn.Parameter)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)

version: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
is_wrapped: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor  # by `torch.func`
is_any_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled


def base_or_self(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken from, and any other tensor itself."""
    base = base_of(tensor)
    return tensor if base is None else base


def is_or_views_leaf(tensor: Tensor) -> bool:
    """Whether this is a leaf that requires grad, or a view of one."""
    return tensor.requires_grad and base_or_self(tensor).grad_fn is None


def version_or_none(tensor: Tensor) -> int | None:
    """Its count of writes, or None for an inference tensor, which keeps no count."""
    return None if tensor.is_inference() else version(tensor)


def at_version(tensor: Tensor, value: int, ask: Callable[[], _R]) -> _R:
    """The answer while this tensor's counter stands at `value`.

    It is no context manager, since an interrupt could leave a generator behind a `with` open.
    """
    actual = version(tensor)
    try:
        _set_versions((tensor,), (value,))
        return ask()
    finally:
        _set_versions((tensor,), (actual,))


def shares_counter(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors count their writes together, as views do and `.data` does not."""
    if first is second:
        return True
    current = version_or_none(first)
    if current is None or current != version_or_none(second):
        return False
    return at_version(first, current + 1, lambda: version(second) != current)


@unobserved
def counter_handle(tensor: Tensor) -> Tensor | None:
    """An empty tensor on the same version counter, which keeps no memory alive."""
    if not is_dense(tensor) or tensor.is_inference():
        return None
    handle = tensor.detach()
    handle.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return handle


def layers_of(tensor: Tensor) -> list[Tensor]:
    """The tensor, then each one that `torch.func` transforms have wrapped in it."""
    layers = [tensor]
    while is_wrapped(layers[-1]):
        layers.append(_C._functorch.get_unwrapped(layers[-1]))
    return layers


def unbatched(tensor: Tensor) -> Tensor:
    """The whole batch behind a tensor under `vmap`, which is the one that counts its writes."""
    while _C._functorch.is_batchedtensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def is_batched(tensor: Tensor) -> bool:
    """Whether it has a batch dimension under `vmap`."""
    return any(map(_C._functorch.is_batchedtensor, layers_of(tensor)))


def is_real(tensor: Tensor) -> bool:
    """Whether it has values that can be copied without running anybody's Python code."""
    kind = type(tensor)
    dispatches = kind not in PLAIN and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (dispatches or tensor.is_meta or is_wrapped(tensor) or tensor._is_zerotensor())


def is_dense(tensor: Tensor) -> bool:
    """Whether its values lie in one storage, at strides."""
    special = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
    return not special and is_real(tensor) and _C._has_storage(tensor)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, and any other tensor itself."""
    if type(tensor) not in PLAIN and type(tensor).__module__.startswith("torch.distributed"):
        return getattr(tensor, "_local_tensor", tensor)
    return tensor


def dense_part(tensor: Tensor) -> Tensor:
    """The values of a sparse tensor or a DTensor, on the same memory, and any other itself."""
    tensor = local_part(tensor)
    if tensor.layout is torch.strided or tensor.layout not in _SPARSE or not is_real(tensor):
        return tensor
    return _sparse_values(tensor)


@unobserved
def _sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor.detach().values()


def is_number(tensor: Tensor) -> bool:
    """Whether it wraps the `2` of `x * 2`. Under hooks it would lose its weak dtype."""
    if tensor.dim() or not is_dense(tensor) or tensor.dtype is torch.bool:
        return False
    return _promoted_dtype(tensor) != tensor.dtype


@unobserved
def _promoted_dtype(tensor: Tensor) -> torch.dtype:
    return torch.result_type(torch.zeros((), dtype=torch.uint8), tensor)


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The storage under any wrappers. The same one is always the same Python object."""
    while is_wrapped(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if _C._has_storage(tensor) else None


def unshared_storage(
    tensor: Tensor, owners: int = 0, twin: Tensor | None = None
) -> torch.UntypedStorage | None:
    """Its storage, if the reference counts prove that no autograd node has saved any of it.

    `owners` counts the holders that are known to be harmless, such as the tensor whose `.grad` it
    is. `twin` may be a second tensor on the storage, such as the one whose `.data` this is.
    """
    if not _C._has_storage(tensor) or is_wrapped(tensor):
        return None
    if type(tensor) not in PLAIN and local_part(tensor) is not tensor:
        return None
    storage = tensor.untyped_storage()
    # The tensor is one user, and the storage's Python object another.
    others = _storage_users(storage._cdata) - 2
    if others > 1:
        return None
    if others:
        base = base_of(tensor)
        if base is not None:
            if _tensor_users(base) > 2:
                return None
        elif twin is None or twin is tensor or storage_of(twin) is not storage or _is_held(twin):
            return None
    return None if _is_held(tensor, owners) else storage


def _is_held(tensor: Tensor, owners: int = 0) -> bool:
    holders = _tensor_users(tensor) - owners
    return holders > 2 or (holders == 2 and not _has_accumulator(tensor))


def has_only_idle_views(tensor: Tensor, views: Sequence[Tensor]) -> bool:
    """Whether these are all the other tensors on its storage, and no node holds any of them or it.

    PyTorch must also go on accepting them after a write to the tensor.
    """
    count = 1 + len(views)
    if _tensor_users(tensor) != count or tensors_on_storage(tensor) != count:
        return False
    return all(_tensor_users(view) == 1 and _creation(view) == _ORDINARY_VIEW for view in views)


def has_only_these_users(tensor: Tensor, users: int) -> bool:
    """Whether no more than this many views and nodes hold it, besides its own accumulator."""
    others = _tensor_users(tensor) - 1 - users
    return others <= 0 or (others == 1 and tensor.is_leaf and tensor.requires_grad)


def tensors_on_storage(tensor: Tensor) -> int:
    """How many tensors use its storage, or 0 if it has none."""
    storage = storage_of(tensor)
    return 0 if storage is None else int(_storage_users(storage._cdata)) - 1


def other_holders(*on_one_storage: Tensor) -> int:
    """How many things in C++ hold these tensors, their bases, or any other on their storage."""
    known = {id(each): each for x in on_one_storage for each in (x, base_or_self(x))}.values()
    views = sum(base_of(each) is not None for each in known)  # each holds its base
    users = sum(_tensor_users(each) - 1 for each in known) - views
    return users + tensors_on_storage(on_one_storage[0]) - len(known)


def owns_its_memory(tensor: Tensor) -> bool:
    """False where NumPy, a mapped file or another process can have the same memory."""
    storage = storage_of(tensor)
    return (
        storage is not None and storage.resizable() and not (tensor.is_cpu and storage.is_shared())
    )


def _has_accumulator(tensor: Tensor) -> bool:
    """Whether a leaf's second user is the node that adds to its `.grad`, as while a loss lives.

    A view makes that node if there is none, and that would be a third user.
    """
    if not (tensor.is_leaf and tensor.requires_grad):
        return False
    if is_watched_below_autograd() or not is_dense(tensor):
        return False  # they would see the view, as a subclass would, and a nested tensor has none
    enabled = torch.is_grad_enabled()
    try:
        _C._set_grad_enabled(True)
        node = tensor.view_as(tensor).grad_fn
    finally:
        _C._set_grad_enabled(enabled)
    return node is not None and _tensor_users(tensor) == 2


@unobserved
def plain_values(tensor: Tensor) -> Tensor | None:
    """No copy is made of a dense tensor. None where the values cannot be read."""
    tensor = layers_of(tensor)[-1]
    if not is_real(tensor) or _C._functorch.is_legacy_batchedtensor(tensor):
        return None
    tensor = tensor.detach()
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if not is_dense(tensor):
        return tensor.to_dense()
    if tensor.numel() and not tensor.untyped_storage().nbytes():  # FSDP has freed it
        return None
    return tensor
