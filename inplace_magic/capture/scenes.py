"""What stood around a write that did harm: the evidence that an edit of its line is safe."""

from __future__ import annotations

import gc
import inspect
import math
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from inplace_magic.capture import nodes, steps, torch_private, values
from inplace_magic.capture.names import SHELL_NAMES, Names, memory_of
from inplace_magic.capture.ops import Args, tensors_in
from inplace_magic.capture.sites import Site
from inplace_magic.capture.torch_private import Node
from inplace_magic.code import source
from inplace_magic.trace import Holder, WriteContext

# A look walks all of the user's variables, so a line that does harm for ever gets only a few.
LOOKS_PER_SITE, LOOKS_PER_LINE = 2, 8
MAX_REFERENCES = 200_000
UNNAMED = "<unnamed>"
_CLOSED = (type, ModuleType, FrameType, CodeType, torch.autograd.function.FunctionCtx)
_PLAIN = {int, float, str, bytes, bool, type(None)}
_TOOLS = ("IPython", "ipykernel", "logging", "inplace_magic", "_pytest")


class Operands(NamedTuple):
    dtypes: frozenset[torch.dtype] = frozenset()
    other_leaf: bool = False
    full_mask: bool = False


class _Latest(threading.local):
    """A refusal is explained after its call has unwound, when the arguments are out of reach."""

    operands = Operands()


_latest = _Latest()
_scenes: weakref.WeakKeyDictionary[Site, list[WriteContext]] = weakref.WeakKeyDictionary()


def note_operands(target: Tensor, args: Args) -> None:
    others = [each for each in tensors_in(args) if each is not target]
    mask = args[1] if len(args) > 1 else None
    _latest.operands = Operands(
        frozenset(each.dtype for each in others),
        any(map(nodes.is_or_views_leaf, others)),
        type(mask) is Tensor and mask.dtype is torch.bool and mask.shape == target.shape,
    )


def look(site: Site, target: Tensor, roots: Sequence[Node | None] = ()) -> None:
    """Describe the write that is running. `roots` are the nodes of a refused one's operands."""
    if len(_scenes.get(site, ())) < LOOKS_PER_SITE and len(_on_line(site)) < LOOKS_PER_LINE:
        _scenes.setdefault(site, []).append(_scene(site, target, roots))


def of_line(site: Site) -> tuple[WriteContext, ...]:
    """An edit changes the line for all of its callers, so each one's evidence counts."""
    return tuple(replace(scene, frames=_places(other)) for other, scene in _on_line(site))


def _on_line(site: Site) -> list[tuple[Site, WriteContext]]:
    same = (pair for pair in list(_scenes.items()) if pair[0].line == site.line)
    return [(other, scene) for other, seen in same for scene in seen]


def _places(site: Site) -> tuple[source.Place, ...]:
    return tuple(each for each in reversed(steps.stack_of(site).values()) if each.origin != "torch")


def _scene(site: Site, target: Tensor, roots: Sequence[Node | None]) -> WriteContext:
    operands, frames = _latest.operands, list(_frames(site.boundary))
    base = torch_private.base_of(target)
    base = target if base is None else base
    widest = {torch.promote_types(each, target.dtype) for each in operands.dtypes}
    autocast = torch.amp.is_autocast_available(target.device.type) and torch.is_autocast_enabled(
        target.device.type
    )
    return WriteContext(
        _holders(target, frames),
        nbytes=values.size_in_bytes(target),
        base_bytes=values.size_in_bytes(base),
        promotes=autocast or not widest <= {target.dtype},
        mixed=autocast or not operands.dtypes <= {target.dtype},
        full_mask=operands.full_mask,
        requires_grad=any(each.requires_grad for each in (target, base)),
        is_parameter=isinstance(base, nn.Parameter),
        has_gradient=base.is_leaf and base.grad is not None,
        other_leaves=operands.other_leaf or _reaches_another_leaf(roots, base),
        knows_torch=bool(frames) and frames[0].f_globals.get("torch") is torch,
    )


def _reaches_another_leaf(roots: Sequence[Node | None], base: Tensor) -> bool:
    graph = nodes.walk([root for root in roots if root is not None])
    return any(torch_private.is_leaf_node(node) and node.variable is not base for node in graph)


def _frames(boundary: CodeType | None) -> Iterator[FrameType]:
    """The frames that a step's stack shows outside torch, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        origin = source.origin_of(code.co_filename)
        passes_on = code.co_name == "__torch_function__" or (code is boundary and origin != "user")
        if origin != "torch" and not passes_on:
            yield frame
        frame = None if code is boundary else frame.f_back


def _holders(target: Tensor, frames: list[FrameType]) -> tuple[Holder, ...]:
    # In one namespace each container is opened once, so no slot turns up under two names.
    merged: dict[str, Any] = {}
    for depth, frame in enumerate(frames):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            merged |= {f"d{depth}_{name}": value for name, value in _locals_of(frame).items()}
    own = (each for each in frames if source.origin_of(each.f_code.co_filename) == "user")
    for index, space in enumerate({id(each.f_globals): each.f_globals for each in own}.values()):
        shown = (pair for pair in list(space.items()) if not str(pair[0]).startswith("_"))
        merged |= {f"g{index}_{name}": value for name, value in shown if name not in SHELL_NAMES}
    facts = Names([merged]).facts(target)
    named = [_holder(key, key in facts.names) for key in (*facts.names, *facts.aliases)]
    spaces = [frame.f_globals for frame in frames]
    is_complete = _count_references(target, merged, spaces) <= len(named)
    return tuple(named if is_complete else [*named, Holder(UNNAMED, None, False)])


def _count_references(target: Tensor, variables: dict[str, Any], spaces: list[Any]) -> float:
    """Also where no name is given: in a closure, a private attribute or a long list."""
    memory, count = memory_of(target), 0
    queue, seen = list(variables.values()), {id(each) for each in spaces}
    for _ in range(MAX_REFERENCES):
        if not queue:
            return count
        value = queue.pop()
        kind = type(value)
        if issubclass(kind, Tensor) or kind.__name__ == "ndarray":
            other = memory_of(value)
            count += value is target or bool(memory and other and values.overlap(memory, other))
        elif id(value) not in seen and gc.is_tracked(value):
            seen.add(id(value))
            queue += _referents(value)
    return math.inf


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__]
    is_closed = issubclass(kind, _CLOSED) or str(kind.__module__).startswith(_TOOLS)
    return (
        [] if is_closed else [each for each in gc.get_referents(value) if type(each) not in _PLAIN]
    )


def _holder(key: str, same: bool) -> Holder:
    where, _, name = key.partition("_")
    return Holder(name, int(where[1:]) if where[0] == "d" else None, same)


def _locals_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps this dict, and with it graphs that the user has dropped.
    # A debugger writes it back to the variables, and `locals()` hands out the very same one.
    shared = sys.gettrace() or {"locals", "vars", "exec", "eval"} & set(frame.f_code.co_names)
    if sys.version_info < (3, 13) and not shared:
        snapshot.clear()
    return found
