"""For a collective that writes to a tensor in the graph. Only the author knows what was meant.

A clone of the saved tensor is never offered: it would end the finding, and leave the collective
out of the gradient.
"""

from __future__ import annotations

from inplace_magic.fixes.repair import Choice
from inplace_magic.trace import TorchCall


def choices(collective: TorchCall) -> list[Choice]:
    explanation = (
        "It returns a new tensor. Backward then communicates too, so every rank must run it, and "
        "each gets the gradient of the sum of all ranks' losses, as data parallelism needs. If the "
        "ranks hold parts of one model and compute the same loss, that counts it once for each."
    )
    if collective.op != "broadcast":
        explanation += " Use it for a sum or an average only."
    explanation += " Recent releases of torch warn that it is deprecated, and name its successor."
    return [
        Choice.in_words(
            "if the gradient should pass through the collective, go on with the result of "
            f"`torch.distributed.nn.functional.{collective.op}`",
            explanation,
        ),
        Choice.in_words(
            f"if the result is only for logging or is a constant, give `{collective.op}` a "
            "`.detach().clone()`",
            "The tensor in the graph then keeps this rank's own values, and no gradient passes "
            "through the copy.",
        ),
    ]
