"""Copying and comparing tensors' contents, unseen by the user's modes."""

from __future__ import annotations

import math
import operator
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.modes import unobserved
from inplace_magic.capture.torch_api.tensors import dense_part, is_dense, is_real, local_part
from inplace_magic.trace import LARGEST_ERROR, Overlap

MOST_MARKS = 1 << 24  # elements of a storage among which two views are compared one by one
_DIGEST_LENGTH = 509  # a prime, so that rows which trade places land in other sums


class Strides(NamedTuple):
    """Where a dense tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Strides:
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    @property
    def extent(self) -> range:
        """The bytes from its first element to its last."""
        if 0 in self.shape:
            return range(0)
        last = sum(map(operator.mul, self.shape, self.stride)) - sum(self.stride)
        width = self.dtype.itemsize
        return range(self.offset * width, (self.offset + last + 1) * width)

    @unobserved
    def view(self, storage: torch.UntypedStorage) -> Tensor | None:
        if self.extent.stop > storage.nbytes():
            return None
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.stride)


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors on one storage can have an element in common."""
    return overlap(extent_of(first), extent_of(second))


@unobserved
def shared_elements(written: Tensor, other: Tensor) -> Overlap:
    """For two tensors on one storage. The columns of a matrix interleave, and share nothing."""
    if not (is_dense(written) and is_dense(other)) or written.dtype != other.dtype:
        return "some"
    own, theirs = Strides.of(written), Strides.of(other)
    if own == theirs:
        return "same"
    if not overlap(own.extent, theirs.extent):
        return "none"
    size = max(own.extent.stop, theirs.extent.stop) // own.dtype.itemsize
    if size > MOST_MARKS:
        return "some"
    marks = torch.zeros(size, dtype=torch.bool, device="cpu")
    marks.as_strided(theirs.shape, theirs.stride, theirs.offset).fill_(True)
    shared = marks.as_strided(own.shape, own.stride, own.offset)
    if not shared.all():
        return "some" if shared.any() else "none"
    shared.fill_(False)
    return "all" if marks.any() else "same"


def extent_of(tensor: Tensor) -> range:
    """The bytes of its storage that its values lie among. Empty where that is not known."""
    tensor = dense_part(tensor)
    return Strides.of(tensor).extent if is_dense(tensor) else range(0)


def memory_of(value: object) -> range | None:
    """The addresses behind a tensor's whole storage, or the first behind a NumPy array.

    Off the CPU, a number that stands for the storage: on MPS, `data_ptr()` is only a handle.
    """
    numpy = sys.modules.get("numpy")
    if numpy is not None and issubclass(type(value), numpy.ndarray):
        start = numpy.ndarray.__array_interface__.__get__(value)["data"][0]
        return range(start, start + 1)
    if isinstance(value, Tensor) and is_dense(value):
        storage = value.untyped_storage()
        if not value.is_cpu:
            return range(-id(storage), -id(storage) + 1)
        return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    return None


def lies_in(value: object, memory: range | None) -> bool:
    """Whether this is a tensor or an array on that memory."""
    if not memory:
        return False
    own = memory_of(value)
    return own is not None and overlap(own, memory)


def is_readable(tensor: Tensor) -> bool:
    """FSDP frees the storage under a live tensor, and reading that would crash the process."""
    if not is_dense(tensor):
        return False
    return Strides.of(tensor).extent.stop <= tensor.untyped_storage().nbytes()


@unobserved
def copy_of(tensor: Tensor) -> Tensor | None:
    """None for a tensor whose values cannot be read. Of a DTensor, this rank's part."""
    tensor = local_part(tensor)
    dense = is_dense(tensor)
    if not is_real(tensor) or (dense and not is_readable(tensor)):
        return None
    tensor = tensor.detach()
    if not dense or 0 not in tensor.stride():
        return tensor.clone()
    # An expanded tensor is copied at its real size.
    once = tuple(slice(None) if step else slice(1) for step in tensor.stride())
    return tensor[once].clone().expand(tensor.shape)


