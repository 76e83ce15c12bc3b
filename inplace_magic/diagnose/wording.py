"""The words that the kinds of fault share: for ops, for parameters, and for what was not seen.

Many notes say what the check did not see, so that the reader does not take silence for innocence.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from inplace_magic.errors import OWN_FAULT
from inplace_magic.quantities import counted, format_bytes, listed
from inplace_magic.report import BackwardLine, LineFlows, StepLine
from inplace_magic.source.lookup import Document, Place
from inplace_magic.trace import Flows, Overwritten, SavedMutated, Saving, TorchCall, Trace

_SPOKEN = {
    "__getitem__": "indexing",
    "__setitem__": "index assignment",
    "__rdiv__": "div",
    "__rtruediv__": "div",
    "__iter__": "unbind",
    "data": ".data =",
    "set_real": ".real =",
    "set_imag": ".imag =",
}

_FROM_INPUT = "{op}'s gradient is computed from the values that it was given"
_FROM_RESULT = "{op}'s gradient is computed from its result"
_PRODUCT = "The gradient of each factor of {op} is computed from the other factor"
_LAYER = "{op} needs its input for the weight's gradient, and its weight for the input's"
_POSITIONS = "{op} needs the indices to send each gradient to the element that it came from"
_NORM = "{op} needs its input and its weight to differentiate through the mean and the variance"
_LOSS = "{op}'s gradient is computed from both the prediction and the target"
_DIVISION = "The gradient of a division is computed from its numerator and its divisor"

# By the op as the user called it. `{op}` is its name.
_BY_OP = {
    **dict.fromkeys(("sigmoid", "tanh", "exp", "sqrt", "rsqrt", "reciprocal"), _FROM_RESULT),
    **dict.fromkeys(("softmax", "log_softmax", "tan", "expm1"), _FROM_RESULT),
    **dict.fromkeys(("mul", "matmul", "mm", "bmm", "mv", "dot", "einsum", "outer"), _PRODUCT),
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "addmm"), _LAYER),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _LAYER),
    **dict.fromkeys(("layer_norm", "group_norm", "batch_norm", "instance_norm"), _NORM),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "cross_entropy", "nll_loss"), _LOSS),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), _LOSS),
    "relu": "relu passes the gradient only where its result was positive",
    "div": _DIVISION,
    "pow": "The gradient of a power is computed from its base",
    "square": "The gradient of a square is twice its input",
    "log": "log's gradient is one over its input",
    "abs": "abs's gradient is the sign of its input",
    "norm": "norm's gradient is its input divided by its result",
    "clamp": "clamp passes the gradient only where its input lay within the bounds",
}
_LAYERS_INPUT = "{op} needs its input for its weight's gradient"
_LAYERS_WEIGHT = "{op} needs its weight for its input's gradient"
# For a sentence that speaks of several operands, by autograd's name for the one that was spoiled.
_BY_OPERAND: dict[tuple[str, str | None], str] = {
    **{(_LAYER, slot): _LAYERS_INPUT for slot in ("input", "self", "mat1")},
    **{(_LAYER, slot): _LAYERS_WEIGHT for slot in ("weight", "mat2")},
    (_NORM, "input"): "{op} needs its input to differentiate through the mean and the variance",
    (_NORM, "weight"): _LAYERS_WEIGHT,
    (_LOSS, "self"): "{op} keeps the prediction for its gradient",
    (_LOSS, "result"): "{op}'s gradient is computed from the log-probabilities",
    (_LOSS, "target"): "{op}'s gradient is computed from the target",
    (_LOSS, "weight"): "{op}'s gradient is scaled by its weights",
    (_DIVISION, "self"): "The divisor's gradient is computed from the numerator",
    (_DIVISION, "other"): "The gradient of a division is computed from its divisor",
}
# By autograd's name for the saved tensor, which decides where it is one of these.
_BY_SLOT = {
    **dict.fromkeys(("indices", "index"), _POSITIONS),
    **dict.fromkeys(("mask", "condition"), "{op} needs the mask to tell where the gradient passes"),
    **dict.fromkeys(
        ("running_mean", "running_var"), "{op} keeps its running statistics for backward"
    ),
}

SourceLine = tuple[str, int]  # a document's key, and a line in it

MAX_MODULES = 3
_NAME_PART = re.compile(r"\[[^\]]*\]|[^.\[]+")


def quoted(name: str | None, otherwise: str = "a tensor") -> str:
    if not name:
        return otherwise
    return f"`{name}`"


def how_far_off(error: float, *, at_worst: bool) -> str:
    """`error` is relative to the true value."""
    if error >= 100:
        return "off by more than 100 times its true size"
    if error < 0.0001:
        return "off by less than 0.01%"
    percent = f"{100 * error:,.0f}" if error >= 0.1 else f"{100 * error:.2g}"
    return f"off by up to {percent}%" if at_worst else f"off by {percent}%"


def op_name(call: TorchCall) -> str:
    if call.op in _SPOKEN:
        return _SPOKEN[call.op]
    if call.op.endswith("__"):
        return call.op.strip("_")
    return call.op


def overwritten_here(write: TorchCall) -> str:
    """An optimizer's kernel means nothing to the reader of `optimizer.step()`."""
    if write.op == "backward":
        return "overwritten here: it is a `.grad`, which backward adds to"
    if write.runs_inside("optimizer"):
        return "overwritten here, by the optimizer's step"
    return f"overwritten here ({op_name(write)})"


