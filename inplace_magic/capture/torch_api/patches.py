"""The attributes that are replaced while any check runs, and how they are put back."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401 (a target, which its package imports only on demand)
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.jit._builtins import _find_builtin, _register_builtin

from inplace_magic.errors import UnsupportedTorch

Wrap = Callable[[Any], Any]  # makes the replacement from the original


class Attribute(NamedTuple):
    """An attribute of a module, or of a class in it."""

    module: str
    name: str
    holder: str | None = None  # the class
    optional: bool = True  # a check is still right without it

    def owner(self) -> Any:
        """The module or class that has the attribute. None if this torch has no such thing."""
        owner = sys.modules.get(self.module)
        if self.holder is not None:
            owner = getattr(owner, self.holder, None)
        return owner if hasattr(owner, self.name) else None


ENGINE = Attribute("torch.autograd", "_engine_run_backward", optional=False)
# Until torch 2.14, `Function.apply` is Python and calls its base's. A patch there also reaches an
# `apply` that was bound to a name before the check.
_APPLY_IS_PYTHON = isinstance(vars(torch.autograd.Function).get("apply"), classmethod)
FUNCTION_APPLY = Attribute(
    "torch.autograd.function",
    "apply",
    "_SingleLevelFunction" if _APPLY_IS_PYTHON else "Function",
    optional=False,
)
CUSTOM_BACKWARDS = (
    Attribute("torch.autograd.function", "apply", "BackwardCFunction"),
    Attribute("torch.autograd.function", "apply_boxed", "BackwardCFunction"),
)
HAS_TORCH_FUNCTION = Attribute("torch.overrides", "has_torch_function")
SWAP_TENSORS = Attribute("torch.utils", "swap_tensors")
RESIZE_STORAGE = Attribute("torch", "resize_", "UntypedStorage")
BROADCAST_BUFFERS = Attribute("torch.distributed", "_broadcast_coalesced")
SET_ATTRIBUTE = Attribute("torch", "__setattr__", "Tensor")
REGISTER_SLOT_HOOKS = Attribute("torch._C._autograd", "register_hooks", "SavedTensor")
SCRIPT_CALLS = (
    Attribute("torch._C", "__call__", "ScriptFunction"),
    Attribute("torch._C", "__call__", "ScriptMethod"),
)
START_THREAD = Attribute("threading", "start", "Thread")
SUBMIT_TASK = Attribute("concurrent.futures.thread", "submit", "ThreadPoolExecutor")
SHOW_WARNING = Attribute("warnings", "_showwarnmsg")

# These run none of the user's code. Each is given the parameters, their gradients, and lists of the
# optimizer's state, and writes to nothing else. AdamW calls `adam`.
_OPTIMIZERS = "adadelta adagrad adam adamax asgd nadam radam rmsprop rprop sgd"
PARAMETER_UPDATES = tuple(Attribute(f"torch.optim.{name}", name) for name in _OPTIMIZERS.split())
CLIP_GRADIENTS = Attribute("torch.nn.utils.clip_grad", "_clip_grads_with_norm_")  # of parameters
# These fill the lists that an update is given.
GATHERINGS = tuple(
    Attribute(f"torch.optim.{name.lower()}", "_init_group", name)
    for name in ("Adam", "RMSprop", "SGD")
)
ZERO_GRAD = Attribute("torch.optim.optimizer", "zero_grad", "Optimizer")

_INHERITED = object()  # stands for an original that a class had from a base


def writes_to_gradients(keywords: Mapping[str, Any]) -> bool:
    """Whether an update may, given these. A fused one takes a `GradScaler`'s scale off in place."""
    return bool(keywords.get("nesterov")) or keywords.get("grad_scale") is not None


class BuiltinDouble:
    """A replacement that torch's compilers take for the builtin in whose place it stands.

    Dynamo and TorchScript know a builtin from tables that last as long as the process. Dynamo fills
    its own when it first compiles, which can be during a check, and looks up by equality.
    TorchScript looks up by id, so whoever makes a double must keep it for ever.
    """

    def __init__(self, builtin: Callable[[Any], Any], function: Callable[[Any], Any]) -> None:
        self._builtin = builtin
        self._function = function
        operator = _find_builtin(builtin)
        if operator is not None:
            _register_builtin(self, operator)

    def __call__(self, argument: Any) -> Any:
        return self._function(argument)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, BuiltinDouble):
            other = other._builtin
        return other is self._builtin

    def __hash__(self) -> int:
        return hash(self._builtin)


class Patches:
    """Replaces attributes for as long as anybody, on any thread, has asked for that."""

    def __init__(self, wraps: Mapping[Attribute, Wrap]) -> None:
        self.wraps = wraps
        self._users: set[object] = set()
        self._replaced: dict[Attribute, tuple[Any, Any, Any]] = {}  # owner, original and ours
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def install(self, user: object) -> None:
        """Raises `UnsupportedTorch` if a target that is not optional is missing."""
        with self._lock:
            self._users.add(user)
            for target, wrap in self.wraps.items():
                if target not in self._replaced:
                    self._replace(target, wrap)

    def uninstall(self, user: object) -> None:
        """Safe to repeat, which is how an interrupt in the middle of it is dealt with."""
        with self._lock:
            self._users.discard(user)
            if not self._users:
                for target in list(self._replaced):
                    self._restore(target)

    def _replace(self, target: Attribute, wrap: Wrap) -> None:
        owner = target.owner()
        if owner is None:
            if target.optional:
                return
            where = ".".join(filter(None, (target.module, target.holder)))
            raise UnsupportedTorch.lacking(torch.__version__, f"{where} has no {target.name}")
        ours = wrap(getattr(owner, target.name))
        self._replaced[target] = owner, vars(owner).get(target.name, _INHERITED), ours
        setattr(owner, target.name, ours)

    def _restore(self, target: Attribute) -> None:
        owner, original, ours = self._replaced[target]
        # If somebody has wrapped ours in turn, it stays, and passes everything through.
        if vars(owner).get(target.name) is ours:
            if original is _INHERITED:
                delattr(owner, target.name)
            else:
                setattr(owner, target.name, original)
        del self._replaced[target]

    def _renew_lock(self) -> None:
        """A fork can come while another thread holds it."""
        self._lock = threading.RLock()


@contextlib.contextmanager
def patched(wraps: Mapping[Attribute, Wrap]) -> Iterator[None]:
    """Replace these attributes for the length of a block."""
    patches = Patches(wraps)
    try:
        patches.install(patches)
        yield
    finally:
        patches.uninstall(patches)
