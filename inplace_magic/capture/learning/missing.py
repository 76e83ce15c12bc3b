"""The ways in which a gradient is seen to be missing.

PyTorch raises for the loss, the loss was forced to require grad, or a parameter waits in vain:
an optimizer's, or one that an earlier run reached.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence.outline import (
    Strand,
    bits_of,
    leaves_named,
    nearest_first,
    numbers_in,
    parameters_of,
)
from inplace_magic.capture.learning.blame import Blame, Culprit, Explanation, way_of
from inplace_magic.capture.learning.follower import Follower, Loss
from inplace_magic.capture.learning.ledger import Wait
from inplace_magic.capture.learning.shortfall import Shortfall
from inplace_magic.capture.learning.window import Replacement, node_behind
from inplace_magic.capture.torch_api import cuts, nodes
from inplace_magic.capture.torch_api.modes import unobserved
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.tensors import is_dense, version_or_none

MAX_NODES = 16  # between a forced loss and its backward, as in `(first + second) / batches`
MAX_SITES = 200

STEPS = 3  # without a gradient, before anything is said. All but the first are followed
MAX_OPTIMIZERS = 64  # later ones get no warning
LOST_BACKWARDS = 4  # that are followed, unless every parameter has been reached before
MAX_LOOKUPS = 16  # backward lines at which an earlier run's names are looked up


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


@dataclass(eq=False, kw_only=True)
class _Stepper(Wait):
    """One optimizer, which waits for those that had no gradient at its first step."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    first: Call
    latest: Call
    had_gradient: bool  # some parameter of it, at that step
    steps: int = 0  # those that came after a backward
    backwards: int = 0  # how many had run at its latest step
    replacements: int = 0  # how many there had been, when its parameters were last looked up
    # For its first steps, the times between which their own backwards ran.
    stretches: list[tuple[int, int]] = field(default_factory=list)
    verdicts: list[Explanation] = field(default_factory=list)

    @property
    def held(self) -> list[Tensor]:
        optimizer = self.optimizer()
        return [] if optimizer is None else parameters_of(optimizer)


