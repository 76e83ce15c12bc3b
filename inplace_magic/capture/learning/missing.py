"""Warnings about a backward: its loss is forced or partly constant, or has lost a parameter."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from torch import Tensor, nn

from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence.outline import UNMARKED, Mark, Strand, bits_of, leaves_named
from inplace_magic.capture.learning.accounts import Account
from inplace_magic.capture.learning.blame import Blame
from inplace_magic.capture.learning.culprits import Explanation, Loss
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.learning.shortfall import Shortfall
from inplace_magic.capture.torch_api import cuts, nodes
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import tensors_in

MAX_NODES = 16  # between a forced loss and its backward, as in `(first + second) / batches`
MAX_TERMS = 200
MAX_SITES = 200
LOST_BACKWARDS = 4  # that are followed, unless every parameter has been reached before
MAX_LOOKUPS = 16  # backward lines at which an earlier run's names are looked up


class ForcedLosses:
    """The backward lines that have reached nothing but such a loss in every run so far."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._pending: dict[Site, Shortfall] = {}
        self._certain: set[Site] = set()
        self._cleared: set[Site] = set()

    def before_backward(self, call: Call, roots: Sequence[object]) -> None:
        site = call.site
        if site in self._cleared or len(self._cleared) + len(self._pending) >= MAX_SITES:
            return
        outputs = list(tensors_in(roots))
        leaves = _numbers_behind(outputs)
        if not leaves:
            # Healthy code forces the constant that stands in for the loss of an empty batch.
            self._cleared.add(site)
            self._pending.pop(site, None)
        elif self._follower.follows and site not in self._pending:
            self._examine(outputs, leaves, call)

    def after_empty_step(self) -> None:
        """An optimizer has stepped with no gradient at all."""
        self._certain.update(self._pending)

    def shortfalls(self) -> list[Shortfall]:
        """A constant stands in for the loss of an empty batch, if other steps do learn."""
        certain = [found for site, found in self._pending.items() if site in self._certain]
        if any(stepper.fed for stepper in self._follower.ledger.steppers):
            return [found for found in certain if found.verdict.parameters]
        return certain

    def _examine(self, outputs: Sequence[Tensor], leaves: list[Tensor], call: Call) -> None:
        follower, site = self._follower, call.site
        origins = follower.origins.among(follower.marks.of(leaves).origins)
        forcing = [origin.call for origin in origins if origin.way in ("forced", "leaf", "tensor")]
        if not forcing:
            return
        verdict = Blame(follower, [follower.loss_of(outputs, call)]).of_loss()
        # `3 * x` is no forced loss if `x` is what the author differentiates by.
        is_the_leaf = all(output.is_leaf for output in outputs)
        if not (verdict.parameters or is_the_leaf):
            return
        self._pending[site] = Shortfall("forced", verdict, call, forced_at=forcing[-1])
        if verdict.parameters and is_the_leaf:
            self._certain.add(site)


def _numbers_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The leaves, if the outputs only scale and add up leaves that are single numbers."""
    leaves = [output for output in outputs if output.grad_fn is None]
    waiting: list[Node] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    for node in waiting:
        if nodes.is_leaf_node(node):
            leaves.append(node.variable)
        elif len(waiting) <= MAX_NODES and cuts.is_linear(nodes.short_name(node)):
            waiting += nodes.children(node)
        else:
            return []
    for leaf in leaves:
        if isinstance(leaf, nn.Parameter) or leaf.numel() != 1 or not leaf.requires_grad:
            return []
    return leaves


def constant_term(follower: Follower, loss: Loss) -> Shortfall | None:
    """A term that has left its graph behind as a number, and is only scaled and added since."""
    terms: list[Strand] = list(loss.strands)
    for strand in itertools.islice(terms, MAX_TERMS):
        if cuts.is_sum(strand.node):
            joined = strand.joined
        elif cuts.is_linear(strand.node) and len(strand.inputs) + len(strand.leaves) == 1:
            # What joins a product is a weight, but a leaf can be the term itself.
            joined = follower.marks.of(map(follower.parameters.get, strand.leaves)).origins
        else:
            continue
        terms += strand.inputs
        if joined:
            inner = functools.reduce(Mark.joined, (x.mark for x in strand.inputs), UNMARKED)
            parts = [replace(loss, mark=mark) for mark in (Mark(joined), inner)]
            verdict = Blame(follower, parts).of_term()
            if verdict.culprits:
                verdict.loss = loss
                return Shortfall("constant", verdict, loss.call)
    return None


class LostParameters:
    """Waits for those that an earlier, failing run reached."""

    def __init__(self, names: Collection[str], follower: Follower) -> None:
        self.not_found = set(names)
        self._follower = follower
        self._accounts: list[Account] = []
        self._unreached = 0
        self._sites: set[Site] = set()
        self._backwards = 0
        self._latest: Call | None = None
        self._verdicts: list[Explanation] = []
        follower.window.hold(self, self._explain)

    def before_backward(self, call: Call) -> None:
        """The names are looked up now, since they may be a function's."""
        self._latest, ledger = call, self._follower.ledger
        if not self.not_found or call.site in self._sites or len(self._sites) >= MAX_LOOKUPS:
            return
        self._sites.add(call.site)
        for name, leaf in leaves_named(self.not_found, ledger.parameters.namespaces()).items():
            self.not_found.discard(name)
            account = ledger.account_of(leaf)
            self._accounts.append(account)
            self._unreached |= 1 << account.number
            ledger.parameters.names[account.number] = str(name)

    def after_backward(self, reached: int) -> None:
        self._unreached &= ~reached
        self._backwards += 1
        if not (self.not_found or self._unreached) or self._backwards >= LOST_BACKWARDS:
            self._follower.window.release(self)

    def _explain(self) -> None:
        follower = self._follower
        blame = Blame(follower, [loss for loss in follower.losses if loss.accumulates])
        self._verdicts = blame.of_parameters(self._unreached, certain=True)
        if self._unreached:
            follower.parameters.name_all()

    def shortfalls(self) -> Iterator[Shortfall]:
        """Once the ledger is settled. Where there are steps, only what they hold can be lost."""
        self._follower.window.release(self)
        if self._follower.ledger.steppers:
            lost = bits_of(x.number for x in self._accounts if x.is_held and not x.stepped)
        else:
            lost = bits_of(x.number for x in self._accounts if not x.fed) & self._unreached
        for verdict in (*self._verdicts, Explanation(lost)):
            verdict.parameters &= lost
            lost &= ~verdict.parameters
            if verdict.parameters:
                backward = verdict.loss.call if verdict.loss else self._latest
                yield Shortfall("lost", verdict, backward)
