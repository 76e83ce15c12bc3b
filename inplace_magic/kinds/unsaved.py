"""A write misleads backward although no op saved the tensor, and PyTorch does not notice."""

from collections.abc import Iterator
from typing import NamedTuple

from inplace_magic.diagnose import variables
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.wording import how_far_off, op_name, quoted
from inplace_magic.edits.repair import Proposal, Repair
from inplace_magic.edits.writes import custom_functions
from inplace_magic.kinds.base import FaultDiagnosis
from inplace_magic.trace import Harm, TorchCall, UnsavedWrite


class _Sentences(NamedTuple):
    """What a finding says about one kind of harm."""

    headline: str
    reason: str
    advice: str
    at_write: str
    at_misled: str
    at_backward: str
    at_origin: str = ""


_SENTENCES: dict[Harm, _Sentences] = {
    "shared-gradient": _Sentences(
        "{name} was overwritten during backward, while another branch held the same gradient: "
        "PyTorch raised nothing, and {outcome}",
        "Autograd passes a gradient on without copying it, so a hook or a custom backward must "
        "not write to the one that it is given",
        "Make a new tensor instead of writing to the gradient, and return that",
        "overwritten here",
        "{misled}'s backward is given the overwritten gradient",
        "the write happens during this backward",
        "{origin} passes one gradient to both branches",
    ),
    "stale-cast": _Sentences(
        "{name} was updated inside an autocast region: PyTorch raised nothing, and the forward "
        "and backward went on with its old values",
        "Autocast casts each weight once, and uses that copy until its outermost region ends",
        "Put only the forward and the loss inside `torch.autocast`, and leave the region before "
        "each update",
        "updated here",
        "after the update, {misled} still gets the old copy",
        "this backward uses the old copy too",
    ),
    "unmarked": _Sentences(
        "{name} was overwritten by {origin} without `ctx.mark_dirty`: PyTorch raised nothing, and "
        "its gradient went past {origin}'s backward",
        "Autograd records nothing inside a custom Function, so an input that is not marked keeps "
        "the history of its old values",
        "Call `ctx.mark_dirty` on the input in `forward`, and return that input",
        "overwritten here, and not marked",
        "{misled} uses it afterwards, as if {origin} had not run",
        "this backward takes the old history",
    ),
    "collective": _Sentences(
        "{name} was given to {write}, which works in place and is not differentiated: backward "
        "went on as if it had not run",
        "The tensor gets its values from the ranks, and keeps the history of this rank's own. No "
        "gradient comes back from the others",
        "If the gradient should pass through the collective, use the one in "
        "`torch.distributed.nn.functional`, and go on with its result",
        "autograd does not record this",
        "{misled} uses the result",
        "this backward passes over {write}",
    ),
    "dropped-hook": _Sentences(
        "{name} is a view that a fully sharded module returned, and the write to it dropped "
        "FSDP2's hook: backward found that module's parameters freed",
        "FSDP2 gathers the parameters again in a hook on the module's output. A write to a view "
        "gives it a new history, which does not have that hook",
        "Make a new tensor instead of writing to the module's output, or write to a clone of it",
        "written to here",
        "",
        "this backward fails",
    ),
}


_IN_WORDS: dict[Harm, list[Proposal]] = {
    "shared-gradient": [],
    "stale-cast": [
        Proposal.in_words(
            "enter `torch.autocast` anew for each forward",
            "Put only the forward and the loss inside it, and have no other autocast region "
            "around the update. Each forward then casts the weights as they are.",
        ),
        Proposal.in_words(
            "pass `cache_enabled=False` to `torch.autocast`",
            "A weight is then cast each time that it is used, which takes a little longer.",
        ),
    ],
    "unmarked": [
        Proposal.in_words(
            "call `ctx.mark_dirty` on the input in `forward`, and return that input",
            "The caller's tensor then has the Function in its history. If that is a further "
            "result, `backward` gets a gradient for it too, and must pass that on. PyTorch "
            "refuses this for a leaf that requires grad.",
        ),
        Proposal.in_words(
            "write to a clone in `forward`, and have the caller go on with the result",
            "The input then keeps its values, so all code that needs the new ones must take them "
            "from the result.",
        ),
    ],
    "dropped-hook": [
        Proposal.in_words(
            "make a new tensor, as with `x = x + y` or `inplace=False`",
            "The module's output then keeps its hook. It also keeps its values, so all code that "
            "needs the new ones must take them from the result.",
        ),
        Proposal.in_words(
            "return a `.clone()` from the sharded module's `forward`",
            "The output is then no view, and keeps its hook when it is written to.",
        ),
    ],
}


