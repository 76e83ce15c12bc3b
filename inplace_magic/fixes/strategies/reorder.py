"""Put the write off until after the backward."""

from __future__ import annotations

from inplace_magic.fixes import examples
from inplace_magic.report import Fix
from inplace_magic.trace import Overwritten, TorchCall


def can_wait(fault: Overwritten) -> bool:
    """A write that is a part of the forward pass cannot be put off until after the backward."""
    write = fault.writes[0]
    if write.recorded or fault.needed is None:
        return False
    own = examples.beside(write.call, fault.needed)
    if own is None:
        return False
    if write.call.iterations:
        return True
    saving = examples.beside(fault.saving.call, fault.needed)
    backward = examples.beside(fault.needed, write.call)
    return all(each is None or each.statement is not own.statement for each in (saving, backward))


def advice(write: TorchCall, fault: Overwritten) -> Fix:
    writing = examples.code(examples.beside(write, fault.needed))
    if write.modules:  # it is a later forward that writes
        return examples.advice(
            f"call backward on the earlier loss before `{writing}`",
            "Each forward's gradient is then that of the values which it used. The gradients add "
            "up in `.grad`, so one step after both backwards learns from the sum as before.",
            examples.code(examples.beside(fault.saving.call, fault.needed)),
            "(...).backward()  # of this loss alone",
            writing,
        )
    return examples.advice(
        f"move `{writing}` after the backward",
        "The gradient is then that of the values which the forward used, and the change takes "
        "effect from the next forward on. What this backward adds to `.grad` is there by then, "
        "so limit it with `inputs=` if a step must not see it.",
        examples.code(examples.beside(fault.needed, write)),
        writing,
    )
