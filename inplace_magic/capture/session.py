"""One check's trace: works out the lines, names and graph of each incident, once."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from inplace_magic.capture import incidents, names, nodes, scenes, steps, torch_private
from inplace_magic.capture.boxes import GraphBuilder
from inplace_magic.capture.names import Names, Namespace
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.sites import Call, tick
from inplace_magic.capture.state import Incident, Run
from inplace_magic.capture.torch_private import Node
from inplace_magic.capture.watch import Watch
from inplace_magic.options import Options
from inplace_magic.trace import (
    Fault,
    FreedGraph,
    LeafWrite,
    OlderGraph,
    SavedMutated,
    Saving,
    SilentWrite,
    TorchCall,
    Trace,
    ViewWrite,
    Write,
)

FaultListener = Callable[[Fault, int | None], None]  # gets a silent fault, and the rank

MAX_FAULTS = 200  # distinct ones, by their lines
MAX_GRAPHS = 8


class Session:
    def __init__(
        self,
        run: Run,
        options: Options,
        namespace: Namespace,
        on_fault: FaultListener | None,
    ) -> None:
        self.run = run
        self.namespace = namespace
        self.trace = Trace(options)
        self.faults: dict[tuple[Any, ...], Fault] = {}
        self._on_fault = on_fault
        self._builder = GraphBuilder()
        self._graphs = 0
        self._began = tick()
        self._counts_at_start = run.operations, run.backwards

    def record(self, met: Sequence[Incident], roots: Sequence[Node | None]) -> None:
        keys = [incident.key for incident in met]
        fresh: dict[tuple[Any, ...], Fault] = {}
        index = None
        for key, incident in zip(keys, met, strict=True):
            if key in self.faults:
                self.faults[key] = replace(self.faults[key], count=self.faults[key].count + 1)
            elif len(self.faults) >= MAX_FAULTS:
                self.run.note(f"Only the first {MAX_FAULTS} distinct faults are reported.")
                continue
            else:
                index = index or self._look_around(roots)
                self.faults[key] = fresh[key] = self._fault(incident, index, roots)
            if key in fresh and (box := self._box_of(incident)) is not None:
                self.faults[key] = replace(self.faults[key], boxes=(*self.faults[key].boxes, box))
        for fault in (self.faults[key] for key in fresh):
            if self._on_fault and fault.kind == "silent" and fault.severity == "error":
                self._on_fault(fault, _rank())

    @guarded
    def record_latent(self, spoiled: Sequence[Watch]) -> None:
        met = [incident for watch in spoiled if (incident := self._latent(watch))]
        if not met:
            return
        oldest = min(each.saved.first_node if each.saved else 0 for each in met)
        held = (nodes.anchor(tensor) for _, tensor in Names(self._namespaces()).tensors)
        roots = [node for node in held if node and torch_private.node_number(node) >= oldest]
        if not all(map(self._is_recent, met)):
            # A shell keeps a failed cell's graph in its traceback, where no backward can follow.
            graph = nodes.walk(roots)
            calls = set(graph.values())
            numbers = {torch_private.node_number(node) for node in graph}
            met = [
                each
                for each in met
                if self._is_recent(each)
                or (each.saved in calls if each.saved else each.node_number in numbers)
            ]
        self.record(met, roots + [nodes.anchor(i.tensor) for i in met if i.tensor is not None])

    def _is_recent(self, incident: Incident) -> bool:
        return incident.saved is not None and incident.saved.time > self._began

    def close(self) -> Trace:
        trace = self.trace
        trace.faults = list(self.faults.values())
        trace.graph, trace.documents = self._builder.build(), self._builder.documents
        trace.rank = _rank()
        trace.compiled = self.run.compiled or torch_private.has_compiled()
        trace.operations = self.run.operations - self._counts_at_start[0]
        trace.backwards = self.run.backwards - self._counts_at_start[1]
        if trace.graph and trace.graph.truncated:
            trace.notes.append(f"The graph is cut off at {nodes.MAX_NODES:,} autograd nodes.")
        self.namespace, self._on_fault = {}, None
        return trace

    def _latent(self, watch: Watch) -> Incident | None:
        tensor = watch.current()
        if watch.needed or watch.read_only_if_replayed or tensor is None:
            return None
        if watch.is_stale():
            incident = incidents.stale(watch)
        elif not watch.doomed and watch.route is None and watch.differs_from(tensor):
            incident = incidents.silent(watch, tensor)
        else:
            return None
        if ("saved-mutated", "error", *incident.key[2:]) in self.faults and watch.slot == "tensors":
            return None  # PyTorch raised for this very tensor of a custom Function
        incident.severity = "latent"
        incident.needed = self.run.unreached.get(watch.call.time) if watch.call else None
        incident.facts["true_gradient"] = False
        return incident

    def _namespaces(self) -> list[Namespace]:
        return [self.namespace, *names.visible_namespaces(self.run.tracker.boundary)]

    def _look_around(self, roots: Sequence[Node | None]) -> Names:
        index = Names(self._namespaces())
        self._graphs += 1
        if self._graphs <= MAX_GRAPHS:
            self._builder.add_graph(roots, index)
        else:
            self.run.note(f"The graph is drawn for the first {MAX_GRAPHS} faults only.")
        return index

    def _box_of(self, incident: Incident) -> int | None:
        box = self._builder.of_call(incident.saved) if incident.saved else None
        return self._builder.of_node(incident.node_number) if box is None else box

    def _fault(self, incident: Incident, index: Names, roots: Sequence[Node | None]) -> Fault:
        def step(call: Call, kind: Any = "op", inputs: Sequence[Node | None] = ()) -> TorchCall:
            is_backward = call.site.op == "backward" and kind != "op"
            box = self._builder.add_call(call, "backward" if is_backward else kind, index, inputs)
            return steps.step_of(call, index, box)

        facts = dict(incident.facts)
        tensor = None if incident.tensor is None else index.facts(incident.tensor)
        saved = step(incident.saved) if incident.saved else None
        refusal = facts.get("refusal")
        refused = roots if refusal else ()
        if refusal and incident.needed is None and incident.tensor is not None:
            scenes.look(incident.writes[0].call.site, incident.tensor, roots)
        writes = tuple(
            Write(
                step(w.call, "write", refused),
                *(w.before, w.after, w.recorded, w.grad_enabled),
                contexts=scenes.of_line(w.call.site),
            )
            for w in incident.writes
        )
        base: dict[str, Any] = {"severity": incident.severity}
        is_read = False
        if incident.needed is not None:
            inputs = roots if incident.severity == "error" else ()
            is_read = incident.needed.site.op != "backward"
            base["needed"] = step(incident.needed, "op" if is_read else "backward", inputs)
        related = {
            name: steps.step_of(call, index, self._builder.of_call(call))
            for name, call in incident.related.items()
        }
        suspects = tuple(steps.step_of(call, index) for call in incident.suspects)
        if incident.kind == "leaf-write":
            return LeafWrite(**base, **facts, tensor=tensor, write=writes[0])
        if incident.kind == "view-write":
            made = related.get("made")
            return ViewWrite(
                **base, **facts, tensor=tensor, writes=writes, made=made, noticed_at_read=is_read
            )
        if related or incident.carried:
            base["older_graph"] = OlderGraph(
                related.get("carried_into"),
                related.get("carried_from"),
                index.holding(incident.carried) if incident.carried else (),
                related.get("retained_by"),
            )
        base["saving"] = Saving(
            saved, facts.pop("node", None), facts.pop("slot", None), facts.pop("is_result", False)
        )
        if incident.kind == "freed-graph":
            return FreedGraph(
                **base, freed_by=writes[0].call if writes else None, suspects=suspects
            )
        if incident.kind == "saved-mutated":
            assert incident.route is None and not suspects
            return SavedMutated(**base, **facts, tensor=tensor, writes=writes)
        del facts["intact"]
        assert incident.route is not None
        return SilentWrite(
            **base, **facts, tensor=tensor, writes=writes, route=incident.route, suspects=suspects
        )


def _rank() -> int | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    # The launcher's word, for a script that has already destroyed its process group.
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() and "WORLD_SIZE" in os.environ else None
