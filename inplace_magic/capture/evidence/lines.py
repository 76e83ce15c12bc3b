"""From a recorded call to the trace's `TorchCall`, with its lines and module paths worked out."""

from __future__ import annotations

import ast
import dataclasses
import weakref
from types import CodeType, FrameType

from inplace_magic.capture.calls.sites import Call, Site, calling_frame, outward_from, tick
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.safety import is_own
from inplace_magic.capture.torch_api.frames import part_of, passes_call_on, wraps_any_step
from inplace_magic.source import lookup, syntax
from inplace_magic.source.lookup import Place
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import CalledModule, Iteration, TorchCall, TorchPart

_places: weakref.WeakKeyDictionary[Site, dict[int, Place]] = weakref.WeakKeyDictionary()


def locate(call: Call, names: Names | None = None, box: int | None = None) -> TorchCall:
    """Without `names`, its modules are left out."""
    site = call.site
    places = places_of(site)
    indices = {depth: index for index, depth in enumerate(places)}
    iterations = []
    for loop, number in zip(site.loops, call.counts, strict=False):
        if loop.depth in places and places[loop.depth].document:
            iterations.append(Iteration(loop.key, indices[loop.depth], number))
    parts: list[tuple[int, TorchPart]] = []
    for depth, index in indices.items():
        part = part_of(site.frames[depth][0])
        if part is not None:
            parts.append((index, part))
    if _is_in_a_closure(site):
        parts = [(index, part) for index, part in parts if part != "optimizer"]
    if site.is_traced:
        parts.append((len(places) - 1, "tracing"))
    modules = modules_of(site, names) if names else ()
    stack = tuple(places.values())
    return TorchCall(
        site.op,
        stack,
        modules,
        tuple(iterations),
        call.time,
        box,
        tuple(parts),
        id(site),
        call.thread,
    )


def locate_module(call: Call, position: int, names: Names | None) -> TorchCall:
    """The line that called this one of the modules around the call."""
    located, depth = locate(call, names), call.site.depth_of_module(position)
    kept = sum(outer < depth for outer in places_of(call.site))
    stack, modules = located.stack[:kept], located.modules[: position + 1]
    return dataclasses.replace(located, stack=stack, modules=modules, iterations=(), parts=())


def raising(error: BaseException) -> TorchCall:
    """The lines of its traceback, for an error that no function mode has seen."""
    places, entry = [], error.__traceback__
    while entry is not None:
        if is_shown(entry.tb_frame.f_code, None):
            places.append(lookup.locate(entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    return TorchCall("raise", tuple(places), time=tick())


def was_given(error: BaseException, call: Call) -> bool:
    """Whether this call's result, or the variable that got it, is in the expression that raised."""
    made = locate(call).place
    if made is None or made.node is None or made.document is None:
        return False
    statement = made.statement
    for place in raising(error).stack:
        if place.node is None or (place.filename, place.function) != (made.filename, made.function):
            continue
        if syntax.contains(place.node, made.node):
            return True
        if isinstance(statement, ast.Assign) and statement.value is made.node:
            return bool(made.document.index.uses(place.node, ast.unparse(statement.targets[0])))
    return False


def places_of(site: Site) -> dict[int, Place]:
    """The frames of a site that a report shows, by their depth from the outermost."""
    if site not in _places:
        places = {}
        for depth, (code, offset) in enumerate(site.frames):
            if is_shown(code, site.boundary):
                places[depth] = lookup.locate(code, offset)
        innermost = len(site.frames) - 1
        if site.whole_statement and innermost in places:
            places[innermost] = _whole_statement(places[innermost])
        _places[site] = places
    return _places[site]


def is_shown(code: CodeType, boundary: CodeType | None) -> bool:
    """False for our own frames, for those that pass a call on, and for a shell's or a runner's."""
    if is_own(code) or passes_call_on(code):
        return False
    return code is not boundary or lookup.origin_of(code.co_filename) == "user"


def frames_outside_torch(boundary: CodeType | None) -> list[FrameType]:
    """The running frames that `places_of` would give outside torch, innermost first."""
    return [
        frame
        for frame in outward_from(calling_frame(), boundary)
        if is_shown(frame.f_code, boundary)
        and lookup.origin_of(frame.f_code.co_filename) != "torch"
    ]


def own_place(site: Site) -> Place | None:
    """The innermost line of the user's own code. No library's source is read for it."""
    for code, offset in reversed(site.frames):
        if lookup.origin_of(code.co_filename) == "user" and not passes_call_on(code):
            return lookup.locate(code, offset)
    return None


def modules_of(site: Site, names: Names) -> tuple[CalledModule, ...]:
    found: list[CalledModule] = []
    for callee in site.modules:
        module = callee.reference()
        path = None
        inplace = callee.inplace
        if module is not None:
            path = names.module_path(site.modules[0].reference(), module)
            inplace = vars(module).get("inplace") is True
        elif callee.attribute:
            path = found[-1].path.attribute(callee.attribute)
        found.append(CalledModule(path or AccessPath(callee.kind), callee.kind, inplace))
    return tuple(found)


def _is_in_a_closure(site: Site) -> bool:
    """Whether one of torch's optimizers has called back, as Lightning has it do for each batch."""
    has_left_torch = False
    for code, _ in reversed(site.frames):
        if part_of(code) == "optimizer":
            return has_left_torch and not wraps_any_step(code)
        if lookup.origin_of(code.co_filename) != "torch" and not passes_call_on(code):
            has_left_torch = True
    return False


def _whole_statement(place: Place) -> Place:
    statement = place.statement
    if statement is None or hasattr(statement, "body"):
        return dataclasses.replace(place, node=None)
    return dataclasses.replace(place, node=statement, line=statement.lineno)
