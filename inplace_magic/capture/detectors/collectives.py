"""Warns, as `silent`: a collective writes to a tensor in the graph, and is not differentiated.

The tensor keeps the history of this rank's own values. That matters only if the program goes on to
compute with it. A loss that is reduced for logging, and perhaps scaled, has the gradient that it
would have had without the collective.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from inplace_magic.capture.calls.backwards import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import Detector, Services
from inplace_magic.capture.detectors.unsaved import Trial, UnsavedIncident
from inplace_magic.capture.saved.weak_list import WeakList
from inplace_magic.capture.torch_api import distributed, nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Kwargs, Op
from inplace_magic.trace import DIFFERENTIABLE_COLLECTIVES

_REDUCED = "inplace_magic_collective"  # the key in the metadata of the tensor's node


@dataclass(eq=False)
class _Written:
    """It lives in the metadata of the tensor's node, and dies with the graph."""

    write: Call
    result_number: int
    is_one_number: bool
    first_later_node: int


class Collectives(Detector):
    """Marks the node of a tensor that a collective wrote to, and later looks at who used it."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._written: WeakList[_Written] = WeakList()
        self._trial = Trial()

    def after_collective(self, op: Op, target: Tensor, kwargs: Kwargs) -> None:
        # Under `no_grad`, in a custom Function or through `detach`, the author has chosen this.
        if target.grad_fn is None or not torch.is_grad_enabled():
            return
        if op.name not in DIFFERENTIABLE_COLLECTIVES or not distributed.has_peers(kwargs):
            return
        write = self.services.calls.glimpse(op.name)
        if not self._trial.admits(write.site):
            return
        self._mark(target, write)
        base = tensors.base_of(target)
        if base is not None and base.numel() == target.numel():  # as after `x.view(-1)`
            self._mark(base, write)

    def after_backward(self, ended: EngineRun) -> None:
        alive = self._written.alive()
        self._written.replace(alive)
        if not alive:
            return
        reported = set()
        for node in ended.graph:
            for written in node.metadata.get(_REDUCED, ()):
                user = _first_real_user(ended, node, written)
                if user is not None and written.write not in reported:
                    reported.add(written.write)
                    self._warn(written.write, ended.graph[user])

    def at_backward_end(self) -> None:
        self._trial.count_backward()

    def _mark(self, tensor: Tensor, write: Call) -> None:
        node: Node | None = tensor.grad_fn
        if node is not None:
            later = nodes.next_node_number()
            written = _Written(write, tensor.output_nr, tensor.numel() == 1, later)
            node.metadata.setdefault(_REDUCED, []).append(written)
            self._written.add(written)

    def _warn(self, write: Call, user: Call | None) -> None:
        self._trial.convict(write.site)
        self.services.checks.report(
            UnsavedIncident(severity="warning", harm="collective", write=write, misled=user)
        )


def _first_real_user(run: EngineRun, node: Node, written: _Written) -> Node | None:
    """The nearest op after the collective that does more than pass its result on to backward."""
    users = run.arrivals.get((node, written.result_number), ())
    waiting = [user for user in users if nodes.node_number(user) >= written.first_later_node]
    if not waiting:
        return None
    users_of: dict[Node, list[Node]] = {}
    for (used, _), each in run.arrivals.items():
        users_of.setdefault(used, []).extend(each)
    seen = set(waiting)
    for user in waiting:
        # A factor with many elements can differ from rank to rank, as a mask does.
        is_scaled = written.is_one_number and distributed.only_scales(user)
        if not (is_scaled or distributed.only_adds(user)):
            return user
        for following in users_of.get(user, ()):
            if following not in seen:
                seen.add(following)
                waiting.append(following)
    return None
