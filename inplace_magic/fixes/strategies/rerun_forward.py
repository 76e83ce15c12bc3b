"""Give the failing backward a graph of its own, by running the forward again."""

from __future__ import annotations

from inplace_magic.fixes import examples
from inplace_magic.report import Fix
from inplace_magic.trace import TorchCall

Seen = TorchCall | None  # None for a call that ran outside the check


def for_each_backward(forward: Seen, save: Seen, backward: Seen) -> Fix:
    return _advice("for each backward", "", forward, backward, save)


def in_the_loop(forward: Seen, save: Seen, backward: Seen) -> Fix:
    return _advice("once for each step, inside the loop", "", forward, backward, save)


def after_step(forward: Seen, step: TorchCall, backward: Seen) -> Fix:
    stepping = examples.code(examples.beside(step, backward))
    return _advice("after the step", stepping, forward, backward, step)


def _advice(when: str, first_line: str, forward: Seen, backward: Seen, neighbour: Seen) -> Fix:
    """The backward is shown by its line in the function that it shares with `neighbour`."""
    computing = examples.code(examples.beside(forward, backward)) or "..."
    return examples.advice(
        f"run the forward again {when}",
        "Backward then has a graph of its own, built from the weights as they are by then. That "
        "costs another forward, and dropout and other random ops draw anew.",
        first_line,
        f"{computing}  # again, with all that the loss computes from it",
        examples.without_retain(examples.code(examples.beside(backward, neighbour))),
    )
