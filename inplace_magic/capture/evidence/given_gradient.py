"""Which gradient the running hook or custom backward was given, as its frames show."""

from __future__ import annotations

import itertools
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from inplace_magic.capture.calls.stack import calling_frame, outward_from
from inplace_magic.capture.evidence.variables import locals_of
from inplace_magic.capture.safety import is_own
from inplace_magic.capture.torch_api import frames, nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import tensors_in
from inplace_magic.code import source
from inplace_magic.code.source import Place


class Given(NamedTuple):
    """How the engine has handed a gradient to Python code."""

    result_number: int  # of the running node's op
    receiver: tuple[Place, str] | None  # the user's function, and its parameter for the gradient


def given_on_memory_of(target: Tensor, node: Node) -> tuple[Tensor, Given] | None:
    """None unless something else holds that memory too."""
    called = _frames_called_by_engine()
    if not called:
        return None
    is_custom = called[0].f_code is frames.CUSTOM_BACKWARD
    storage = tensors.storage_of(target)
    variables = [list(locals_of(frame).values()) for frame in called]
    visible = [x for x in tensors_in(variables) if tensors.storage_of(x) is storage]
    # While a hook runs, the engine holds the gradient itself.
    if tensors.other_holders(target, *visible) <= (0 if is_custom else 1):
        return None
    if is_custom:
        numbered = list(enumerate(locals_of(called[0])["args"]))
    else:  # its parameter may have been given a view of the gradient by now
        candidates = [*visible, *map(tensors.base_or_self, visible)]
        numbered = [(_result_like(each, node), each) for each in candidates]
    for number, tensor in numbered:
        if number >= 0 and isinstance(tensor, Tensor) and tensors.storage_of(tensor) is storage:
            return tensor, Given(number, _receiver(called, tensor))
    return None


def _frames_called_by_engine() -> list[FrameType]:
    """Outermost first. On an accelerator, they are all that the thread has."""
    inner = itertools.takewhile(
        lambda frame: not frames.starts_the_engine(frame.f_code), outward_from(calling_frame())
    )
    return [frame for frame in inner if not is_own(frame.f_code)][::-1]


def _result_like(gradient: Tensor, node: Node) -> int:
    """The number of the one result that has this shape, or -1."""
    shapes = [tuple(each.shape) for each in nodes.results_of(node)]
    if shapes.count(tuple(gradient.shape)) != 1:
        return -1
    return shapes.index(tuple(gradient.shape))


def _receiver(called: list[FrameType], gradient: Tensor) -> tuple[Place, str] | None:
    outside_torch = (x for x in called if source.origin_of(x.f_code.co_filename) != "torch")
    frame = next(outside_torch, None)
    if frame is None:
        return None
    code, variables, storage = frame.f_code, locals_of(frame), tensors.storage_of(gradient)
    names = []
    for name in code.co_varnames[: code.co_argcount]:
        value = variables.get(name)
        if isinstance(value, Tensor) and tensors.storage_of(value) is storage:
            names.append(name)
    if len(names) != 1:
        return None
    return source.locate(code, frame.f_lasti), names[0]
