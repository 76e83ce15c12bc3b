"""A gradient did not arrive: PyTorch raised for that, or some parameters never learn."""

import ast
from collections.abc import Iterator, Sequence

from inplace_magic.diagnose import wording
from inplace_magic.diagnose.cut_words import advice_for, what_it_does
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.write_causes import Story
from inplace_magic.edits import cuts
from inplace_magic.edits.repair import Proposal
from inplace_magic.kinds.base import FaultDiagnosis
from inplace_magic.quantities import counted
from inplace_magic.trace import Cut, IdleOptimizer, NoGradient, Symptom, TorchCall, Way

# An edit has made the error go away, and a gradient with it.
LOST_GRADIENT = Story(
    "lost-gradient", "A backward of the run that failed reached these parameters.", None
)

_OBSERVED: dict[Symptom, str] = {
    "no-graph": "the loss has no graph, so no gradient reaches {who}",
    "unused": "no gradient leads from the loss to {who}",
    "unreduced": "no gradient reached {who} in the last iteration",
    "non-leaf": "an optimizer was given a tensor that it cannot train",
    "numpy": "NumPy was given a tensor that has a graph",
    "inference": "an op cannot save its input for backward",
    "none": "the `.grad` of {owner} is `None`",
    "intermediate": "the `.grad` of {owner} is `None`",
    "idle": "the optimizer of {who} had no new gradient in {steps}, so it trains nothing",
    "constant": "a term of the loss gives {who} no gradient",
    "orphan": "no module and no optimizer holds {who}",
    "forced": "the loss was forced to require grad, and no gradient reaches {who}",
    "starved": "no gradient reached {who} in {steps}",
    "replaced": "the optimizer holds the old {replaced}, and not the new one",
    "lost": "no gradient reaches {who} any more",
}
_WITHOUT_NAMES: dict[Symptom, str] = _OBSERVED | {
    "no-graph": "the loss has no graph",
    "unused": "no gradient leads from the loss to an input of `grad`",
    "orphan": "no module and no optimizer holds a `Parameter` that gets gradients",
    "forced": "the loss was forced to require grad, and no gradient reaches any parameter",
}
_REASONS: dict[Symptom, str] = {
    "no-graph": "Backward follows the graph from the loss, and this loss has none.",
    "unused": "`autograd.grad` needs a way through the graph from the loss to each input.",
    "unreduced": "DistributedDataParallel waits for every parameter's gradient.",
    "non-leaf": "An optimizer updates leaves, and only those get a `.grad`.",
    "numpy": "NumPy takes the values without their graph, so PyTorch refuses to hand them over.",
    "inference": "A tensor from inference mode keeps no count of writes, so no op may save it.",
    "none": "Only a leaf that requires grad gets a `.grad`, and only once a backward reaches it.",
    "intermediate": "Backward keeps the gradients of leaves, and drops those of results.",
    "idle": "An optimizer skips a parameter that has no gradient, and PyTorch raises nothing.",
    "constant": "Such a term changes the value of the loss, and none of its gradients.",
    "orphan": "`parameters()` finds only what a module has registered.",
    "forced": "Backward stops at a leaf, so it reaches no parameter from this loss.",
    "starved": "An optimizer skips a parameter that has no gradient, and PyTorch raises nothing.",
    "replaced": "An optimizer keeps the parameters that it was made with.",
    "lost": "The error is gone, but the gradient no longer flows where it did.",
}
_NEEDED: dict[Symptom, str] = {
    "no-graph": "backward finds no graph here",
    "unused": "the gradient is asked for here",
    "unreduced": "PyTorch notices in the next forward pass",
    "non-leaf": "the optimizer refuses it",
    "inference": "this op has to save it for backward",
    "none": "`.grad` is `None` here",
    "intermediate": "`.grad` is `None` here",
    "constant": "this backward gets nothing from that term",
    "orphan": "this backward gives it a gradient, which nothing uses",
    "forced": "backward starts from that leaf, and trains nothing",
}
_WITHOUT_A_LINE: dict[Symptom, Way] = {
    "inference": "inference-tensor",
    "intermediate": "intermediate",
}
_READS: tuple[Way, ...] = ("early", "flagless", "unreached")
_NOT_FOLLOWED = (
    "Values without a graph are followed only in the first iterations of new code. "
    "With --deep they are followed in every iteration."
)
_NOT_SEEN = (
    "The cut can lie in code that ran outside the check, in compiled code or on another thread, "
    "or the parameters can be frozen or take no part in the forward pass."
)


