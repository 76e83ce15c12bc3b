"""Autocast's cache, which keeps the cast of each weight until the outermost region ends."""

from __future__ import annotations

import torch
from torch import Tensor

from inplace_magic.capture.torch_api.nodes import Node, is_leaf_node

# The calls by which a user makes the same node.
CASTS = {"to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda"}


def is_in_autocast_region() -> bool:
    """True in a region with `enabled=False` too, since that keeps the cache alive."""
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


def weight_cast_by(node: Node) -> Tensor | None:
    """The leaf, if this node is of the kind that autocast makes for one."""
    if not node.name().startswith("ToCopyBackward"):
        return None
    ((child, _),) = node.next_functions
    weight: Tensor | None = child.variable if is_leaf_node(child) else None
    return weight
