"""A gradient that was seen not to arrive, and its way into the trace with its lines and boxes."""

from __future__ import annotations

import ast
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.outline import Strand, nearest_first, numbers_in
from inplace_magic.capture.learning import culprits
from inplace_magic.capture.learning.accounts import Stepper
from inplace_magic.capture.learning.culprits import Culprit, Explanation, Loss, Origin, Switch
from inplace_magic.capture.torch_api import cuts
from inplace_magic.source import lookup, syntax
from inplace_magic.source.lookup import Place
from inplace_magic.trace import Cut, IdleOptimizer, Symptom, TorchCall, Way

_FINAL = ("number", "numpy", "integer")
_SWITCHES = ("no_grad", "set_grad_enabled")

MAX_DRAWN = 5000  # strands behind one cut, or one loss
MAX_NAMES = 8

# For a cut that is not the op itself.
_TITLES: dict[Way, str] = {
    "grad-mode": "grad mode off",
    "inference": "inference mode",
    "copy": "deepcopy",
    "derivative": "grad",
    "sample": "sample",
    "checkpoint": "checkpoint",
}


@dataclass
class Shortfall:
    """It holds no tensor and no node, so it can wait for the end of the check."""

    symptom: Symptom
    verdict: Explanation
    backward: Call | None = None
    stepper: Stepper | None = None
    forced_at: Call | None = None
    is_frozen: bool = False  # every parameter that ran is
    idle: IdleOptimizer | None = None
    raised_at: TorchCall | None = None  # for an error outside any torch call


def locate(culprit: Culprit, names: Names | None) -> Cut:
    """From a culprit to the trace's `Cut`, which stands on the line that the user would change."""
    call = _without_pythons_own(lines.locate(culprit.call, names))
    later = tuple(locate(each, names) for each in culprit.later)
    for each in later:
        # In `x.detach().numpy()`, to take the `detach` away would not help.
        is_beside = each.call is not None and str(each.call.place) == str(call.place)
        if is_beside and culprit.way in ("detach", "data") and each.way in _FINAL:
            rest = tuple(other for other in later if other is not each)
            return dataclasses.replace(each, later=rest, relied_on=True)
    shown = _line_to_change(culprit, call, names)
    rival = lines.locate(culprit.rival, names) if culprit.rival else None
    return Cut(culprit.way, shown, culprit.given, culprit.items, later, culprit.relied_on, rival)


def _line_to_change(culprit: Culprit, call: TorchCall, names: Names | None) -> TorchCall | None:
    """None for a mode that was switched where the check could not see it."""
    if culprit.module is not None:
        return lines.locate_module(culprit.call, culprit.module, names)
    if culprit.way == "refused" and call.user_place:  # the library only does as it is told
        return _ending_at(call, call.stack[: call.stack.index(call.user_place) + 1])
    if culprit.way == "grad-mode":
        return _at_switch(call, culprit.switch)
    if culprit.way in ("inference", "inference-tensor"):
        # No mode sees it begin, so it is looked for around the lines of the stack.
        block = _at_block(call, ("inference_mode",))
        return block if block or call.op == "backward" else call
    return call


def _at_switch(call: TorchCall, switch: Switch | None) -> TorchCall | None:
    """The line that switched grad mode off, with the callers that it shares with this call."""
    if switch is None:
        return _at_block(call, _SWITCHES)
    place = lookup.locate(switch.code, switch.offset)
    if cuts.is_decorator(switch.callee):
        return _at_block(call, _SWITCHES) or _moved(call, place)
    return _moved(call, place)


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
    for node in place.document.index.ancestors(place.node):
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
    return _ending_at(call, (*callers, place))


def _without_pythons_own(call: TorchCall) -> TorchCall:
    while call.place is not None and culprits.is_pythons_own(call.place.filename):
        call = _ending_at(call, call.stack[: call.stack.index(call.place)])
    return call


def _ending_at(call: TorchCall, stack: tuple[Place, ...]) -> TorchCall:
    return dataclasses.replace(call, stack=stack, iterations=(), parts=())


class Drawing:
    """Adds to the report's graph. The nodes are gone, so the boxes show no saved tensors."""

    def __init__(self, evidence: Evidence, names: Mapping[int, str]) -> None:
        self._builder = evidence.builder
        self._names = evidence.names
        self._parameter_names = names
        self._cut_boxes: dict[int, int] = {}  # by the origin's bit

    def cut(self, culprit: Culprit, parameters: int) -> Cut:
        """The culprit's cut, with its box."""
        cut, inputs = locate(culprit, self._names), self._strands(culprit.strands)
        if inputs and not isinstance(culprit, Origin):
            box = inputs[0]  # it is an op of the graph itself
        else:
            box = self._builder.add_call(culprit.call, "write", self._names)
            self._builder.amend(box, inputs=inputs, tensor=cut.given)
            if not inputs:
                self._builder.amend(box, parameters=self._named(parameters))
        if cut.way in _TITLES:
            self._builder.amend(box, op=_TITLES[cut.way], variable=None)
        if isinstance(culprit, Origin):
            self._cut_boxes[culprit.bit] = box
        if cut.call is None:
            return cut
        place = cut.call.place
        if place is not None and place.document is not None:
            self._builder.documents[place.document.key] = place.document
            self._builder.amend(box, source=place.document.key, line=place.line)
        return dataclasses.replace(cut, call=dataclasses.replace(cut.call, box=box))

    def needed(self, call: Call, loss: Loss | None) -> TorchCall:
        """A backward gets a box, to which the cuts lead whose values enter no graph on the way."""
        if call.site.op != "backward":
            return lines.locate(call, self._names)
        inputs = self._strands(loss.strands if loss else ())
        box = self._builder.add_call(call, "backward", self._names)
        self._builder.amend(box, inputs=(*inputs, *self._cut_boxes.values()))
        return lines.locate(call, self._names, box)

    def _strands(self, roots: Sequence[Strand]) -> tuple[int, ...]:
        builder = self._builder
        strands = [x for x in itertools.islice(nearest_first(roots), MAX_DRAWN) if x.call]
        builder.add_strands(strands, self._names, self._parameter_names, {})
        for strand in sorted(strands, key=lambda strand: strand.number):
            box = builder.of_strand(strand)
            for bit in numbers_in(strand.joined):
                if box is not None and 1 << bit in self._cut_boxes:
                    builder.amend(box, inputs=[self._cut_boxes.pop(1 << bit)])
        return tuple(dict.fromkeys(x for x in map(builder.of_strand, roots) if x is not None))

    def _named(self, parameters: int) -> tuple[str, ...]:
        names = filter(None, map(self._parameter_names.get, numbers_in(parameters)))
        return tuple(itertools.islice(names, MAX_NAMES))
