"""`no-gradient`: PyTorch raises for a gradient that it cannot compute, or one never arrives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.calls.sites import Call, Instruction
from inplace_magic.capture.detectors.base import BackwardError, Detector, WatchedCall
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.evidence.outline import numbers_in
from inplace_magic.capture.fault_log import FaultLog, Incident
from inplace_magic.capture.learning import missing, refusals
from inplace_magic.capture.learning.accounts import Stepper
from inplace_magic.capture.learning.culprits import Loss
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.learning.missing import ForcedLosses, LostParameters
from inplace_magic.capture.learning.shortfall import Drawing, Shortfall, locate
from inplace_magic.capture.learning.steps import Steps
from inplace_magic.capture.torch_api import cuts, messages
from inplace_magic.capture.torch_api.ops import tensors_in
from inplace_magic.trace import NoGradient

MAX_READS = 200  # lines that get a warning for the `.grad` of a result


@dataclass
class MissingIncident(Incident):
    """A shortfall. The follower has the names of the parameters that the check has met."""

    shortfall: Shortfall
    follower: Follower

    @property
    def culprits(self) -> Sequence[Call]:
        calls = [culprit.call for culprit in self.shortfall.verdict.culprits]
        return calls or list(filter(None, [self.shortfall.backward]))

    def to_fault(self, evidence: Evidence) -> NoGradient:
        found, verdict, follower = self.shortfall, self.shortfall.verdict, self.follower
        index = follower.parameters
        index.name_all()
        titles = {number: x.title for number, x in follower.ledger.accounts.items() if x.title}
        names = titles | index.names
        parameters = frozenset(numbers_in(verdict.parameters))
        drawing = Drawing(evidence, names)
        blamed = tuple(drawing.cut(culprit, verdict.parameters) for culprit in verdict.culprits)
        needed = found.raised_at
        if found.backward is not None:
            needed = drawing.needed(found.backward, verdict.loss)
        unstepped = found.idle.unstepped if found.idle else ()
        return NoGradient(
            severity=self.severity,
            needed=needed,
            symptom=found.symptom,
            cuts=blamed,
            suspects=tuple(locate(suspect, evidence.names) for suspect in verdict.suspects),
            parameters=parameters,
            names={number: names[number] for number in sorted(parameters) if number in names},
            others=tuple(path for path, x in index.paths.items() if x not in parameters),
            step=evidence.mention(found.stepper.first) if found.stepper else None,
            steps=found.stepper.steps if found.stepper else 0,
            forced_at=evidence.mention(found.forced_at),
            # An error is reported at once, and a warning comes of a window.
            was_followed=self.severity == "warning" or follower.window.is_open,
            is_frozen=found.is_frozen,
            idle=found.idle,
            unstepped=tuple(filter(None, map(names.get, unstepped))),
        )


class MissingGradient(Detector):
    """Reports an error at once. A warning waits for the check's end: the gradient may yet come."""

    def __post_init__(self) -> None:
        self._table = self.services.table
        self._follower = self.services.table.follower
        self._forced = ForcedLosses(self._follower)
        self._steps = Steps(self.services.table)
        self._constants: dict[Instruction, Shortfall] = {}  # by their backward
        self._reads: dict[Instruction, Shortfall] = {}  # of the `.grad` of a result
        self._empty: tuple[Call, int] | None = None  # the latest read of `None`, and whose that was
        self._refusal: tuple[str, Shortfall] | None = None  # of the latest call that raised
        self._lost: dict[FaultLog, LostParameters] = {}
        self._loss: Loss | None = None
        self._is_distributed = False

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
        self._loss = None
        if follower.window.holders or follower.origins.every:
            self._loss = follower.loss_of(list(tensors_in(run.outputs)), call)
            self._loss.accumulates = run.backward.accumulates
        if run.backward.accumulates:
            if self._loss and (found := missing.constant_term(follower, self._loss)):
                self._constants.setdefault(call.site.instruction, found)
            self._forced.before_backward(call, run.outputs)
            for lost in self._lost.values():
                lost.before_backward(call)

    def after_backward(self, ended: EngineRun) -> None:
        call, follower = ended.backward.call, self._follower
        if call is not ended.outermost:
            return
        loss, self._loss = self._loss, None
        if follower.window.is_open:
            follower.after_backward(call, loss, ended.roots if ended.backward.accumulates else ())
            self._table.forwards.start_over()
        if not ended.backward.accumulates:
            return
        reached = loss.parameters if loss is not None and not ended.inputs else 0
        for lost in self._lost.values():
            lost.after_backward(reached)
        if follower.window.is_open:
            follower.window.after_backward()
            follower.settle()

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        call, follower = ended.backward.call, self._follower
        if error.explained or call is not ended.outermost:
            return False
        outputs, inputs = list(tensors_in(ended.outputs)), list(tensors_in(ended.inputs))
        symptom = messages.symptom_in(error.message)
        if symptom == "no-graph" and not all(output.requires_grad for output in outputs):
            return self._report(refusals.without_graph(self._table, outputs, call))
        if symptom == "unused":
            follower.take_in_results(self.services.calls.journal.every_output())
            return self._report(*refusals.unused_inputs(follower, outputs, inputs, call))
        return False

    def after_step(self, call: Call, stepper: Stepper) -> None:
        self._steps.after_step(call, stepper)
        if stepper.steps == 1 and not stepper.fed:
            self._forced.after_empty_step()
        if self._follower.window.is_open:
            self._follower.settle()

    def on_empty_gradient(self, tensor: Tensor) -> None:
        read = self._follower.place("grad")
        self._empty = read, self._follower.parameters.number(tensor)
        if tensor.is_leaf or tensor.retains_grad or len(self._reads) >= MAX_READS:
            return
        if read.site.instruction not in self._reads:
            verdict = refusals.of_non_leaf(self._follower, tensor)
            self._reads[read.site.instruction] = Shortfall("intermediate", verdict, read)

    def on_call_error(self, failed: WatchedCall, message: str) -> bool:
        symptom = messages.symptom_in(message)
        if symptom in ("numpy", "inference"):
            call = self.services.calls.place_failed(failed.call, failed.op.name)
            found = refusals.of_call(self._follower, symptom, failed.arguments, call)
            self._refusal = message, found
        return False

    def on_uncaught(self, error: BaseException) -> bool:
        tensor = cuts.refused_by_optimizer(error) if messages.is_non_leaf_error(error) else None
        if tensor is not None:
            verdict = refusals.of_non_leaf(self._follower, tensor)
            return self._report(Shortfall("non-leaf", verdict, raised_at=lines.raising(error)))
        if self._empty and messages.is_about_none(error) and lines.was_given(error, self._empty[0]):
            return self._report_none(*self._empty)
        if self._refusal and type(error) is RuntimeError and str(error) == self._refusal[0]:
            return self._report(self._refusal[1])
        return False

    def _report_none(self, read: Call, owner: int) -> bool:
        """The expression that raised holds this read of a `.grad` that was `None`."""
        if read.site.instruction in self._reads:
            verdict = self._reads.pop(read.site.instruction).verdict
        elif (leaf := self._follower.parameters.get(owner)) is not None:
            verdict = refusals.of_leaf_without_gradient(self._follower, leaf, read)
        else:
            return False
        return self._report(Shortfall("none", verdict, read))

    def on_distributed_forward(self, model: nn.Module, error: str | None) -> None:
        follower = self._follower
        if error is not None and messages.symptom_in(error) == "unreduced":
            parameters = cuts.unreduced_parameters(error, model)
            follower.parameters.numbers(model.parameters())  # so that they get names
            self._report(*refusals.unreduced(follower, parameters, follower.place("forward")))
        elif error is None and torch.is_grad_enabled():
            if not self._is_distributed:  # most such errors come in the second forward
                self._is_distributed = True
                follower.window.hold(self)
            elif follower.ledger.backwards:
                follower.window.release(self)
            follower.settle()

    def at_check_end(self, log: FaultLog) -> None:
        lost = self._lost.pop(log, None)
        found = [*self._forced.shortfalls(), *self._steps.shortfalls()]
        if lost is not None:
            found += lost.shortfalls()
            log.trace.not_found = frozenset(lost.not_found)
        found += (*self._constants.values(), *self._reads.values())
        told = 0
        for shortfall in found:
            verdict = shortfall.verdict
            call = shortfall.stepper.first if shortfall.stepper else shortfall.backward
            is_told = verdict.parameters and not verdict.parameters & ~told
            if not is_told and call is not None and call.time > log.began:
                verdict.parameters &= ~told
                told |= verdict.parameters
                log.add([MissingIncident(shortfall, self._follower, severity="warning")], ())

    def _report(self, *errors: Shortfall) -> bool:
        """Says whether there were any."""
        for shortfall in errors:
            for log in self.services.checks.concerned():
                log.add([MissingIncident(shortfall, self._follower)], ())
        return bool(errors)