def on_versions(fault: Overwritten) -> Iterator[str]:
    """What ties the finding to PyTorch's own message."""
    if fault.severity != "error" or fault.unseen_writes or not fault.writes:
        return
    if None not in (fault.expected, fault.found):
        ops = listed(list(dict.fromkeys(op_name(write.call) for write in fault.writes)))
        yield f"In PyTorch's terms, {ops} moved it from version {fault.expected} to {fault.found}."


def saver(saving: Saving) -> str:
    """The op that saved, or for an unchecked graph what its node's name says of it."""
    if saving.call and saving.call.op != "backward":
        return op_name(saving.call)
    node = (saving.node or "").rpartition("::")[2].partition("Backward")[0]
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node).lower() or "an earlier op"


def why_saved(fault: Overwritten) -> str:
    saving, op = fault.saving, saver(fault.saving)
    if fault.tensor and fault.tensor.owner == "buffer" and "norm" in op:
        sentence = _BY_SLOT["running_mean"]
    elif saving.slot in _BY_SLOT:
        sentence = _BY_SLOT[saving.slot]
    elif op.rstrip("_") in _BY_OP:
        sentence = _BY_OP[op.rstrip("_")]
        sentence = _BY_OPERAND.get((sentence, saving.slot), sentence)
    elif saving.is_result:
        sentence = _FROM_RESULT
    else:
        sentence = _FROM_INPUT
    return f"{sentence.format(op=op)}."


def about_run(trace: Trace) -> Iterator[str]:
    """The notes that several kinds of fault share, and those about the whole run."""
    if trace.options.keep_going and any(fault.traits.culprit == "write" for fault in trace.faults):
        yield from _departure(trace)
        yield f"The copies for --keep-going took {format_bytes(trace.copied_bytes)} at their peak."
    if trace.options.eager:
        yield "--eager ran any compiled code uncompiled, so results can differ from a plain run's."


def reasons_for_doubt(trace: Trace) -> Iterator[str]:
    for message in trace.unexplained:
        yield f'PyTorch raised an error that this check cannot explain ("{message}")'
    if any(note.startswith(OWN_FAULT) for note in trace.notes):
        yield OWN_FAULT


def _departure(trace: Trace) -> Iterator[str]:
    for fault in trace.faults:
        if isinstance(fault, SavedMutated) and fault.true_gradient:
            where = ""
            if fault.needed and fault.needed.place:
                where = f" at {fault.needed.place}"
            yield (
                f"Plain PyTorch would have stopped{where}. --keep-going "
                "gave backward the values as they were saved, which departs from a plain run."
            )
            return


