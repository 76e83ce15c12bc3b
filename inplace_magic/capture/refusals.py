"""Writes that PyTorch refuses, at once or when the view is next read."""

from __future__ import annotations

from types import FrameType

import torch
from torch import Tensor

from inplace_magic.capture import incidents, nodes, torch_private
from inplace_magic.capture.error_texts import refusal_in
from inplace_magic.capture.history import WriteEvent, history_of
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.sites import Call
from inplace_magic.capture.state import Incident, Run
from inplace_magic.capture.torch_private import Node

_NOTICED_LATER = "its base or another view of its base has been modified inplace"
_MAX_VIEW_CHAIN = 16


@guarded
def explain(
    run: Run,
    error: RuntimeError,
    op: str,
    arguments: list[Tensor],
    targets: list[Tensor],
    frame: FrameType,
) -> None:
    message = str(error)
    refusal = refusal_in(message)
    if refusal is None or getattr(error, "inplace_magic_seen", False):
        return
    error.inplace_magic_seen = True  # type: ignore[attr-defined]
    call = Call()
    call.first_node = torch_private.next_node_number()
    run.tracker.place(call, op, frame)
    incident = Incident("view-write", facts={"refusal": refusal})
    if _NOTICED_LATER in message:
        incident.needed = call
        view_node = _find_stale_view(incident, arguments)
    else:
        incident.tensor = _refused_among(targets or arguments, refusal)
        incident.writes = [WriteEvent(call, None, None, False, torch.is_grad_enabled())]
        view_node = _node_of(incident.tensor)
        leaf_out = refusal in ("out", "resize") and incident.tensor is not None
        if refusal.startswith("leaf") or (leaf_out and nodes.is_or_views_leaf(incident.tensor)):
            incident.kind = "leaf-write"
    if refusal in ("multi-view", "function-view") and (made := _maker(view_node)):
        incident.related["made"] = made
    roots = [view_node] if view_node else []
    if incident.tensor is not None and nodes.is_or_views_leaf(incident.tensor):
        roots.append(nodes.leaf_node(incident.tensor))
    incidents.submit(run, incident, roots + [nodes.anchor(tensor) for tensor in arguments])


def _refused_among(tensors: list[Tensor], refusal: str) -> Tensor | None:
    if refusal.startswith("leaf"):
        tensors = [tensor for tensor in tensors if nodes.is_or_views_leaf(tensor)]
    elif refusal == "inference":
        tensors = [tensor for tensor in tensors if tensor.is_inference()]
    return tensors[0] if tensors else None


def _node_of(tensor: Tensor | None) -> Node | None:
    try:
        return None if tensor is None else tensor.grad_fn
    except RuntimeError:
        return None


def _is_refused(view: Tensor) -> bool:
    try:
        view.grad_fn  # noqa: B018
    except RuntimeError:
        return True
    return False


def _find_stale_view(incident: Incident, arguments: list[Tensor]) -> Node | None:
    """The view was made at the one version at which PyTorch still accepts it."""
    view = incident.tensor = next((each for each in arguments if _is_refused(each)), None)
    incident.facts["unseen_writes"] = True
    if view is None:
        return None
    history = history_of(view)
    for write in reversed(history.writes_since(view, 0)[0]):
        refused, node = torch_private.at_version(
            view, write.before or 0, lambda: (_is_refused(view), _node_of(view))
        )
        if not refused:
            writes, incident.facts["unseen_writes"] = history.writes_since(view, write.before or 0)
            incident.writes = incidents.one_per_line(writes)
            return node
    return None


def _maker(node: Node | None) -> Call | None:
    """The call that made the guarded view, which can lie a few views back from the one written."""
    for _ in range(_MAX_VIEW_CHAIN):
        if node is None or torch_private.is_leaf_node(node):
            break
        if torch_private.is_custom_node(node) or node.name().startswith(("Split", "Unbind")):
            return nodes.call_of(node)
        node = next(iter(nodes.children(node)), None)
    return None
