"""Finds `silent`: a hook or a custom backward writes to a gradient that another branch holds."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from inplace_magic.capture.calls.backwards import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import Detector, FinishedCall, Services
from inplace_magic.capture.detectors.unsaved import Trial, UnsavedIncident
from inplace_magic.capture.evidence.given_gradient import Given, given_on_memory_of
from inplace_magic.capture.evidence.gradient_sharers import sharer_of
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.values import Layout
from inplace_magic.capture.torch_api import nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Op


@dataclass
class _Written:
    """A gradient of the running node. To hold the tensor itself would add to its counts."""

    node: Node
    storage: int  # its id
    layout: Layout
    given: Given
    before: Tensor
    write: Call
    incident: UnsavedIncident | None = None


class SharedGradients(Detector):
    """Judges a gradient by how the last of a node's writes has left it."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._written: list[_Written] = []
        self._trial = Trial()

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        if self.services.backwards.running is None or op.role == "rebind":
            return
        node = nodes.running_node()
        if self._written and self._written[0].node is not node:
            self._report()
        for target in targets:
            if node is not None and tensors.is_dense(target) and not self._entry_for(target):
                self._begin(op, node, target)

    def after_call(self, finished: FinishedCall) -> None:
        if not self._written or self._written[0].node is not nodes.running_node():
            return
        for target in finished.targets:
            written = self._entry_for(target)
            if written is not None:
                written.incident = _judge(self.services.backwards.runs[-1], written, target)

    def at_backward_end(self) -> None:
        self._report()
        self._trial.count_backward()

    def close(self) -> None:
        self._written = []

    def _entry_for(self, target: Tensor) -> _Written | None:
        storage = id(tensors.storage_of(target))
        return next((each for each in self._written if each.storage == storage), None)

    def _begin(self, op: Op, node: Node, target: Tensor) -> None:
        if not tensors.other_holders(target):
            return
        write = self.services.calls.glimpse(op.name)
        found = given_on_memory_of(target, node) if self._trial.admits(write.site) else None
        if found is None:
            return
        gradient, given = found
        before = values.copy_of(gradient)
        if before is not None:
            storage = id(tensors.storage_of(target))
            self._written.append(_Written(node, storage, Layout.of(gradient), given, before, write))

    def _report(self) -> None:
        written, self._written = self._written, []
        for each in written:
            if each.incident is not None:
                self._trial.convict(each.write.site)
                self.services.checks.report(each.incident)


def _judge(run: EngineRun, written: _Written, target: Tensor) -> UnsavedIncident | None:
    now = written.layout.view(target.untyped_storage())
    if now is None or not values.differ(written.before, now):
        return None
    edge = written.node, written.given.result_number
    sharer = sharer_of(run, edge, written.before, now)
    if sharer is None:
        return None
    return UnsavedIncident(
        harm="shared-gradient",
        write=written.write,
        tensor=written.before,
        origin=run.graph[sharer.fork],
        misled=run.graph[sharer.node],
        error_size=values.relative_error(written.before, now) if sharer.holds_just_that else None,
        receiver=written.given.receiver,
    )
