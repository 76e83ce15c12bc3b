"""The boxes of a gradient that did not arrive: the stranded graph, the cut and the loss."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.evidence.outline import Strand, nearest_first
from inplace_magic.capture.evidence.parameters import numbers_in
from inplace_magic.capture.training.cuts.blame import Culprit
from inplace_magic.capture.training.cuts.follower import Loss
from inplace_magic.trace import Cut, TorchCall, Way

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


class Drawing:
    """Adds to the report's graph. The nodes are gone, so the boxes show no saved tensors."""

    def __init__(self, evidence: Evidence, names: Mapping[int, str]) -> None:
        self._builder = evidence.builder
        self._names = evidence.names
        self._parameter_names = names
        self._cut_boxes: dict[int, int] = {}  # by the origin's bit

    def cut(self, culprit: Culprit, cut: Cut, parameters: int) -> Cut:
        """The same cut, with its box."""
        inputs = self._strands(culprit.strands)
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
            for bit in numbers_in(strand.joined):
                box = builder.of_strand(strand)
                if box is not None and 1 << bit in self._cut_boxes:
                    builder.join(self._cut_boxes.pop(1 << bit), box)
        return tuple(dict.fromkeys(x for x in map(builder.of_strand, roots) if x is not None))

    def _named(self, parameters: int) -> tuple[str, ...]:
        names = filter(None, map(self._parameter_names.get, numbers_in(parameters)))
        return tuple(itertools.islice(names, MAX_NAMES))
