"""Who holds a tensor's memory while it is being written to.

A search of the variables gives the holders that have a name, and torch's use counts show whether
C++ has others. What Python code keeps out of sight, as in a closure, only its source can show.
"""

from __future__ import annotations

import inspect
from collections import Counter
from types import CodeType, FrameType

from torch import Tensor

from inplace_magic.capture.calls.stack import calling_frame, outward_from
from inplace_magic.capture.evidence import lines, variables
from inplace_magic.capture.evidence.names import MAX_DEPTH, MAX_NAMES, MAX_OBJECTS
from inplace_magic.capture.evidence.variables import Namespace, is_tensor, locals_of
from inplace_magic.capture.safety import is_own
from inplace_magic.capture.saved import records, values
from inplace_magic.capture.saved.packed import PackedRecord
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.frames import drops_its_input, part_of
from inplace_magic.capture.torch_api.ops import tensors_in
from inplace_magic.code import source
from inplace_magic.trace import MODULE_HOOKS, UNNAMED, Holder


def holders_of(target: Tensor, boundary: CodeType | None) -> tuple[Holder, ...]:
    found, named = _named(target, lines.frames_outside_torch(boundary))
    if len(found) > MAX_NAMES:
        return (*found[:MAX_NAMES], UNNAMED)
    found += _in_torchs_frames(named, boundary)
    if not _are_all_known(target, named):
        found.append(UNNAMED)
    return tuple(found)


def _named(target: Tensor, frames: list[FrameType]) -> tuple[list[Holder], list[Tensor]]:
    """The holders, and the tensors on the target's storage that they give."""
    memory, storage = values.memory_of(target), tensors.storage_of(target)
    found, named = [], [target]
    namespaces: list[Namespace] = []  # each frame's own, by its depth, and then the globals
    for frame in frames:
        namespaces.append(locals_of(frame) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else {})
    namespaces += (x.f_globals for x in frames if source.origin_of(x.f_code.co_filename) == "user")
    for variable in variables.search(namespaces, MAX_OBJECTS, MAX_DEPTH, private=True):
        if variable.value is not target and not values.lies_in(variable.value, memory):
            continue
        depth = variable.scope if variable.scope < len(frames) else None
        found.append(Holder(variable.name, depth, variable.value is target, variable.assignable))
        if is_tensor(variable.value) and tensors.storage_of(variable.value) is storage:
            named.append(variable.value)
    return found, named


def _in_torchs_frames(named: list[Tensor], boundary: CodeType | None) -> list[Holder]:
    """A `forward` of torch's can go on with its variable. One that only hands it on does not."""
    found: dict[Holder, None] = {}
    is_innermost = True  # the function that writes, and the layer that has called it
    for frame in outward_from(calling_frame(), boundary):
        code, part = frame.f_code, part_of(frame.f_code)
        is_torchs = source.origin_of(code.co_filename) == "torch"
        if part in ("module-call", "module-hooks") or not is_torchs:
            is_innermost = False
        if is_innermost or not is_torchs or is_own(code):
            continue
        if part == "module-call" or drops_its_input(code):
            continue
        held = set(map(id, tensors_in(list(locals_of(frame).values()))))
        if not held.isdisjoint(map(id, named)):
            found[MODULE_HOOKS if part == "module-hooks" else UNNAMED] = None
    return list(found)


def _are_all_known(target: Tensor, named: list[Tensor]) -> bool:
    """Torch's own holders are views, `.grad`s, arrays, and graphs that have no records.

    Backward is to get the old values, so what is saved for it is no holder.
    """
    saved = records.all_records_on(target)
    if saved is None:
        return False
    kept = [record.tensor for record in saved if record.tensor is not None]
    known = {id(x): x for tensor in (*named, *kept) for x in (tensor, tensors.base_or_self(tensor))}
    users = Counter(id(tensors.base_of(tensor)) for tensor in known.values())
    checkpoints = 0  # that have read the memory, and may hold it as their input
    for record in saved:
        if record.tensor is None:
            checkpoints += record.route == "checkpoint"
        elif record.route != "attribute" and not isinstance(record, PackedRecord):
            users[id(record.tensor)] += 1
    for key, tensor in known.items():
        if not tensors.has_only_these_users(tensor, users[key] + checkpoints):
            return False
        if tensor.retains_grad or not tensors.owns_its_memory(tensor):
            return False  # these follow a write, and a new tensor would lack them
    return tensors.tensors_on_storage(target) == len(known)
