"""Every use of torch's private API, named for what it means.

The hot path's names are bound straight to torch's builtins, because a Python wrapper would cost
as much as the call itself.
"""

from __future__ import annotations

import functools
import gc
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction

Node = Any  # torch's node classes are made at run time and share no base
Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_P = ParamSpec("_P")
_R = TypeVar("_R")

_C: Any = torch._C
_autograd = _C._autograd

version: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
next_node_number: Callable[[], int] = _autograd._get_sequence_nr
push_hooks: Callable[..., None] = _autograd._push_saved_tensors_default_hooks
pop_hooks: Callable[[], None] = _autograd._pop_saved_tensors_default_hooks
top_hooks: Callable[[bool], Hooks | None] = _autograd._top_saved_tensors_default_hooks
hooks_allowed: Callable[[], bool] = _autograd._saved_tensors_hooks_is_enabled
backward_keeps_graph: Callable[[], bool] = _autograd._get_current_graph_task_keep_graph
has_override: Callable[[Any], bool] = _C._has_torch_function_unary
in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
running_node: Callable[[], Node | None] = _C._current_autograd_node
is_jit_tracing: Callable[[], bool] = _C._is_tracing
push_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
overrides_disabled = _C.DisableTorchFunction

MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
DISPATCH = torch.overrides.handle_torch_function.__code__

# The attributes that `patches.py` replaces for the length of a check.
ENGINE = (torch.autograd, "_engine_run_backward")
# Until torch 2.14, `Function.apply` is Python and calls its base's. A patch there also reaches an
# `apply` that was bound to a name before the check.
_APPLY_IS_PYTHON = isinstance(vars(Function)["apply"], classmethod)
FUNCTION_APPLY = (_SingleLevelFunction if _APPLY_IS_PYTHON else Function, "apply")
BROADCAST_BUFFERS = (torch.distributed, "_broadcast_coalesced")
_OPTIMIZERS = "Adadelta Adagrad Adam Adamax ASGD NAdam RAdam RMSprop Rprop SGD"  # AdamW is an Adam
PARAMETER_UPDATES = [
    *((sys.modules[f"torch.optim.{name}"], name) for name in _OPTIMIZERS.lower().split()),
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
]

_set_versions = _autograd._unsafe_set_version_counter
_storage_users = _C._storage_Use_Count
_frames = _C._dynamo.eval_frame


def require_lazy_attributes() -> None:
    """Raises AttributeError now for what would otherwise go missing in the middle of a run."""
    for owner, name in (
        ENGINE,
        FUNCTION_APPLY,
        (_autograd.SavedTensor, "register_hooks"),
        (Tensor, "_use_count"),
        (BackwardCFunction, "_input_metadata"),
    ):
        getattr(owner, name)


def never_compile(function: Callable[..., Any], *, callees: bool = True) -> None:
    """Keep dynamo off a function that runs between the graphs of compiled code."""
    action = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)


def modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


def remove_mode(mode: object) -> None:
    """By identity: an interrupt, or `set_default_device`, can leave the stack in any order."""
    above = []
    try:
        while any(other is mode for other in modes()):
            above.append(_C._pop_torch_function_stack())
    finally:
        for other in reversed(above):
            if other is not mode:
                push_mode(other)


def without_mode(top_mode: object, work: Callable[..., _R], /, *args: Any, **kwargs: Any) -> _R:
    try:
        remove_mode(top_mode)
        return work(*args, **kwargs)
    finally:
        remove_mode(top_mode)
        push_mode(top_mode)


def recall_mode(mode: object) -> None:
    """Torch sets a mode aside in a generator, which an interrupt can leave open in a traceback.

    That would push the mode again whenever the traceback is dropped, so have it done now.
    """
    if not any(other is mode for other in modes()):
        for holder in gc.get_referrers(mode):
            if inspect.isgenerator(holder) and holder.__name__ == "_pop_mode_temporarily":
                holder.close()


