"""Recent calls whose nodes have not been tagged, and a weak way to the graphs that they made.

To tag a node costs a tenth of a tiny op, and most graphs die before anybody asks about them. So
a call of a familiar site is only written down, and its nodes are found later by their numbers.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.torch_api.nodes import Node, node_number

# By then, the nodes that are still alive get their tags. Until a backward, most of them are.
MAX_CALLS = 8192
MAX_CALLS_IN_ONE_FORWARD = 131_072
_FIELDS = 4  # entries for each call
TIDY_EVERY = 256 * _FIELDS
_SLACK = 200  # too few dead references to wake the garbage collector


class Journal:
    """The calls since it was last cleared, and weak references to their results."""

    def __init__(self) -> None:
        # For each call its first node, site, loop counts and time. Flat, so as to make no object.
        self.entries: list[Any] = []
        self.outputs: list[weakref.ref[Tensor]] = []  # of the calls since `take_outputs`
        self.saw_backward = False
        self._prune_at = _SLACK
        self._taken: list[weakref.ref[Tensor]] = []
        self._calls: dict[int, Call] = {}

    @property
    def is_full(self) -> bool:
        limit = MAX_CALLS if self.saw_backward else MAX_CALLS_IN_ONE_FORWARD
        return len(self.entries) // _FIELDS + len(self._taken) > limit

    def remember(self, outputs: Iterable[Tensor]) -> None:
        """Keep a way to the nodes behind these tensors, which may have been made without hooks."""
        self.outputs += map(weakref.ref, outputs)
        self.prune()

    def prune(self) -> None:
        if len(self.outputs) >= self._prune_at:
            self.outputs = [ref for ref in self.outputs if ref() is not None]
            self._prune_at = 2 * len(self.outputs) + _SLACK

    def take_outputs(self) -> list[Tensor]:
        """The live results that have not been taken before."""
        alive = _alive(self.outputs)
        self.outputs = []
        if self.entries:
            self._taken += map(weakref.ref, alive)
        return alive

    def every_output(self) -> list[Tensor]:
        return _alive(self._taken + self.outputs)

    def forget(self, *tensors: Tensor) -> None:
        """Drop every weak reference to these tensors."""
        for refs in (self.outputs, self._taken):
            refs[:] = [ref for ref in refs if not any(ref() is each for each in tensors)]

    def call_of(self, node: Node) -> Call | None:
        """The call that made this node, if it is written down here."""
        number = node_number(node)
        starts = range(0, len(self.entries), _FIELDS)
        index = bisect.bisect_right(starts, number, key=self.entries.__getitem__) - 1
        if index < 0:
            return None
        first_node, site, counts, time = self.entries[starts[index] : starts[index] + _FIELDS]
        position = number - first_node
        # Each thread numbers its own nodes, so the number alone could be another thread's.
        if position >= site.node_count or type(node) is not site.node_types[position]:
            return None
        if index not in self._calls:
            call = self._calls[index] = Call(first_node)
            call.site, call.counts, call.time = site, counts, time
            call.end_node = first_node + site.node_count
        return self._calls[index]

    def clear(self) -> None:
        """Forget the calls. The results that have not been taken stay."""
        self.entries = []
        self._taken = []
        self._calls = {}
        self.saw_backward = False


def _alive(refs: list[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for ref in refs if (tensor := ref()) is not None]