class StarvedParameters:
    """Follows two steps after one that left a parameter out, and then waits for its gradient."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._steppers: list[_Stepper] = []
        self._replaced: dict[int, tuple[_Stepper, Replacement, int]] = {}  # by parameter
        self._for_replaced = Wait()
        self._sums: dict[int, object] = {}
        self._latest_step = (0, 0)  # of any optimizer: the backwards before it, and its time

    def strike_off(self, parameters: int) -> None:
        """For those that a backward has reached, whatever their `.grad` shows."""
        for wait in (self._for_replaced, *self._steppers):
            wait.parameters &= ~parameters

    def after_step(self, call: Call, optimizer: torch.optim.Optimizer, backwards: int) -> bool:
        """Says whether this optimizer has yet to step a parameter that has a gradient."""
        stepper = self._stepper_of(optimizer, call) if backwards else None
        if stepper is None:
            return False
        self._look_for_replaced(stepper)
        for _, replacement, _ in self._replaced.values():
            replacement.look_for_gradients()
        if self._follower.marks:  # where their first values came from no longer matters
            self._follower.marks.forget(*stepper.held)
        if backwards > stepper.backwards:
            self._count(stepper, call, backwards)
        self._latest_step = backwards, call.time
        return not stepper.had_gradient and stepper.steps == 1

    def before_window_closes(self) -> None:
        for stepper in self._steppers:
            self._judge(stepper)

    def shortfalls(self) -> Iterator[Shortfall]:
        yield from self._replacements()
        for stepper in self._steppers:
            for verdict in stepper.verdicts:
                self._drop_those_that_change(stepper)
                verdict.parameters &= stepper.parameters
                if verdict.parameters and verdict.loss and stepper.steps >= STEPS:
                    backward = verdict.loss.call
                    yield Shortfall("starved", verdict, backward, stepper.first, stepper.steps)

    def _stepper_of(self, optimizer: torch.optim.Optimizer, call: Call) -> _Stepper | None:
        for stepper in self._steppers:
            if stepper.optimizer() is optimizer:
                return stepper
        if len(self._steppers) >= MAX_OPTIMIZERS:
            return None
        held, reference = parameters_of(optimizer), weakref.ref(optimizer)
        bare = [leaf for leaf in held if leaf.is_leaf and leaf.grad is None]
        had_gradient = len(bare) < len(held)
        stepper = _Stepper(optimizer=reference, first=call, latest=call, had_gradient=had_gradient)
        self._follower.ledger.wait_for((leaf for leaf in bare if leaf.requires_grad), stepper)
        self._steppers.append(stepper)
        return stepper

    def _count(self, stepper: _Stepper, call: Call, backwards: int) -> None:
        # Its own backwards are those since another optimizer's step, if there are any.
        since = stepper.latest.time
        if backwards > self._latest_step[0]:
            since = self._latest_step[1]
        stepper.steps += 1
        stepper.backwards, stepper.latest = backwards, call
        if stepper.steps <= STEPS or stepper.steps.bit_count() == 1:
            self._drop_those_that_change(stepper)
        if 1 < stepper.steps <= STEPS:
            stepper.stretches.append((since, call.time))
        if stepper.steps == 1 and stepper.parameters:
            self._follower.window.hold(stepper)
        elif stepper.steps == STEPS or not stepper.parameters:
            self._judge(stepper)

    def _drop_those_that_change(self, stepper: _Stepper) -> None:
        """An average of other weights is meant to have no gradient, as is a frozen parameter."""
        for number in numbers_in(stepper.parameters):
            leaf = self._follower.parameters.get(number)
            if leaf is None:
                continue
            now = _sum(leaf)
            if not leaf.requires_grad or self._sums.setdefault(number, now) != now:
                stepper.parameters &= ~(1 << number)

    def _judge(self, stepper: _Stepper) -> None:
        if stepper not in self._follower.window.holders:
            return
        verdicts = _explained(self._follower, stepper, self._own_losses(stepper), certain=False)
        stepper.verdicts = [verdict for verdict in verdicts if verdict.culprits]
        # The rest, such as idle experts, need not be looked at in every step.
        stepper.parameters = sum(verdict.parameters for verdict in stepper.verdicts)
        for verdict in stepper.verdicts:
            # A cut is right on the way to another optimizer's loss, and whose is which is unknown.
            sites = {culprit.loss.call.site for culprit in verdict.culprits if culprit.loss}
            if len(sites) > 1 and len(self._steppers) > 1:
                verdict.culprits, verdict.suspects = [], verdict.culprits + verdict.suspects
        if stepper.parameters:
            self._follower.name(stepper.held)

    def _own_losses(self, stepper: _Stepper) -> list[Loss]:
        losses = self._follower.losses
        if not stepper.stretches:  # the window ends before its second step
            return losses if len(self._steppers) == 1 else []
        return [x for x in losses if any(a < x.call.time < b for a, b in stepper.stretches)]

    def _look_for_replaced(self, stepper: _Stepper) -> None:
        replacements = self._follower.replacements
        if stepper.replacements == replacements.count:
            return
        stepper.replacements = replacements.count
        held = stepper.held
        for leaf in held:
            replacement = replacements.of(leaf)
            if replacement is None or not leaf.requires_grad:
                continue
            number = self._follower.parameters.number(leaf)
            if number not in self._replaced:
                self._follower.ledger.wait_for([leaf], self._for_replaced)
                # A `.grad` may be left over from before. Then the next step has to tell.
                due = stepper.steps + 1 + (leaf.grad is not None)
                self._replaced[number] = stepper, replacement, due
                self._follower.name(held)
        for _, replacement, _ in self._replaced.values():
            replacement.note_stepped(held)

    def _replacements(self) -> Iterator[Shortfall]:
        found: dict[Replacement, Shortfall] = {}
        held = [leaf for stepper in self._steppers for leaf in stepper.held]
        for number in numbers_in(self._for_replaced.parameters):
            stepper, replacement, due = self._replaced[number]
            if replacement not in found:
                replacement.note_stepped(held)
            if stepper.steps < due or not replacement.leaves_one_out:
                continue
            verdict = Explanation(0, [Culprit("replaced", replacement.call)])
            shortfall = Shortfall("replaced", verdict, None, stepper.first, stepper.steps)
            found.setdefault(replacement, shortfall).verdict.parameters |= 1 << number
        yield from found.values()


class LostParameters(Wait):
    """Waits for those that an earlier, failing run reached."""

    def __init__(self, names: Collection[str], follower: Follower) -> None:
        super().__init__()
        self.not_found = set(names)
        self._follower = follower
        self._sites: set[Site] = set()
        self._backwards = 0
        self._latest: Call | None = None
        self._verdicts: list[Explanation] = []
        follower.window.hold(self)

    def before_backward(self, call: Call) -> None:
        """The names are looked up now, since they may be a function's."""
        self._latest, ledger = call, self._follower.ledger
        if not self.not_found or call.site in self._sites or len(self._sites) >= MAX_LOOKUPS:
            return
        self._sites.add(call.site)
        for name, leaf in leaves_named(self.not_found, ledger.namespaces()).items():
            self.not_found.discard(name)
            ledger.wait_for([leaf], self)
            ledger.parameters.names[ledger.parameters.number(leaf)] = str(name)

    def after_backward(self, reached: int) -> None:
        self.parameters &= ~reached
        self._backwards += 1
        if not (self.not_found or self.parameters) or self._backwards >= LOST_BACKWARDS:
            self.before_window_closes()

    def before_window_closes(self) -> None:
        follower = self._follower
        if self in follower.window.holders:
            self._verdicts = _explained(follower, self, follower.losses, certain=True)
            if self.parameters:
                follower.name(())

    def shortfalls(self) -> Iterator[Shortfall]:
        """It waits no longer."""
        for verdict in (*self._verdicts, Explanation(self.parameters)):
            verdict.parameters &= self.parameters
            self.parameters &= ~verdict.parameters
            if verdict.parameters:
                backward = verdict.loss.call if verdict.loss else self._latest
                yield Shortfall("lost", verdict, backward)


def _explained(
    follower: Follower, wait: Wait, losses: list[Loss], *, certain: bool
) -> list[Explanation]:
    """Why its parameters go without. It needs the window no longer."""
    blame = Blame(follower, [loss for loss in losses if loss.accumulates])
    verdicts = blame.of_parameters(wait.parameters, certain=certain)
    follower.window.holders.discard(wait)
    return verdicts


@unobserved
def _sum(leaf: Tensor) -> object:
    """Stands for its values. A write through `.data` moves no version counter."""
    # FSDP frees the storage of a parameter between its uses.
    if not is_dense(leaf) or not leaf.untyped_storage().nbytes() or leaf.element_size() < 2:
        return version_or_none(leaf)
    return leaf.sum().item()
