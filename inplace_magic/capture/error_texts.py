"""What PyTorch says in the errors that a check explains."""

STALE = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)
FREED = "Trying to backward through the graph a second time"

# What PyTorch says when it refuses a write. The first match wins.
REFUSALS = {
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
}


def refusal_in(message: str) -> str | None:
    return next((key for key, words in REFUSALS.items() if words in message), None)


def is_autograd_error(error: BaseException) -> bool:
    """Whether this is one of the errors that a check explains."""
    if not isinstance(error, RuntimeError):
        return False
    message = str(error)
    return STALE in message or FREED in message or refusal_in(message) is not None
