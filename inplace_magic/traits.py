"""The kinds of finding, and all that differs between them outside their own modules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, assert_never

Kind = Literal["saved-mutated", "leaf-write", "view-write", "freed-graph", "silent", "no-gradient"]
CULPRIT_ROLES = ("write", "cut")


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


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """None has a default, so that a new kind has to decide each."""

    raises: bool  # PyTorch raises for an error of this kind. If not, only we can fail a test
    why_no_true_gradient: str | None  # None if cloning the saved tensors would give one
    culprit: Literal["write", "cut"]  # the role of the line to blame
    fails_when_caught: bool  # the exit status is 1 even if the program has caught the error
    words: Words

    @property
    def has_true_gradient(self) -> bool:
        return self.why_no_true_gradient is None


def traits_of(kind: Kind) -> Traits:
    match kind:
        case "saved-mutated":
            return Traits(
                raises=True,
                why_no_true_gradient=None,
                culprit="write",
                fails_when_caught=True,
                words=Words(lead="Broken backward", chip="overwritten", write="in-place write"),
            )
        case "leaf-write":
            return Traits(
                raises=True,
                why_no_true_gradient="PyTorch refuses the write",
                culprit="write",
                fails_when_caught=True,
                words=Words(lead="Write to a leaf", chip="is a leaf", write="write to a leaf"),
            )
        case "view-write":
            return Traits(
                raises=True,
                why_no_true_gradient="PyTorch refuses the write",
                culprit="write",
                fails_when_caught=True,
                words=Words(
                    lead="Write not allowed", chip="cannot be written to", write="forbidden write"
                ),
            )
        case "freed-graph":
            return Traits(
                raises=True,
                why_no_true_gradient="backward raises",
                culprit="write",
                fails_when_caught=True,
                words=Words(
                    lead="Graph already freed",
                    chip="freed",
                    subject="graph",
                    saved="saved tensors freed",
                    latent="freed",
                    write="freed the graph",
                    arrow="frees",
                ),
            )
        case "silent":
            return Traits(
                raises=False,
                why_no_true_gradient=None,
                culprit="write",
                fails_when_caught=True,
                words=Words(
                    lead="Silently wrong gradient",
                    chip="changed unnoticed",
                    saved="saved values changed",
                    latent="changed",
                    write="unnoticed write",
                ),
            )
        case "no-gradient":
            return Traits(
                raises=True,
                why_no_true_gradient="backward raises",
                culprit="cut",
                fails_when_caught=False,  # programs try a backward to see if there is a graph
                words=Words(
                    lead="Missing gradient",
                    chip="gets no gradient",
                    nameless="part of the graph",
                    write="gradient stops",
                ),
            )
        case _:
            assert_never(kind)
