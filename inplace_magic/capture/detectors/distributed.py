"""Finds the writes that mislead backward across ranks: a collective's, and one under FSDP2."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import (
    BackwardError,
    Detector,
    Marks,
    UnsavedDetector,
    UnsavedIncident,
    WatchedCall,
    users_since,
)
from inplace_magic.capture.evidence.at_fault import users_of
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.torch_api import distributed, messages, nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Op
from inplace_magic.search import reachable
from inplace_magic.trace import DIFFERENTIABLE_COLLECTIVES


@dataclass(eq=False)
class _Written:
    """The mark on the tensor's node."""

    write: Call
    result_number: int
    is_one_number: bool


class Collectives(UnsavedDetector):
    """Marks the node of a tensor that a collective wrote to, and later looks at who used it.

    The tensor keeps the history of this rank's own values. That matters only if the program goes on
    to compute with it. A loss that is reduced for logging, and perhaps scaled, has the gradient
    that it would have had without the collective.
    """

    def __post_init__(self) -> None:
        self._written: Marks[_Written] = Marks("inplace_magic_collective")

    def after_call(self, finished: WatchedCall) -> None:
        op = finished.op
        if op.role != "collective" or op.name not in DIFFERENTIABLE_COLLECTIVES:
            return
        for target in finished.targets:
            # Under `no_grad`, in a custom Function or through `detach`, the author has chosen this.
            is_in_the_graph = target.grad_fn is not None and torch.is_grad_enabled()
            if is_in_the_graph and distributed.has_peers(finished.kwargs):
                self._mark(target, self.services.calls.glimpse(op.name))

    def after_backward(self, ended: EngineRun) -> None:
        reported = set()
        for node, written in self._written.in_graph_of(ended):
            user, write = _first_real_user(ended, node, written), written.write
            if user is not None and write not in reported:
                reported.add(write)
                incident = UnsavedIncident(
                    severity="warning", harm="collective", write=write, misled=ended.graph[user]
                )
                self.convict(write.site, incident)

    def _mark(self, target: Tensor, write: Call) -> None:
        self.services.wake(self)
        if not self.admits(write.site):
            return
        is_one_number = target.numel() == 1
        self._written.put(target.grad_fn, _Written(write, target.output_nr, is_one_number))
        base = tensors.base_of(target)  # as after `x.view(-1)`
        if base is not None and base.numel() == target.numel() and base.grad_fn is not None:
            self._written.put(base.grad_fn, _Written(write, base.output_nr, is_one_number))


def _first_real_user(run: EngineRun, node: Node, written: _Written) -> Node | None:
    """The nearest op after the collective that does more than pass its result on to backward."""
    users = users_since(run, (node, written.result_number), written.write.first_node)
    for user in reachable(users, functools.partial(users_of, run)):
        # A factor with many elements can differ from rank to rank, as a mask does.
        is_scaled = written.is_one_number and distributed.only_scales(user)
        if not (is_scaled or distributed.only_adds(user)):
            return user
    return None


class DroppedHooks(Detector):
    """Notes such writes, and blames one only if backward then fails for want of the parameters.

    Autograd gives a view a new history when it is written to, and the hook stays on the old one.
    The module's parameters are then not gathered, and its backward finds their memory freed.
    """

    sleeps = True

    def __post_init__(self) -> None:
        self._hooked: dict[int, object] = {}  # the module of each target of the running write
        # The writes that the running backward has passed, in order, each with its module.
        self._passed: list[tuple[Call, object]] = []

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        for target in targets:
            module = distributed.sharded_module_hooked_on(target)
            if module is not None and tensors.base_of(target) is not None:
                self.services.wake(self)
                self._hooked[id(target)] = module

    def after_call(self, finished: WatchedCall) -> None:
        if not self._hooked:
            return
        hooked, self._hooked = self._hooked, {}
        for target in finished.targets:
            node = nodes.anchor(target) if id(target) in hooked else None
            if node is not None and nodes.node_number(node) >= finished.call.first_node:
                hook = functools.partial(_note, self._passed, finished.call, hooked[id(target)])
                node.register_prehook(hook)

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        if error.explained or messages.FREED_STORAGE not in error.message:
            return False
        # Of several writes to one output, the first dropped the hook. Backward passes that last.
        for write, module in reversed(self._passed):
            if distributed.lacks_its_parameters(module):
                self.services.checks.report(UnsavedIncident(harm="dropped-hook", write=write))
                return True
        return False

    def at_backward_end(self) -> None:
        self._hooked.clear()
        self._passed.clear()


@guarded
def _note(passed: list[tuple[Call, object]], write: Call, module: object, _given: object) -> None:
    """The hook lives as long as the write's node, so it must not hold the detector."""
    passed.append((write, module))
