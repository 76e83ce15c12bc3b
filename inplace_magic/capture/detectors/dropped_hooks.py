"""Finds `view-write`: a write to a view that an FSDP2 module returned drops FSDP2's hook.

Autograd gives a view a new history when it is written to, and the hook stays on the old one. The
module's parameters are then not gathered, and its backward finds their memory freed.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from inplace_magic.capture.calls.backwards import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import BackwardError, Detector, FinishedCall, Services
from inplace_magic.capture.detectors.unsaved import UnsavedIncident
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved.weak_list import WeakList
from inplace_magic.capture.torch_api import distributed, nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Op

_DROPPED = "inplace_magic_dropped_hook"  # the key in the metadata of the write's node


@dataclass(eq=False)
class _Dropped:
    """It lives in the metadata of the write's node, and dies with the graph."""

    write: Call
    module: object  # FSDP2's state of it


class DroppedHooks(Detector):
    """Notes such writes, and blames one only if backward then fails for want of the parameters."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._hooked: dict[int, object] = {}  # the module of each target of the running write
        self._dropped: WeakList[_Dropped] = WeakList()
        self._hooks: list[RemovableHandle] = []
        self._passed: list[_Dropped] = []  # by the running backward, in order

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        for target in targets:
            module = distributed.sharded_module_hooked_on(target)
            if module is not None and tensors.base_of(target) is not None:
                self._hooked[id(target)] = module

    def after_call(self, finished: FinishedCall) -> None:
        if not self._hooked:
            return
        hooked, self._hooked = self._hooked, {}
        for target in finished.targets:
            if id(target) in hooked:
                self._note(target, finished.call, hooked[id(target)])

    def before_backward(self, run: EngineRun) -> None:
        alive = self._dropped.alive()
        self._dropped.replace(alive)
        if not alive:
            return
        for node in run.graph:
            if _DROPPED in node.metadata:
                hook = functools.partial(self._before_write_node, node.metadata[_DROPPED])
                self._hooks.append(node.register_prehook(hook))

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        if error.explained or not distributed.is_freed_storage_error(error.message):
            return False
        starved = [each for each in self._passed if distributed.lacks_its_parameters(each.module)]
        if not starved:
            return False
        # Of several writes to one output, the first dropped the hook. Backward passes that last.
        self.services.checks.report(UnsavedIncident(harm="dropped-hook", write=starved[-1].write))
        return True

    def at_backward_end(self) -> None:
        self.close()

    def close(self) -> None:
        self._hooked, self._passed = {}, []
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, target: Tensor, call: Call, module: object) -> None:
        base = tensors.base_of(target)
        node: Node | None = None if base is None else base.grad_fn
        if node is not None and nodes.node_number(node) >= call.first_node:
            dropped = node.metadata[_DROPPED] = _Dropped(call, module)
            self._dropped.add(dropped)

    @guarded
    def _before_write_node(self, dropped: _Dropped, _gradients: object) -> None:
        self._passed.append(dropped)
