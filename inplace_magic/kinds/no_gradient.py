"""A gradient did not arrive: PyTorch raised for that, or some parameters never learn."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, assert_never

from inplace_magic.diagnose import wording
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.variables import Variables
from inplace_magic.diagnose.wording import op_name, quoted
from inplace_magic.diagnose.write_causes import TypedCause
from inplace_magic.edits import cuts
from inplace_magic.edits.repair import Choice
from inplace_magic.kinds import base
from inplace_magic.kinds.base import FaultDiagnosis
from inplace_magic.options import Options
from inplace_magic.quantities import counted
from inplace_magic.report import Cause
from inplace_magic.source import syntax
from inplace_magic.trace import Cut, NoGradient, Symptom, TorchCall, Trace, Way

_REASONS: dict[Symptom, str] = {
    "no-graph": "Backward follows the graph from the loss, and this loss has none.",
    "unused": "`autograd.grad` needs a way through the graph from the loss to each input.",
    "unreduced": "DistributedDataParallel waits for every parameter's gradient.",
    "forced": "Backward stops at a leaf, so it reaches no parameter from this loss.",
    "starved": "An optimizer skips a parameter that has no gradient, and PyTorch raises nothing.",
    "replaced": "An optimizer keeps the parameters that it was made with.",
    "lost": "The error is gone, but the gradient no longer flows where it did.",
}
_NEEDED: dict[Symptom, str] = {
    "no-graph": "backward finds no graph here",
    "unused": "the gradient is asked for here",
    "unreduced": "PyTorch notices in the next forward pass",
    "forced": "backward starts from that leaf, and trains nothing",
}
_NOT_FOLLOWED = (
    "Values without a graph are followed only in the first iterations of new code. "
    "With --deep they are followed in every iteration."
)
_NOT_SEEN = (
    "The cut can lie in code that ran outside the check, in compiled code or on another thread, "
    "or the parameters can be frozen or take no part in the forward pass."
)

_LONGEST_CALLEE = 30


@dataclass(frozen=True, eq=False, kw_only=True)
class NoGradientDiagnosis(FaultDiagnosis[NoGradient]):
    """The diagnosis of "element 0 of tensors does not require grad", and of its silent kin."""

    @classmethod
    def of(cls, fault: NoGradient) -> NoGradientDiagnosis:
        modules = wording.modules_of(fault.names.values(), fault.others)
        return cls(
            fault=fault,
            variables=Variables(modules[0] if len(modules) == 1 else None),
            causes=(LostGradient(),) if fault.symptom == "lost" else (),
            culprits=tuple(cut.call for cut in fault.cuts if cut.call),
        )

    @property
    def _who(self) -> str:
        """The parameters that go without, by module. Empty if none has a name."""
        fault = self.fault
        if not fault.names:
            return ""
        modules = wording.modules_of(fault.names.values(), fault.others)
        return wording.in_words(modules, len(fault.parameters) - len(fault.names))

    def headline(self) -> str:
        headline = self._observation()
        if self.fault.cuts and self.fault.symptom != "replaced":
            return f"{headline}: {what_it_does(self.fault.cuts[0])}"
        return headline

    def _observation(self) -> str:
        fault, who = self.fault, self._who
        match fault.symptom:
            case "no-graph":
                return "the loss has no graph" + (f", so no gradient reaches {who}" if who else "")
            case "unused":
                return f"no gradient leads from the loss to {who or 'an input of `grad`'}"
            case "unreduced":
                return f"no gradient reached {who or 'some parameters'} in the last iteration"
            case "forced":
                forced = "the loss was forced to require grad"
                return f"{forced}, and no gradient reaches {who or 'any parameter'}"
            case "starved":
                steps = counted(fault.steps, "step")
                return f"no gradient reached {who or 'some stepped parameters'} in {steps}"
            case "replaced":
                return f"the optimizer holds the old {self._replaced()}, and not the new one"
            case "lost":
                return f"no gradient reaches {who} any more"
            case _:
                assert_never(fault.symptom)

    def _replaced(self) -> str:
        node = self.culprits[0].node
        if isinstance(node, ast.Attribute | ast.Subscript):
            return f"`{ast.unparse(node)}`"
        return "parameter"

    def reason(self) -> str:
        return _REASONS[self.fault.symptom]

    def advice(self) -> str:
        if self.fault.cuts:
            first = self.fault.cuts[0]
            return " ".join(dict.fromkeys(map(advice_for, (first, *first.later))))
        return (
            "Check that the parameters require grad and are used. Then find the first tensor on "
            "their way to the loss whose `grad_fn` is `None`."
        )

    def labels(self) -> Iterator[Event]:
        fault = self.fault
        events = [Event("cut", cut.call, what_it_does(cut)) for cut in fault.cuts]
        for later in (each for cut in fault.cuts for each in cut.later):
            if later.way != "forced":
                events.append(Event("also", later.call, f"then {what_it_does(later)}"))
        for cut in fault.cuts:
            if cut.way == "dropped" and cut.call is not None:
                events += _overwriting(cut.call)
        for each in fault.suspects:
            events.append(Event("suspect", each.call, f"{what_it_does(each)}, perhaps on purpose"))
        blamed = {str(call.place) for call in self.culprits}
        if fault.forced_at and str(fault.forced_at.place) not in blamed:
            events.append(Event("also", fault.forced_at, "this only silences PyTorch's error"))
        yield from sorted(events, key=lambda event: event.call.time if event.call else 0)
        yield Event("needed", fault.needed, _NEEDED.get(fault.symptom, self._misses()))
        if fault.symptom == "replaced":
            yield Event("needed", fault.step, "this step updates neither the old one nor the new")

    def _misses(self) -> str:
        return f"this backward does not reach {quoted(self.variables.name, 'them')}"

    def notes(self, trace: Trace) -> Iterator[str]:
        fault = self.fault
        if fault.cuts and not self.culprits:
            yield "Grad mode was already off when the check began, so that line is not known."
        elif fault.suspects and not fault.cuts:
            yield "Several lines cut these parameters off, and which one is the slip is not known."
        elif not fault.cuts:
            why = _NOT_SEEN if fault.was_followed else _NOT_FOLLOWED
            yield f"The line that keeps the gradient back is not known. {why}"
        if fault.symptom in ("starved", "lost") and self.culprits:
            yield "If this is deliberate, end the line with `# autograd-check: ignore`."

    def is_accepted(self, options: Options) -> bool:
        fault = self.fault
        if fault.severity == "error":
            return False
        names = [fault.names.get(parameter, "") for parameter in fault.parameters]
        if base.lie_in_ignored_modules(names, options):
            return True
        # One deliberate cut is enough for the gradient not to be expected.
        calls = (*self.culprits, *(suspect.call for suspect in fault.suspects if not self.culprits))
        return any(call and base.are_deliberate([call], options) for call in calls)

    @property
    def needs_a_choice(self) -> bool:
        """Every edit changes what is learned, so none is joined with those of other faults."""
        return True

    def choices(self, writes: Sequence[TorchCall]) -> list[Choice]:
        edit = self.attempt(cuts.edit_for, self.fault)
        return [edit] if edit else []


def _overwriting(call: TorchCall) -> list[Event]:
    """The statement further down its block that binds a dropped result's variable again."""
    place = call.place
    statement = place.statement if place else None
    if place is None or place.document is None or not isinstance(statement, ast.Assign):
        return []
    name = ast.unparse(statement.targets[0])
    block = getattr(place.document.parents[statement], "body", [])
    if statement.value is not place.node or statement not in block:
        return []
    for later in block[block.index(statement) + 1 :]:
        if place.document.index.uses(later, name):
            break
        if syntax.binds(later, name) and syntax.is_simple(later):
            stack = (dataclasses.replace(place, line=later.lineno, node=later),)
            moved = dataclasses.replace(call, stack=stack, box=None, iterations=(), parts=())
            return [Event("also", moved, f"`{name}` gets another value before anything reads it")]
    return []


