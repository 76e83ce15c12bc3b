"""A loss, a weight or a gradient is NaN or infinite."""

from collections.abc import Iterator

from inplace_magic.diagnose.labels import Event
from inplace_magic.kinds.base import FaultDiagnosis
from inplace_magic.trace import BadValues, NonFinite, NonFinitePlace

_OBSERVED: dict[NonFinitePlace, str] = {
    "loss": "the loss of backward {number:,} is not finite",
    "earlier-loss": "a loss was not finite {when}",
    "weights": "the weights of {who} stopped being finite {when}",
    "weights-at-start": "the weights of {who} were NaN before any step of this check",
    "gradients": "the gradients of {who} are not finite",
    "scaler": "the `GradScaler` keeps skipping the step, since the gradients are not finite",
}
_DIVISIONS = ("div", "truediv", "true_divide", "rdiv", "rtruediv")
# For each op that is not finite everywhere, the test for where its value and its slope are, and an
# operand that passes. Its pole is at 0 where that operand is 1, and at 1 or -1 where it is 0.
_DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "pow"), ("x > 0", 1.0)),
    **dict.fromkeys(("acos", "asin", "arccos", "arcsin", "atanh"), ("x.abs() < 1", 0.0)),
    **dict.fromkeys(_DIVISIONS, ("divisor != 0", 1.0)),
    "reciprocal": ("x != 0", 1.0),
    "log1p": ("x > -1", 0.0),
    "exp": ("x.exp().isfinite()", 0.0),
}
_SOFTMAXES = ("softmax", "log_softmax", "logsumexp")
_DECOMPOSITIONS = ("linalg_eigh", "linalg_eig", "linalg_svd", "svd")
# By the op and those before it, nearest first.
_STABLE_FORMS = {
    ("log", "softmax"): "`log_softmax` in place of `softmax` and `log`",
    ("log", "sigmoid"): "`F.logsigmoid(x)` in place of `log(sigmoid(x))`",
    ("log", "rsub", "sigmoid"): "`F.logsigmoid(-x)` in place of `log(1 - sigmoid(x))`",
    ("sqrt", "var"): "`std` in place of `var` and `sqrt`",
    ("sqrt", "sum", "square"): "`torch.linalg.vector_norm` in place of `square`, `sum` and `sqrt`",
}
_ROUNDING = 1e-3  # of a sum that should have been 0
_KEEP_POSITIVE = (
    "If this is a variance or a scale, make it positive where it is computed, with `F.softplus` "
    "or `exp`."
)
_MASKED_LOGITS = (
    " But a logit of -inf still gives -inf. Replace those results before you multiply by them, "
    "with `torch.where(logs.isinf(), 0.0, logs)`."
)


class NonFiniteDiagnosis(FaultDiagnosis[NonFinite]):
    """PyTorch raises nothing for it."""

    def _decide(self) -> None:
        fault = self.fault
        self._who = self._name_parameters(fault.names, fault.others)
        if fault.source:
            self.culprits, self._op = (fault.source,), fault.source.op.strip("_")
            self.attempt.decline("only you know what those elements should be")
        else:
            self.culprits, self._op = (), ""
            self.attempt.decline("the line that made it is not known")

    def headline(self) -> str:
        fault, who = self.fault, self._who or "some parameters"
        told = _OBSERVED[fault.place].format(who=who, when=self._when(), number=fault.backwards)
        if fault.place == "loss" and fault.names:
            told += f", nor are the gradients of {who}"
        return f"{told}: {self._what_happened(fault.values)}" if fault.values else told

    def _when(self) -> str:
        first, last = self.fault.finite_at + 1, self.fault.steps
        if not last:
            return f"by backward {self.fault.backwards:,}"
        return f"at step {last:,}" if first >= last else f"between steps {first:,} and {last:,}"

    def _what_happened(self, values: BadValues) -> str:
        result = "NaN" if values.has_nan else "an infinity"
        if self._op == "step":
            return f"the step itself made {result} from finite gradients"
        if values.nan_from_data:
            return f"a NaN in the data enters the graph at `{self._op}`"
        op = f"`{self._op}`"
        if values.operands:
            op += " of " + " and ".join(f"{operand:.4g}" for operand in values.operands)
        if values.is_of_nothing:
            op += " over no elements"
        if not values.in_gradient:
            return f"{op} gives {result}"
        if _is_at_a_pole(self._op, values):
            return f"{op} has an infinite slope"
        return f"the backward of {op} gives {result}"

    def reason(self) -> str:
        if self.fault.mask:
            return (
                "A mask cleans the forward and sends those elements a gradient of zero. Backward "
                "still multiplies that zero by a slope that is not finite, which gives NaN."
            )
        if self.fault.place == "loss" and not self.fault.names:
            return (
                "Its gradients were still finite. But any sum of losses is lost, and if the loss "
                "has overflowed, the weights soon follow."
            )
        if self.fault.place == "scaler":
            return "A skipped step changes no weight, so the model does not learn."
        return "A NaN spreads to all that is computed from it, and a weight that is NaN stays so."

    def advice(self) -> str:
        values = self.fault.values
        if self.fault.place == "weights-at-start":
            return "Make the model and its optimizer anew, and check their training with --deep."
        if values is None and self.fault.was_followed:
            return (
                "No op that was seen has made it. Look at hooks, at the values that an update is "
                "given, and at compiled code, which --eager opens."
            )
        if values is None:
            return "Start again from finite weights, and add --deep to get the line that does it."
        return _advice(self._op, values, is_masked=self.fault.mask is not None)

    def labels(self) -> Iterator[Event]:
        fault, values = self.fault, self.fault.values
        if values is not None:
            part = (
                "gradient" if values.in_gradient else "weight" if self._op == "step" else "result"
            )
            share = f"{values.count:,} of {values.total:,} elements of its {part}"
            share = f"its {part}" if values.total == 1 else share
            verb = "is" if values.count == 1 else "are"
            yield Event("source", fault.source, f"{share} {verb} not finite")
        yield Event("mask", fault.mask, "this hides it, in the forward only")
        if self._op == "step":
            return
        is_after_backward = values is not None and values.in_update
        if (fault.source or not fault.step) and not is_after_backward:
            yield Event("needed", fault.needed, self._at_the_backward())
        yield Event("also", fault.step, "they are not finite after this step")

    def _at_the_backward(self) -> str:
        if self.fault.place == "loss":
            return "this loss is not finite"
        if self.fault.source:
            return f"this takes it to {self._who or 'the parameters'}"
        return "the latest backward"

    def notes(self) -> Iterator[str]:
        source, values, needed = self.fault.source, self.fault.values, self.fault.needed
        around = needed.loops if needed else set()
        numbers = [x.number for x in source.iterations if x.loop in around] if source else []
        if numbers:
            yield f"It was made in iteration {numbers[-1]:,}, counting from 1."
        if values and values.in_gradient:
            yield "Its value is fine, and only its gradient goes wrong."

    def _is_deliberate(self) -> bool:
        return self._is_vouched_for(self.fault.source or self.fault.step or self.fault.needed)


