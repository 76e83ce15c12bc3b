"""`no-gradient`: PyTorch raises for a gradient that it cannot compute, or one never arrives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import BackwardError, Detector, Services
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.evidence.names import is_tensor
from inplace_magic.capture.fault_log import FaultLog, Incident
from inplace_magic.capture.learning import missing
from inplace_magic.capture.learning.follower import Loss
from inplace_magic.capture.learning.missing import ForcedLosses, LostParameters, StarvedParameters
from inplace_magic.capture.learning.shortfall import Shortfall
from inplace_magic.capture.torch_api import cuts, messages
from inplace_magic.trace import NoGradient

DISTRIBUTED_FORWARDS = 2  # that are followed. Most such errors come in the second


@dataclass(kw_only=True)
class MissingIncident(Incident):
    """A shortfall, with the names of the parameters that the check has met."""

    shortfall: Shortfall
    names: dict[int, str]
    paths: dict[str, int]

    @property
    def culprits(self) -> Sequence[Call]:
        calls = [culprit.call for culprit in self.shortfall.verdict.culprits]
        return calls or list(filter(None, [self.shortfall.backward]))

    def to_fault(self, evidence: Evidence) -> NoGradient:
        return self.shortfall.to_fault(evidence, self.names, self.paths)


class MissingGradient(Detector):
    """Reports an error at once. A warning waits for the check's end: the gradient may yet come."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._follower = follower = services.follower
        self._forced = ForcedLosses(follower)
        self._starved = StarvedParameters(follower)
        self._lost: dict[FaultLog, LostParameters] = {}
        self._loss: Loss | None = None
        self._backwards = 0  # that added to `.grad`s
        self._distributed_forwards = 0
        follower.before_close = self._before_window_closes

    def at_check_start(self, log: FaultLog) -> None:
        follower = self._follower
        follower.window.renew()
        if log.reached_before:
            self._lost[log] = LostParameters(log.reached_before, follower)
        follower.settle()

    def before_backward(self, run: EngineRun) -> None:
        call, follower = run.backward.call, self._follower
        if call is not run.outermost:
            return
        outputs = _tensors(run.outputs)
        self._loss = None
        if follower.window.holders:
            self._loss = follower.loss_of(outputs, call)
            self._loss.accumulates = run.backward.accumulates
        if run.backward.accumulates:
            self._forced.before_backward(call, outputs)
            for lost in self._lost.values():
                lost.before_backward(call)

    def after_backward(self, ended: EngineRun) -> None:
        call, follower = ended.backward.call, self._follower
        if call is not ended.outermost:
            return
        loss, self._loss = self._loss, None
        if follower.window.is_open:
            follower.after_backward(call, loss, ended.roots if ended.backward.accumulates else ())
        if not ended.backward.accumulates:
            if loss is not None and not ended.backward.keeps_graph:
                self._starved.strike_off(loss.parameters)  # the author applies these by hand
            return
        self._backwards += 1
        reached = loss.parameters if loss is not None and not ended.inputs else 0
        self._starved.strike_off(reached)
        for lost in self._lost.values():
            lost.after_backward(reached)
        if follower.window.is_open:
            follower.window.after_backward()
            follower.settle()

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        call, follower, outputs = ended.backward.call, self._follower, _tensors(ended.outputs)
        if error.explained or call is not ended.outermost:
            return False
        found = []
        if messages.is_no_graph_error(error.message):
            if not all(output.requires_grad for output in outputs):
                found = [missing.without_graph(follower, outputs, call)]
        elif messages.is_unused_error(error.message):
            follower.take_in_results(self.services.calls.journal.every_output())
            found = missing.unused_inputs(follower, outputs, _tensors(ended.inputs), call)
        self._report(found)
        return bool(found)

    def after_step(self, call: Call, optimizer: torch.optim.Optimizer) -> None:
        if self._starved.after_step(call, optimizer, self._backwards):
            self._forced.after_empty_step()
        self._follower.settle()

    def on_distributed_forward(self, model: nn.Module, error: str | None) -> None:
        follower = self._follower
        if error is not None and messages.is_unreduced_error(error):
            parameters = cuts.unreduced_parameters(error, model)
            follower.name(model.parameters())
            self._report(missing.unreduced(follower, parameters, follower.place("forward")))
        elif error is None and torch.is_grad_enabled():
            self._distributed_forwards += 1
            if self._distributed_forwards == 1:
                follower.window.hold(self)
            elif self._backwards and self._distributed_forwards >= DISTRIBUTED_FORWARDS:
                follower.window.holders.discard(self)
            follower.settle()

    def at_check_end(self, log: FaultLog) -> None:
        self._follower.ledger.look_at_awaited()
        lost = self._lost.pop(log, None)
        found = [*self._forced.shortfalls(), *self._starved.shortfalls()]
        if lost is not None:
            lost.before_window_closes()
            found += lost.shortfalls()
            log.trace.not_found = frozenset(lost.not_found)
        told = 0
        for shortfall in found:
            verdict, call = shortfall.verdict, shortfall.step or shortfall.backward
            is_told = verdict.parameters and not verdict.parameters & ~told
            if not is_told and call is not None and call.time > log.began:
                verdict.parameters &= ~told
                told |= verdict.parameters
                log.add([self._incident(shortfall)], ())

    def _before_window_closes(self) -> None:
        self._starved.before_window_closes()
        for lost in self._lost.values():
            lost.before_window_closes()

    def _report(self, found: list[Shortfall]) -> None:
        for shortfall in found:
            incident = self._incident(shortfall)
            for log in self.services.checks.concerned():
                log.add([incident], ())

    def _incident(self, shortfall: Shortfall) -> MissingIncident:
        self._follower.name(())
        names = self._follower.parameters.names
        paths = self._follower.paths
        return MissingIncident(
            severity=shortfall.severity, shortfall=shortfall, names=names, paths=paths
        )


def _tensors(given: Sequence[object]) -> list[Tensor]:
    """The engine takes `GradientEdge`s too."""
    return [each for each in given if is_tensor(each) and isinstance(each, Tensor)]
