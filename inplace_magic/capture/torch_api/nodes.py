"""The nodes of autograd's graph, and the engine that runs them."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from inplace_magic.capture.torch_api.tensors import base_of, base_or_self, version_or_none

Node = Any  # torch's node classes are made at run time and share no base
Gradients = Sequence[Tensor | None]

_C: Any = torch._C
_AccumulateGrad = _C._functions.AccumulateGrad
_apply = inspect.getattr_static(_C._FunctionBase, "apply")
_AFTER = "inplace_magic_after"  # in the metadata of a custom node
_COMPILER_PACKAGES = ("torch._functorch", "torch._dynamo", "torch._inductor")

# Each thread numbers its own nodes, in the order in which it makes them.
node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], Node | None] = _C._current_autograd_node
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
custom_function_of: Callable[[Node], type] = operator.attrgetter("_forward_cls")

# The calls by which a user makes the same node.
CASTS = {"to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda"}

_C._FunctionBase._input_metadata  # noqa: B018 (missed now, and not in the middle of a run)


class EngineRequest(NamedTuple):
    """The arguments of the engine's entry. Tensors may be given as `GradientEdge`s."""

    outputs: Sequence[Any]
    gradients: Sequence[Any]
    keeps_graph: bool
    makes_graph: bool
    inputs: Sequence[Any]  # empty when every leaf is to get its gradient
    accumulates: bool  # it adds to `.grad`s, which `autograd.grad` does not

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> EngineRequest:
        outputs, gradients, keeps_graph, makes_graph, inputs, *_ = args
        return cls(outputs, gradients, keeps_graph, makes_graph, inputs, kwargs["accumulate_grad"])


class Result(NamedTuple):
    """One result of the op that made a node."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def anchor(tensor: Tensor) -> Node | None:
    """A node that leads to all that `tensor` keeps for backward.

    A view answers through its base. Asking a stale view for its own node would rebuild that node
    ahead of time, which changes the order in which gradients are summed.
    """
    return base_or_self(tensor).grad_fn


def node_or_anchor(tensor: Tensor) -> Node | None:
    """Its own node where it is safe to ask: a view that was never written to rebuilds nothing."""
    return anchor(tensor) if version_or_none(tensor) else tensor.grad_fn


def leaf_node(tensor: Tensor) -> Node:
    """The node that accumulates the gradient of this leaf, or of the leaf that it views."""
    base = base_of(tensor)
    leaf = base if base is not None and base.requires_grad else tensor
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(leaf).node


def is_leaf_node(node: Node) -> bool:
    """Whether it accumulates a leaf's gradient. Its `variable` is then that leaf."""
    return type(node) is _AccumulateGrad


def is_custom_node(node: Node) -> bool:
    """Whether a `torch.autograd.Function` that is written in Python made it."""
    return isinstance(node, BackwardCFunction)


def hides_what_it_saves(node: Node) -> bool:
    """Whether it stands for a write to a view, and shows none of that op's saved tensors."""
    return bool(node.name().endswith("CopySlices"))


def guards_its_views(node: Node) -> bool:
    """Whether PyTorch refuses a write to a view that this node's op has returned."""
    return is_custom_node(node) or node.name().startswith(("Split", "Unbind"))


def short_name(node: Node) -> str:
    """Its name without any C++ namespace, such as `CopySlices`."""
    return str(node.name().rpartition("::")[2])


def op_name(node: Node) -> str:
    """The op that made it: `NativeBatchNorm` for `NativeBatchNormBackward0`."""
    return short_name(node).partition("Backward")[0]


def results_of(node: Node) -> list[Result]:
    results = []
    for each in node._input_metadata:
        shape = () if each.is_nested_tensor else each.shape
        results.append(Result(shape, each.dtype, each.device))
    return results


def run_by_hand(node: Node) -> None:
    """Call a built-in node on zeros, which frees nothing and accumulates nothing."""
    with torch.no_grad():
        zeros = [
            torch.zeros(each.shape, dtype=each.dtype, device=each.device)
            for each in results_of(node)
        ]
        node(*zeros)


