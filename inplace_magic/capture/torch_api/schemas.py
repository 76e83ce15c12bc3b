"""What the dispatcher declares about an operator."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

Argument = tuple[int, str]  # its position and its name

_schemas_of_name = torch._C._jit_get_schemas_for_operator
_has_kernel = torch._C._dispatch_has_kernel
_TENSOR_TYPES = ("Tensor", "Optional[Tensor]", "List[Tensor]")


def is_operator(function: Any) -> bool:
    """Whether it comes from `torch.ops`."""
    return isinstance(function, OpOverload | OpOverloadPacket)


def is_higher_order(function: Any) -> bool:
    """Whether it takes functions as arguments, as `torch.cond` does."""
    return isinstance(function, HigherOrderOperator)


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
