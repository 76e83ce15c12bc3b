"""From a culprit to the trace's `Cut`, which stands on the line that the user would change."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator, Sequence

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.torch_api import cuts
from inplace_magic.capture.training.cuts.blame import Culprit, is_pythons_own
from inplace_magic.capture.training.cuts.grad_mode import Switch
from inplace_magic.code import source, syntax
from inplace_magic.code.source import Place
from inplace_magic.trace import Cut, TorchCall

_FINAL = ("number", "numpy", "integer")
_SWITCHES = ("no_grad", "set_grad_enabled")


def locate(culprit: Culprit, names: Names) -> Cut:
    origin = culprit.origin
    call = _without_pythons_own(lines.locate(culprit.call, names))
    later = tuple(locate(each, names) for each in culprit.later)
    if origin is None:
        return Cut(culprit.way, call, later=later)
    for each in later:
        # In `x.detach().numpy()`, to take the `detach` away would not help.
        is_beside = each.call is not None and str(each.call.place) == str(call.place)
        if is_beside and culprit.way in ("detach", "data") and each.way in _FINAL:
            rest = tuple(other for other in later if other is not each)
            return dataclasses.replace(each, later=rest, relied_on=True)
    shown: TorchCall | None = call
    if culprit.way == "grad-mode":
        shown = at_switch(call, origin.switch)
    elif culprit.way == "inference":
        shown = at_inference_mode(call) or call
    return Cut(culprit.way, shown, origin.given, origin.items, later, culprit.relied_on)


def grad_mode_at(backward: Call, switch: Switch | None, names: Names) -> Cut:
    """For a backward that was itself called with grad mode off. What relies on that is unknown."""
    return Cut("grad-mode", at_switch(lines.locate(backward, names), switch), relied_on=True)


def at_switch(call: TorchCall, switch: Switch | None) -> TorchCall | None:
    """The line that switched grad mode off, with the callers that it shares with this call."""
    if switch is None:
        return None
    place = source.locate(switch.code, switch.offset)
    if switch.callee is not None and cuts.is_decorator(switch.callee):
        return _at_block(call, _SWITCHES) or _moved(call, place)
    return _moved(call, place)


def at_inference_mode(call: TorchCall) -> TorchCall | None:
    """No mode sees it begin, so it is looked for around the lines of the stack."""
    return _at_block(call, ("inference_mode",))


def _at_block(call: TorchCall, names: Sequence[str]) -> TorchCall | None:
    for place in call.source_frames:
        for node in _contexts_around(place):
            name = syntax.called(node) or ast.unparse(node).rpartition(".")[2]
            if name in names:
                return _moved(call, dataclasses.replace(place, line=node.lineno, node=node))
    return None


def _contexts_around(place: Place) -> Iterator[ast.expr]:
    if place.document is None or place.node is None:
        return
    for node in place.document.ancestors(place.node):
        if isinstance(node, ast.With):
            yield from (item.context_expr for item in node.items)
        elif isinstance(node, syntax.Function):
            yield from node.decorator_list
            return


def _moved(call: TorchCall, place: Place) -> TorchCall:
    callers: tuple[Place, ...] = ()
    for depth, each in enumerate(call.stack):
        if (each.filename, each.function) == (place.filename, place.function):
            callers = call.stack[:depth]
    return dataclasses.replace(call, stack=(*callers, place), iterations=(), parts=())


def _without_pythons_own(call: TorchCall) -> TorchCall:
    while call.place is not None and is_pythons_own(call.place.filename):
        stack = call.stack[: call.stack.index(call.place)]
        call = dataclasses.replace(call, stack=stack, iterations=(), parts=())
    return call
