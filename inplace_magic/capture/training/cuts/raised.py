"""Explains PyTorch's errors about a gradient that cannot be computed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.outline import Strand, nearest_first
from inplace_magic.capture.evidence.parameters import bits_of
from inplace_magic.capture.training.cuts.blame import Blame, Culprit, Verdict, way_of
from inplace_magic.capture.training.cuts.follower import Follower, Loss
from inplace_magic.capture.training.cuts.shortfall import Shortfall
from inplace_magic.capture.training.cuts.strands import node_behind


def without_graph(follower: Follower, outputs: Sequence[Tensor], call: Call) -> Shortfall:
    """For "element 0 of tensors does not require grad"."""
    loss = follower.loss_of([each for each in outputs if not each.requires_grad], call)
    verdict = Blame(follower, [loss]).of_loss()
    found = Shortfall("no-graph", verdict, call, was_followed=follower.window.is_open)
    if not verdict.culprits and not torch.is_grad_enabled():
        found.grad_mode_is_off = not torch.is_inference_mode_enabled()
        found.switch = follower.grad_mode.switch
    return found


def unused_inputs(
    follower: Follower, outputs: Sequence[Tensor], inputs: Sequence[Tensor], call: Call
) -> list[Shortfall]:
    """For "appears to not have been used in the graph"."""
    was_followed = follower.window.is_open
    loss = follower.loss_of(outputs, call)
    in_loss = set(nearest_first(loss.strands))
    leaves = 0
    verdicts = []
    for tensor in inputs:
        node = tensor.grad_fn
        if node is None:
            leaves |= follower.strands.bit(tensor) & ~loss.parameters
        elif follower.strands.of(node) not in in_loss:
            verdicts.append(_of_result(follower, follower.strands.of(node), loss, in_loss))
    for verdict in Blame(follower, [loss]).of_parameters(leaves, certain=True):
        if not verdict.culprits:
            verdict.culprits = _making(follower, verdict.parameters, inputs)
        verdicts.append(verdict)
    for verdict in verdicts:
        verdict.loss = loss
    explained = [each for each in verdicts if each.culprits] or verdicts[:1]
    return [Shortfall("unused", each, call, was_followed=was_followed) for each in explained]


def unreduced(follower: Follower, parameters: Iterable[Tensor], call: Call) -> list[Shortfall]:
    """For DistributedDataParallel's error, which comes in the forward after the backward."""
    wanted = 0
    for each in parameters:
        wanted |= follower.strands.bit(each)
    was_followed = bool(follower.window.holders)
    losses = follower.losses if was_followed else []
    verdicts = Blame(follower, losses).of_parameters(wanted, certain=True) or [Verdict(0)]
    return [Shortfall("unreduced", each, call, was_followed=was_followed) for each in verdicts]


def _of_result(follower: Follower, strand: Strand, loss: Loss, in_loss: set[Strand]) -> Verdict:
    """The gradient was asked for with respect to the result of an op."""
    verdict = Blame(follower, [loss]).of_result(strand)
    if verdict.culprits or strand.call is None:
        return verdict
    original_is_used = bits_of(strand.leaves) & loss.parameters or in_loss & set(strand.inputs)
    if strand.is_copying and original_is_used:
        verdict.culprits = [Culprit("sibling", strand.call, strands=[strand])]
    return verdict


def _making(follower: Follower, parameters: int, inputs: Sequence[Tensor]) -> list[Culprit]:
    """The line that made an unused input a leaf, if it did so after the loss was computed."""
    leaves = [each for each in inputs if node_behind(each) is None]
    unused = [each for each in leaves if follower.strands.bit(each) & parameters]
    origins = follower.origins.among(follower.marks.of(unused).origins)
    made = [each for each in origins if each.way is not None and way_of(each) in ("forced", "leaf")]
    return [Culprit("unconnected", each.call, each, each.strands) for each in made[-1:]]
