"""For two losses that share a result: detach it in one, or call backward once on their sum."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.diagnose.causes.graphs import Carrier
from inplace_magic.fixes import examples
from inplace_magic.report import Fix
from inplace_magic.trace import TorchCall


def advice(shared: Carrier, first: TorchCall | None, second: TorchCall | None) -> Iterator[Fix]:
    """Nothing where the two backwards cannot be told apart by their code."""
    if first is None or second is None:
        return
    one, other = examples.code(first.user_place), examples.code(second.user_place)
    if not one or one == other:
        return
    name = shared.in_code
    yield examples.advice(
        f"detach `{name}` in the loss that should not train what made it",
        f"That loss then sends no gradient back through `{name}`, and the other one alone trains "
        "that part.",
        f"{name}.detach()  # in place of {name}, wherever that loss uses it",
    )
    losses = examples.loss_of(one), examples.loss_of(other)
    if all(losses):
        yield examples.advice(
            "call backward once, on the sum of the losses",
            f"Both losses then train what made `{name}`, with the weights from before any step.",
            f"({losses[0]} + {losses[1]}).backward()",
        )