def _advice(op: str, values: BadValues, *, is_masked: bool) -> str:
    if op == "step" and values.dtype == "float16":
        return (
            "Keep the parameters in float32, and run the forward under `torch.autocast`. In "
            "float16 an optimizer's small numbers, such as Adam's `eps`, round to zero."
        )
    if values.nan_from_data:
        return (
            "If an earlier line has computed that NaN, as `std` does of one element, repair that "
            "line. If values are missing, take a mask with `data.isfinite()`, clean them before "
            "this line with `data = data.nan_to_num()`, and leave them out with the mask."
        )
    for chain, form in _STABLE_FORMS.items():
        if (op, *values.feeders)[: len(chain)] == chain:
            advice = f"Use {form}. It computes the same, and stays finite there."
            return advice + _MASKED_LOGITS if "softmax" in chain else advice
    if values.is_of_nothing:
        return "Leave the term out when it has no elements, as `x.sum() / max(x.numel(), 1)` does."
    if op == "exp" and not values.has_nan and not values.has_overflowed:
        return (
            "The exponent is too large. Use `softmax`, `logsumexp` or `F.softplus`, if one of them "
            "is what you compute. They never form that power."
        )
    if values.has_overflowed and not _is_at_a_pole(op, values):
        if values.dtype == "float16":
            return "The values are too large for float16. Run this op in float32 or bfloat16."
        return "The values have grown too large. Lower the learning rate, or scale the inputs."
    if op in _DECOMPOSITIONS and values.in_gradient:
        return (
            "The gradient of the vectors does not exist where two values are equal. Use only the "
            "values, as from `eigvalsh` or `svdvals`, or keep such a matrix from arising."
        )
    guard = _domain_of(op, values)
    if guard is None:
        return "Keep this op's inputs where it and its gradient are finite."
    domain, harmless = guard
    operand = domain.split()[0].partition(".")[0]
    line = f"{operand} = torch.where(kept, {operand}, {harmless})"
    if is_masked:
        return (
            f"Mask the input too, and leave the mask on the result. Put `{line}` before the op, "
            "where `kept` is false for the elements that the mask discards."
        )
    remedy = (
        f"Guard both sides of the op. Put `kept = {domain}` and `{line}` before it. After it, give "
        "the other elements their value with `torch.where(kept, result, value)`."
    )
    if domain == "x > 0" and values.operands and values.operands[0] < -_ROUNDING:
        return f"{_KEEP_POSITIVE} Only if such elements are meant to be left out: {remedy}"
    return remedy


def _is_at_a_pole(op: str, values: BadValues) -> bool:
    if op in _DIVISIONS:
        return values.operands[1:2] == (0,)
    if op not in _DOMAINS or op == "exp" or not values.operands:
        return False
    _, harmless = _DOMAINS[op]
    return abs(values.operands[0]) == 1 - harmless


def _domain_of(op: str, values: BadValues) -> tuple[str, float] | None:
    """As in `_DOMAINS`. The test begins with the name of the operand."""
    if op in _SOFTMAXES and values.has_nan:
        return "x.isfinite().any(dim, keepdim=True)", 0.0
    if op == "pow" and values.operands[1:] and values.operands[1].is_integer():
        return _DOMAINS["reciprocal"]
    if op == "mul" and values.was_given:
        return "infinite_factor.isfinite()", 0.0
    return _DOMAINS.get(op)
