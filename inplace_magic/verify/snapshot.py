"""The state that a cell starts from. Extra runs get copies of it, and never the user's objects.

Putting values back into the user's tensors would move their version counters, and could not
undo a write that autograd has recorded.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.capture import memory_of
from inplace_magic.verify.reachable import MISSING, Reachable, Unverifiable, Variable, globals_in


@dataclass
class StagedCopy:
    """One run's copy of the state. It says afterwards whether the copy was good enough."""

    doubts: list[str] = field(default_factory=list)


class Snapshot:
    """A copy of all that a cell can reach, with the random generators and torch's switches."""

    def __init__(self, namespace: dict[str, Any], typed: str) -> None:
        self.namespace = namespace
        self.names = list(dict.fromkeys(re.findall(r"[^\W\d]\w*", typed)))
        self.uncopied: dict[str, str] = {}  # globals, each with what went wrong
        self._settings = _settings()
        self._variables: list[Variable] = []
        self._values: list[Any] = []
        self._cut: list[Tensor] = []  # stand for tensors whose graph cannot be copied
        self._entangled: list[Any] = []  # shared their memory with an array, and no longer do
        reachable = Reachable.of(globals_in(namespace, self.names))
        self.functions = reachable.functions
        self._keep(list(reachable.variables.values()))

    def add_imports(self) -> Reachable:
        """Cover the modules that the cell has imported since, and give what it can reach now."""
        reachable = Reachable.of(globals_in(self.namespace, self.names))
        known = {variable.key for variable in self._variables}
        fresh = []
        for variable in reachable.variables.values():
            in_other_module = (
                isinstance(variable.owner, dict) and variable.owner is not self.namespace
            )
            if in_other_module and variable.key not in known:
                fresh.append(variable)
        self._keep(fresh)
        return reachable

    @contextlib.contextmanager
    def staged(self) -> Iterator[StagedCopy]:
        """Put a copy of the starting state in place of the present one."""
        stage, memo = StagedCopy(), _memo(Reachable.of(self._values))
        values = _deep_copy(self._values, memo)
        for tensor in self._cut:
            memo[id(tensor)].register_hook(lambda _: stage.doubts.append(_EARLIER_GRAPH))
        with contextlib.ExitStack() as undo:
            undo.callback(_apply, _settings())
            undo.callback(_reset, self.namespace, dict(self.namespace))
            for variable, value in zip(self._variables, values, strict=True):
                undo.callback(variable.set, variable.get())
                variable.set(value)
            _apply(self._settings)
            yield stage
        if not all(_equal(each, memo[id(each)]) for each in self._entangled):
            stage.doubts.append("the cell writes to memory that a NumPy array shared before it")

    def _keep(self, variables: list[Variable]) -> None:
        copied = None
        while copied is None:  # start afresh: a failed copy leaves half-built objects in its memo
            copied = self._copy(variables)
        self._variables += variables
        self._values += copied

    def _copy(self, variables: list[Variable]) -> list[Any] | None:
        values = [
            MISSING if self._is_dropped(variable) else variable.get() for variable in variables
        ]
        reachable = Reachable.of(values)
        memo, copied = _memo(reachable), []
        for variable, value in zip(variables, values, strict=True):
            try:
                copied.append(_deep_copy(value, memo))
            except Exception as error:
                if variable.owner is not self.namespace:
                    raise Unverifiable(f"the starting state cannot be copied: {error}") from None
                self.uncopied[variable.name] = str(
                    error
                )  # the cell may well bind it before using it
                return None
        kept = {id(each) for each in _held(copied)}
        twins = ((each, memo.get(id(each))) for each in (*reachable.tensors, *reachable.arrays))
        pairs: list[tuple[Any, Any]] = [(each, twin) for each, twin in twins if id(twin) in kept]
        self._cut += [twin for each, twin in pairs if isinstance(each, Tensor) and not each.is_leaf]
        self._entangled += _entangled(pairs)
        return copied

    def _is_dropped(self, variable: Variable) -> bool:
        return variable.owner is self.namespace and variable.name in self.uncopied


