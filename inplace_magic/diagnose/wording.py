"""How ops and variables are named in a sentence, and why each op's backward needs a tensor."""

from __future__ import annotations

import re

from inplace_magic.trace import Saving, TensorFacts, TorchCall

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


def saver(saving: Saving) -> str:
    """The op that saved, or for an unchecked graph what its node's name says of it."""
    if saving.call and saving.call.op != "backward":
        return op_name(saving.call)
    node = (saving.node or "").rpartition("::")[2].partition("Backward")[0]
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node).lower() or "an earlier op"


def why_saved(saving: Saving, tensor: TensorFacts | None) -> str:
    op = saver(saving)
    if tensor and tensor.owner == "buffer" and "norm" in op:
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
