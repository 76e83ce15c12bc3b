"""What a line does to keep a gradient back, and the one thing to do about it."""

import ast
from typing import NamedTuple

from inplace_magic.diagnose.wording import op_name
from inplace_magic.source import syntax
from inplace_magic.trace import Cut, Way

_LONGEST_CALLEE = 30


class CutWords(NamedTuple):
    """`{it}` stands for the call, as the user wrote it."""

    does: str  # a clause
    advice: str


_KEEP_THE_TENSOR = "Compute the loss from the tensor itself"
_WORDS: dict[Way, CutWords] = {
    "detach": CutWords(
        "{it} gives a tensor with no graph",
        f"{_KEEP_THE_TENSOR}. Detach only what is logged, kept, or given to a loss that must not "
        "train these parameters.",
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
        "the parameters are frozen here",
        "Leave `requires_grad` on for the parameters that are to be trained, or switch it on "
        "before the forward pass.",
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
    "cleared": CutWords(
        "the gradients are cleared between their backward and their step",
        "Clear the gradients before the backward, and not between it and the step.",
    ),
    "constant": CutWords(
        "on this branch it is a constant",
        "Skip the backward and the step for such a batch. Under DistributedDataParallel, where "
        "every rank must take them, compute the zero from the model's output: `output.sum() * 0`.",
    ),
    "unflagged": CutWords(
        "{it} makes a tensor that does not require grad",
        "Make the tensor whose gradient you want with `requires_grad=True`.",
    ),
    "computed": CutWords(
        "this gives the result of an op, and no leaf",
        "Compute the starting value first, and make it a leaf last, with "
        "`.detach().requires_grad_()`.",
    ),
    "intermediate": CutWords(
        "this gives the result of an op, and no leaf",
        "Call `.retain_grad()` on that tensor before the backward.",
    ),
    "rebound": CutWords(
        "the update makes a new tensor, in place of the leaf",
        "Update the leaf in place under `torch.no_grad()`, as with `-=` and `clamp_`, and then set "
        "its `.grad` to `None`.",
    ),
    "converted": CutWords(
        "{it} gives a plain tensor, which a module does not register",
        "Convert the value first, and wrap the result in `nn.Parameter`.",
    ),
    "inference-tensor": CutWords(
        "it was made in inference mode",
        "Use `torch.no_grad()` in place of inference mode for what training reads later.",
    ),
    "refused": CutWords(
        "autograd cannot follow a value through NumPy",
        "If the result goes into a loss, compute it with torch's functions. `.detach()` is right "
        "only for a value that you just log or plot, since no gradient passes it.",
    ),
    "early": CutWords(
        "no backward has run since it was made or cleared",
        "Read the gradient after the backward, and before it is cleared.",
    ),
    "flagless": CutWords(
        "the tensor does not require grad",
        "Call `.requires_grad_()` on it, before the loss is computed from it.",
    ),
    "unreached": CutWords(
        "no backward has reached this tensor",
        "If it is meant to learn, compute the loss from it. If not, skip the tensors whose `.grad` "
        "is `None`.",
    ),
}
_REPLACED_IN_FORWARD = (
    "In `forward`, keep the computed weight in a local variable, and leave the parameter in place."
)
_BESIDE_A_RIVAL = (
    "Here another backward needs the same graph. So move the cut to that loss, if it should not "
    "train these parameters, or else give each loss a forward pass of its own."
)


def what_it_does(cut: Cut) -> str:
    return _WORDS[cut.way].does.format(it=_spelled(cut))


def advice_for(cut: Cut) -> str:
    if cut.way == "replaced" and cut.call is not None and cut.call.modules:
        return _REPLACED_IN_FORWARD
    if cut.rival is not None:
        return f"{_WORDS[cut.way].advice} {_BESIDE_A_RIVAL}"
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
