"""The op table: what each torch function does to its arguments, worked out once per function."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from inplace_magic.source.handling import DRAWING
from inplace_magic.trace import Route

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Targets = Callable[[Args, Kwargs], Any]  # picks the arguments that a call writes to
Role = Literal[
    "compute",
    "inspect",  # reads a shape or the like, and makes no node
    "switch",  # computes nothing, and changes what autograd follows: `x.data`, `requires_grad_`
    "backward",
    "rebind",  # `x.data = y`
    "expose",  # hands the memory to code outside torch
    "collective",  # overwrites its first argument with what other ranks send
    "higher-order",
    "unknown",  # not torch's own, so it may write to any argument
]

_BUILTIN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_BASIC_INDICES = (int, slice, types.EllipsisType, types.NoneType)
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_IN_PLACE_OPERATORS = {
    *("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__", "__imod__"),
    *("__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__setitem__"),
}
# These end in an underscore, or are declared as writes, and change no value and no version.
_NOT_WRITES = {"requires_grad_", "share_memory_", "rename_", "retain_grad", "record_stream"}
_SWITCHES = {"requires_grad_", "_set_grad_enabled"}
_INSPECTORS = {
    "size",
    "dim",
    "numel",
    "stride",
    "is_floating_point",
    "is_contiguous",
    "__len__",
    "is_complex",
}
_EXPOSERS = {"numpy", "__array__", "__dlpack__", "data_ptr"}
_DIFFERENTIABLE_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_STATISTICS_OPERATORS = {
    "batch_norm",
    "native_batch_norm",
    "cudnn_batch_norm",
    "_native_batch_norm_legit",
}
_COLLECTIVES = {"all_reduce", "broadcast", "reduce", "recv", "irecv", "all_gather_into_tensor"}
# These write to the elements which that function reads, for the same dimension and index.
_READ_BACK_BY: dict[str, Callable[[Tensor, int, Tensor], Tensor]] = {
    **dict.fromkeys(("index_copy_", "index_add_", "index_fill_"), torch.index_select),
    **dict.fromkeys(("scatter_", "scatter_add_", "scatter_reduce_"), torch.gather),
}

Argument = tuple[int, str]  # its position and its name

_schemas_of_name = torch._C._jit_get_schemas_for_operator
_has_kernel = torch._C._dispatch_has_kernel
_TENSOR_TYPES = ("Tensor", "Optional[Tensor]", "List[Tensor]")


@dataclass(frozen=True, slots=True)
class Op:
    """One row of the table."""

    name: str
    role: Role = "compute"
    targets: Targets | None = None
    route: Route | None = None  # set if its writes can leave the version counter alone
    plain: bool = False  # it writes only if a keyword asks, and its nodes show what they save
    draws: bool = False  # random numbers

    def written(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        """The tensors that this call is about to write to."""
        if self.targets is first_argument and args and type(args[0]) is Tensor:
            return [args[0], *tensors_in(kwargs["out"])] if "out" in kwargs else [args[0]]
        found = []
        if self.targets is not None:
            found.append(self.targets(args, kwargs))
        if "out" in kwargs:
            found.append(kwargs["out"])
        if kwargs.get("inplace"):
            found.append(first_argument(args, kwargs))
        return list(tensors_in(found)) if found else []


def tensors_in(value: Any) -> Iterator[Tensor]:
    """A tensor itself, or those in nested lists and tuples."""
    if issubclass(type(value), Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            if issubclass(type(item), Tensor):
                yield item
            elif isinstance(item, list | tuple):
                yield from tensors_in(item)


def tensor_arguments(args: Args, kwargs: Kwargs) -> list[Tensor]:
    found = []
    for argument in (*args, *kwargs.values()):
        kind = type(argument)
        if issubclass(kind, Tensor):
            found.append(argument)
        elif issubclass(kind, (list, tuple)):
            found += tensors_in(argument)
    return found


def first_argument(args: Args, kwargs: Kwargs) -> Any:
    if args:
        return args[0]
    return next(iter(kwargs.values()), None)


def assigns_a_slice(op: Op, args: Args) -> bool:
    """Whether this is `x[i] = y` with only numbers and slices in `i`, which saves nothing."""
    if op.name != "__setitem__":
        return False
    indices = args[1] if type(args[1]) is tuple else (args[1],)
    return all(type(index) in _BASIC_INDICES for index in indices)


def written_part(op: Op, args: Args, like_target: Tensor) -> Tensor:
    """The elements that the call would write to, if it were given this tensor as its target."""
    if op.name == "__setitem__":
        return like_target[args[1]]
    if op.name == "index_put_" and len(args) > 1:
        return like_target[tuple(args[1])]
    if op.name in _READ_BACK_BY and len(args) > 2:
        return _READ_BACK_BY[op.name](like_target, args[1], args[2])
    return like_target


def _value_of(argument: Argument, args: Args, kwargs: Kwargs) -> Any:
    position, name = argument
    return args[position] if position < len(args) else kwargs.get(name)


def _when(switch: Argument, *written: Argument) -> Targets:
    def targets(args: Args, kwargs: Kwargs) -> Any:
        setting = _value_of(switch, args, kwargs)
        if setting is None or setting is False:
            return None
        return [_value_of(each, args, kwargs) for each in written]

    return targets


def _always(written: set[Argument]) -> Targets:
    if written == {(0, "self")}:
        return first_argument
    in_order = sorted(written)
    return lambda args, kwargs: [_value_of(each, args, kwargs) for each in in_order]


_FUNCTIONAL_STATISTICS = (1, "running_mean"), (2, "running_var")
_BUILTIN_STATISTICS = (3, "running_mean"), (4, "running_var")
_functional = torch.nn.functional

# Functions that write although neither their name nor their schema says so.
_HIDDEN_WRITES: dict[Any, tuple[Targets, Route | None]] = {
    _functional.embedding: (_when((3, "max_norm"), (1, "weight")), None),
    _functional.embedding_bag: (_when((3, "max_norm"), (1, "weight")), None),
    _functional.instance_norm: (_when((5, "use_input_stats"), *_FUNCTIONAL_STATISTICS), None),
    torch.instance_norm: (_when((5, "use_input_stats"), *_BUILTIN_STATISTICS), None),
    _functional.batch_norm: (_when((5, "training"), *_FUNCTIONAL_STATISTICS), "statistics"),
    torch.batch_norm: (_when((5, "training"), *_BUILTIN_STATISTICS), "statistics"),
}

# What DistributedDataParallel calls to refresh its buffers, which are the second argument.
BUFFER_BROADCAST = Op("broadcast", "compute", _always({(1, "tensors")}))

# What `z.real = x` and `z.imag = x` do, which reach no mode by themselves.
PART_ASSIGNMENTS = {name: Op(f"set_{name}", "compute", first_argument) for name in ("real", "imag")}
# Each writes through a view of its target, and so makes a node that hides what it saves.
THROUGH_A_VIEW = {"__setitem__", *(op.name for op in PART_ASSIGNMENTS.values())}

SCALE_UPDATE = "_amp_update_scale_"  # what `GradScaler.update` calls, with the scale first

known: dict[Any, Op] = {}  # the rows so far, by function


def classify(function: Any) -> Op:
    """Work out a function's row, and add it to `known`."""
    op = _classify(function)
    if op.name.strip("_") in DRAWING:
        op = replace(op, draws=True)
    if op.role != "unknown":  # a stranger's callable may be made anew for each call
        known[function] = op
    return op