class NoGradientDiagnosis(FaultDiagnosis[NoGradient]):
    """The diagnosis of "element 0 of tensors does not require grad", and of its silent kin."""

    needs_restructuring = True  # every edit changes what is learned, so none joins another fault's

    def _decide(self) -> None:
        fault = self.fault
        names = [fault.names.get(parameter, "") for parameter in fault.parameters]
        self._who = self._name_parameters(names, fault.others)
        self.causes = (LOST_GRADIENT,) if fault.symptom == "lost" else ()
        self.culprits = tuple(cut.call for cut in fault.cuts if cut.call)
        self._unstepped = wording.among(fault.unstepped, [*fault.others, *fault.names.values()])
        # Then the cut can be right, as a target network's is.
        self._may_hold_the_wrong_model = bool(fault.idle and self._unstepped)
        self._blames_the_read = any(cut.way in _READS for cut in fault.cuts)

    def headline(self) -> str:
        fault = self.fault
        headlines = _OBSERVED if self._who else _WITHOUT_NAMES
        headline = headlines[fault.symptom].format(
            who=self._who or "some tensors",
            steps=counted(fault.steps, "step"),
            owner=self._owner_of_grad(),
            replaced=self._replaced(),
        )
        if fault.cuts and fault.symptom != "replaced":
            return f"{headline}: {what_it_does(fault.cuts[0])}"
        if fault.is_frozen:
            return f"{headline}: every parameter that ran is frozen"
        return headline

    def _owner_of_grad(self) -> str:
        if self.fault.names and self._blames_the_read:
            return wording.in_words(self.fault.names.values())
        node = self.fault.needed.node if self.fault.needed else None
        return f"`{ast.unparse(node.value)}`" if isinstance(node, ast.Attribute) else "a tensor"

    def _replaced(self) -> str:
        node = self.culprits[0].node if self.culprits else None
        if isinstance(node, ast.Attribute | ast.Subscript):
            return f"`{ast.unparse(node)}`"
        return "parameter"

    def reason(self) -> str:
        return _REASONS[self.fault.symptom]

    def advice(self) -> str:
        fault = self.fault
        if fault.symptom == "non-leaf" and not any(cut.way == "computed" for cut in fault.cuts):
            return "Give the optimizer the leaves that this tensor is computed from."
        if fault.cuts:
            first = fault.cuts[0]
            # Once the first cut is gone, the others that are on its way still stop the gradient.
            advice = " ".join(dict.fromkeys(map(advice_for, (first, *first.later))))
            if self._may_hold_the_wrong_model:
                return f"{self._for_another_model()} If it holds the right ones: {advice}"
            return advice
        if fault.idle:
            return self._advice_for_idle(fault.idle)
        way = "frozen" if fault.is_frozen else _WITHOUT_A_LINE.get(fault.symptom)
        if fault.suspects and fault.suspects[0].way == "unflagged":
            way = "unflagged"
        if way:
            return advice_for(Cut(way, None))
        if fault.symptom == "orphan":
            return (
                "Keep the `Parameter` itself in an attribute of the model or in an "
                "`nn.ParameterList`, or give it to the optimizer."
            )
        return (
            "Check that the parameters require grad and are used. Then find the first tensor on "
            "their way to the loss whose `grad_fn` is `None`."
        )

    def _advice_for_idle(self, idle: IdleOptimizer) -> str:
        if not idle.had_backward:
            return "Call `backward()` on the loss before the step."
        if idle.was_cleared:
            return advice_for(Cut("cleared", None))
        if idle.is_frozen and not idle.holds_parameters:
            return "Call `.requires_grad_()` on the optimizer's tensors, before the forward pass."
        if self._unstepped:
            return self._for_another_model()
        if idle.is_frozen:
            return advice_for(Cut("frozen", None))
        return "Compute the loss before this step from the parameters that the optimizer holds."

    def _for_another_model(self) -> str:
        return (
            f"If this optimizer is meant to train {self._unstepped}, make it from those "
            "parameters once the model is complete, and again whenever you rebuild the model."
        )

    def labels(self) -> Iterator[Event]:
        fault = self.fault
        events = [Event("cut", cut.call, what_it_does(cut)) for cut in fault.cuts]
        for later in (each for cut in fault.cuts for each in cut.later):
            if later.way != "forced":
                events.append(Event("also", later.call, f"then {what_it_does(later)}"))
        for cut in fault.cuts:
            if cut.rival is not None:
                events.append(Event("also", cut.rival, "this backward goes through the same graph"))
        for each in fault.suspects:
            events.append(Event("suspect", each.call, f"{what_it_does(each)}, perhaps on purpose"))
        blamed = {str(call.place) for call in self.culprits}
        if fault.forced_at and str(fault.forced_at.place) not in blamed:
            events.append(Event("also", fault.forced_at, "this only silences PyTorch's error"))
        yield from sorted(events, key=lambda event: event.time)
        misses = f"this backward does not reach {wording.quoted(self.variables.name, 'them')}"
        if fault.idle:
            if not fault.idle.was_cleared:
                yield Event("also", fault.needed, misses)
            who = self._who or "its tensors"
            yield Event("needed", fault.step, f"this step has no gradient for {who}")
        elif not self._blames_the_read:
            yield Event("needed", fault.needed, _NEEDED.get(fault.symptom, misses))
        if fault.symptom == "replaced":
            yield Event("needed", fault.step, "this step updates neither the old one nor the new")

    def notes(self) -> Iterator[str]:
        fault = self.fault
        if fault.cuts and not self.culprits and fault.cuts[0].way == "inference":
            yield "The line that switched inference mode on is not known."
        elif fault.cuts and not self.culprits:
            yield "Grad mode was already off when the check began, so that line is not known."
        elif fault.suspects and not fault.cuts:
            yield "Several lines keep the gradient back, and which one is the slip is not known."
        elif fault.idle:
            if fault.idle.is_frozen:
                yield "None of its tensors requires grad."
            if self._unstepped:
                yield f"The gradients go to {self._unstepped}, which no step updates."
        elif fault.symptom in ("non-leaf", "inference", "none", "intermediate") and not fault.cuts:
            yield "The line that made the tensor is not known. It may have run outside the check."
        elif not (fault.cuts or fault.is_frozen or fault.symptom == "orphan"):
            why = _NOT_SEEN if fault.was_followed else _NOT_FOLLOWED
            yield f"The line that keeps the gradient back is not known. {why}"
        if fault.symptom in ("starved", "lost", "constant") and self.culprits:
            yield "If this is deliberate, end the line with `# autograd-check: ignore`."

    def _is_deliberate(self) -> bool:
        """One deliberate cut is enough for the gradient not to be expected."""
        fault = self.fault
        calls: list[TorchCall | None] = [*self.culprits] or [cut.call for cut in fault.suspects]
        if fault.idle:
            calls.append(fault.step)
        if fault.symptom == "intermediate":
            calls.append(fault.needed)
        return any(map(self._is_vouched_for, calls))

    def proposals(self, writes: Sequence[TorchCall]) -> list[Proposal]:
        if self._may_hold_the_wrong_model and self.fault.cuts:
            self.attempt.decline("the cut may be right, and the optimizer hold the wrong model")
            return []
        edit = self.attempt(cuts.edit_for, self.fault)
        return [edit] if edit else []
