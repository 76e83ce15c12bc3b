"""What ran from a stale forward to the backward that needed it, and which loss trains what."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from inplace_magic.diagnose import wording
from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.diagnose.frames import is_same, loss_of, pass_place, shown_place
from inplace_magic.kinds.base import AnyDiagnosis
from inplace_magic.quantities import listed
from inplace_magic.report import Moment
from inplace_magic.source.lookup import Document, Place
from inplace_magic.trace import FreedGraph, Overwritten, TorchCall

MAX_ROWS = 8
MAX_FORWARDS = 2
LONGEST_LOSS = 32  # characters
LONG_HISTORY = 11  # a snapshot with this many backwards and steps may have dropped older ones


@dataclass(frozen=True)
class _Row:
    """One forward, backward or step."""

    role: str
    place: Place
    text: str
    time: int


def order_of(group: Sequence[AnyDiagnosis]) -> tuple[Moment, ...]:
    """Nothing unless the lead is an error that comes of the order of backwards and steps."""
    lead = group[0]
    if lead.fault.severity != "error" or lead.graph is None or not lead.graph.snapshot.earlier:
        return ()
    return _Order(group, lead.graph).moments(lead.trace.documents)


class _Order:
    """Words the events that led to one backward's faults."""

    def __init__(self, group: Sequence[AnyDiagnosis], graph: BackwardGraph) -> None:
        self._needed, self._snapshot = graph.backward, graph.snapshot
        time = graph.backward.time
        self._met = [each for each in group if each.fault.needed and each.fault.needed.time == time]

    def moments(self, documents: dict[str, Document]) -> tuple[Moment, ...]:
        forwards = self._forwards()
        end = shown_place(self._needed)
        if not forwards or end is None:
            return ()
        start = forwards[0].time
        events = list(self._backwards_and_steps(start))
        events += self._other_writes(events)
        if not events:
            return ()
        first_event = min(row.time for row in events)
        joins = [row for row in self._joins() if row.time > first_event]
        rows = sorted([*forwards, *events, *joins], key=lambda row: row.time)
        stale = "the older graph" if joins else _lines([row.place for row in forwards], end)
        rows = [*_collapsed(rows), self._failing(end, stale)]
        moments = [_moment(row, documents) for row in rows]
        earlier = self._snapshot.earlier
        is_cut = len(earlier) >= LONG_HISTORY and earlier[0].time > start
        if is_cut or len(moments) > MAX_ROWS:
            gap = Moment("gap", "only the latest backwards and steps are listed")
            moments = [moments[0], gap, *moments[1:][2 - MAX_ROWS :]]
        return tuple(moments)

    def _forwards(self) -> list[_Row]:
        """The oldest lines whose passes saved something that the backward cannot have."""
        saves = [diagnosis.saved_by for diagnosis in self._met if diagnosis.saved_by]
        by_line: dict[str, list[TorchCall]] = {}
        for save in sorted(saves, key=lambda call: call.time):
            by_line.setdefault(str(self._pass_of(save)), []).append(save)
        rows = []
        for calls in list(by_line.values())[:MAX_FORWARDS]:
            place = self._pass_of(calls[0])
            if place is not None:
                rows.append(_Row("forward", place, self._used_by(calls), calls[0].time))
        return rows

    def _pass_of(self, call: TorchCall) -> Place | None:
        return pass_place(call, self._needed) or call.place

    def _used_by(self, saves: list[TorchCall]) -> str:
        passes = [place for place in map(self._pass_of, saves) if place]
        used: set[int] = set()
        for op in self._snapshot.ops:
            place = op.call and op.parameters and self._pass_of(op.call)
            if place and any(is_same(place, forward) for forward in passes):
                used |= op.parameters
        # Under `inputs=`, the graph leaves out a weight whose gradient is not wanted.
        spoiled = {each.variables.name for each in self._met if each.saved_by in saves}
        used |= {number for number, name in self._snapshot.flows.names.items() if name in spoiled}
        if not used:
            return "saves tensors for backward"
        return f"uses {wording.by_module(self._snapshot.flows, used)}"

    def _joins(self) -> Iterator[_Row]:
        fault = self._met[0].fault
        if not isinstance(fault, Overwritten | FreedGraph) or fault.older_graph is None:
            return
        call = fault.older_graph.joined_at
        if call and (place := self._pass_of(call)):
            yield _Row("forward", place, "builds on the older graph", call.time)

    def _backwards_and_steps(self, start: int) -> Iterator[_Row]:
        for call in self._snapshot.earlier:
            place = shown_place(call)
            if call.time < start or place is None:
                continue
            if call.op == "step":
                yield _Row("step", place, self._step_text(call, place), call.time)
            else:
                yield _Row("backward", place, self._backward_text(call, place), call.time)

    def _backward_text(self, call: TorchCall, place: Place) -> str:
        flow = self._snapshot.flows.of_backward(call.site)
        if _is_grad(call):
            return f"{_loss(place)} is differentiated, and no `.grad` changes"
        if flow is None or not flow.reaches:
            return f"{_loss(place)} is differentiated"
        return f"{_loss(place)} reaches {wording.by_module(self._snapshot.flows, flow.reaches)}"

    def _step_text(self, call: TorchCall, place: Place) -> str:
        flow = self._snapshot.flows.of_step(call.site)
        if flow is None or not flow.updates:
            return "an optimizer steps"
        text = f"updates {wording.by_module(self._snapshot.flows, flow.updates)}"
        sources = [each for each in map(self._place_of_backward, flow.uses) if each]
        if sources:
            text += f", from {_lines(sources, place)}"
        return text

    def _place_of_backward(self, site: int) -> Place | None:
        for call in (*self._snapshot.earlier, self._needed):
            if call.site == site:
                return shown_place(call)
        flow = self._snapshot.flows.of_backward(site)
        return flow.place if flow else None

    def _other_writes(self, known: list[_Row]) -> list[_Row]:
        """The culprits that no listed step or backward accounts for, such as a step by hand."""
        lines = {str(row.place) for row in known}
        rows = []
        for each in self._met:
            for call in each.culprits:
                place = shown_place(call)
                if place is None or str(place) in lines:
                    continue
                lines.add(str(place))
                if call.op == "backward":
                    rows.append(_Row("backward", place, "frees the graph", call.time))
                    continue
                role = "step" if call.runs_inside("optimizer") else "write"
                name = wording.quoted(each.variables.name, "a saved tensor")
                rows.append(_Row(role, place, f"changes {name}", call.time))
        return rows

    def _failing(self, place: Place, stale: str) -> _Row:
        text = f"{_loss(place)} needs {stale}"
        reached = {number for op in self._snapshot.ops for number in op.parameters}
        if reached and not _is_grad(self._needed):
            text += f", and leads to {wording.by_module(self._snapshot.flows, reached)}"
        return _Row("needed", place, text, self._needed.time)


