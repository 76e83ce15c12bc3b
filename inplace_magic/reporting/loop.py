"""What ran from a stale forward to the backward that needed it, and which loss trains what."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.diagnose.frames import is_same, pass_place, shown_place
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.wording import quoted
from inplace_magic.kinds.base import AnyDiagnosis
from inplace_magic.quantities import listed
from inplace_magic.source import syntax
from inplace_magic.source.lookup import Place
from inplace_magic.source.names import path_of
from inplace_magic.trace import FreedGraph, Overwritten, TorchCall

MAX_ROWS = 8
MAX_FORWARDS = 2
LONGEST_LOSS = 32  # characters
LONG_HISTORY = 11  # a snapshot with this many backwards and steps may have dropped older ones


def order_of(group: Sequence[AnyDiagnosis]) -> list[Event]:
    """Nothing unless the lead is an error that comes of the order of backwards and steps."""
    lead = group[0]
    if lead.fault.severity != "error" or lead.graph is None or not lead.graph.snapshot.earlier:
        return []
    return _Order(group, lead.graph).rows()


class _Order:
    """Words the events that led to one backward's faults."""

    def __init__(self, group: Sequence[AnyDiagnosis], graph: BackwardGraph) -> None:
        self._graph, self._needed, self._snapshot = graph, graph.backward, graph.snapshot
        time = graph.backward.time
        self._met = [each for each in group if each.fault.needed and each.fault.needed.time == time]

    def rows(self) -> list[Event]:
        forwards = self._forwards()
        end = shown_place(self._needed)
        if not forwards or end is None:
            return []
        start, earlier = forwards[0].time, self._snapshot.earlier
        events = [self._event_of(call) for call in earlier if call.time >= start]
        events += self._other_writes(events)
        events = [event for event in events if event.place]
        if not events:
            return []
        joins = self._joins(after=min(event.time for event in events))
        rows = _collapsed(sorted([*forwards, *events, *joins], key=lambda row: row.time))
        passes = [row.within for row in forwards if row.within]
        rows.append(self._failing("the older graph" if joins else _lines(passes, end)))
        is_cut = len(earlier) >= LONG_HISTORY and earlier[0].time > start
        if is_cut or len(rows) > MAX_ROWS:
            gap = Event("gap", None, "only the latest backwards and steps are listed")
            return [rows[0], gap, *rows[1:][2 - MAX_ROWS :]]
        return rows

    def _forwards(self) -> list[Event]:
        """The oldest lines whose passes saved something that the backward cannot have."""
        saves = [diagnosis.saved_by for diagnosis in self._met if diagnosis.saved_by]
        by_line: dict[str, list[TorchCall]] = {}
        for save in sorted(saves, key=lambda call: call.time):
            if place := self._pass_of(save):
                by_line.setdefault(str(place), []).append(save)
        oldest = list(by_line.values())[:MAX_FORWARDS]
        return [self._forward(calls[0], self._used_by(calls)) for calls in oldest]

    def _forward(self, call: TorchCall, text: str) -> Event:
        return Event("forward", call, text, within=self._pass_of(call))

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
        return f"uses {self._graph.describe(used)}"

    def _joins(self, after: int) -> list[Event]:
        fault = self._met[0].fault
        if not isinstance(fault, Overwritten | FreedGraph) or fault.older_graph is None:
            return []
        call = fault.older_graph.joined_at
        if call and call.time > after and self._pass_of(call):
            return [self._forward(call, "builds on the older graph")]
        return []

    def _event_of(self, call: TorchCall) -> Event:
        if call.op == "step":
            return Event("step", call, self._step_text(call))
        flow, text = self._snapshot.flows.of_backward(call.site), "is differentiated"
        if _is_grad(call):
            text += ", and no `.grad` changes"
        elif flow and flow.reaches:
            text = f"reaches {self._graph.describe(flow.reaches)}"
        return Event("backward", call, f"{_loss(call)} {text}")

    def _step_text(self, call: TorchCall) -> str:
        flow, place = self._snapshot.flows.of_step(call.site), shown_place(call)
        if flow is None or not flow.updates:
            return "an optimizer steps"
        text = f"updates {self._graph.describe(flow.updates)}"
        backwards = {each.site: each for each in (*self._snapshot.earlier, self._needed)}
        sources = [shown_place(backwards[site]) for site in flow.uses if site in backwards]
        if place and 0 < len(sources) == len(flow.uses):
            text += f", from {_lines(list(filter(None, sources)), place)}"
        return text

    def _other_writes(self, known: list[Event]) -> list[Event]:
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
                    rows.append(Event("backward", call, "frees the graph"))
                    continue
                role = "step" if call.runs_inside("optimizer") else "write"
                name = quoted(each.variables.name, "a saved tensor")
                rows.append(Event(role, call, f"changes {name}"))
        return rows

    def _failing(self, stale: str) -> Event:
        text = f"{_loss(self._needed)} needs {stale}"
        if self._graph.reached and not _is_grad(self._needed):
            text += f", and leads to {self._graph.describe(self._graph.reached)}"
        return Event("needed", self._needed, text)


def _collapsed(rows: list[Event]) -> list[Event]:
    """A row that an inner loop repeats stands once, where it first ran."""
    kept: dict[tuple[str, str], Event] = {}
    for row in rows:
        key = str(row.place), row.text
        if kept.setdefault(key, row) is not row:
            kept[key] = replace(kept[key], text=f"{row.text} (more than once)")
    return list(kept.values())


def _is_grad(call: TorchCall) -> bool:
    return any(place.origin == "torch" and place.function == "grad" for place in call.stack[-3:])


def _loss(backward: TorchCall) -> str:
    """What it starts from, if its call shows that."""
    place, loss = shown_place(backward), None
    match place.node if place else None:
        case ast.Call(func=ast.Attribute(value=owner, attr="backward"), args=[]):
            loss = owner
        # In `y.backward(x)`, either can be the loss: `y` may be an accelerator.
        case ast.Call(func=function, args=[first, *_]) as call:
            is_function = path_of(function) == "torch.autograd.backward"
            if is_function or syntax.called(call) in ("manual_backward", "grad"):
                loss = first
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
