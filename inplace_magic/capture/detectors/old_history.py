"""Finds `silent`: autograd goes on with a tensor's old history, after a write that it missed.

The input keeps the history of its old values. That does harm only if the caller goes on with it,
and a gradient then flows into an element that was changed.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import (
    FIRST_BACKWARDS,
    Marks,
    UnsavedDetector,
    UnsavedIncident,
    users_since,
)
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.values import Strides
from inplace_magic.capture.torch_api import nodes, tensors
from inplace_magic.capture.torch_api.nodes import Gradients, Node, node_number
from inplace_magic.capture.torch_api.ops import Op

MAX_UPDATES = 20_000


@dataclass
class _Update:
    """The first write to one weight since the latest backward."""

    call: Call
    before: Tensor | None  # the digest of the values
    layout: Strides | None  # of the part that was written to, if that was through an alias
    backwards: int  # how many had begun by then


class StaleCasts(UnsavedDetector):
    """Looks for a cast that was made before its weight's update, and used after it."""

    def __post_init__(self) -> None:
        # By the id of the weight, or of its storage. A cast that is older keeps both alive.
        self._updates: dict[int, _Update] = {}

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        if not nodes.is_in_autocast_region():
            return
        weights = list(filter(_may_be_a_weight, targets))
        if not weights:
            return
        self.services.wake(self)
        call = self.services.calls.glimpse(op.name)
        if not self.admits(call.site) or len(self._updates) > MAX_UPDATES:
            return
        count = self.services.backwards.count
        for weight in weights:
            is_itself = weight.requires_grad and tensors.base_of(weight) is None
            key = id(weight) if is_itself else id(weight.untyped_storage())
            if key not in self._updates or self._updates[key].backwards < count:
                layout = None if is_itself else Strides.of(weight)
                self._updates[key] = _Update(call, values.digest_of(weight), layout, count)

    def before_backward(self, run: EngineRun) -> None:
        for key, update in list(self._updates.items()):
            if self.services.backwards.count - update.backwards > FIRST_BACKWARDS:
                del self._updates[key]
        if not self._updates:
            return
        for node in graph.inner_nodes(run.graph):
            weight = nodes.weight_cast_by(node)
            if weight is None or not tensors.is_dense(weight):
                continue
            for key in (id(weight), id(weight.untyped_storage())):
                if key in self._updates:
                    self._judge(run, node, weight, self._updates[key])

    def _judge(self, run: EngineRun, cast: Node, weight: Tensor, update: _Update) -> None:
        if node_number(cast) >= update.call.first_node:
            return
        maker = run.graph[cast]
        is_seen = node_number(cast) >= self.services.calls.first_node
        if not is_seen or (maker is not None and maker.site.op in nodes.CASTS):
            return  # it may be the user's own copy
        users = users_since(run, (cast, 0), update.call.first_node)
        now = weight if update.layout is None else update.layout.view(weight.untyped_storage())
        if not users or now is None or now.dtype is not torch.float32:
            return
        if values.differ(update.before, values.digest_of(now)):
            incident = UnsavedIncident(
                harm="stale-cast", write=update.call, tensor=weight, misled=run.graph[users[0]]
            )
            self.convict(update.call.site, incident)


def _may_be_a_weight(tensor: Tensor) -> bool:
    """Autocast caches float32 leaves. `.data` of one is a second tensor on its storage."""
    if tensor.dtype is not torch.float32 or not values.is_readable(tensor):
        return False
    if tensor.requires_grad:
        return tensors.is_or_views_leaf(tensor)
    return tensors.tensors_on_storage(tensor) > 1


@dataclass
class _Input:
    """One with a history, or the base of one that is a view."""

    tensor: Tensor
    node: Node
    write: Call
    before: Tensor | None


@dataclass
class _Forward:
    """A Function's forward that is running."""

    call: Call
    arguments: list[Tensor]
    written: dict[int, _Input] = field(default_factory=dict)


@dataclass(eq=False)
class _Unmarked:
    """The mark on the input's node."""

    function: Call
    write: Call
    result_number: int
    changed: Tensor  # a mask
    first_later_node: int


class UnmarkedWrites(UnsavedDetector):
    """Copies an input before forward writes to it, and later looks at the gradients it is sent."""

    def __post_init__(self) -> None:
        self._running: list[_Forward] = []
        self._unmarked: Marks[_Unmarked] = Marks("inplace_magic_unmarked")
        self._marking: set[object] = set()  # the sites of calls that were seen to mark an input

    def before_function(self, call: Call, arguments: list[Tensor]) -> None:
        self.services.wake(self)
        self._running.append(_Forward(call, arguments))

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        if not self._running or op.role == "rebind":
            return
        forward = self._running[-1]
        storages = list(map(tensors.storage_of, targets))
        for base in map(tensors.base_or_self, forward.arguments):
            if base.grad_fn is None or id(base) in forward.written or not tensors.is_dense(base):
                continue
            if not any(base.untyped_storage() is storage for storage in storages):
                continue
            site = forward.call.site
            if site not in self._marking and self.admits(site):
                write = self.services.calls.glimpse(op.name)
                forward.written[id(base)] = _Input(base, base.grad_fn, write, values.copy_of(base))

    def after_function(self, call: Call) -> None:
        if not self._running or self._running[-1].call is not call:
            return
        written = self._running.pop().written.values()
        unmarked = [each for each in written if each.tensor.grad_fn is each.node]
        if written and not unmarked:
            self._marking.add(call.site)
        for each in unmarked:
            if each.before is not None and each.before.shape == each.tensor.shape:
                changed = values.changed_elements(each.before, each.tensor)
                later = nodes.next_node_number()
                found = _Unmarked(call, each.write, each.tensor.output_nr, changed, later)
                self._unmarked.put(each.node, found)

    def before_backward(self, run: EngineRun) -> None:
        for node, unmarked in self._unmarked.in_graph_of(run):
            edge = node, unmarked.result_number
            for user in dict.fromkeys(users_since(run, edge, unmarked.first_later_node)):
                positions = [at for at, each in enumerate(user.next_functions) if each == edge]
                hook = functools.partial(self._after_user, unmarked, run.graph[user], positions)
                run.after_node(user, hook)

    @guarded
    def _after_user(
        self,
        unmarked: _Unmarked,
        user: Call | None,
        positions: list[int],
        sent: Gradients,
        _incoming: Gradients,
    ) -> None:
        gradients = (sent[at] for at in positions)
        if all(each is None or values.is_zero_at(each, unmarked.changed) for each in gradients):
            return
        incident = UnsavedIncident(
            harm="unmarked", write=unmarked.write, origin=unmarked.function, misled=user
        )
        self.convict(unmarked.function.site, incident)