def apply_function(cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _C._FunctionBase.__dict__["apply"].__get__(None, cls)(*args, **kwargs)


# `unobserved` and `at_version` take a function. As generators behind a `with`, an interrupt could
# leave them open, to be closed by the garbage collector at some later time.
def unobserved(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For our own tensor operations, which the user's modes and transforms must not see."""

    @functools.wraps(function)
    def unseen(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with (
            overrides_disabled(),
            _C._DisableTorchDispatch(),
            _C._DisableFuncTorch(),
            _C._InferenceMode(False),  # puts the grad mode back too
        ):
            _C._set_grad_enabled(False)
            return function(*args, **kwargs)

    return unseen


def version_or_none(tensor: Tensor) -> int | None:
    """An inference tensor keeps no count of its writes."""
    return None if tensor.is_inference() else tensor._version


def at_version(tensor: Tensor, value: int, ask: Callable[[], _R]) -> _R:
    """The answer while this tensor's counter stands at `value`."""
    actual = tensor._version
    try:
        _set_versions((tensor,), (value,))
        return ask()
    finally:
        _set_versions((tensor,), (actual,))


def shares_counter(first: Tensor, second: Tensor) -> bool:
    """Views and `detach()` share one version counter, while `.data` has its own."""
    if first is second:
        return True
    current = version_or_none(first)
    if current is None or current != version_or_none(second):
        return False
    return at_version(first, current + 1, lambda: second._version != current)


@unobserved
def counter_handle(tensor: Tensor) -> Tensor | None:
    """An empty tensor on the same version counter, which keeps no memory alive."""
    if not is_dense(tensor) or tensor.is_inference():
        return None
    handle = tensor.detach()
    handle.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return handle


def is_wrapped(tensor: Tensor) -> bool:
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor))


def is_real(tensor: Tensor) -> bool:
    """Whether it has values that can be copied without running anybody's Python code."""
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (dispatches or tensor.is_meta or is_wrapped(tensor) or tensor._is_zerotensor())


def is_dense(tensor: Tensor) -> bool:
    special = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
    return not special and is_real(tensor) and _C._has_storage(tensor)


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    while is_wrapped(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if _C._has_storage(tensor) else None


def is_unshared(tensor: Any, storage: torch.UntypedStorage) -> bool:
    """Whether only Python holds this tensor, and no other tensor its memory: nothing saved it."""
    if tensor._use_count() > 1 or is_wrapped(tensor):
        return False
    # The storage's Python object is one user, and a view holds its base.
    users = _storage_users(storage._cdata)
    base = tensor._base
    return bool(users <= 2 if base is None else users <= 3 and base._use_count() <= 2)


def unsaved_storage(tensor: Any, owners: int = 0) -> torch.UntypedStorage | None:
    """The storage of an ordinary tensor that is no view, if it is certain that no node saved it.

    `owners` counts the tensors that are known to hold it as their `.grad`.
    """
    if has_override(tensor) or in_transform() or not _C._has_storage(tensor):
        return None
    storage: torch.UntypedStorage = tensor.untyped_storage()
    if _storage_users(storage._cdata) > 2 or tensor.is_inference():
        return None
    users = tensor._use_count() - owners
    return storage if users == 1 or (users == 2 and _has_accumulator(tensor)) else None


def _has_accumulator(tensor: Any) -> bool:
    """Whether a leaf's second user is the node that adds to its `.grad`, as while a loss lives.

    A view makes that node if there is none, and that would be a third user.
    """
    if not (tensor.is_leaf and tensor.requires_grad) or _C._len_torch_dispatch_stack():
        return False
    enabled = torch.is_grad_enabled()
    try:
        _C._set_grad_enabled(True)
        node = tensor.view_as(tensor).grad_fn
    finally:
        _C._set_grad_enabled(enabled)
    return node is not None and bool(tensor._use_count() == 2)


def written_arguments(function: Any, name: str) -> set[tuple[int, str]]:
    """The position and name of each argument that an operator's schemas declare as written."""
    if isinstance(function, torch._ops.OpOverload):
        schemas = [function._schema]
    elif isinstance(function, torch._ops.OpOverloadPacket):
        schemas = list(function._schemas.values())
    else:
        schemas = _C._jit_get_schemas_for_operator(f"aten::{name}")
    return {
        (position, argument.name)
        for schema in schemas
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write and not argument.kwarg_only
        if str(argument.type) in ("Tensor", "Optional[Tensor]", "List[Tensor]")
    }


def is_operator(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_higher_order(function: Any) -> bool:
    return isinstance(function, torch._ops.HigherOrderOperator)


def is_checkpoint(hooks: Hooks) -> bool:
    return getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook.")


def module_members(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Its children, parameters and buffers, read without running any of its code."""
    members = vars(module)
    return tuple(members.get(name, {}) for name in ("_modules", "_parameters", "_buffers"))


def is_leaf_node(node: Node) -> bool:
    return type(node) is _C._functions.AccumulateGrad


def is_custom_node(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def gets_gradient(node: Node) -> bool:
    """Whether the running backward sends this node a gradient."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked about
        return True


def custom_function_of(node: Node) -> type:
    function: type = node._forward_cls
    return function


def outputs_of(node: Node) -> list[tuple[Sequence[int], torch.dtype, torch.device]]:
    """The shape, dtype and device of each result of the op that made this node."""
    return [
        (() if each.is_nested_tensor else each.shape, each.dtype, each.device)
        for each in node._input_metadata
    ]


class Peeked(Exception):
    """Raised by our unpack hook, with what it was given, while `peeking` is on."""


class _Peeking(threading.local):
    on = False


peeking = _Peeking()
# torch 2.9 shows a slot only by unpacking it, which runs any hooks that it has.
SLOTS_ARE_OPEN = hasattr(_autograd.SavedTensor, "unpack_hook")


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
        return tensor.detach() if tensor is not None and tensor.grad_fn is self.node else tensor

    @property
    def hooked(self) -> bool:
        if SLOTS_ARE_OPEN:
            return self.raw.unpack_hook is not None
        return not isinstance(self.content, Tensor | None)

    def unpack(self) -> Tensor | None:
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


def slots_of(node: Node) -> list[Slot] | None:
    """None for a node that says outright that it was freed."""
    slots = []
    for name in _slot_names(node.__class__):
        try:
            raw = getattr(node, f"_raw_saved_{name}")
        except RuntimeError:
            return None
        several = raw if type(raw) is tuple else (raw,)
        slots += [Slot(node, name, position, each) for position, each in enumerate(several)]
    return slots


@functools.lru_cache(maxsize=2048)
def _slot_names(node_type: Any) -> tuple[str, ...]:
    prefix = "_raw_saved_"
    return tuple(name.removeprefix(prefix) for name in dir(node_type) if name.startswith(prefix))


def saved_result_number(slot: Slot) -> int | None:
    """Which of its node's differentiable results an intact slot holds. None for anything else."""
    tensor = slot.unpack()
    return tensor.output_nr if tensor is not None and tensor.grad_fn is slot.node else None


def saved_result_failure(node: Node) -> str:
    return Slot(node, "result", 0, None).failure() or ""


def size_text(tensor: Tensor) -> str:
    """The shape as PyTorch's error prints it."""
    if tensor.is_nested and tensor.layout is torch.strided:
        return str(tensor._nested_tensor_size().tolist())
    return f"[{', '.join(map(str, tensor.shape))}]"


def is_number(tensor: Tensor) -> bool:
    """Whether it wraps the `2` of `x * 2`. Under hooks it would lose its weak dtype."""
    if tensor.dim() or not is_dense(tensor) or tensor.dtype is torch.bool:
        return False
    return _promoted_dtype(tensor) != tensor.dtype


@unobserved
def _promoted_dtype(tensor: Tensor) -> torch.dtype:
    return torch.result_type(torch.zeros((), dtype=torch.uint8), tensor)


def ignores_values(slot: Slot) -> bool:
    """In training, BatchNorm's backward gets the running statistics and does not use them."""
    return slot.name.startswith("running_") and getattr(slot.node, "_saved_training", False)


def has_compiled() -> bool:
    """Whether `torch.compile` has made any graph in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and bool(utilities.counters.get("stats", {}).get("unique_graphs"))
