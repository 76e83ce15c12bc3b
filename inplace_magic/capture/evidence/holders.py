"""Who holds a tensor's memory while it is being written to."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from inplace_magic.capture.calls.stack import calling_frame, outward_from
from inplace_magic.capture.evidence import lines, references, variables
from inplace_magic.capture.evidence.names import MAX_DEPTH, MAX_NAMES, MAX_OBJECTS
from inplace_magic.capture.evidence.references import Census
from inplace_magic.capture.evidence.variables import SHELL_NAMES, is_tensor, locals_of
from inplace_magic.capture.saved import records, values
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.frames import drops_its_input, part_of
from inplace_magic.code import source
from inplace_magic.trace import MODULE_HOOKS, UNNAMED, Holder


def holders_of(
    target: Tensor, arguments: list[Tensor], boundary: CodeType | None
) -> tuple[Holder, ...]:
    """`arguments` are the tensors that the writing call was given, the target among them."""
    frames = lines.frames_outside_torch(boundary)
    census = Census()
    census.include(target)
    found = _named(target, frames, census)
    saved = records.all_records_on(target)
    if saved is None or len(found) > MAX_NAMES or not references.CAN_COUNT:
        return (*found[:MAX_NAMES], UNNAMED)
    census.include_records(saved)
    for frame in frames:
        census.allow_snapshot(frame)
    found += _in_torchs_frames(census, boundary)
    census.allow_operands(references.operands_on_stack(calling_frame(), arguments))
    # `h[0] += 1` keeps `h` on the stack, to store the row again.
    is_part = not any(holder.same for holder in found)
    spare = int(is_part and bool(frames) and references.is_operator(frames[0]))
    if not census.is_complete(spare):
        found.append(UNNAMED)
    return tuple(found)


def _named(target: Tensor, frames: list[FrameType], census: Census) -> list[Holder]:
    memory = values.memory_of(target)
    namespaces = [_as_one_namespace(frames)]
    found = []
    for each in variables.search(namespaces, budget=MAX_OBJECTS, depth=MAX_DEPTH, in_modules=True):
        if each.value is not target and not values.lies_in(each.value, memory):
            continue
        prefix, _, name = each.name.partition("_")
        depth = int(prefix[1:]) if prefix.startswith("d") else None
        found.append(Holder(name, depth, each.value is target, each.assignable))
        if is_tensor(each.value) and tensors.storage_of(each.value) is tensors.storage_of(target):
            # A variable that a function shares with the one around it is that one's reference.
            is_shared = depth is not None and name in frames[depth].f_code.co_freevars
            census.include(each.value, references=int(not is_shared))
    return found


def _as_one_namespace(frames: list[FrameType]) -> dict[str, Any]:
    """In one namespace each container is opened once, so no item turns up under two names.

    A local gets the prefix `d` and its frame's depth, and a global `g` and its module's number.
    """
    merged: dict[str, Any] = {}
    modules = {}
    for depth, frame in enumerate(frames):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            for name, value in locals_of(frame).items():
                merged[f"d{depth}_{name}"] = value
        if source.origin_of(frame.f_code.co_filename) == "user":
            modules[id(frame.f_globals)] = frame.f_globals
    for number, namespace in enumerate(modules.values()):
        for name, value in list(namespace.items()):
            if not str(name).startswith("_") and name not in SHELL_NAMES:
                merged[f"g{number}_{name}"] = value
    return merged


def _in_torchs_frames(census: Census, boundary: CodeType | None) -> list[Holder]:
    """Those that only hand the tensor on are allowed for. Any other stays unexplained."""
    found = []
    for frame in _passing_frames(boundary):
        if part_of(frame.f_code) == "module-hooks" and census.is_visible_in(frame):
            found = [MODULE_HOOKS]
        census.allow_frame(frame)
    return found


def _passing_frames(boundary: CodeType | None) -> Iterator[FrameType]:
    is_innermost = True  # the function that writes, and the layer that has called it
    for frame in outward_from(calling_frame(), boundary):
        is_module_call = part_of(frame.f_code) in ("module-call", "module-hooks")
        if is_module_call or source.origin_of(frame.f_code.co_filename) != "torch":
            is_innermost = False
        if is_innermost or is_module_call or drops_its_input(frame.f_code):
            yield frame
