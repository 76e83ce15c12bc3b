"""The texts of the errors that a check explains."""

from __future__ import annotations

import re

from inplace_magic.trace import Refusal, Symptom

VERSION_ERROR = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)
NAMES_AN_OP = "which is output"  # in a version error, if an op made the tensor
# PyTorch refuses to read a view, because of an earlier write to its base.
REFUSED_READ = "its base or another view of its base has been modified inplace"
TOO_SMALL_A_TARGET = "doesn't match the broadcast shape"  # for the result of `x += y`
FREED_STORAGE = "out of bounds for storage of size 0"  # of a saved weight that FSDP2 has freed
FREED_ERROR = "Trying to backward through the graph a second time"
_NON_LEAF_ERROR = "can't optimize a non-leaf Tensor"
_MARK = "inplace_magic_seen"
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")
_IN_PLACE = re.compile(r"\bin-?place\b", re.IGNORECASE)

# What PyTorch says in a `RuntimeError` about a gradient that is missing.
_SYMPTOMS: dict[Symptom, str] = {
    "no-graph": "of tensors does not require grad and does not have a grad_fn",
    "unused": "appears to not have been used in the graph",
    "unreduced": "Expected to have finished reduction in the prior iteration",
    "numpy": "Can't call numpy() on Tensor that requires grad",
    "inference": "Inference tensors cannot be saved for backward",
}

# What PyTorch says when it refuses a write. The first match wins.
_REFUSALS: dict[Refusal, str] = {
    "leaf-view": "a view of a leaf Variable that requires grad is being used in an in-place",
    "leaf": "a leaf Variable that requires grad is being used in an in-place",
    "leaf-dirty": "a leaf Variable that requires grad has been used in an in-place",
    "multi-view": "output of a function that returns multiple views",
    "function-view": "This view was created inside a custom Function",
    "no-grad-view": "view was created in no_grad mode",
    "inference-view": "view was created in inference mode",
    "inference": "Inplace update to inference tensor",
    "expanded": "more than one element of the written-to tensor refers to a single memory",
    "overlap": "some elements of the input tensor and the written-to tensor refer to a single",
    "out": "functions with out=... arguments don't support automatic differentiation",
    "resize": "cannot resize variables that require grad",
    "detach-view": "Can't detach views in-place",
    "captured": "that would mutate a captured Tensor",
    "unbatched": "vmap: inplace arithmetic(self, *extra_args) is not possible",
    "unbatched-statistics": "Batch norm got a batched tensor as input while the running_mean",
}


def is_autograd_error(error: BaseException) -> bool:
    """Whether this is one of the errors that a check explains."""
    if is_explained(error) or is_non_leaf_error(error):
        return True
    if not isinstance(error, RuntimeError):
        return False
    message = str(error)
    is_in_a_table = bool(symptom_in(message) or refusal_in(message))
    return is_in_a_table or VERSION_ERROR in message or FREED_ERROR in message


def mark_explained(error: BaseException) -> None:
    setattr(error, _MARK, True)


def is_explained(error: BaseException) -> bool:
    return _MARK in vars(error)


def is_non_leaf_error(error: BaseException) -> bool:
    return type(error) is ValueError and _NON_LEAF_ERROR in str(error)


def is_about_none(error: BaseException) -> bool:
    """Whether Python or torch has raised because it was given `None`."""
    return type(error) in (AttributeError, TypeError) and "NoneType" in str(error)


def speaks_of_a_write(message: str) -> bool:
    """Whether an error may be about a write, in words that are not known here."""
    return _IN_PLACE.search(message) is not None


def symptom_in(message: str) -> Symptom | None:
    return next((symptom for symptom, words in _SYMPTOMS.items() if words in message), None)


def refusal_in(message: str) -> Refusal | None:
    return next((refusal for refusal, words in _REFUSALS.items() if words in message), None)


def versions_in(message: str) -> tuple[int, int] | None:
    """The version that was found, and the one that was expected."""
    match = _VERSIONS.search(message)
    if match is None:
        return None
    return int(match[1]), int(match[2])


def without_hint(message: str) -> str:
    """The part of a version error that is the same wherever it is raised."""
    return message.partition(" Hint")[0]
