"""Torch's own frames on a call stack, and the modules that they are calling."""

from __future__ import annotations

import dis
import functools
import operator
import os
import re
import sys
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture.torch_api import ops
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.trace import TorchPart

# The code of `module(x)`. Its variable `self` is the module.
MODULE_CALL: CodeType = torch.nn.Module._wrapped_call_impl.__code__
# The code through which a torch function that is written in Python reaches a mode.
DISPATCH: CodeType = torch.overrides.handle_torch_function.__code__
# The code that calls a custom backward. Its variable `args` holds the gradients.
CUSTOM_BACKWARD: CodeType = torch.autograd.function.BackwardCFunction.apply.__code__

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_PARTS_BY_PATH: dict[str, TorchPart] = {
    "optim/": "optimizer",
    "utils/checkpoint": "checkpoint",
    "nn/parallel/distributed.py": "distributed-data-parallel",
    "_dynamo/": "compiler",
    "_functorch/_aot": "compiler",
}
_FUNCTION_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch.nn.init"}
_FUNCTION_MODULES |= {"torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n.*\n(?: *([~^]+)\n)?')


class Members(NamedTuple):
    """What an `nn.Module` has registered, by name."""

    modules: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]


def members_of(module: torch.nn.Module) -> Members:
    """Read without running any of its code, also from a module that is not fully built."""
    attributes = vars(module)
    return Members(
        attributes.get("_modules", {}),
        attributes.get("_parameters", {}),
        attributes.get("_buffers", {}),
    )


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of this module runs any hook, of its own or one for all modules."""
    own, for_all = vars(module), vars(torch.nn.modules.module)
    return any(own.get(name) or for_all[f"_global{name}"] for name in _HOOKS)


def is_torch_function(callee: object) -> bool:
    """Whether it is one of torch's operations on tensors, which keep nothing but for backward."""
    if type(callee) not in (BuiltinFunctionType, FunctionType):
        return False
    return callee.__module__ in _FUNCTION_MODULES


def starts_the_engine(code: CodeType) -> bool:
    """On the CPU, hooks and custom backwards are called straight from such code."""
    return "run_backward" in code.co_names


def drops_its_input(code: CodeType) -> bool:
    """Whether this code goes on with the result of the layer that it is calling, and no more."""
    return code is torch.nn.Sequential.forward.__code__


def passes_call_on(code: CodeType) -> bool:
    """Whether this code only hands on a call that its caller made, and so is never to blame."""
    return code is DISPATCH or code.co_name == "__torch_function__"


def wraps_any_step(code: CodeType) -> bool:
    """Whether this code of `torch.optim` also runs around the step of a user's own optimizer."""
    return os.path.basename(code.co_filename) in ("optimizer.py", "lr_scheduler.py")


def part_of(code: CodeType) -> TorchPart | None:
    """The part of torch that this code belongs to, if it is one that a diagnosis asks about."""
    return _part_of(code.co_filename, code.co_qualname)


@functools.lru_cache(maxsize=4096)
def _part_of(filename: str, name: str) -> TorchPart | None:
    if not filename.startswith(_TORCH_FOLDER):
        return None
    if name.endswith("_call_impl"):
        return "module-call"
    if name.endswith("_call_impl.<locals>.inner"):
        return "module-hooks"
    path = filename.removeprefix(_TORCH_FOLDER).replace(os.sep, "/")
    for start, part in _PARTS_BY_PATH.items():
        if path.startswith(start):
            return part
    return None


class TracedCall(NamedTuple):
    """One call in the compiler's graph. Its tensors are fake, and share memory as real ones do."""

    op: str
    traceback: str
    arguments: list[Tensor]
    results: list[Tensor]
    written: list[Tensor]


def traced_calls() -> list[TracedCall]:
    """In order. None of them unless this thread is compiling."""
    translating = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(getattr(translating, "tls", None), "current_tx", None)
    if translator is None:
        return []
    found = []
    for node in translator.output.graph.nodes:
        function = _function_of(node)
        if function is not None:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), _value_of)
            op = ops.classify(function)
            arguments = ops.tensor_arguments(args, kwargs)
            results = list(ops.tensors_in(_value_of(node)))
            traceback = node.meta.get("stack_trace") or ""
            found.append(
                TracedCall(op.name, traceback, arguments, results, op.written(args, kwargs))
            )
    return found


def traceback_of(node: Node) -> str:
    """That of the traced call which made this node."""
    return "".join(node.metadata.get("traceback_", ()))


def frames_of(call: TracedCall) -> list[tuple[CodeType, int]]:
    """The code and the offset of each frame, outermost first. Empty if any is not certain."""
    codes = torch._guards.TracingContext.get_traced_code() or ()
    frames = []
    for filename, line, name, carets in _FRAME.findall(call.traceback):
        named = (code for code in codes if (code.co_filename, code.co_name) == (filename, name))
        offsets = ((code, _offset_in(code, int(line), len(carets))) for code in named)
        frame = next(((code, offset) for code, offset in offsets if offset is not None), None)
        if frame is None:
            return []
        frames.append(frame)
    return frames


def _function_of(node: Any) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, node.target, None)
    if node.op != "call_function":
        return None
    name = getattr(node.target, "__name__", "")
    if getattr(operator, name, None) is node.target:
        return getattr(Tensor, f"__{name.rstrip('_')}__", None)
    return node.target


def _value_of(node: Any) -> Any:
    return node.meta.get("example_value")


def _offset_in(code: CodeType, line: int, carets: int) -> int | None:
    """A traceback underlines the expression, unless that is all of the line."""
    widths = {}
    for each in dis.get_instructions(code):
        at = each.positions
        if at and at.lineno == line and each.opname.startswith(("CALL", "BINARY_", "STORE_SUB")):
            widths[each.offset] = (at.end_col_offset or 0) - (at.col_offset or 0)
    underlined = [offset for offset, width in widths.items() if width == carets]
    if len(underlined) == 1:
        return underlined[0]
    return max(widths, default=None)  # the last, which takes in the others
