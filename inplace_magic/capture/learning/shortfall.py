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
from inplace_magic.capture.learning.blame import Culprit, Explanation, is_pythons_own
from inplace_magic.capture.learning.follower import Loss
from inplace_magic.capture.learning.window import Switch
from inplace_magic.capture.torch_api import cuts
from inplace_magic.report import Severity
from inplace_magic.source import lookup, syntax
from inplace_magic.source.lookup import Place
from inplace_magic.trace import RAISING, Cut, IdleOptimizer, NoGradient, Symptom, TorchCall, Way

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
    step: Call | None = None
    steps: int = 0
    forced_at: Call | None = None
    grad_mode_is_off: bool = False  # at a backward whose forward was not followed
    switch: Switch | None = None
    is_inference: bool = False  # that is why it is off
    was_followed: bool = True
    is_frozen: bool = False  # every parameter that ran is
    idle: IdleOptimizer | None = None
    raised_at: TorchCall | None = None  # for an error outside any torch call

    @property
    def severity(self) -> Severity:
        return "error" if self.symptom in RAISING else "warning"

    def to_fault(
        self, evidence: Evidence, names: dict[int, str], paths: dict[str, int]
    ) -> NoGradient:
        verdict, drawing = self.verdict, Drawing(evidence, names)
        cuts = [drawing.cut(culprit, verdict.parameters) for culprit in verdict.culprits]
        needed = self.raised_at
        if self.backward is not None:
            needed = lines.locate(self.backward, evidence.names)
            # What relies on the mode in which a backward itself was called is not known.
            if self.is_inference:
                cuts.append(Cut("inference", at_inference_mode(needed), relied_on=True))
            elif self.grad_mode_is_off:
                switch = at_switch(needed, self.switch) or _at_block(needed, _SWITCHES)
                cuts.append(Cut("grad-mode", switch, relied_on=True))
            if self.backward.site.op == "backward":
                needed = drawing.backward(self.backward, needed, verdict.loss)
        return NoGradient(
            severity=self.severity,
            needed=needed,
            symptom=self.symptom,
            cuts=tuple(cuts),
            suspects=tuple(locate(suspect, evidence.names) for suspect in verdict.suspects),
            parameters=frozenset(numbers_in(verdict.parameters)),
            names={x: names[x] for x in numbers_in(verdict.parameters) if x in names},
            others=tuple(path for path in paths if not verdict.parameters >> paths[path] & 1),
            step=evidence.mention(self.step),
            steps=self.steps,
            forced_at=evidence.mention(self.forced_at),
            was_followed=self.was_followed,
            is_frozen=self.is_frozen,
            idle=self.idle,
            unstepped=tuple(filter(None, map(names.get, self.idle.unstepped if self.idle else ()))),
        )


def locate(culprit: Culprit, names: Names | None) -> Cut:
    """From a culprit to the trace's `Cut`, which stands on the line that the user would change."""
    origin = culprit.origin
    call = _without_pythons_own(lines.locate(culprit.call, names))
    if culprit.module is not None:
        call = lines.locate_module(culprit.call, culprit.module, names)
    elif culprit.way == "refused" and call.user_place:  # the library only does as it is told
        stack = call.stack[: call.stack.index(call.user_place) + 1]
        call = dataclasses.replace(call, stack=stack, iterations=(), parts=())
    elif culprit.way == "inference-tensor":
        call = at_inference_mode(call) or call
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
    rival = lines.locate(culprit.rival, names) if culprit.rival else None
    return Cut(culprit.way, shown, origin.given, origin.items, later, culprit.relied_on, rival)


def at_switch(call: TorchCall, switch: Switch | None) -> TorchCall | None:
    """The line that switched grad mode off, with the callers that it shares with this call."""
    if switch is None:
        return None
    place = lookup.locate(switch.code, switch.offset)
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
        if culprit.origin is None and inputs:
            box = inputs[0]  # it is an op of the graph itself
        else:
            box = self._builder.add_call(culprit.call, "write", self._names)
            self._builder.amend(box, inputs=inputs, tensor=cut.given)
            if not inputs:
                self._builder.amend(box, parameters=self._named(parameters))
        if cut.way in _TITLES:
            self._builder.amend(box, op=_TITLES[cut.way], variable=None)
        if culprit.origin is not None:
            self._cut_boxes[culprit.origin.bit] = box
        if cut.call is None:
            return cut
        place = cut.call.place
        if place is not None and place.document is not None:
            self._builder.documents[place.document.key] = place.document
            self._builder.amend(box, source=place.document.key, line=place.line)
        return dataclasses.replace(cut, call=dataclasses.replace(cut.call, box=box))

    def backward(self, call: Call, located: TorchCall, loss: Loss | None) -> TorchCall:
        """A cut whose value enters no graph on the way leads straight to the backward."""
        inputs = self._strands(loss.strands if loss else ())
        box = self._builder.add_call(call, "backward", self._names)
        self._builder.amend(box, inputs=(*inputs, *self._cut_boxes.values()))
        return dataclasses.replace(located, box=box)

    def _strands(self, roots: Sequence[Strand]) -> tuple[int, ...]:
        builder = self._builder
        strands = [x for x in itertools.islice(nearest_first(roots), MAX_DRAWN) if x.call]
        builder.add_strands(strands, self._names, self._parameter_names, {})
        for strand in sorted(strands, key=lambda strand: strand.number):
            box = builder.of_strand(strand)
            for bit in numbers_in(strand.joined):
                if box is not None and 1 << bit in self._cut_boxes:
                    builder.join(self._cut_boxes.pop(1 << bit), box)
        return tuple(dict.fromkeys(x for x in map(builder.of_strand, roots) if x is not None))

    def _named(self, parameters: int) -> tuple[str, ...]:
        names = filter(None, map(self._parameter_names.get, numbers_in(parameters)))
        return tuple(itertools.islice(names, MAX_NAMES))
