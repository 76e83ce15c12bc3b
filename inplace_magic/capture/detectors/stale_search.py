"""Searches a graph for the tensor behind a version error that PyTorch has raised."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.saved import records
from inplace_magic.capture.saved.records import Saver
from inplace_magic.capture.saved.write_log import Culprits
from inplace_magic.capture.torch_api import messages, nodes, slots, tensors
from inplace_magic.capture.torch_api.messages import Versions
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.slots import Slot

Attempt = Callable[[], object]

MAX_RETRIED_NODES = 200
_UNSEEN = Culprits([], some_unseen=True)


class Match(NamedTuple):
    """What is known of the tensor: itself, or else the writes to its version counter."""

    saver: Saver
    tensor: Tensor | None = None
    culprits: Culprits = _UNSEEN


def find(calls: graph.NodeCalls, message: str, versions: Versions, retry: Attempt | None) -> Match:
    newest_first = graph.newest_first(calls)
    for node in newest_first:
        for slot in slots.slots_of(node) or ():
            if _holds_culprit(slot, message, versions.found):
                saver = _saver(calls, node, slot)._replace(is_result=_holds_result(slot))
                return Match(saver, slot.content)
            if not slots.SLOTS_ARE_OPEN and _raises(slot.unpack, message):
                return Match(_saver(calls, node, slot), None, _culprits(slot.unpack, versions))
    if retry is not None:
        return Match(
            Saver(), None, _culprits(retry, versions) if _raises(retry, message) else _UNSEEN
        )
    for node in list(filter(nodes.hides_what_it_saves, newest_first))[:MAX_RETRIED_NODES]:
        attempt = functools.partial(nodes.run_by_hand, node)
        if _raises(attempt, message):
            saver = Saver(calls[node], node_number=nodes.node_number(node))
            return Match(saver, None, _culprits(attempt, versions))
    return Match(Saver())


def _saver(calls: graph.NodeCalls, node: Node, slot: Slot) -> Saver:
    return Saver(calls[node], node.name(), nodes.node_number(node), slot.name)


def _holds_culprit(slot: Slot, message: str, found: int) -> bool:
    tensor = slot.content
    if slot.hooked or not isinstance(tensor, Tensor) or tensors.version(tensor) != found:
        return False
    failure = slot.failure()
    if failure is None or messages.without_hint(failure) not in message:
        return False
    # A node's list of tensors fails as a whole, so ask which counter that depends on.
    return tensors.at_version(tensor, found + 1, slot.failure) != failure


def _holds_result(slot: Slot) -> bool:
    """A node keeps its own result detached, and yet the error names the op that made it."""
    return messages.names_an_ops_result(slot.failure() or "") and not slot.content.requires_grad


def _culprits(attempt: Attempt, versions: Versions) -> Culprits:
    """The tensor is out of reach, but its error changes when its counter does."""
    failure = _failure(attempt)
    for log, counter in records.counters_at(versions.found):
        if tensors.at_version(counter, versions.found + 1, lambda: _failure(attempt)) != failure:
            return log.since(counter, versions.expected)
    return _UNSEEN


def _raises(attempt: Attempt, message: str) -> bool:
    return _failure(attempt) == _first_line(message)


def _failure(attempt: Attempt) -> str | None:
    try:
        attempt()
    except RuntimeError as error:
        return _first_line(str(error))
    except (TypeError, slots.Peeked):  # the node takes other arguments, or the slot has our hooks
        pass
    return None


def _first_line(message: str) -> str:
    return message.partition("\n")[0]
