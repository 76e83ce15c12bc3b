"""What the incidents have in common in which a tensor changed after it was saved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.incident import Incident
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api.nodes import node_number
from inplace_magic.trace import OlderGraph, TorchCall


@dataclass(kw_only=True)
class OverwrittenIncident(Incident):
    """A saved tensor, and the writes that spoiled it."""

    tensor: Tensor | None = None
    writes: Sequence[LoggedWrite] = ()
    log_overflowed: bool = False
    true_gradient: bool = False

    @property
    def culprits(self) -> list[Call]:
        return [write.call for write in self.writes]

    def needed(self, evidence: Evidence) -> TorchCall | None:
        # The roots of a latent fault are the user's variables, and no backward's.
        return evidence.backward(self.backward, from_roots=self.severity == "error")

    def retained_graph(self, evidence: Evidence) -> OlderGraph | None:
        """The part of the graph that an earlier run of the same backward line has retained."""
        if self.backward is None or self.severity != "error":
            return None
        node = evidence.node(self.saver.node_number)
        if node is None:
            return None
        retaining = [
            earlier.call
            for earlier in evidence.backwards.since(node_number(node))
            if earlier.keeps_graph
            and earlier.call.site.instruction == self.backward.site.instruction
        ]
        if not retaining:
            return None
        latest = retaining[-1]
        return evidence.older_graph(
            node, lambda each: node_number(each) < latest.first_node, retained_by=latest
        )
