"""Deep copies of the user's objects, including those that `deepcopy` gets wrong or refuses."""

import contextlib
import copy
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from inplace_magic.verify.cells import stand_ins
from inplace_magic.verify.cells.reachable import MISSING, Reachable, Values
from inplace_magic.verify.cells.stand_ins import CacheTwin
from inplace_magic.verify.sandbox.confining import confined_in_kernel
from inplace_magic.verify.sandbox.workspace import Workspace

PLAIN = (Tensor, nn.Parameter)  # a subclass is left to its own way of being copied
_COPY_HOOKS = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


class Copier:
    """Makes one copy of each object, however many values lead to it."""

    def __init__(
        self, reachable: Reachable, replacements: Mapping[int, object], loaded: Mapping[int, Tensor]
    ) -> None:
        """Both are by ids: what to put in some objects' places, and the values of empty tensors."""
        self._reachable, self._loaded = reachable, loaded
        self._memo: dict[int, Any] = {id(each): each for each in (MISSING, *reachable.shared)}
        self._memo.update(replacements)

    def twin_of(self, original: object) -> Any:
        return self._memo.get(id(original))

    def finalized(self) -> list[object]:
        """The copies whose class has a `__del__` that is written in Python."""
        twins = [twin for original, twin in self._memo.items() if id(twin) != original]
        kinds = set(map(type, twins))
        kinds = {kind for kind in kinds if type(getattr(kind, "__del__", None)) is FunctionType}
        return [twin for twin in twins if type(twin) in kinds]

    def copies(self) -> Values:
        """Of the variables from which `reachable` was found. Call this once."""
        reachable, memo = self._reachable, self._memo
        plain = [tensor for tensor in reachable.of_type(Tensor) if type(tensor) in PLAIN]
        tensors, threads_own = self._new(plain), self._new(reachable.of_type(threading.local))
        twins = [(each, CacheTwin(each)) for each in self._new(reachable.cached)]
        # First the empty twins, since what they hold can lead back to any of them.
        for tensor in tensors:
            memo[id(tensor)] = self._bare(tensor)
        for local in threads_own:
            memo[id(local)] = threading.local.__new__(type(local))
        for cached, twin in twins:
            memo[id(cached)] = twin.function
        for method in reachable.of_type(staticmethod, classmethod):
            if type(method) in (staticmethod, classmethod):  # a subclass has its own constructor
                memo[id(method)] = type(method)(memo.get(id(method.__func__), method.__func__))
        for each in (*tensors, *threads_own):
            vars(memo[id(each)]).update(self._copy(dict(vars(each))))
        for tensor in tensors:
            self._copy_gradient(tensor)
        copied = {variable: self._copy(value) for variable, value in reachable.variables.items()}
        for cached, twin in twins:  # last, since a key must be whole to be hashed
            twin.fill(self._copy(stand_ins.entries_of(cached)))
        return copied

    def _new(self, objects: list[Any]) -> list[Any]:
        return [each for each in objects if id(each) not in self._memo]

    def _bare(self, tensor: Tensor) -> Tensor:
        """`deepcopy` by itself refuses a tensor with a graph."""
        twin = self._values_of(tensor)
        if type(tensor) is nn.Parameter:
            twin = nn.Parameter(twin, requires_grad=False)
        return twin.requires_grad_(tensor.requires_grad)

    def _values_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._loaded:
            return self._loaded[id(tensor)]
        twin: Tensor = copy.deepcopy(tensor.detach(), self._memo)  # views keep sharing one storage
        return twin

    def _copy_gradient(self, tensor: Tensor) -> None:
        """`deepcopy` by itself drops a parameter's."""
        if tensor.is_leaf and tensor.grad is not None:
            gradient = self._memo.get(id(tensor.grad))
            if gradient is None:
                gradient = self._values_of(tensor.grad)
            self._memo[id(tensor)].grad = gradient

    def _copy(self, value: Any) -> Any:
        """An optimizer's own copy drops its other attributes, without which L-BFGS cannot step."""
        memo = self._memo
        known = len(memo.get(id(memo), ()))
        with _memo_asked_for_methods():
            twin = copy.deepcopy(value, memo)
        for original in memo.get(id(memo), [])[known:]:  # where `deepcopy` lists what it has copied
            if issubclass(type(original), torch.optim.Optimizer):
                attributes = vars(memo[id(original)])
                for name, attribute in vars(original).items():
                    # A scheduler's wrapper of `step` would step the original.
                    if name not in attributes and not callable(attribute):
                        attributes[name] = copy.deepcopy(attribute, memo)
        return twin


@contextlib.contextmanager
def confined_if_needed(reachable: Reachable) -> Iterator[None]:
    """A class's own way of being copied can open its log anew, or connect to its server."""
    kinds = {type(value) for value, _ in reachable.objects.values()}
    hooks = (getattr(kind, name, None) for kind in kinds for name in _COPY_HOOKS)
    packages = {str(x.__module__).partition(".")[0] for x in hooks if type(x) is FunctionType}
    with contextlib.ExitStack() as undo:
        if packages - {"torch", *sys.stdlib_module_names}:
            scratch = undo.enter_context(Workspace.made(allows_effects=False)).for_next_run()
            assert scratch is not None
            undo.enter_context(confined_in_kernel(scratch))
        yield


def disarm(twins: list[object]) -> None:
    """A copy's `__del__` would close or delete what the original owns, such as a temporary file."""
    for twin in twins:
        kind = type(twin)
        body = {"__del__": lambda self: None, "__slots__": ()}
        with contextlib.suppress(TypeError):  # the class allows no subclass
            object.__setattr__(twin, "__class__", type(kind.__name__, (kind,), body))


@contextlib.contextmanager
def _memo_asked_for_methods() -> Iterator[None]:
    """From Python 3.14, `deepcopy` keeps a method such as `log.append` without a look at its memo.

    The stand-in there would be passed over, and an extra run would change the user's own list.
    """
    internals = vars(copy)
    kept_as_is = internals.get("_atomic_types")
    if kept_as_is is None:
        yield
        return
    try:
        internals["_deepcopy_dispatch"][BuiltinMethodType] = lambda method, memo: method
        internals["_atomic_types"] = kept_as_is - {BuiltinMethodType}
        yield
    finally:
        internals["_atomic_types"] = kept_as_is
        internals["_deepcopy_dispatch"].pop(BuiltinMethodType, None)


def objects_in_copy_at(error: BaseException) -> Iterator[object]:
    """What `deepcopy` was in the middle of when it raised, outermost first."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is copy.deepcopy.__code__:
            yield frame.f_locals[frame.f_code.co_varnames[0]]