def _classify(function: Any) -> Op:
    if isinstance(function, types.MethodWrapperType):
        return _classify_property(function)
    name = str(getattr(function, "__name__", type(function).__name__))
    if any(function is backward for backward in _BACKWARDS):
        return Op(name, "backward")
    if isinstance(function, HigherOrderOperator):  # it takes functions, as `torch.cond` does
        return Op(name, "higher-order")
    if function in _HIDDEN_WRITES:
        return Op(name, "compute", *_HIDDEN_WRITES[function])
    if is_operator(function) or isinstance(function, _BUILTIN):
        return _classify_builtin(function, name.partition(".")[0])
    module = str(getattr(function, "__module__", ""))
    if module.startswith("torch.distributed") and name in _COLLECTIVES:
        return Op(name, "collective", first_argument, "fused")
    if name in _EXPOSERS:
        return Op(name, "expose")
    targets = first_argument if _is_named_in_place(name) else None
    if isinstance(function, types.FunctionType) and module.partition(".")[0] == "torch":
        return Op(name, "compute", targets, plain=targets is None)
    return Op(name, "unknown", targets)


def _classify_property(accessor: types.MethodWrapperType) -> Op:
    name = getattr(accessor.__self__, "__name__", "")
    if accessor.__name__ == "__set__" and name == "data":
        return Op("data", "rebind", first_argument, "rebind")
    if (accessor.__name__, name) in (("__get__", "data"), ("__set__", "requires_grad")):
        return Op(name, "switch")
    if accessor.__name__ == "__get__" and name in _DIFFERENTIABLE_PROPERTIES:
        return Op(name, plain=True)
    return Op(name, "inspect", plain=True)


