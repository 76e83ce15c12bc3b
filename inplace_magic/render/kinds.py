"""The words for each kind of finding, and for each row of its loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import assert_never

from inplace_magic.report import Kind


@dataclass(frozen=True, slots=True, kw_only=True)
class Words:
    """What the headline, the chip and the picture say of one kind."""

    lead: str  # before the message of an error
    chip: str  # what happened, after the chip's subject
    subject: str | None = None  # of the chip, in place of the tensor's name
    nameless: str = "tensor"  # the subject, where there is no one name
    saved: str = "saved tensor overwritten"  # on the box that saved the tensor
    latent: str = "overwritten"  # on that box, while no backward has needed it
    write: str  # on the box that wrote
    arrow: str = "overwrites"


def loop_word(role: str) -> str:
    return {"needed": "backward", "gap": "..."}.get(role, role)


def words_for(kind: Kind) -> Words:
    match kind:
        case "saved-mutated":
            return Words(lead="Broken backward", chip="overwritten", write="in-place write")
        case "leaf-write":
            return Words(lead="Write to a leaf", chip="is a leaf", write="write to a leaf")
        case "view-write":
            return Words(
                lead="Write not allowed", chip="cannot be written to", write="forbidden write"
            )
        case "freed-graph":
            return Words(
                lead="Graph already freed",
                chip="freed",
                subject="graph",
                saved="saved tensors freed",
                latent="freed",
                write="freed the graph",
                arrow="frees",
            )
        case "silent":
            return Words(
                lead="Silently wrong gradient",
                chip="changed unnoticed",
                saved="saved values changed",
                latent="changed",
                write="unnoticed write",
            )
        case "no-gradient":
            return Words(
                lead="Missing gradient",
                chip="gets no gradient",
                nameless="part of the graph",
                write="gradient stops",
            )
        case _:
            assert_never(kind)
