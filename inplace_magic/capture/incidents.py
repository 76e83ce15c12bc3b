"""Turns a spoiled watch into an incident, and hands incidents to the running checks."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from inplace_magic.capture import torch_private
from inplace_magic.capture.history import WriteEvent, history_of, leave_a_gap
from inplace_magic.capture.state import Incident, Run
from inplace_magic.capture.torch_private import Node
from inplace_magic.capture.watch import MAX_WRITES, Watch


def stale(watch: Watch) -> Incident:
    """The version of a saved tensor has moved."""
    tensor, expected = watch.tensor, watch.version
    assert tensor is not None and expected is not None
    writes, unseen = history_of(tensor).writes_since(tensor, expected)
    incident = _about(watch, tensor, Incident("saved-mutated"))
    # The log forgets the middle of a long series, and knows nothing of sparse tensors.
    first = [write for write in watch.writes if write.before == expected != write.after]
    incident.writes = one_per_line([*(first if watch.doomed else ()), *writes])
    incident.facts.update(
        expected=expected,
        found=torch_private.version(tensor),
        unseen_writes=unseen and bool(writes or not incident.writes),
        log_overflowed=history_of(tensor).overflowed and leave_a_gap(writes, tensor, expected),
        intact=None if watch.original is None else not watch.differs_from(tensor),
    )
    return incident


def silent(watch: Watch, tensor: Tensor) -> Incident:
    """The values have changed, and PyTorch will not notice."""
    incident = _about(watch, tensor, Incident("silent"))
    incident.writes = list(watch.writes)
    first_route = watch.writes[0].route if watch.writes else "outside"
    incident.route = first_route if first_route == "outside" else watch.route or first_route
    incident.suspects = list(watch.suspects)
    incident.facts.update(intact=False, log_overflowed=len(watch.writes) >= MAX_WRITES)
    return incident


def one_per_line(writes: Sequence[WriteEvent]) -> list[WriteEvent]:
    lines: dict[object, WriteEvent] = {}
    for write in writes:
        lines.setdefault(write.call.site.line, write)
    return list(lines.values())


def submit(run: Run, incident: Incident, roots: Sequence[Node] = ()) -> None:
    """Inside a backward it waits, since the user's frames may be on another thread."""
    if run.backward is None:
        publish(run, [incident], roots)
    else:
        incident.needed = incident.needed or run.backward.call
        run.incidents.append(incident)


def publish(run: Run, incidents: list[Incident], roots: Sequence[Node]) -> None:
    for session in run.sessions:
        session.record(incidents, roots)


def _about(watch: Watch, tensor: Tensor, incident: Incident) -> Incident:
    incident.tensor, incident.saved, incident.node_number = tensor, watch.call, watch.node_number
    incident.facts.update(
        node=watch.node, slot=watch.slot, is_result=watch.is_result, true_gradient=watch.protected
    )
    return incident
