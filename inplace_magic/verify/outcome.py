"""The values and gradients of one run, and how far they are from those of another."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture import leaves_behind, named_tensors, overrides_disabled, tensors_in

RECORDED_BACKWARDS = 4  # each costs a copy of the gradients; later ones show in the final state


class Difference(NamedTuple):
    """How far one value or gradient is from the true one. It `matters` beyond rounding."""

    what: str
    size: float
    relative: float
    is_gradient: bool
    matters: bool


@dataclass
class Outcome:
    """The tensors that one run gave, keyed by words that can stand in a sentence."""

    values: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    backwards: int = 0
    _inside = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Note what backward gives: by the end, a gradient may be zeroed or out of scope."""
        originals: tuple[Any, Any] = torch.autograd.backward, torch.autograd.grad
        torch.autograd.backward, torch.autograd.grad = map(self._recorded, originals)
        try:
            yield
        finally:
            torch.autograd.backward, torch.autograd.grad = originals

    def add_variables(self, namespace: Mapping[str, Any]) -> None:
        for name, tensor in named_tensors(namespace):
            self.values[f"`{name}`"] = tensor.detach()
            if tensor.is_leaf and tensor.grad is not None:
                self.gradients[f"the gradient of `{name}`"] = tensor.grad.detach()

    def _recorded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            outer, self._inside = self._inside, True
            try:
                result = function(*args, **kwargs)
            finally:
                self._inside = outer
            if not outer:
                outputs = (*args, *kwargs.values())[0]
                with overrides_disabled():
                    self._add_backward(outputs, result)
            return result

        return recorded

    def _add_backward(self, outputs: Any, result: Any) -> None:
        self.backwards += 1
        if self.backwards > RECORDED_BACKWARDS:
            return
        losses, which = list(tensors_in(outputs)), f"backward {self.backwards}"
        for index, loss in enumerate(losses, 1):
            self.values[f"loss {index} of {which}"] = loss.detach().clone()
        for index, gradient in enumerate(_gradients(losses, result), 1):
            self.gradients[f"gradient {index} of {which}"] = gradient.detach().clone()


def _gradients(losses: list[Tensor], result: Any) -> list[Tensor]:
    """Those that `grad` returned, or else those that `backward` left on the leaves."""
    if result is not None:
        return list(tensors_in(result))
    pairs = [(leaf, leaf.grad) for leaf in leaves_behind(losses) if leaf.grad is not None]
    # An edit can change the order in which the graph meets its leaves.
    pairs.sort(key=lambda pair: (pair[0].shape, *map(_fingerprint, pair)))
    return [gradient for _, gradient in pairs]


def _fingerprint(tensor: Tensor) -> float:
    return float(_as_numbers(tensor).nan_to_num().sum())


def compare(true: Outcome, other: Outcome, ignored: Collection[str] = ()) -> list[Difference]:
    """Those that matter come first, and among them named tensors and larger differences."""
    scale = max(map(_largest, true.gradients.values()), default=0.0)
    found = [
        _difference(what, tensor, other.gradients.get(what), scale)
        for what, tensor in true.gradients.items()
    ]
    extra = (what for what in other.gradients if what not in true.gradients)
    found += [Difference(what, math.inf, math.inf, True, True) for what in extra]
    found += [
        _difference(what, tensor, other.values[what], None)
        for what, tensor in true.values.items()
        if what in other.values
    ]
    kept = (each for each in found if each.what not in ignored)
    return sorted(kept, key=lambda each: (not each.matters, "`" not in each.what, -each.size))


def _difference(what: str, true: Tensor, other: Tensor | None, scale: float | None) -> Difference:
    is_gradient = scale is not None
    if other is None or (true.shape, true.dtype) != (other.shape, other.dtype):
        return Difference(what, math.inf, math.inf, is_gradient, True)
    one, two = _as_numbers(true), _as_numbers(other)
    same = (one == two) | (one.isnan() & two.isnan())
    gaps = (one - two).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    size, largest = _maximum(gaps), _largest(true)
    epsilon = 0.0
    if true.is_floating_point() or true.is_complex():
        epsilon = torch.finfo(true.dtype).eps
    # A gradient that should be zero, such as a bias's before BatchNorm, is the others' rounding.
    allowed = math.sqrt(epsilon) / 3 * largest + min(10 * epsilon, 1e-3) * (scale or 0.0)
    relative = size / largest if largest else math.inf
    return Difference(what, size, relative, is_gradient, size > allowed)


def _largest(tensor: Tensor) -> float:
    return _maximum(_as_numbers(tensor).nan_to_num(0, 0, 0).abs())


def _maximum(numbers: Tensor) -> float:
    if not numbers.numel():
        return 0.0
    return float(numbers.max())


def _as_numbers(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_meta:
        return torch.zeros(0)
    if tensor.is_nested:
        return torch.cat([_as_numbers(part).flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor.to_dense().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.double()
