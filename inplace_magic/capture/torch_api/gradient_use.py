"""Whether the running backward uses a saved tensor's values. A node unpacks all that it saved."""

from __future__ import annotations

from inplace_magic.capture.torch_api import nodes, slots

_NORM = {"input": [0, 1], "weight": [0], "bias": []}

# By node and slot, the inputs whose gradients are computed from those values.
_USES: dict[str, dict[str, list[int]]] = {
    "Mul": {"self": [1], "other": [0]},
    "Div": {"self": [1]},
    "Mm": {"self": [1], "mat2": [0]},
    "Bmm": {"self": [1], "mat2": [0]},
    "Mv": {"self": [1], "vec": [0]},
    "Dot": {"self": [1], "tensor": [0]},
    "Addmm": {"mat1": [2], "mat2": [1]},
    "Baddbmm": {"batch1": [2], "batch2": [1]},
    "Convolution": {"input": [1], "weight": [0]},
    "NativeLayerNorm": _NORM,
    "NativeGroupNorm": _NORM,
    "NativeBatchNorm": _NORM,
    "CudnnBatchNorm": _NORM,
}


def is_used(packed: object) -> bool:
    """True unless it is certain that no gradient that was asked for depends on it."""
    node = nodes.running_node()
    if node is None or nodes.is_custom_node(node):
        return True
    uses = _USES.get(nodes.op_name(node))
    if uses is None:
        return True
    for slot in slots.slots_of(node) or ():
        if slot.name in uses and slot.content is packed:
            receivers = (node.next_functions[position][0] for position in uses[slot.name])
            return any(each is not None and nodes.gets_gradient(each) for each in receivers)
    return True
