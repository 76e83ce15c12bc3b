"""The events that a detector can listen to. An op that only reads causes none of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from inplace_magic.capture.calls.backwards import BackwardLog, EngineRun
from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.fault_log import FaultLog
from inplace_magic.capture.open_checks import OpenChecks
from inplace_magic.capture.saved.reads import Reads
from inplace_magic.capture.saved.records import SavedRecord, Saver
from inplace_magic.capture.torch_api import nodes, slots
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op
from inplace_magic.capture.training.cuts.follower import Follower


class FinishedCall(NamedTuple):
    """A call that has returned or raised."""

    op: Op
    call: Call  # placed, if there is a `checkpoint`
    args: Args
    kwargs: Kwargs
    result: Any
    targets: list[Tensor]  # what it may have written to
    checkpoint: Reads | None  # the one in whose forward it ran


class FailedCall(NamedTuple):
    """A call that has raised an error which nobody has explained yet."""

    message: str
    op: str
    args: Args
    arguments: list[Tensor]  # the tensors among `args` and the keywords
    targets: list[Tensor]  # what it was about to write to, where that is known
    was_placed: bool


class Use(NamedTuple):
    """Backward is about to be given a saved tensor that is stale, or that has a copy."""

    record: SavedRecord
    tensor: Tensor
    packed: object  # what the slot holds. For a checkpoint, that is not the record
    gets_true_values: bool  # if it is spoiled, --keep-going will make up for that

    @property
    def saver(self) -> Saver:
        """A pack hook cannot tell which node it packs for. Now that node is running."""
        saver = self.record.saver
        node = nodes.running_node()
        if node is None:
            return saver
        slot = saver.slot
        if slot is None:  # our hooks are on all of this node's slots, so a look runs no others
            holding = (each for each in slots.slots_of(node) or () if each.content is self.packed)
            slot = next((each.name for each in holding), None)
        return saver._replace(node=node.name(), node_number=nodes.node_number(node), slot=slot)


class BackwardError(NamedTuple):
    """What a backward raised."""

    message: str
    explained: bool  # already, by our unpack hook or in a backward that ran inside this one
    retry: Callable[[], object] | None  # raises it again, if no node of the graph would


@dataclass(frozen=True)
class Services:
    """All that detectors share. Everything else that one needs, it keeps for itself."""

    calls: CallRecorder
    backwards: BackwardLog
    checks: OpenChecks
    protect: Callable[[SavedRecord], None]  # takes the copy that --deep or --keep-going needs
    spoiled: Callable[[SavedRecord], None]  # tells every detector's `after_write`
    follower: Follower  # of the values that have no graph


class Detector:
    """One way of finding a fault. It gives what it finds to `checks.report`.

    Each event is called inside `guarded`, so the user's modes see nothing of what it does.
    """

    def __init__(self, services: Services) -> None:
        self.services = services

    def at_check_start(self, log: FaultLog) -> None:
        """One check is beginning. Outer ones may be running."""

    def on_write(self, op: Op, targets: list[Tensor]) -> None:
        """A torch call is about to write to these tensors, whether or not anybody saved them."""

    def before_write(self, record: SavedRecord) -> None:
        """A torch call is about to write to this saved tensor's memory."""

    def after_write(self, record: SavedRecord) -> None:
        """A write has spoiled this saved tensor, by its version or by its values."""

    def on_copy(self, record: SavedRecord) -> None:
        """--deep or --keep-going has copied this saved tensor."""

    def on_expose(self, tensor: Tensor) -> None:
        """Its memory is about to go to NumPy, or to whoever asked for its address."""

    def after_call(self, finished: FinishedCall) -> None:
        """A call off the quick path has made nodes, written, or run in a checkpoint or replay."""

    def after_collective(self, op: Op, target: Tensor, kwargs: Kwargs) -> None:
        """A collective has written to this tensor, or has begun to."""

    def before_function(self, call: Call, arguments: list[Tensor]) -> None:
        """The forward of a custom Function is about to run."""

    def after_function(self, call: Call) -> None:
        """It has returned or raised."""

    def on_call_error(self, failed: FailedCall) -> bool:
        """Says whether it has explained the error."""
        return False

    def before_backward(self, run: EngineRun) -> None:
        """The engine is about to run, perhaps inside another backward."""

    def on_use(self, use: Use) -> bool:
        """Says whether it has found the tensor spoiled."""
        return False

    def after_backward(self, ended: EngineRun) -> None:
        """A backward has succeeded."""

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        """Says whether it has explained the error."""
        return False

    def at_backward_end(self) -> None:
        """The outermost backward has ended, in whatever way."""

    def after_step(self, call: Call, optimizer: Optimizer) -> None:
        """An optimizer has stepped."""

    def on_distributed_forward(self, model: nn.Module, error: str | None) -> None:
        """DistributedDataParallel has prepared for a forward, or has raised this error instead."""

    def at_check_end(self, log: FaultLog) -> None:
        """One check is ending, and its frames are still there. Outer ones may go on."""

    def close(self) -> None:
        """No check needs this detector any more. Safe to repeat."""
