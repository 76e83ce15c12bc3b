"""Looks at tensors and graphs on request, with or without a check running."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.evidence.graph_builder import GraphBuilder
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.variables import Namespace, visible_namespaces
from inplace_magic.capture.monitor import current_monitor
from inplace_magic.capture.torch_api import nodes
from inplace_magic.capture.torch_api.modes import overrides_disabled
from inplace_magic.trace import Trace


def is_checking() -> bool:
    """Whether a check is running on this thread."""
    return current_monitor() is not None


def trace_of(tensor: Tensor) -> Trace:
    """The graph behind a tensor, with lines wherever a check recorded them."""
    monitor = current_monitor()
    journal = monitor.calls.journal if monitor else None
    builder = GraphBuilder()
    with overrides_disabled():
        root = tensor.grad_fn or nodes.leaf_node(tensor)
        builder.add_graph([root], journal, Names(visible_namespaces(None, libraries=False)))
    return Trace(graph=builder.build(), documents=builder.documents)


def leaves_behind(outputs: Iterable[object]) -> list[Tensor]:
    """The leaves that a backward from these tensors or gradient edges reaches."""
    return graph.leaves_behind(map(nodes.node_of, outputs))


def named_tensors(namespace: Namespace) -> list[tuple[str, Tensor]]:
    """The tensors in these variables, and in their containers and modules."""
    return [(str(name), tensor) for name, tensor in Names([namespace]).tensors]
