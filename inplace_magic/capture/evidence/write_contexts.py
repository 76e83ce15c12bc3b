"""The holders and operands of each write that did harm, which show whether an edit is safe."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Instruction, Site
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.holders import holders_of
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.nodes import Node, is_leaf_node
from inplace_magic.capture.torch_api.ops import Args, tensors_in
from inplace_magic.trace import WriteContext

# A look walks all of the user's variables, so a line that does harm for ever gets only a few.
LOOKS_PER_SITE = 2
LOOKS_PER_INSTRUCTION = 8
MAX_INSTRUCTIONS = 1000


class RunningWrite(NamedTuple):
    """A write whose call has not yet returned to the user's code."""

    target: Tensor
    args: Args
    roots: Sequence[Node | None] = ()  # of the operands' graphs, for a write that was refused


class WriteContexts:
    """What one check has seen. Another check may have run the same line with other holders."""

    def __init__(self) -> None:
        self._seen: dict[Instruction, list[tuple[Site, WriteContext]]] = {}

    def look(self, write: LoggedWrite, running: RunningWrite) -> None:
        """Describe the write that is running, unless its line has been seen often enough."""
        site = write.call.site
        if site.instruction not in self._seen and len(self._seen) >= MAX_INSTRUCTIONS:
            return
        seen = self._seen.setdefault(site.instruction, [])
        looks_here = sum(each is site for each, _ in seen)
        if looks_here < LOOKS_PER_SITE and len(seen) < LOOKS_PER_INSTRUCTION:
            seen.append((site, _context_of(running, site.boundary)))
        write.contexts = seen

    def of(self, write: LoggedWrite) -> tuple[WriteContext, ...]:
        """An edit changes the line for all of its callers, so what each one showed counts."""
        seen = self._seen.get(write.call.site.instruction, [])
        # The write may be from an earlier check, whose graph this one has run backward on.
        earlier = [pair for pair in write.contexts if pair not in seen]
        return tuple(_with_frames(context, site) for site, context in [*seen, *earlier])


def _with_frames(context: WriteContext, site: Site) -> WriteContext:
    innermost_first = reversed(lines.places_of(site).values())
    frames = tuple(place for place in innermost_first if place.origin != "torch")
    return dataclasses.replace(context, frames=frames)


def _context_of(running: RunningWrite, boundary: CodeType | None) -> WriteContext:
    target = running.target
    base = tensors.base_or_self(target)
    operands = [each for each in tensors_in(running.args) if each is not target]
    dtypes = {each.dtype for each in operands}
    autocast = _is_autocast_on(target.device.type)
    frames = lines.frames_outside_torch(boundary)
    return WriteContext(
        holders_of(target, frames),
        nbytes=values.size_in_bytes(target),
        base_bytes=values.size_in_bytes(base),
        promotes=autocast or any(_widens(each, target.dtype) for each in dtypes),
        mixed=autocast or not dtypes <= {target.dtype},
        full_mask=len(running.args) > 1 and _is_full_mask(running.args[1], target),
        requires_grad=target.requires_grad or base.requires_grad,
        is_parameter=isinstance(base, nn.Parameter),
        has_gradient=base.is_leaf and base.grad is not None,
        other_leaves=_depends_on_another_leaf(operands, running.roots, base),
        filled_dimension=_filled_dimension(target, running.args),
        knows_torch=bool(frames) and frames[0].f_globals.get("torch") is torch,
    )


def _is_autocast_on(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _widens(operand: torch.dtype, target: torch.dtype) -> bool:
    return torch.promote_types(operand, target) != target


def _is_full_mask(mask: object, target: Tensor) -> bool:
    return type(mask) is Tensor and mask.dtype is torch.bool and mask.shape == target.shape


def _filled_dimension(target: Tensor, args: Args) -> int | None:
    if len(args) != 3 or type(args[2]) is not Tensor or args[2].dtype != target.dtype:
        return None
    indices = args[1] if type(args[1]) is tuple else (args[1],)
    taken = [
        at for at, each in enumerate(indices) if not (type(each) is slice and each == slice(None))
    ]
    if len(taken) != 1 or type(indices[taken[0]]) is not int:
        return None
    shape = [size for at, size in enumerate(target.shape) if at != taken[0]]
    return taken[0] if list(args[2].shape) == shape and args[2].device == target.device else None


def _depends_on_another_leaf(
    operands: list[Tensor], roots: Sequence[Node | None], base: Tensor
) -> bool:
    if any(map(tensors.is_or_views_leaf, operands)):
        return True
    behind = graph.walk(roots, journal=None)
    return any(is_leaf_node(node) and node.variable is not base for node in behind)
