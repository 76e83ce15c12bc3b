"""PyTorch refused a write to a tensor that is no leaf, at once or when a view was next read."""

from collections.abc import Callable, Iterator

from inplace_magic.diagnose import readers
from inplace_magic.diagnose.labels import Event
from inplace_magic.diagnose.target import Target
from inplace_magic.diagnose.wording import op_name
from inplace_magic.edits.repair import Repair
from inplace_magic.edits.writes import views
from inplace_magic.kinds.base import write_moments
from inplace_magic.kinds.refused import RefusedDiagnosis
from inplace_magic.trace import Refusal, ViewWrite

_WANTS_A_NEW_TENSOR = {"multi-view", "function-view", "expanded", "inference", "out"}
# With these, the write still reaches the tensor that the user aimed at.
_KEEPING_THE_WRITE: dict[Refusal, Callable[[Target], Repair]] = {
    "multi-view": views.ordinary_views,
    "out": views.copy_into_out,
    "overlap": views.clone_overlap,
}


class ViewWriteDiagnosis(RefusedDiagnosis[ViewWrite]):
    """The diagnosis of a write that autograd cannot record, usually because of a view."""

    def _decide(self) -> None:
        fault = self.fault
        self._decide_for(fault.writes)
        if fault.made:
            self._maker = f"`{op_name(fault.made)}`"
        if fault.noticed_at_read:
            self._at_a_write = "written here"
            self._where_needed = "PyTorch notices here, where the view is read"
        elif fault.refusal == "multi-view" and fault.writes:
            write = fault.writes[0]
            if shared := readers.shared_write(write, self.target, fault.tensor, is_activation=True):
                self.causes += (shared,)

    def labels(self) -> Iterator[Event]:
        made = self.fault.made
        if made:
            yield Event("made", made, f"{op_name(made)} makes the view here")
        yield from super().labels()
        yield from self._reads()

    def timeline(self) -> Iterator[Event]:
        if self.fault.noticed_at_read:
            yield from write_moments(self.fault.writes)
            yield Event("needed", self.fault.needed, "read again")

    def candidates(self) -> Iterator[Repair | None]:
        """Send the write to a new tensor, or spell it so that autograd can follow it."""
        fault = self.fault
        if fault.noticed_at_read:
            self.attempt.decline("the run does not show whether the view is meant to see the write")
            return
        if fault.needed:
            self.attempt.decline("the write is made during backward, by a hook or a recomputation")
            return
        if fault.refusal in _WANTS_A_NEW_TENSOR and not fault.unseen_writes:
            yield from self._at_the_write(fault.refusal)
        if self.target and fault.refusal in _KEEPING_THE_WRITE:
            yield self.attempt(_KEEPING_THE_WRITE[fault.refusal], self.target)