def _classify_builtin(function: Any, name: str) -> Op:
    if name in _SWITCHES:
        return Op(name, "switch")
    if name in _INSPECTORS or name in _NOT_WRITES or name.startswith("_record_function"):
        return Op(name, "inspect", plain=True)
    if name in _EXPOSERS:
        return Op(name, "expose")
    if name in _STATISTICS_OPERATORS:
        return Op(name, "compute", *_HIDDEN_WRITES[torch.batch_norm])
    written = written_arguments(function, name)
    if written:
        return Op(name, "compute", _always(written), _route_of_declared_write(name))
    if _is_named_in_place(name):
        return Op(name, "compute", first_argument)
    return Op(name, plain=not is_operator(function))


def _route_of_declared_write(name: str) -> Route | None:
    if _is_named_in_place(name) and not name.startswith("_fused"):
        return None  # it moves the version counter
    return "statistics" if "batch_norm" in name else "fused"


def _is_named_in_place(name: str) -> bool:
    suffixed = name.endswith("_") and not name.endswith("__")
    return name in _IN_PLACE_OPERATORS or (suffixed and name not in _NOT_WRITES)


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether each element of the op's result comes from that element of its operands."""
    name = name.strip("_").removeprefix("true")
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, OpOverloadPacket):
        return False
    return any(torch.Tag.pointwise in getattr(packet, form).tags for form in packet.overloads())


def is_uninitialised(name: str) -> bool:
    """Whether the op's result holds whatever was in that memory."""
    return name.removeprefix("new_").startswith("empty")


def is_operator(function: Any) -> bool:
    """Whether it comes from `torch.ops`."""
    return isinstance(function, OpOverload | OpOverloadPacket)


def written_arguments(function: Any, name: str) -> set[Argument]:
    """The positional tensor arguments that any of the operator's schemas declares as written."""
    if isinstance(function, OpOverload):
        schemas = [function._schema]
    elif isinstance(function, OpOverloadPacket):
        schemas = list(function._schemas.values())
    else:
        schemas = _schemas_of_name(f"aten::{name}")
    written = set()
    for schema in filter(_is_for_tensors, schemas):
        for position, argument in enumerate(schema.arguments):
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written and not argument.kwarg_only and str(argument.type) in _TENSOR_TYPES:
                written.add((position, argument.name))
    return written


def _is_for_tensors(schema: Any) -> bool:
    """TorchScript's methods of lists are under `aten::` too, and its `sort` is in place."""
    if not schema.name.startswith("aten::"):
        return True
    return bool(_has_kernel(f"{schema.name}.{schema.overload_name}".removesuffix(".")))