@unobserved
def differ(copy: Tensor | None, tensor: Tensor | None) -> bool:
    """False too where the two cannot be compared, since that is no evidence of a fault."""
    if copy is None or tensor is None:
        return False
    copy, tensor = dense_part(copy), dense_part(tensor)
    if not is_readable(tensor) or not is_dense(copy):
        return False
    if (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
        return True
    if tensor.device != copy.device:
        tensor = tensor.detach().to(copy.device)
    if copy.is_complex():  # some ops are missing for ComplexHalf
        copy, tensor = _as_real(copy), _as_real(tensor)
    if torch.equal(copy, tensor):
        return False
    return bool(changed_elements(copy, tensor).any())


@unobserved
def relative_error(true: Tensor, found: Tensor) -> float:
    """The norm of the difference over the true norm, up to `LARGEST_ERROR`. A NaN equals a NaN."""
    true, found = _as_real(true.to_dense()), _as_real(found.to_dense())
    if not differ(true, found):
        return 0.0
    if true.shape != found.shape:
        return LARGEST_ERROR
    if true.dtype is not torch.float64:
        true, found = true.float(), found.float()  # on their own device, which may have no float64
    same = ~changed_elements(true, found)
    gaps, finite = (true - found).masked_fill(same, 0), true.nan_to_num(0, 0, 0)
    scale = gaps.abs().max()  # so that no square underflows
    error = float((gaps / scale).norm() / (finite / scale).norm())
    if math.isnan(error):
        return LARGEST_ERROR
    return min(max(error, sys.float_info.min), LARGEST_ERROR)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@unobserved
def differs_within(part: Tensor, whole: Strides, copy: Tensor) -> bool:
    """Whether `part` sees a change in the region `whole` of its storage, once equal to `copy`."""
    if Strides.of(part) == whole:
        return differ(copy, part)
    if 0 in whole.stride or copy.shape != whole.shape:
        return False
    before = part.untyped_storage().clone()
    region, old_part = whole.view(before), Strides.of(part).view(before)
    if region is None or old_part is None:
        return False
    region.copy_(copy)
    return differ(old_part, part)


@unobserved
def is_all_zero(tensor: Tensor) -> bool:
    """False too where its values cannot be read."""
    if not is_readable(tensor):
        return False
    if tensor.is_cpu and tensor.numel() and tensor.as_strided((), ()).item():
        return False  # the first element nearly always tells
    return not tensor.any()


@unobserved
def small_like(gradient: Tensor) -> Tensor:
    """Zero where it is zero, and elsewhere of sizes that vary, so that no two terms cancel."""
    sizes = torch.arange(1, gradient.numel() + 1, device=gradient.device).float().sin() / 16
    return (sizes.view(gradient.shape) * (gradient != 0)).to(gradient.dtype)


@unobserved
def any_of(tensor: Tensor, earlier: Tensor | None) -> Tensor:
    """Whether either has a value that is not zero. The answer stays on the device."""
    return tensor.any() if earlier is None else tensor.any() | earlier.to(tensor.device)


def is_free_to_read(tensor: Tensor) -> bool:
    """To read a value on an accelerator waits for its work, which a healthy step must not do."""
    return tensor.is_cpu


def size_in_bytes(tensor: Tensor) -> int:
    return 0 if tensor.is_nested else int(tensor.numel()) * tensor.element_size()


@unobserved
def digest_of(tensor: Tensor) -> Tensor | None:
    """Sums of its bits, in at most 4 KiB. They stay on its device, so nothing waits for them."""
    tensor = dense_part(tensor)
    if not is_readable(tensor):
        return None
    as_stored = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)  # spares a copy
    flat = tensor.detach().resolve_conj().resolve_neg().permute(as_stored).contiguous().view(-1)
    words = flat.view(torch.uint8 if flat.element_size() < 4 else torch.int32)
    whole = len(words) - len(words) % _DIGEST_LENGTH
    columns = words[:whole].view(-1, _DIGEST_LENGTH).sum(0, dtype=torch.int32)
    return torch.cat([columns, words[whole:].int()])


@unobserved
def changed_elements(copy: Tensor, tensor: Tensor) -> Tensor:
    return (copy != tensor) & ~((copy != copy) & (tensor != tensor))  # a NaN equals a NaN


@unobserved
def is_zero_at(tensor: Tensor, mask: Tensor) -> bool:
    """True too where the two do not fit together, since that is no evidence of a fault."""
    if not is_readable(tensor) or tensor.shape != mask.shape:
        return True
    return not tensor[mask].any()
