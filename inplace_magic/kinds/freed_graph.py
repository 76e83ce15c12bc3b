"""Backward needs saved tensors that an earlier backward has freed."""

from collections.abc import Iterator, Sequence

from inplace_magic.diagnose import graph_causes, wording
from inplace_magic.diagnose.graph_causes import SharedGraph
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.variables import Variables
from inplace_magic.edits.loops import plans
from inplace_magic.edits.repair import Proposal
from inplace_magic.kinds.base import WRITE_NOT_SEEN, FaultDiagnosis, joining_label
from inplace_magic.trace import FreedGraph, TorchCall


class FreedGraphDiagnosis(FaultDiagnosis[FreedGraph]):
    """The diagnosis of "Trying to backward through the graph a second time"."""

    needs_restructuring = True  # every way out changes what is learned or what it costs

    def _decide(self) -> None:
        fault, graph = self.fault, self.graph
        carrier = graph_causes.carrier_of(fault)
        self.reuse = graph_causes.older_graph_cause(fault, graph) or SharedGraph(carrier)
        if graph and graph_causes.is_called_twice(fault, graph):
            self.reuse = SharedGraph(carrier, same_loss=True)
        self.variables = Variables(self.reuse.carrier)
        self.causes = (self.reuse,)
        self.culprits = (fault.freed_by,) if fault.freed_by else ()
        self.saved_by = fault.saving.call
        self.at_the_save = f"built here: {wording.saver(fault.saving)} saves tensors for backward"

    def headline(self) -> str:
        part = "a part of the graph"
        if self.variables.name:
            part = f"the graph behind `{self.variables.name}`"
        return f"backward needs {part}, which an earlier backward has freed"

    def reason(self) -> str:
        return "Backward frees the saved tensors of every op that it passes, to make room."

    def advice(self) -> str:
        return self.reuse.advice()

    def labels(self) -> Iterator[Event]:
        fault = self.fault
        yield Event("write", fault.freed_by, "freed by this backward")
        for call in fault.suspects:
            yield Event("suspect", call, "this backward may have freed it")
        if fault.older_graph:
            yield joining_label(fault.older_graph, self.reuse.carrier)
        yield Event("needed", fault.needed, "needed here")

    def timeline(self) -> Iterator[Event]:
        fault = self.fault
        yield Event("saved", self.saved_by, f"saved by {wording.saver(fault.saving)}")
        if fault.freed_by:
            yield Event("write", fault.freed_by, f"freed by {wording.op_name(fault.freed_by)}")
        else:
            yield Event("write", None, WRITE_NOT_SEEN)
        yield Event("needed", fault.needed, "needed by backward")

    def notes(self) -> Iterator[str]:
        yield from wording.on_saving(self.saved_by, self.culprits, "freed", self.fault.needed)
        if not self.culprits:
            yield "Which backward freed it is not known: it may have run outside the check."
        yield from wording.hidden_code(self.culprits, self.trace, unseen=False)

    def proposals(self, writes: Sequence[TorchCall]) -> list[Proposal]:
        if not isinstance(self.reuse, SharedGraph):
            return plans.for_older_graph(self.reuse, self.attempt, was_freed=True)
        return plans.for_shared_graph(self.reuse, self.graph, self.fault.freed_by, self.attempt)
