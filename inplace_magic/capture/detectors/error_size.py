"""Measures what changed values do to a node's gradients, by running it on the old and the new."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture.saved import unpacked, values
from inplace_magic.capture.saved.packed import PackedRecord
from inplace_magic.capture.torch_api import nodes, slots, tensors
from inplace_magic.capture.torch_api.modes import unobserved
from inplace_magic.capture.torch_api.nodes import Node

Gradients = Sequence[Tensor | None]

# A kernel that adds in a varying order differs from itself. Beyond this, that hides any error.
MOST_NOISE = 1e-3
TIMES_THE_NOISE = 10


class Change(NamedTuple):
    """One saved tensor that has changed."""

    packed: object  # what its slot holds
    old: Tensor
    new: Tensor


class Harm(NamedTuple):
    """What the changes of one node do to it."""

    size: float | None  # None where it could not be measured
    changes: Sequence[Change]  # those that have a part in it


def can_measure(node: Node) -> bool:
    """Whether to run it again runs none of the user's code."""
    if not nodes.is_built_in(node):
        return False
    hooked = (slot for slot in slots.slots_of(node) or () if slot.hooked)
    return all(isinstance(slot.content, PackedRecord) for slot in hooked)


def harm_of(
    changes: Sequence[Change], node: Node, incoming: Gradients, given: unpacked.Unpacked
) -> Harm:
    """Call this just after the node has run, on these gradients and saved tensors.

    Before that, a kernel that writes to its own work space would spoil the real run.
    """
    arrived = [each for each in incoming if each is not None]
    if not all(map(tensors.is_real, arrived)):
        return Harm(None, changes)
    # A backward on zeros that builds a graph is there for its own derivative, as in a JVP.
    if torch.is_grad_enabled() and all(map(values.is_all_zero, arrived)):
        return Harm(None, changes)
    try:
        return _measured(changes, node, incoming, given)
    except (RuntimeError, TypeError, KeyError):
        return Harm(None, changes)


@unobserved
def _measured(
    changes: Sequence[Change], node: Node, incoming: Gradients, given: unpacked.Unpacked
) -> Harm:
    def gradients_with(applied: Sequence[Change]) -> Gradients:
        saved = given | {each.packed: each.old for each in changes}
        for each in applied:
            # A copy has the strides of the old values' copy, and so takes the same kernel.
            copy = values.copy_of(each.new)
            saved[each.packed] = each.new if copy is None else copy
        try:
            unpacked.substitutes.tensors = saved
            return nodes.wanted_gradients(node, incoming)
        finally:
            unpacked.substitutes.tensors = None

    true = gradients_with([])
    size = _error(true, gradients_with(changes))
    if not size:
        return Harm(0.0, ())
    noise = _error(true, gradients_with([]))
    if noise > MOST_NOISE:
        return Harm(None, changes)
    if size <= TIMES_THE_NOISE * noise:
        return Harm(0.0, ())
    if len(changes) == 1:
        return Harm(size, changes)
    alone = [x for x in changes if _error(true, gradients_with([x])) > TIMES_THE_NOISE * noise]
    return Harm(size, alone or changes)


def _error(true: Gradients, found: Gradients) -> float:
    """That of the worst among the node's gradients."""
    errors = [0.0]
    for one, other in zip(true, found, strict=True):
        if one is not None and other is not None:
            errors.append(values.relative_error(one, other))
    return max(errors)