def on_saving(
    save: TorchCall | None, culprits: Sequence[TorchCall], verb: str, needed: TorchCall | None
) -> Iterator[str]:
    """`verb` is what the culprits did to the saved tensor."""
    if save is None:
        yield "The op that saved it ran outside the check, so its line is not known."
    if save is None or not culprits:
        return
    iterations = save.differing_iterations(culprits[0])
    if iterations is None and needed is not None:
        iterations, verb = save.differing_iterations(needed), "needed"
    if iterations is not None:
        first, later = (iteration.number for iteration in iterations)
        yield f"It was saved in iteration {first} and {verb} in iteration {later}, counting from 1."


def hidden_code(culprits: Sequence[TorchCall], trace: Trace, *, unseen: bool) -> Iterator[str]:
    """`unseen` is whether some write is missing from `culprits`."""
    may_be_compiled = unseen or any(call.runs_inside("compiler") for call in culprits)
    if may_be_compiled and trace.compiled and not trace.options.eager:
        yield "Writes inside `torch.compile` cannot be seen. Add --eager to get their lines."
    for call in culprits:
        if call.place is None and call.edited_place is None:
            yield f"The write (`{call.op}`) was made by code whose source is not available."


def edited_files(calls: Sequence[TorchCall]) -> Iterator[str]:
    places = filter(None, (call.edited_place for call in calls))
    for label in dict.fromkeys(place.label for place in places):
        yield (
            f"{label} has changed since it was imported, so none of its lines is blamed. Restart "
            "Python, or reload the module and make its objects anew, and run the check again."
        )


def by_line(flows: Flows, documents: dict[str, Document]) -> LineFlows:
    """A line that runs under several callers counts once. Its document joins `documents`."""
    reached: dict[SourceLine, set[int]] = {}
    positions: dict[int, int] = {}  # of each site's line, among those
    for backward in flows.backwards:
        if line := cite(backward.place, documents):
            reached.setdefault(line, set()).update(backward.reaches)
            positions[backward.site] = list(reached).index(line)
    updated: dict[SourceLine, set[int]] = {}
    used: dict[SourceLine, set[int]] = {}
    for step in flows.steps:
        if line := cite(step.place, documents):
            updated.setdefault(line, set()).update(step.updates)
            used.setdefault(line, set()).update(positions[x] for x in step.uses if x in positions)
    backwards = [BackwardLine(*line, _names(flows, reached[line])) for line in reached]
    steps = [StepLine(*at, _names(flows, updated[at]), tuple(sorted(used[at]))) for at in updated]
    return LineFlows(tuple(backwards), tuple(steps))


def modules_of(names: Collection[str], others: Iterable[str]) -> list[str]:
    """The paths of these parameters. A module stands for them if none of the others is in it."""
    partial = {path for name in others for path in paths_of(name)}
    wholes = set()
    for name in names:
        wholes.add(next((path for path in paths_of(name) if path not in partial), name))
    return sorted(wholes)


def by_module(flows: Flows, parameters: Collection[int]) -> str:
    """These parameters in a few words."""
    names = {flows.names[parameter] for parameter in parameters if parameter in flows.names}
    unnamed = sum(parameter not in flows.names for parameter in parameters)
    return among(names, flows.names.values(), unnamed)


def among(names: Collection[str], every: Iterable[str], unnamed: int = 0) -> str:
    """These parameters in words, by the largest modules that have no other of `every`."""
    return in_words(modules_of(names, set(every).difference(names)), unnamed)


def in_words(paths: Iterable[str], unnamed: int = 0) -> str:
    words = [f"`{path}`" for path in paths]
    if len(words) > MAX_MODULES + 1:
        words[MAX_MODULES:] = [f"{len(words) - MAX_MODULES} more"]
    if unnamed:
        words.append(counted(unnamed, "unnamed tensor"))
    return listed(words)


def paths_of(name: str) -> list[str]:
    """`net`, `net.0` and `net.0.bias`, for the last of these."""
    return [name[: part.end()] for part in _NAME_PART.finditer(name)]


def cite(place: Place | None, documents: dict[str, Document]) -> SourceLine | None:
    if place is None or place.document is None:
        return None
    documents.setdefault(place.document.key, place.document)
    return place.document.key, place.line


def _names(flows: Flows, parameters: Iterable[int]) -> tuple[str, ...]:
    return tuple(sorted({flows.names.get(each, f"<parameter {each}>") for each in parameters}))
