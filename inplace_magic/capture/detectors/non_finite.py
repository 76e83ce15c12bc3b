"""Finds `non-finite`: a loss or a weight is NaN or infinite, or a gradient that nothing repairs.

A NaN stays in the weights, so they are read only after the steps 1, 2, 4, 8 and so on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import BackwardError, Detector
from inplace_magic.capture.evidence import trail
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.evidence.trail import Source, Trail, Updates
from inplace_magic.capture.fault_log import FaultLog, Incident
from inplace_magic.capture.learning.accounts import Account, Stepper, gradient_of
from inplace_magic.capture.saved import finite, values
from inplace_magic.capture.torch_api import nodes, ops
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Op
from inplace_magic.trace import NonFinite, NonFinitePlace

SKIPPED_STEPS = 8  # from the start, by a GradScaler. Fewer are how it finds its scale


@dataclass(kw_only=True)
class NonFiniteIncident(Incident):
    """`fault` lacks the lines."""

    fault: NonFinite
    source: Source | None
    step: Call | None

    @property
    def culprits(self) -> Sequence[Call]:
        return [self.source.call] if self.source else []

    def to_fault(self, evidence: Evidence) -> NonFinite:
        source = self.source
        locate_backward = evidence.backward if evidence.roots else evidence.mention
        return replace(
            self.fault,
            source=source and evidence.mention(source.call),
            values=source and source.values,
            mask=source and evidence.mention(source.mask),
            needed=locate_backward(self.backward),
            step=evidence.mention(self.step),
        )


class NonFiniteValues(Detector):
    """Reports once. After a NaN has reached the weights, everything is NaN."""

    def __post_init__(self) -> None:
        self._ledger = self.services.table.follower.ledger
        self._trails: dict[int, Trail] = {}  # by the id of a running backward
        self._derivatives: dict[int, Source] = {}
        self._begin()

    def at_check_start(self, log: FaultLog) -> None:
        self._begin()

    def _begin(self) -> None:
        self._steps_before, self._backwards_before = self._ledger.steps, self._ledger.backwards
        self._told_of_loss = self._told_of_weights = False
        self._is_diverging = False  # no loss has been finite since the one that was reported
        self._suspect: Source | None = None  # it may yet be repaired before a step
        self._updates = Updates(self.services.calls.glimpse)
        self._is_updating = False  # a backward has given finite gradients, and no forward followed
        self._unread_losses: Tensor | None = None  # on an accelerator
        self._finite_at = 0  # steps, at the latest look
        self._looked_at = -1  # steps and backwards together
        self._finite: set[Account] = set()  # an infinity that was never finite is a mask
        self._backward: Call | None = None  # the latest, and likewise
        self._step: Call | None = None
        self._scale: Tensor | None = None  # a GradScaler's
        self._first_scale, self._scale_updates = 0.0, 0

    def on_result(self, call: Call, arguments: Sequence[Any], results: list[Tensor]) -> None:
        self._is_updating = False
        if not self._told_of_weights:
            trail.mark(call, arguments, results)

    def on_unrecorded(self, op: str, arguments: Sequence[Any], results: list[Tensor]) -> None:
        if self._is_updating and not self._told_of_weights:
            self._updates.follow(op, arguments, results)

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        if self._is_updating:
            self._updates.before_write(targets)
        if op.name == ops.SCALE_UPDATE:
            if self._scale is not targets[0]:
                self._scale, self._scale_updates = targets[0], 0
                self._first_scale = finite.number_in(targets[0])
            self._scale_updates += 1

    def before_backward(self, run: EngineRun) -> None:
        if not self.services.checks.options.deep or self._told_of_weights:
            return
        if self._suspect and run.backward.call is run.outermost:
            if self._read_weights():  # they have been updated by hand
                return
            if not self._bad(gradient_of):
                self._suspect = None
        self._trails[id(run)] = Trail(run, self._derivatives)

    def after_backward(self, ended: EngineRun) -> None:
        watched, call = self._trails.pop(id(ended), None), ended.outermost
        if self._told_of_weights:
            return
        if watched and not ended.backward.accumulates:
            wanted = set(map(nodes.node_of, ended.inputs))
            source = watched.source_of_gradients(lambda x: x in wanted or nodes.is_leaf_node(x))
            if source and nodes.next_node_number() != call.first_node:
                self._derivatives = {call.time: source}
        elif watched and self._suspect is None:
            source = watched.source_of_gradients(_has_a_bad_gradient)
            self._suspect = source and watched.with_graph(source)
        if ended.backward.accumulates and ended.backward.call is call:
            self._backward = call
            self._is_updating = bool(watched) and not self._bad(gradient_of)
            self._read_loss(ended, watched)
            backwards = self._ledger.backwards - self._backwards_before
            # They may be updated by hand. --deep also needs to know how they were before a step.
            if self._step is None and (watched or (backwards > 1 and backwards.bit_count() == 1)):
                self._read_weights()

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        self.close()
        return False

    def after_step(self, call: Call, stepper: Stepper) -> None:
        self._step = call
        steps = self._ledger.steps - self._steps_before
        if steps.bit_count() == 1 or self.services.checks.options.deep:
            self._read_weights()

    def at_check_end(self, log: FaultLog) -> None:
        if self._backward is None:
            return
        if self._looked_at != self._ledger.steps + self._ledger.backwards or not self._steps:
            self._read_weights()
        if self._told_of_weights or self._is_diverging:
            return
        if self._scale is not None:
            if self._is_stuck(self._scale):
                self._report("scaler", self._bad(gradient_of))
        elif not self._steps and (bad := self._bad(gradient_of)):
            self._report("gradients", bad)

    def close(self) -> None:
        self._trails.clear()

    @property
    def _steps(self) -> int:
        return self._ledger.steps - self._steps_before

    def _read_loss(self, ended: EngineRun, watched: Trail | None) -> None:
        loss = ended.outputs[0] if len(ended.outputs) == 1 else None
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            return
        if not (watched or values.is_free_to_read(loss)):
            self._unread_losses = finite.gathered(self._unread_losses, loss)
        elif finite.is_finite_number(loss):
            self._is_diverging = False
        elif not (self._told_of_loss or self._read_weights()):
            self._told_of_loss = self._is_diverging = True
            if watched and (source := watched.source_of_loss()):
                self._suspect = watched.with_graph(source)
            bad = self._bad(gradient_of)
            self._report("loss", bad)
            self._told_of_weights = bool(bad) and self._scale is None

    def _read_weights(self) -> bool:
        """Says whether it has reported them."""
        if self._told_of_weights or self._is_diverging:
            return False
        self._looked_at = self._ledger.steps + self._ledger.backwards
        losses, self._unread_losses = self._unread_losses, None
        accounts = self._ledger.accounts.values()
        weights = {x for x in accounts if x.is_parameter or x.is_held or x.is_written}
        bad = [x for x in self._bad(lambda leaf: leaf) if x in weights]
        spoiled = [x for x in bad if x in self._finite or finite.has_nan(x.leaf())]
        if spoiled:
            self._told_of_weights = True
            self._blame_the_step(spoiled)
            self._report("weights", spoiled)
            return True
        if not self._told_of_loss and finite.first_not_finite([losses]) is not None:
            self._told_of_loss = True
            self._report("earlier-loss", [])
        self._finite, self._finite_at = weights.difference(bad), self._steps
        return False

    def _blame_the_step(self, spoiled: list[Account]) -> None:
        """If they were finite just before it, and its gradients still are. Or an update by hand."""
        leaf, step, backward = spoiled[0].leaf(), self._step, self._backward
        if leaf is None or backward is None:
            return
        if source := self._updates.source_of([gradient_of(leaf), leaf]):
            self._suspect = source
        is_seen = self.services.checks.options.deep and self._finite_at == self._steps - 1
        if not (is_seen and step) or step.time <= backward.time:
            return
        if gradient_of(leaf) is not None and not self._bad(gradient_of):
            self._suspect = Source(step, finite.described(leaf, ()))

    def _bad(self, part: Callable[[Tensor], Tensor | None]) -> list[Account]:
        """Of the leaves that have had a gradient, those whose weight or gradient is not finite."""
        accounts = self._ledger.accounts.values()
        fed = ((account, account.leaf()) for account in accounts if account.fed)
        parts = {account: part(leaf) for account, leaf in fed if leaf is not None}
        if finite.first_not_finite(parts.values()) is None:
            return []
        return [x for x, tensor in parts.items() if finite.first_not_finite([tensor]) is not None]

    def _is_stuck(self, scale: Tensor) -> bool:
        """It overflows by design, but not at every step, and not with no scale left."""
        now, updates = finite.number_in(scale), self._scale_updates
        has_only_fallen = not self._steps or now <= self._first_scale / 2 ** min(updates, 500)
        if updates >= SKIPPED_STEPS and has_only_fallen:
            return True
        return now < min(self._first_scale, 1) and bool(self._bad(gradient_of))

    def _report(self, place: NonFinitePlace, accounts: list[Account]) -> None:
        ledger, suspect = self._ledger, self._suspect
        self._suspect = None
        reached = set(accounts)
        is_updated = self._steps or any(account.is_written for account in accounts)
        fault = NonFinite(
            severity="warning",
            place="weights-at-start" if place == "weights" and not is_updated else place,
            was_followed=self.services.checks.options.deep,
            finite_at=self._finite_at,
            steps=self._steps,
            backwards=ledger.backwards - self._backwards_before,
            names=tuple(map(ledger.name_of, accounts)),
            others=tuple(ledger.name_of(x) for x in ledger.accounts.values() if x not in reached),
        )
        incident = NonFiniteIncident(
            severity="warning",
            fault=fault,
            source=suspect,
            backward=suspect.backward if suspect and suspect.backward else self._backward,
            step=self._step if place == "weights" else None,
        )
        for log in self.services.checks.concerned():
            log.add([incident], suspect.roots if suspect else ())


def _has_a_bad_gradient(node: Node) -> bool:
    if not nodes.is_leaf_node(node):
        return False
    return finite.first_not_finite([gradient_of(node.variable)]) is not None
