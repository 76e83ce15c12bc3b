"""A loss that cannot train: PyTorch raises for it, or it was forced to require grad."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence.outline import Strand, nearest_first
from inplace_magic.capture.evidence.parameters import bits_of
from inplace_magic.capture.learning.blame import Blame, Culprit, Explanation, way_of
from inplace_magic.capture.learning.follower import Follower, Loss
from inplace_magic.capture.learning.shortfall import Shortfall
from inplace_magic.capture.learning.window import node_behind
from inplace_magic.capture.torch_api import cuts, nodes
from inplace_magic.capture.torch_api.nodes import Node

MAX_NODES = 16  # between a forced loss and its backward, as in `(first + second) / batches`
MAX_SITES = 200


def without_graph(follower: Follower, outputs: Sequence[Tensor], call: Call) -> Shortfall:
    """For "element 0 of tensors does not require grad"."""
    loss = follower.loss_of([output for output in outputs if not output.requires_grad], call)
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
    explained = [verdict for verdict in verdicts if verdict.culprits] or verdicts[:1]
    return [Shortfall("unused", each, call, was_followed=was_followed) for each in explained]


def unreduced(follower: Follower, parameters: Iterable[Tensor], call: Call) -> list[Shortfall]:
    """For DistributedDataParallel's error, which comes in the forward after the backward."""
    wanted = 0
    for parameter in parameters:
        wanted |= follower.strands.bit(parameter)
    was_followed = bool(follower.window.holders)
    losses = follower.losses if was_followed else []
    verdicts = Blame(follower, losses).of_parameters(wanted, certain=True) or [Explanation(0)]
    return [Shortfall("unreduced", each, call, was_followed=was_followed) for each in verdicts]


def _of_result(follower: Follower, strand: Strand, loss: Loss, in_loss: set[Strand]) -> Explanation:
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
    leaves = [given for given in inputs if node_behind(given) is None]
    unused = [leaf for leaf in leaves if follower.strands.bit(leaf) & parameters]
    origins = follower.origins.among(follower.marks.of(unused).origins)
    made = [each for each in origins if each.way is not None and way_of(each) in ("forced", "leaf")]
    return [Culprit("unconnected", each.call, each, each.strands) for each in made[-1:]]


class ForcedLosses:
    """The backward lines that have reached nothing but such a loss in every run so far."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._pending: dict[Site, Shortfall] = {}
        self._certain: set[Site] = set()
        self._cleared: set[Site] = set()

    def before_backward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        site = call.site
        if site in self._cleared or len(self._cleared) + len(self._pending) >= MAX_SITES:
            return
        leaves = _numbers_behind(outputs)
        if not leaves:
            # Healthy code forces the constant that stands in for the loss of an empty batch.
            self._cleared.add(site)
            self._pending.pop(site, None)
        elif self._follower.follows and site not in self._pending:
            self._examine(site, outputs, leaves, self._follower.loss_of(outputs, call))

    def after_empty_step(self) -> None:
        """An optimizer has stepped with no gradient at all."""
        self._certain.update(self._pending)

    def shortfalls(self) -> list[Shortfall]:
        return [each for site, each in self._pending.items() if site in self._certain]

    def _examine(
        self, site: Site, outputs: Sequence[Tensor], leaves: list[Tensor], loss: Loss
    ) -> None:
        follower = self._follower
        origins = follower.origins.among(follower.marks.of(leaves).origins)
        forcing = [origin for origin in origins if origin.way in ("forced", "leaf", "tensor", None)]
        if not forcing:
            return
        verdict = Blame(follower, [loss]).of_loss()
        # `3 * x` is no forced loss if `x` is what the author differentiates by.
        is_the_leaf = all(output.is_leaf for output in outputs)
        if not (verdict.parameters or is_the_leaf):
            return
        self._pending[site] = Shortfall("forced", verdict, loss.call, forced_at=forcing[-1].call)
        if verdict.parameters and is_the_leaf:
            self._certain.add(site)


def _numbers_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The leaves, if the outputs only scale and add up leaves that are single numbers."""
    leaves = [output for output in outputs if output.grad_fn is None]
    waiting: list[Node] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    for node in waiting:
        if nodes.is_leaf_node(node):
            leaves.append(node.variable)
        elif len(waiting) <= MAX_NODES and cuts.is_linear(node):
            waiting += nodes.children(node)
        else:
            return []
    for leaf in leaves:
        if isinstance(leaf, nn.Parameter) or leaf.numel() != 1 or not leaf.requires_grad:
            return []
    return leaves
