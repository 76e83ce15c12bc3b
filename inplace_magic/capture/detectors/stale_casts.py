"""Finds `silent`: a weight is updated in an autocast region, which goes on with the old cast."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.backwards import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import (
    FIRST_BACKWARDS,
    Detector,
    Services,
    Trial,
    UnsavedIncident,
)
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.values import Strides
from inplace_magic.capture.torch_api import nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node, node_number
from inplace_magic.capture.torch_api.ops import Op

MAX_UPDATES = 20_000


@dataclass
class _Update:
    """The first write to one weight since the latest backward."""

    call: Call
    before: Tensor  # the fingerprint of the values
    layout: Strides | None  # of the part that was written to, if that was through an alias
    backwards: int = 0  # since then


class StaleCasts(Detector):
    """Looks for a cast that was made before its weight's update, and used after it."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        # By the id of the weight, or of its storage. A cast that is older keeps both alive.
        self._updates: dict[int, _Update] = {}
        self._trial = Trial()

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        if not nodes.is_in_autocast_region():
            return
        weights = list(filter(_may_be_a_weight, targets))
        if not weights:
            return
        call = self.services.calls.glimpse(op.name)
        if not self._trial.admits(call.site) or len(self._updates) > MAX_UPDATES:
            return
        for weight in weights:
            is_itself = weight.requires_grad and tensors.base_of(weight) is None
            key = id(weight) if is_itself else id(weight.untyped_storage())
            if key not in self._updates or self._updates[key].backwards:
                layout = None if is_itself else Strides.of(weight)
                self._updates[key] = _Update(call, values.fingerprint(weight), layout)

    def before_backward(self, run: EngineRun) -> None:
        if not self._updates:
            return
        for node in graph.inner_nodes(run.graph):
            weight = nodes.weight_cast_by(node)
            if weight is None or not tensors.is_dense(weight):
                continue
            for key in (id(weight), id(weight.untyped_storage())):
                if key in self._updates:
                    self._judge(run, node, weight, self._updates[key])

    def at_backward_end(self) -> None:
        self._trial.count_backward()
        for key, update in list(self._updates.items()):
            update.backwards += 1
            if update.backwards >= FIRST_BACKWARDS:
                del self._updates[key]

    def _judge(self, run: EngineRun, cast: Node, weight: Tensor, update: _Update) -> None:
        if node_number(cast) >= update.call.first_node:
            return
        maker = run.graph[cast]
        is_seen = node_number(cast) >= self.services.calls.first_node
        if not is_seen or (maker is not None and maker.site.op in nodes.CASTS):
            return  # it may be the user's own copy
        users = [x for x in run.arrivals.get((cast, 0), ()) if _is_after(x, update.call)]
        now = weight if update.layout is None else update.layout.view(weight.untyped_storage())
        if not users or now is None or now.dtype is not torch.float32:
            return
        if values.differ(update.before, values.fingerprint(now)):
            self._trial.convict(update.call.site)
            self.services.checks.report(
                UnsavedIncident(
                    harm="stale-cast", write=update.call, tensor=weight, misled=run.graph[users[0]]
                )
            )


def _may_be_a_weight(tensor: Tensor) -> bool:
    """Autocast caches float32 leaves. `.data` of one is a second tensor on its storage."""
    if tensor.dtype is not torch.float32 or not values.is_readable(tensor):
        return False
    if tensor.requires_grad:
        return tensors.is_or_views_leaf(tensor)
    return tensors.tensors_on_storage(tensor) > 1


def _is_after(node: Node, call: Call) -> bool:
    return node_number(node) >= call.first_node
