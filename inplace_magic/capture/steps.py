"""From a recorded call to a `TorchCall`, with its lines and module paths worked out."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING

from inplace_magic.capture.safety import is_own
from inplace_magic.capture.sites import Call, Site
from inplace_magic.capture.torch_private import DISPATCH
from inplace_magic.code import source
from inplace_magic.code.source import Place
from inplace_magic.trace import CalledModule, Iteration, TorchCall, TorchPart

if TYPE_CHECKING:
    from inplace_magic.capture.names import Names

_stacks: weakref.WeakKeyDictionary[Site, dict[int, Place]] = weakref.WeakKeyDictionary()


def step_of(call: Call, names: Names | None = None, box: int | None = None) -> TorchCall:
    site = call.site
    places = stack_of(site)
    depths = {depth: index for index, depth in enumerate(places)}
    iterations = tuple(
        Iteration(loop.key, depths[loop.depth], number)
        for loop, number in zip(site.loops, call.counts, strict=False)
        if loop.depth in places and places[loop.depth].document
    )
    modules = modules_of(site, names) if names else ()
    stack = tuple(places.values())
    return TorchCall(site.op, stack, modules, iterations, call.time, box, _parts(stack))


_FILES: dict[str, TorchPart] = {
    "torch/optim/": "optimizer",
    "torch/utils/checkpoint": "checkpoint",
    "torch/nn/parallel/distributed.py": "distributed-data-parallel",
    "torch/_dynamo/": "compiler",
    "torch/_functorch/_aot": "compiler",
}


def _parts(stack: tuple[Place, ...]) -> tuple[tuple[int, TorchPart], ...]:
    found: list[tuple[int, TorchPart]] = []
    for depth, place in enumerate(stack):
        path = place.filename.replace("\\", "/")
        found += [(depth, part) for words, part in _FILES.items() if words in path]
        if place.function.endswith("_call_impl"):
            found.append((depth, "module-call"))
        if place.function.endswith("_call_impl.<locals>.inner"):
            found.append((depth, "module-hooks"))
    return tuple(found)


def stack_of(site: Site) -> dict[int, Place]:
    """By depth. Frames that only pass a torch call on are left out, so none of them is blamed."""
    if site not in _stacks:
        _stacks[site] = {
            depth: source.locate(code, offset)
            for depth, (code, offset) in enumerate(site.frames)
            if not (is_own(code) or code is DISPATCH or code.co_name == "__torch_function__")
            if source.origin_of(code.co_filename) == "user" or code is not site.boundary
        }
        if site.whole_statement and (last := _stacks[site].get(len(site.frames) - 1)):
            simple = None if hasattr(last.statement, "body") else last.statement
            line = simple.lineno if simple else last.line
            _stacks[site][len(site.frames) - 1] = dataclasses.replace(last, node=simple, line=line)
    return _stacks[site]


def modules_of(site: Site, names: Names) -> tuple[CalledModule, ...]:
    found: list[CalledModule] = []
    for callee in site.modules:
        module = callee.reference()
        if module is None:
            path = f"{found[-1].path}.{callee.attribute}" if callee.attribute else None
            inplace = callee.inplace
        else:
            path = names.module_path(site.modules[0].reference(), module)
            inplace = vars(module).get("inplace") is True
        found.append(CalledModule(path or callee.kind, callee.kind, inplace))
    return tuple(found)