_EARLIER_GRAPH = "backward goes into a graph that was built before this cell"


def _held(values: list[Any]) -> list[Any]:
    reachable = Reachable.of(values)
    return [*reachable.tensors, *reachable.arrays]


def _deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """An optimizer's own copy drops its other attributes, without which L-BFGS cannot step."""
    known = len(memo.get(id(memo), ()))
    twin = copy.deepcopy(value, memo)
    for original in memo.get(id(memo), [])[known:]:  # where `deepcopy` lists what it has copied
        if isinstance(original, torch.optim.Optimizer):
            attributes = vars(memo[id(original)])
            for name, attribute in vars(original).items():
                # A scheduler's wrapper of `step` would step the original.
                if name not in attributes and not callable(attribute):
                    attributes[name] = copy.deepcopy(attribute, memo)
    return twin


def _memo(reachable: Reachable) -> dict[int, Any]:
    """`deepcopy` by itself drops a parameter's `.grad`, and refuses a tensor with a graph."""
    memo: dict[int, Any] = {id(each): each for each in (MISSING, *reachable.shared)}
    plain = [each for each in reachable.tensors if type(each) in (Tensor, nn.Parameter)]
    for tensor in plain:
        twin = copy.deepcopy(tensor.detach(), memo)  # views keep sharing one storage
        if type(tensor) is nn.Parameter:
            twin = nn.Parameter(twin, requires_grad=False)
        memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
    for tensor in plain:
        vars(memo[id(tensor)]).update(copy.deepcopy(vars(tensor), memo))
        if tensor.is_leaf and tensor.grad is not None:
            gradient = memo.get(id(tensor.grad))
            if gradient is None:
                gradient = copy.deepcopy(tensor.grad.detach(), memo)
            memo[id(tensor)].grad = gradient
    return memo


def _entangled(pairs: list[tuple[Any, Any]]) -> list[Any]:
    spans = [(span, each, twin) for each, twin in pairs if (span := _addresses(each))]
    arrays = [entry for entry in spans if not isinstance(entry[1], Tensor)]
    found = []
    for (one, _, first), (other, _, second) in itertools.product(arrays, spans):
        if first is not second and one.start < other.stop and other.start < one.stop:
            found += [first, second]
    return found


def _addresses(value: Any) -> range | None:
    memory = memory_of(value)
    if memory is None or isinstance(value, Tensor):
        return memory
    extents = [(size - 1) * step for size, step in zip(value.shape, value.strides, strict=True)]
    low, high = sum(min(each, 0) for each in extents), sum(max(each, 0) for each in extents)
    return range(memory.start + low, memory.start + high + value.itemsize)


def _equal(one: Any, other: Any) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())


def _reset(namespace: dict[str, Any], content: dict[str, Any]) -> None:
    for name in namespace.keys() - content.keys():
        del namespace[name]
    namespace.update(content)


def _settings() -> list[Callable[[], object]]:
    """Each call puts one global generator or switch back as it is now."""
    pairs: list[tuple[Callable[[Any], object], Any]] = [
        (random.setstate, random.getstate()),
        (torch.set_rng_state, torch.get_rng_state()),
        (torch.set_grad_enabled, torch.is_grad_enabled()),
        (torch.set_default_dtype, torch.get_default_dtype()),
    ]
    if numpy := sys.modules.get("numpy"):
        pairs.append((numpy.random.set_state, numpy.random.get_state()))
    # A device's generator has to be read even before its first use, which the cell may make.
    for device in (torch.cuda, torch.xpu):
        if device.is_available():
            pairs.append((device.set_rng_state_all, device.get_rng_state_all()))
    if torch.backends.mps.is_available():
        pairs.append((torch.mps.set_rng_state, torch.mps.get_rng_state()))
    return [functools.partial(restore, state) for restore, state in pairs]


def _apply(settings: list[Callable[[], object]]) -> None:
    for restore in settings:
        restore()