def _collapsed(rows: list[_Row]) -> list[_Row]:
    """A row that an inner loop repeats stands once, where it first ran."""
    counts = Counter((str(row.place), row.text) for row in rows)
    kept = []
    for row in rows:
        count = counts.pop((str(row.place), row.text), 0)
        if count == 1:
            kept.append(row)
        elif count:
            kept.append(replace(row, text=f"{row.text} (more than once)"))
    return kept


def _moment(row: _Row, documents: dict[str, Document]) -> Moment:
    source, line = wording.cite(row.place, documents) or (None, None)
    return Moment(row.role, row.text, source=source, line=line)


def _is_grad(call: TorchCall) -> bool:
    return any(place.origin == "torch" and place.function == "grad" for place in call.stack[-3:])


def _loss(place: Place) -> str:
    loss = loss_of(place)
    if loss is None or len(ast.unparse(loss)) > LONGEST_LOSS:
        return "its loss"
    return f"`{ast.unparse(loss)}`"


def _lines(places: list[Place], here: Place) -> str:
    if any(place.label != here.label for place in places):
        return " and ".join(dict.fromkeys(f"line {each.line} of {each.label}" for each in places))
    numbers = [str(line) for line in sorted({place.line for place in places})]
    if len(numbers) == 1:
        return f"line {numbers[0]}"
    return f"lines {listed(numbers)}"
