"""Which gradient the running hook or custom backward was given, as its frames show."""

from __future__ import annotations

import dis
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
    storage = tensors.storage_of(target)
    is_custom = called[0].f_code is frames.CUSTOM_BACKWARD
    if is_custom:
        arguments = list(locals_of(called[0])["args"])
    else:
        arguments = list(tensors_in(_arguments_as_given(called[0])))
    for position, tensor in enumerate(arguments):
        if not isinstance(tensor, Tensor) or tensors.storage_of(tensor) is not storage:
            continue
        # While a hook runs, the engine holds the gradient itself.
        if tensors.other_holders(tensor) <= (0 if is_custom else 1):
            return None
        number = position if is_custom else _result_like(tensor, node)
        if number is not None:
            return tensor, Given(number, _receiver(called, tensor))
    return None


def _frames_called_by_engine() -> list[FrameType]:
    """Outermost first. On an accelerator, they are all that the thread has."""
    inner = itertools.takewhile(
        lambda frame: not frames.starts_the_engine(frame.f_code), outward_from(calling_frame())
    )
    return [frame for frame in inner if not is_own(frame.f_code)][::-1]


def _arguments_as_given(frame: FrameType) -> list[object]:
    """Without any whose name may stand for a new tensor by now. `g *= 2` keeps its tensor."""
    code = frame.f_code
    rebound: set[str] = set()
    for previous, each in itertools.pairwise(dis.get_instructions(code)):
        is_augmented = previous.opname == "BINARY_OP" and previous.argrepr.endswith("=")
        if each.opname.startswith("STORE_") and each.offset < frame.f_lasti and not is_augmented:
            rebound.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
    variables = locals_of(frame)
    names = code.co_varnames[: code.co_argcount]
    return [variables.get(name) for name in names if name not in rebound]


def _result_like(gradient: Tensor, node: Node) -> int | None:
    shapes = [tuple(each.shape) for each in nodes.results_of(node)]
    if shapes.count(tuple(gradient.shape)) != 1:
        return None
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