def is_built_in(node: Node) -> bool:
    """Whether its backward is torch's own, and not that of a Function in Python or in C++."""
    return getattr(_C._functions, type(node).__name__, None) is type(node)


def wanted_gradients(node: Node, incoming: Gradients) -> list[Tensor | None]:
    """Call a built-in node. None stands for each result that the running backward would drop."""
    results = node(*incoming)
    if not isinstance(results, tuple):
        results = (results,)
    wanted = []
    for result, (child, _) in zip(results, node.next_functions, strict=True):
        wanted.append(result if child is not None and gets_gradient(child) else None)
    return wanted


def gets_gradient(node: Node) -> bool:
    """Whether the running backward sends this node a gradient."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked about
        return True


# Python 3.13 alone puts off a free only about 10,000 containers deep, where 3.12 does at 50 and
# 3.14 when the stack runs low. Tuples use up those levels at little cost in stack.
_BRAKE_PADDING = 200 if sys.version_info[:2] == (3, 13) else 0


def add_brake(node: Node) -> None:
    """Keep the freeing of a long graph from overflowing the C stack.

    In torch 2.13, nodes that Python has looked at free each other by recursion. This makes a dict
    the last owner of the node's children, and Python puts off the freeing of deeply nested dicts.
    """
    brake: tuple[Any, ...] = node.next_functions
    for _ in range(_BRAKE_PADDING):
        brake = (brake,)
    node.metadata["inplace_magic_brake"] = brake


def after_node(node: Node, hook: Callable[[Any, Any], object]) -> Callable[[], object]:
    """`register_hook`, less what `ctx.input_grad_buffers` would refuse. Gives what removes it."""
    if not is_custom_node(node):
        remove: Callable[[], object] = node.register_hook(hook).remove
        return remove
    hooks = node.metadata.setdefault(_AFTER, {})
    hooks[hook] = None
    return functools.partial(hooks.pop, hook, None)


def after_custom_node(node: Node, returned: Any, given: Sequence[Any]) -> None:
    """Its backward returns something for each argument, and a hook gets one for each edge."""
    hooks = list(node.metadata.get(_AFTER, ()))
    if not hooks:
        return
    gradients = returned if isinstance(returned, tuple) else (returned,)
    wanted = itertools.compress(gradients, node.needs_input_grad)
    sent = [None if child is None else next(wanted, None) for child, _ in node.next_functions]
    is_boxed = len(given) == 1 and isinstance(given[0], list)
    for hook in hooks:
        hook([x if isinstance(x, Tensor) else None for x in sent], given[0] if is_boxed else given)


def apply_function(function: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Torch's own `apply` of a custom Function, whatever has been put in its place."""
    return _apply.__get__(None, function)(*args, **kwargs)


def is_compiled_function(function: type) -> bool:
    """Whether this Function stands for a graph from `torch.compile`."""
    return function.__module__.startswith(_COMPILER_PACKAGES)


def is_checkpoint_function(function: type) -> bool:
    """Whether this Function is a reentrant checkpoint: torch's, or a library's copy of it."""
    return "Checkpoint" in function.__name__


def node_of(edge_or_tensor: Any) -> Node | None:
    """The node of an output or input that the engine was given. None for a leaf tensor."""
    if isinstance(edge_or_tensor, Tensor):
        return edge_or_tensor.grad_fn
    return edge_or_tensor.node


def is_in_autocast_region() -> bool:
    """True in a region with `enabled=False` too, since that keeps the cache alive."""
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


def weight_cast_by(node: Node) -> Tensor | None:
    """The leaf, if this node is of the kind that autocast makes for one."""
    if not node.name().startswith("ToCopyBackward"):
        return None
    ((child, _),) = node.next_functions
    weight: Tensor | None = child.variable if is_leaf_node(child) else None
    return weight
