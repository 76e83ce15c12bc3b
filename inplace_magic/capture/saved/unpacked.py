"""What a node was given for its saved tensors, so that it can run again on other values.

To unpack a second time would run the user's hook again, and a checkpoint refuses that.
"""

from __future__ import annotations

import threading

from torch import Tensor

from inplace_magic.capture.torch_api import nodes
from inplace_magic.capture.torch_api.nodes import Node

Unpacked = dict[object, Tensor]  # by what the slot holds

_KEY = "inplace_magic_unpacked"  # in a node's metadata


class _Substitutes(threading.local):
    """What our unpack hook gives while a node is being run by hand."""

    tensors: Unpacked | None = None


substitutes = _Substitutes()


def start_keeping(node: Node) -> Unpacked:
    kept: Unpacked = {}
    node.metadata[_KEY] = kept
    return kept


def stop_keeping(node: Node) -> None:
    node.metadata.pop(_KEY, None)


def keep(packed: object, tensor: Tensor) -> None:
    """For the running node, if that was asked for."""
    node = nodes.running_node()
    if node is not None and _KEY in node.metadata:
        node.metadata[_KEY][packed] = tensor