class UnsavedDiagnosis(FaultDiagnosis[UnsavedWrite]):
    """The diagnosis of a write to a tensor that no op has saved."""

    must_be_whole = True

    def _decide(self) -> None:
        self.variables = variables.of_unsaved(self.fault)
        self.culprits = (self.fault.write.call,)
        self._sentences = _SENTENCES[self.fault.harm]

    def headline(self) -> str:
        return self._filled(self._sentences.headline)

    def reason(self) -> str:
        return f"{self._sentences.reason}."

    def advice(self) -> str:
        return f"{self._sentences.advice}."

    def labels(self) -> Iterator[Event]:
        fault, sentences = self.fault, self._sentences
        if sentences.at_origin:
            yield Event("made", fault.origin, self._filled(sentences.at_origin))
        write = fault.write.call
        yield Event("write", write, f"{sentences.at_write} ({op_name(write)})")
        yield Event("also", fault.misled, self._filled(sentences.at_misled))
        yield Event("needed", fault.needed, self._filled(sentences.at_backward))

    def _filled(self, sentence: str) -> str:
        fault = self.fault
        outcome = "that branch got the changed values"
        if fault.error_size is not None:
            size = how_far_off(fault.error_size, at_worst=fault.count > 1)
            outcome = f"that branch's gradient is {size}"
        return sentence.format(
            name=quoted(self.variables.name),
            origin=op_name(fault.origin) if fault.origin else "an op",
            misled=op_name(fault.misled) if fault.misled else "an op",
            write=op_name(fault.write.call),
            outcome=outcome,
        )

    def candidates(self) -> Iterator[Repair | None]:
        """Only a gradient's copy is sure to be what was meant. The author chooses the rest."""
        if self.fault.receiver is not None:
            size = self.fault.tensor.nbytes if self.fault.tensor else None
            yield self.attempt(custom_functions.clone_gradient, *self.fault.receiver, size)

    def with_advice(self, edits: list[Proposal]) -> list[Proposal]:
        if self.fault.harm == "collective":
            return proposals_for_collective(self.fault.write.call)
        return edits or _IN_WORDS[self.fault.harm]


def proposals_for_collective(collective: TorchCall) -> list[Proposal]:
    """Only the author knows what was meant. A clone of the saved tensor is never offered: it would
    end the finding, and leave the collective out of the gradient.
    """
    explanation = (
        "It returns a new tensor. Backward then communicates too, so every rank must run it, and "
        "each gets the gradient of the sum of all ranks' losses, as data parallelism needs. If the "
        "ranks hold parts of one model and compute the same loss, that counts it once for each."
    )
    if collective.op != "broadcast":
        explanation += " Use it for a sum or an average only."
    explanation += " Recent releases of torch warn that it is deprecated, and name its successor."
    return [
        Proposal.in_words(
            "if the gradient should pass through the collective, go on with the result of "
            f"`torch.distributed.nn.functional.{collective.op}`",
            explanation,
        ),
        Proposal.in_words(
            f"if the result is only for logging or is a constant, give `{collective.op}` a "
            "`.detach().clone()`",
            "The tensor in the graph then keeps this rank's own values, and no gradient passes "
            "through the copy.",
        ),
    ]
