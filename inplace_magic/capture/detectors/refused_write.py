"""Finds `leaf-write` and `view-write`: PyTorch refuses a write, at once or at a later read."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import Detector, WatchedCall, WriteIncident
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.evidence.names import accepted_node
from inplace_magic.capture.evidence.write_contexts import RunningWrite
from inplace_magic.capture.saved.records import tracked_storage
from inplace_magic.capture.saved.write_log import LoggedWrite, one_per_instruction
from inplace_magic.capture.torch_api import messages, nodes, slots, tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.trace import LeafWrite, Refusal, ViewWrite

_MAX_VIEW_CHAIN = 16


@dataclass(kw_only=True)
class RefusedIncident(WriteIncident):
    """A write to a leaf that requires grad, or to another tensor that PyTorch allows none to."""

    refusal: Refusal
    made: Call | None = None  # the call that made the view
    read: Call | None = None  # the one that was refused, if the writes themselves were not
    unseen_writes: bool = False

    def to_fault(self, evidence: Evidence) -> LeafWrite | ViewWrite:
        tensor = evidence.tensor(self.tensor)
        writes = tuple(evidence.write(write, from_roots=True) for write in self.writes)
        if self.read is None:
            needed = evidence.backward(self.backward)
        else:
            needed = evidence.draw(self.read, "op", from_roots=True)
        if _is_about_a_leaf(self.refusal, self.tensor):
            return LeafWrite(refusal=self.refusal, tensor=tensor, write=writes[0], needed=needed)
        return ViewWrite(
            refusal=self.refusal,
            tensor=tensor,
            writes=writes,
            needed=needed,
            made=evidence.mention(self.made),
            noticed_at_read=self.read is not None,
            unseen_writes=self.unseen_writes,
        )


class RefusedWrite(Detector):
    """Recognises PyTorch's refusal in the error that a call has raised."""

    def on_call_error(self, failed: WatchedCall, message: str) -> bool:
        refusal = messages.refusal_in(message)
        if refusal is None and _lacks_a_batch_dimension(failed, message):
            refusal = "unbatched"
        if refusal is None:
            return False
        call = self.services.calls.place_failed(failed.call, failed.op.name)
        if messages.REFUSED_READ in message:
            self._report_read(failed, refusal, call)
        else:
            self._report_write(failed, refusal, call)
        return True

    def _report_write(self, failed: WatchedCall, refusal: Refusal, call: Call) -> None:
        tensor = _refused_among(failed.targets or failed.arguments, refusal)
        write = LoggedWrite(call, grad_enabled=torch.is_grad_enabled())
        node = None if tensor is None else accepted_node(tensor)
        roots = _roots(node, tensor, failed.arguments)
        if tensor is not None:
            running = RunningWrite(tensor, failed.args, failed.arguments, roots)
            for log in self.services.checks.logs:
                log.write_contexts.look(write, running)
        made = self._maker(node, refusal)
        incident = RefusedIncident(refusal=refusal, tensor=tensor, writes=[write], made=made)
        self.services.checks.report(incident, roots)

    def _report_read(self, failed: WatchedCall, refusal: Refusal, call: Call) -> None:
        view = next(filter(_is_refused, failed.arguments), None)
        incident = RefusedIncident(refusal=refusal, tensor=view, read=call, unseen_writes=True)
        node = None
        if view is not None and (birth := _version_at_birth(view)) is not None:
            node = tensors.at_version(view, birth, lambda: accepted_node(view))
            culprits = tracked_storage(view).write_log.since(view, birth)
            incident.writes = one_per_instruction(culprits.writes)
            incident.unseen_writes = bool(culprits.unseen)
            incident.made = self._maker(node, refusal)
        self.services.checks.report(incident, _roots(node, view, failed.arguments))

    def _maker(self, node: Node | None, refusal: Refusal) -> Call | None:
        """The call that made the guarded view, which can lie a few views back."""
        if refusal not in ("multi-view", "function-view"):
            return None
        for _ in range(_MAX_VIEW_CHAIN):
            if node is None or nodes.is_leaf_node(node):
                return None
            if nodes.guards_its_views(node):
                return self.services.calls.call_of(node)
            node = next(iter(nodes.children(node)), None)
        return None


def _lacks_a_batch_dimension(failed: WatchedCall, message: str) -> bool:
    """Under `vmap`, the common operators blame the shapes."""
    if not (failed.targets and messages.TOO_SMALL_A_TARGET in message):
        return False
    is_batched = tensors.is_batched
    return any(map(is_batched, failed.arguments)) and not any(map(is_batched, failed.targets))


def _refused_among(candidates: list[Tensor], refusal: Refusal) -> Tensor | None:
    if refusal.startswith("leaf"):
        candidates = list(filter(tensors.is_or_views_leaf, candidates))
    elif refusal == "inference":
        candidates = [tensor for tensor in candidates if tensor.is_inference()]
    return candidates[0] if candidates else None


def _is_about_a_leaf(refusal: Refusal, tensor: Tensor | None) -> bool:
    if refusal in ("out", "resize"):
        return tensor is not None and tensors.is_or_views_leaf(tensor)
    return refusal.startswith("leaf")


def _roots(node: Node | None, tensor: Tensor | None, arguments: list[Tensor]) -> list[Node | None]:
    """The nodes from which the graph around a refusal is drawn."""
    roots = [node]
    if tensor is not None and tensors.is_or_views_leaf(tensor):
        roots.append(nodes.leaf_node(tensor))
    return roots + list(map(nodes.anchor, arguments))


def _version_at_birth(view: Tensor) -> int | None:
    """The view was made at the one version at which PyTorch still accepts it."""
    for write in reversed(tracked_storage(view).write_log.since(view, 0).writes):
        version = write.before or 0
        if not tensors.at_version(view, version, lambda: _is_refused(view)):
            return version
    return None


def _is_refused(view: Tensor) -> bool:
    """PyTorch refuses a view when it is asked for its node."""
    return slots.failure_of(lambda: view.grad_fn) is not None
