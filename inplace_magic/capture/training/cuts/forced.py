"""A loss that had no graph, and was made to require grad so that backward would not raise."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.torch_api import cuts, nodes
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.training.cuts.blame import Blame
from inplace_magic.capture.training.cuts.follower import Follower, Loss
from inplace_magic.capture.training.cuts.shortfall import Shortfall

MAX_NODES = 16  # between a forced loss and its backward, as in `(first + second) / batches`
MAX_SITES = 200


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
        forcing = [each for each in origins if each.way in ("forced", "leaf", "tensor", None)]
        if not forcing:
            return
        verdict = Blame(follower, [loss]).of_loss()
        # `3 * x` is no forced loss if `x` is what the author differentiates by.
        is_the_leaf = all(each.is_leaf for each in outputs)
        if not (verdict.parameters or is_the_leaf):
            return
        self._pending[site] = Shortfall("forced", verdict, loss.call, forced_at=forcing[-1].call)
        if verdict.parameters and is_the_leaf:
            self._certain.add(site)


def _numbers_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The leaves, if the outputs only scale and add up leaves that are single numbers."""
    leaves = [each for each in outputs if each.grad_fn is None]
    waiting: list[Node] = [each.grad_fn for each in outputs if each.grad_fn is not None]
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
