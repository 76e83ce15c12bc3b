"""For what a checkpoint reads from outside: pass it a clone as an argument."""

from __future__ import annotations

from inplace_magic.diagnose.variables import Variables
from inplace_magic.fixes import examples
from inplace_magic.report import Fix


def advice(variables: Variables) -> Fix:
    name = next(iter(variables.known), "tensor")
    return examples.advice(
        f"give the checkpoint a clone of `{name}` as an argument",
        "The recomputation then sees the values that the forward saw. The function has to read "
        "that argument, since a clone taken inside it would be taken again from the new values.",
        f"checkpoint(..., {name}.clone())",
    )