class CutWords(NamedTuple):
    """`{it}` stands for the call, as the user wrote it."""

    does: str  # a clause
    advice: str


_KEEP_THE_TENSOR = "Compute the loss from the tensor itself"
_WORDS: dict[Way, CutWords] = {
    "detach": CutWords(
        "{it} gives a tensor with no graph",
        f"{_KEEP_THE_TENSOR}, and detach only what is logged or kept.",
    ),
    "data": CutWords(
        "`.data` gives a tensor with no graph", f"{_KEEP_THE_TENSOR}, not its `.data`."
    ),
    "number": CutWords(
        "{it} makes a Python number of a tensor",
        f"{_KEEP_THE_TENSOR} with torch's functions, and take numbers out only to log them.",
    ),
    "numpy": CutWords(
        "the value goes through NumPy, which autograd does not follow",
        "Do this step with torch's functions, or in a `torch.autograd.Function` with a backward.",
    ),
    "tensor": CutWords(
        "{it} copies the values into a new tensor with no graph",
        "Join tensors with `torch.stack` or `torch.cat`, and convert one with `.to`.",
    ),
    "integer": CutWords(
        "{it} gives integers or booleans, which have no gradient",
        "Compute the loss from the scores before this step, or from a smooth stand-in for it.",
    ),
    "op": CutWords(
        "{it} gives a result that autograd does not follow",
        "Compute the loss with an op that has a derivative.",
    ),
    "grad-mode": CutWords(
        "grad mode is off for the forward pass",
        "Run the forward pass with grad mode on, and keep `torch.no_grad()` around the code that "
        "only evaluates or updates.",
    ),
    "inference": CutWords(
        "the forward pass runs in inference mode",
        "Run the forward pass that is trained on outside `torch.inference_mode()`.",
    ),
    "sample": CutWords(
        "{it} draws a sample that has no graph",
        "Use `rsample` if the distribution has one, or train on the sample's `log_prob`.",
    ),
    "leaf": CutWords(
        "{it} starts a new graph, apart from the one that made its value",
        "Use the computed tensor as it is. Wrap only what is trained, and only once.",
    ),
    "copy": CutWords(
        "{it} gives a copy with parameters of its own",
        "Compute the loss from the original parameters. `torch.func.functional_call` runs a module "
        "with weights that are computed from them.",
    ),
    "assigned": CutWords(
        "assigning to `.data` takes over the values, and not their graph",
        "Pass the computed weight to the op, or to `torch.func.functional_call`.",
    ),
    "checkpoint": CutWords(
        "a reentrant checkpoint records nothing unless one of its inputs requires grad",
        "Checkpoint with `use_reentrant=False`.",
    ),
    "derivative": CutWords(
        "{it} gives gradients that have no graph",
        "Pass `create_graph=True` to the `grad` whose result is a part of the loss.",
    ),
    "frozen": CutWords(
        "`requires_grad` is switched off here",
        "Leave the parameters that are to be trained out of this line.",
    ),
    "forced": CutWords(
        "this makes a new leaf, and does not bring a graph back",
        "Remove this line, and keep the graph from the parameters to the loss.",
    ),
    "dropped": CutWords(
        "the result of {it} goes into no loss",
        "Use that result in the loss. Check that its variable is the one that later lines read.",
    ),
    "replaced": CutWords(
        "this puts a new parameter in the model, which no optimizer steps",
        "Make the optimizer after this line.",
    ),
    "sibling": CutWords(
        "{it} makes a new tensor, and the loss is computed from the original",
        "Ask for the gradient of the original, and copy or index that gradient.",
    ),
    "unconnected": CutWords(
        "the loss is not computed from the leaf that is made here",
        "Make this leaf before the forward pass, and compute the loss from it.",
    ),
}
_REPLACED_IN_FORWARD = (
    "In `forward`, keep the computed weight in a local variable, and leave the parameter in place."
)


def what_it_does(cut: Cut) -> str:
    return _WORDS[cut.way].does.format(it=_spelled(cut))


def advice_for(cut: Cut) -> str:
    if cut.way == "replaced" and cut.call is not None and cut.call.modules:
        return _REPLACED_IN_FORWARD
    return _WORDS[cut.way].advice


def _spelled(cut: Cut) -> str:
    """`math.exp`, where torch only saw a `__float__`."""
    if cut.call is None:
        return "this"
    node = cut.call.node
    if isinstance(node, ast.Call) and syntax.called(node):
        callee = ast.unparse(node.func)
        if syntax.receiver(node) or len(callee) > _LONGEST_CALLEE:
            callee = syntax.called(node)
        return f"`{callee}`"
    if isinstance(node, ast.Compare):
        return "this comparison"
    return f"`{op_name(cut.call)}`"


@dataclass(frozen=True)
class LostGradient(TypedCause):
    """An edit has made the error go away, and a gradient with it."""

    name: ClassVar[str] = "lost-gradient"

    def reported(self) -> Cause:
        return Cause(self.name, "A backward of the run that failed reached these parameters.")
