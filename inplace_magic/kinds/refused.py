"""What the two kinds share in which PyTorch refused a write, and the words for each refusal.

One refusal, such as that of `out=`, can be of either kind, depending on the tensor.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from inplace_magic.diagnose import write_causes
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.target import target_of
from inplace_magic.diagnose.variables import variables_of
from inplace_magic.diagnose.wording import op_name, quoted
from inplace_magic.kinds.base import FaultDiagnosis
from inplace_magic.trace import LeafWrite, Refusal, ViewWrite, Write

RefusedT = TypeVar("RefusedT", bound=LeafWrite | ViewWrite, covariant=True)


class _Sentences(NamedTuple):
    """What a finding says about one refusal."""

    headline: str
    reason: str
    advice: str


_LEAF = (
    "Autograd computes the gradient for this tensor's present values, so it refuses to record a "
    "write that would destroy them"
)
_UPDATE_OR_COPY = (
    "If this line updates {name}, as an optimizer would, put it under `torch.no_grad()`. If it is "
    "part of the computation, write to a `.clone()`"
)
_CLONE_FIRST = "Use the out-of-place form, or write to a `.clone()` of {name}"
_BATCH_NORM = (
    "Call `.eval()` on the model first, to normalise by the running statistics. To normalise by "
    "the batch's own, as in training, use `torch.func.replace_all_batch_norm_modules_(model)`, "
    "which deletes the running ones"
)
_LEAF_HEADLINE = "{name} is a leaf that requires grad, and was written to in place"

_SENTENCES: dict[Refusal, _Sentences] = {
    "leaf": _Sentences(_LEAF_HEADLINE, _LEAF, _UPDATE_OR_COPY),
    "leaf-dirty": _Sentences(_LEAF_HEADLINE, _LEAF, "Pass the Function a `.clone()` of it"),
    "leaf-view": _Sentences(
        "{name} was written to in place, and its memory belongs to a leaf that requires grad",
        _LEAF,
        _UPDATE_OR_COPY,
    ),
    "multi-view": _Sentences(
        "{name} was written to in place, and its memory is shared among the views from {maker}",
        "One node stands for all the views that `split`, `chunk`, `unbind` or a loop over a tensor "
        "hands out, and autograd cannot record a write to just one of them",
        "Use the out-of-place form, or `.clone()` the part first. If the whole tensor is meant to "
        "change, take the part by indexing instead",
    ),
    "function-view": _Sentences(
        "{name} was written to in place, but it is a view that a custom Function returned",
        "Recording the write would bypass that Function's backward. A module's full backward hook "
        "wraps its inputs and outputs in such a Function",
        _CLONE_FIRST,
    ),
    "no-grad-view": _Sentences(
        "{name} was written to with gradients on, through memory that was viewed under no_grad",
        "Autograd cannot tell whether such a write should be differentiated",
        "Take the view and write to it in the same grad mode",
    ),
    "inference-view": _Sentences(
        "{name} was written to, through memory that was viewed under inference_mode",
        "Autograd has no record of a view that was made under `inference_mode`",
        "Take the view and write to it in the same mode",
    ),
    "inference": _Sentences(
        "{name} was made under inference_mode, and written to outside it",
        "An inference tensor keeps no count of its writes, so it is read-only outside that mode",
        _CLONE_FIRST,
    ),
    "expanded": _Sentences(
        "{name} was written to in place, but several of its elements share one memory location",
        "`expand` and broadcasting repeat elements without copying them, so one write would land "
        "in many places",
        _CLONE_FIRST,
    ),
    "overlap": _Sentences(
        "{name} was written to from memory that it overlaps",
        "The result would depend on the order in which the elements are written",
        "`.clone()` the value that is being read",
    ),
    "out": _Sentences(
        "{name} was written to with `out=`, which autograd cannot differentiate",
        "Calls with `out=` are not recorded, and one of the tensors here requires grad",
        "Assign the result instead of passing `out=`",
    ),
    "resize": _Sentences(
        "{name} requires grad, and was resized in place",
        "Autograd cannot record a change of size",
        "Use `reshape` or `view`, and assign the result",
    ),
    "detach-view": _Sentences(
        "{name} is a view, and was detached in place",
        "A view's history belongs to its base, so it cannot be cut in place",
        "Assign the result of `.detach()` instead",
    ),
    "captured": _Sentences(
        "{name} comes from outside a `torch.func` transform, and was written to inside it",
        "A transform differentiates a function of its arguments, and refuses a write to any "
        "tensor that the function has taken from elsewhere",
        "Make a new tensor instead, or make the write outside the transformed function",
    ),
    "unbatched": _Sentences(
        "{name} has no batch dimension under `vmap`, and was written to with values that have one",
        "It has no room for a different value in each row of the batch",
        "Use the out-of-place form, or make the tensor from a batched one, as with `x.new_zeros`",
    ),
    "unbatched-statistics": _Sentences(
        "BatchNorm's running statistics were updated under `vmap`",
        "They have no room for a different value in each row of the batch",
        _BATCH_NORM,
    ),
}


class RefusedDiagnosis(FaultDiagnosis[RefusedT]):
    """A write that PyTorch stopped before it changed anything."""

    _maker = "one op"  # of the view
    _at_a_write = "PyTorch refuses this write"
    # A hook, or a checkpoint's recomputation, can write while a backward runs.
    _where_needed = "the write happens during this backward"

    def _decide_for(self, writes: Sequence[Write]) -> None:
        self.variables = variables_of(writes, self.fault.tensor)
        self.causes = tuple(filter(None, [write_causes.inplace_flag(writes)]))
        self.culprits = tuple(write.call for write in writes)
        self.target = target_of(writes, self.fault.tensor, refusal=self.fault.refusal)

    def headline(self) -> str:
        headline = _SENTENCES[self.fault.refusal].headline
        return headline.format(name=quoted(self.variables.name), maker=self._maker)

    def reason(self) -> str:
        return f"{_SENTENCES[self.fault.refusal].reason}."

    def advice(self) -> str:
        modules = filter(None, (call.module for call in self.culprits))
        if self.fault.refusal == "captured" and any("BatchNorm" in each.kind for each in modules):
            return f"{_BATCH_NORM}."
        name = quoted(self.variables.written or self.variables.name, "the tensor")
        return f"{_SENTENCES[self.fault.refusal].advice.format(name=name)}."

    def labels(self) -> Iterator[Event]:
        yield from self._links()
        for call in self.culprits:
            yield Event("write", call, f"{self._at_a_write} ({op_name(call)})")
        yield Event("needed", self.fault.needed, self._where_needed)
