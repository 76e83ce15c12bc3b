"""Finds `silent`: a hook or a custom backward writes to a gradient that another branch holds."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from types import FrameType

from torch import Tensor

from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.calls.sites import Call, calling_frame, outward_from
from inplace_magic.capture.detectors.base import UnsavedDetector, UnsavedIncident, WatchedCall
from inplace_magic.capture.evidence.gradient_sharers import sharer_of
from inplace_magic.capture.evidence.names import locals_of, variables_of
from inplace_magic.capture.safety import is_own
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.values import Strides
from inplace_magic.capture.torch_api import frames, nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Op, tensors_in
from inplace_magic.source import lookup
from inplace_magic.source.lookup import Place


@dataclass
class _Written:
    """A gradient of the running node. To hold the tensor itself would add to its counts."""

    node: Node
    result_number: int  # of that node's op
    layout: Strides
    receiver: tuple[Place, str] | None
    before: Tensor
    write: Call
    incident: UnsavedIncident | None = None


class SharedGradients(UnsavedDetector):
    """Judges a gradient by how the last of a node's writes has left it."""

    def __post_init__(self) -> None:
        self._written: dict[int, _Written] = {}  # by the id of the storage

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        if self.services.backwards.running is None or op.role == "rebind":
            return
        self.services.wake(self)
        node = nodes.running_node()
        if any(written.node is not node for written in self._written.values()):
            self._report()
        for target in targets:
            if node is not None and tensors.is_dense(target):
                self._begin(op, node, target)

    def after_call(self, finished: WatchedCall) -> None:
        if not self._written:
            return
        for target in finished.targets:
            written = self._written.get(id(tensors.storage_of(target)))
            if written is not None and written.node is nodes.running_node():
                written.incident = _judge(self.services.backwards.runs[-1], written, target)

    def at_backward_end(self) -> None:
        self._report()
        super().at_backward_end()

    def close(self) -> None:
        self._written = {}

    def _begin(self, op: Op, node: Node, target: Tensor) -> None:
        storage = id(tensors.storage_of(target))
        if storage in self._written or not tensors.other_holders(target):
            return
        write = self.services.calls.glimpse(op.name)
        called = _frames_called_by_engine() if self.admits(write.site) else []
        found = _gradient_on_memory_of(target, node, called) if called else None
        if found is None:
            return
        number, gradient = found
        before = values.copy_of(gradient)
        if before is not None:
            layout, receiver = Strides.of(gradient), _receiver(called, gradient)
            self._written[storage] = _Written(node, number, layout, receiver, before, write)

    def _report(self) -> None:
        judged, self._written = self._written, {}
        for written in judged.values():
            if written.incident is not None:
                self.convict(written.write.site, written.incident)


def _judge(run: EngineRun, written: _Written, target: Tensor) -> UnsavedIncident | None:
    now = written.layout.view(target.untyped_storage())
    if now is None or not values.differ(written.before, now):
        return None
    edge = written.node, written.result_number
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
        receiver=written.receiver,
    )


def _gradient_on_memory_of(
    target: Tensor, node: Node, called: list[FrameType]
) -> tuple[int, Tensor] | None:
    """With the number of its result. None unless something else holds that memory too."""
    is_custom = called[0].f_code is frames.CUSTOM_BACKWARD
    storage = tensors.storage_of(target)
    variables = [list(variables_of(frame).values()) for frame in called]
    visible = [tensor for tensor in tensors_in(variables) if tensors.storage_of(tensor) is storage]
    # While a hook runs, the engine holds the gradient itself.
    if tensors.other_holders(target, *visible) <= (0 if is_custom else 1):
        return None
    if is_custom:
        numbered = list(enumerate(locals_of(called[0])["args"]))
    else:  # its parameter may have been given a view of the gradient by now
        candidates = [*visible, *map(tensors.base_or_self, visible)]
        numbered = [(_result_like(candidate, node), candidate) for candidate in candidates]
    for number, tensor in numbered:
        if number >= 0 and isinstance(tensor, Tensor) and tensors.storage_of(tensor) is storage:
            return number, tensor
    return None


def _frames_called_by_engine() -> list[FrameType]:
    """Outermost first. On an accelerator, they are all that the thread has."""
    inner = itertools.takewhile(
        lambda frame: not frames.starts_the_engine(frame.f_code), outward_from(calling_frame())
    )
    return [frame for frame in inner if not is_own(frame.f_code)][::-1]


def _result_like(gradient: Tensor, node: Node) -> int:
    """The number of the one result that has this shape, or -1."""
    shapes = [tuple(each.shape) for each in nodes.results_of(node)]
    if shapes.count(tuple(gradient.shape)) != 1:
        return -1
    return shapes.index(tuple(gradient.shape))


def _receiver(called: list[FrameType], gradient: Tensor) -> tuple[Place, str] | None:
    """The user's function, and its parameter for the gradient."""
    outside_torch = (x for x in called if lookup.origin_of(x.f_code.co_filename) != "torch")
    frame = next(outside_torch, None)
    if frame is None:
        return None
    code, variables, storage = frame.f_code, locals_of(frame), tensors.storage_of(gradient)
    names = []
    for name in code.co_varnames[: code.co_argcount]:
        value = variables.get(name)
        if isinstance(value, Tensor) and tensors.storage_of(value) is storage:
            names.append(name)
    if len(names) != 1:
        return None
    return lookup.locate(code, frame.f_lasti), names[0]
