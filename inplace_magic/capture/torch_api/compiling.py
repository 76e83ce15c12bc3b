"""The calls that `torch.compile` has read from the user's code, while it traces their backward."""

from __future__ import annotations

import dis
import operator
import re
import sys
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture.torch_api import ops
from inplace_magic.capture.torch_api.nodes import Node

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n.*\n(?: *([~^]+)\n)?')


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
