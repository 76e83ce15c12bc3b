"""Where a graph that an earlier backward went through joins the one that was built since."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.torch_api.nodes import Node, children


class Join(NamedTuple):
    """The edge along which backward enters the older graph."""

    older: Node | None = None
    made_at: Call | None = None  # the call that made `older`
    joined_at: Call | None = None  # the newer call that took its result


def find_join(calls: graph.NodeCalls, node: Node, is_old: Callable[[Node], bool]) -> Join:
    """The first such edge on the way from the backward's start to `node`."""
    on_path = graph.leading_to(calls, {node})
    old = set(filter(is_old, on_path))
    join = _first_edge(calls, on_path - old, old)
    start = next(iter(calls))
    if start in old:  # the loss itself is from then
        return join._replace(older=start)
    return join


def _first_edge(calls: graph.NodeCalls, new: set[Node], old: set[Node]) -> Join:
    for parent in calls:
        if parent in new:
            for child in children(parent):
                if child in old:
                    return Join(child, calls[child], calls[parent])
    return Join()
