"""The parameters that an optimizer steps, and that get no gradient step after step."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.training.cuts.blame import Blame, Culprit, Verdict
from inplace_magic.capture.training.cuts.follower import Follower, Loss
from inplace_magic.capture.training.cuts.origins import bits_of
from inplace_magic.capture.training.cuts.replacements import Replacement
from inplace_magic.capture.training.cuts.shortfall import Shortfall
from inplace_magic.capture.training.cuts.unfed import Stepper, Unfed
from inplace_magic.capture.training.parameters import parameters_of

STEPS = 3  # without a gradient, before anything is said. All but the first are followed


class StarvedParameters:
    """Follows two steps after one that left a parameter out, and then waits for its gradient."""

    def __init__(self, follower: Follower, unfed: Unfed) -> None:
        self._follower = follower
        self._unfed = unfed
        self._verdicts: list[tuple[Stepper, Verdict]] = []
        self._replaced: dict[int, tuple[Stepper, Replacement, int]] = {}  # by parameter
        self._latest_step = (0, 0)  # of any optimizer: the backwards before it, and its time

    def after_step(self, call: Call, optimizer: torch.optim.Optimizer, backwards: int) -> bool:
        """Says whether this optimizer has yet to step a parameter that has a gradient."""
        stepper = self._unfed.stepper_of(optimizer, call) if backwards else None
        if stepper is None:
            return False
        self._look_for_replaced(stepper, optimizer)
        for _, replacement, _ in self._replaced.values():
            replacement.look_for_gradients()
        if self._follower.marks:  # where their first values came from no longer matters
            self._follower.marks.forget(*parameters_of(optimizer))
        if backwards > stepper.backwards:
            self._count(stepper, call, backwards)
        self._latest_step = backwards, call.time
        return not stepper.had_gradient and stepper.steps == 1

    def before_window_closes(self) -> None:
        for stepper in self._unfed.steppers:
            self._judge(stepper)

    def shortfalls(self) -> Iterator[Shortfall]:
        unfed = self._unfed.bits
        yield from self._replacements(unfed)
        for stepper, verdict in self._verdicts:
            self._unfed.drop_those_that_change(stepper)
            verdict.parameters &= stepper.parameters & unfed
            if verdict.parameters and verdict.loss and stepper.steps >= STEPS:
                yield Shortfall("starved", verdict, verdict.loss.call, stepper.first, stepper.steps)

    def _count(self, stepper: Stepper, call: Call, backwards: int) -> None:
        # Its own backwards are those since another optimizer's step, if there are any.
        since = stepper.latest.time
        if backwards > self._latest_step[0]:
            since = self._latest_step[1]
        stepper.steps += 1
        stepper.backwards, stepper.latest = backwards, call
        if not stepper.parameters:
            return
        self._unfed.look()
        stepper.parameters &= self._unfed.bits
        if stepper.steps <= STEPS or stepper.steps.bit_count() == 1:
            self._unfed.drop_those_that_change(stepper)
        if 1 < stepper.steps <= STEPS:
            stepper.stretches.append((since, call.time))
        if stepper.steps == 1 and stepper.parameters:
            self._follower.window.hold(stepper)
        elif stepper.steps == STEPS or not stepper.parameters:
            self._judge(stepper)

    def _judge(self, stepper: Stepper) -> None:
        holders = self._follower.window.holders
        if stepper not in holders:
            return
        losses = self._own_losses(stepper)
        wanted = stepper.parameters & self._unfed.bits
        verdicts = Blame(self._follower, losses).of_parameters(wanted, certain=False)
        holders.discard(stepper)
        stepper.parameters = 0
        for verdict in verdicts:
            if verdict.culprits:
                self._doubt_other_losses(verdict)
                stepper.parameters |= verdict.parameters
                self._verdicts.append((stepper, verdict))
        # The rest, such as idle experts, need not be looked at in every step.
        needed = bits_of(self._replaced)
        for each in self._unfed.steppers:
            needed |= each.parameters
        self._unfed.feed(~needed)
        optimizer = stepper.optimizer()
        if stepper.parameters and optimizer is not None:
            self._follower.name(parameters_of(optimizer))

    def _own_losses(self, stepper: Stepper) -> list[Loss]:
        losses = [each for each in self._follower.losses if each.accumulates]
        if not stepper.stretches:  # the window ends before its second step
            return losses if len(self._unfed.steppers) == 1 else []
        return [x for x in losses if any(a < x.call.time < b for a, b in stepper.stretches)]

    def _doubt_other_losses(self, verdict: Verdict) -> None:
        """A cut is right on the way to another optimizer's loss, and whose is which is unknown."""
        sites = {each.loss.call.site for each in verdict.culprits if each.loss}
        if len(sites) > 1 and len(self._unfed.steppers) > 1:
            verdict.culprits, verdict.suspects = [], verdict.culprits + verdict.suspects

    def _look_for_replaced(self, stepper: Stepper, optimizer: torch.optim.Optimizer) -> None:
        replacements = self._follower.replacements
        if stepper.replacements == replacements.count:
            return
        stepper.replacements = replacements.count
        held = parameters_of(optimizer)
        for leaf in held:
            replacement = replacements.of(leaf)
            if replacement is None or not leaf.requires_grad:
                continue
            number = self._follower.parameters.number(leaf)
            if number not in self._replaced:
                self._unfed.watch([leaf])
                # A `.grad` may be left over from before. Then the next step has to tell.
                due = stepper.steps + 1 + (leaf.grad is not None)
                self._replaced[number] = stepper, replacement, due
                self._follower.name(held)
        for _, replacement, _ in self._replaced.values():
            replacement.note_stepped(held)

    def _replacements(self, unfed: int) -> Iterator[Shortfall]:
        for stepper in self._unfed.steppers:
            optimizer = stepper.optimizer()
            if optimizer is not None and self._replaced:
                held = parameters_of(optimizer)
                for _, replacement, _ in self._replaced.values():
                    replacement.note_stepped(held)
        found: dict[Replacement, Shortfall] = {}
        for number, (stepper, replacement, due) in self._replaced.items():
            if not unfed >> number & 1 or stepper.steps < due or not replacement.leaves_one_out:
                continue
            verdict = Verdict(0, [Culprit("replaced", replacement.call)])
            shortfall = Shortfall("replaced", verdict, None, stepper.first, stepper.steps)
            found.setdefault(replacement, shortfall).verdict.parameters |= 1 << number
        yield from found.values()
