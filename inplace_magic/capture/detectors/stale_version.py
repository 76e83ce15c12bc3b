"""Finds `saved-mutated`: backward needs a tensor whose version has moved since it was saved."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import Backward, CallRecorder, EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.base import BackwardError, Detector, OverwrittenIncident, Use
from inplace_magic.capture.evidence.at_fault import Evidence, backwards_adding_to
from inplace_magic.capture.saved import records
from inplace_magic.capture.saved.records import SavedRecord, Saver, tracked_storage
from inplace_magic.capture.saved.write_log import LoggedWrite, WriteLog, one_per_instruction
from inplace_magic.capture.torch_api import frames, messages, modes, nodes, slots, tensors
from inplace_magic.capture.torch_api.frames import TracedCall
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.slots import Slot
from inplace_magic.trace import SavedMutated

Attempt = Callable[[], object]

MAX_RETRIED_NODES = 200


@dataclass(kw_only=True)
class StaleIncident(OverwrittenIncident):
    """A saved tensor at another version than backward expects."""

    expected: int | None = None
    found: int | None = None
    unseen: int = 1  # moves of its version that `writes` do not explain
    intact: bool | None = None
    running: Backward | None = None  # the one that met it

    @classmethod
    def of_record(cls, record: SavedRecord) -> StaleIncident:
        tensor, expected = record.tensor, record.version
        assert tensor is not None
        found = tensors.version(tensor)
        incident = cls(saver=record.saver, tensor=tensor, expected=expected, found=found)
        incident.blame_from(tracked_storage(tensor).write_log, tensor)
        # The log forgets the middle of a long series, and knows nothing of sparse tensors.
        if record.doomed and record.writes[0].before == expected != record.writes[0].after:
            if not incident.writes:
                incident.unseen = 0
            incident.writes = one_per_instruction([record.writes[0], *incident.writes])
        if record.was_read:
            incident.intact = not record.differs_from(tensor)
        return incident

    def blame_from(self, log: WriteLog, counter: Tensor) -> None:
        """Take the writes that have moved this version counter."""
        assert self.expected is not None
        writes, self.unseen, self.log_overflowed = log.since(counter, self.expected)
        self.writes = one_per_instruction(writes)

    def to_fault(self, evidence: Evidence) -> SavedMutated:
        whole = self
        if self.unseen and (added := self._by_backwards(evidence)):
            writes = one_per_instruction(sorted([*self.writes, *added], key=lambda x: x.call.time))
            whole = dataclasses.replace(self, writes=writes, unseen=0)
        return SavedMutated(
            **whole.facts(evidence),
            expected=self.expected,
            found=self.found,
            unseen_writes=bool(whole.unseen),
            intact=self.intact,
        )

    def _by_backwards(self, evidence: Evidence) -> list[LoggedWrite]:
        tensor, saver = self.tensor, self.saver.node_number
        if tensor is None or saver is None:
            return []
        if self.backward and self.backward.thread:
            return []  # the evidence has the backwards of the check's own thread
        if self.saver.call and self.saver.call.thread:
            return []
        calls = backwards_adding_to(tensor, saver, self.unseen, self.running, evidence)
        return [LoggedWrite(call, grad_enabled=False) for call in calls]


class StaleVersion(Detector):
    """A hooked tensor is checked as it is unpacked. For any other, PyTorch raises and we search."""

    def on_use(self, use: Use) -> bool:
        if not use.record.is_stale():
            return False
        incident = StaleIncident.of_record(use.record)
        incident.saver = use.saver
        incident.running = self.services.backwards.running
        incident.true_gradient = use.gets_true_values
        self.services.checks.report(incident)
        return True

    def on_backward_error(self, ended: EngineRun, error: BackwardError) -> bool:
        if error.explained or messages.VERSION_ERROR not in error.message:
            return False
        incident = StaleIncident(running=self.services.backwards.running)
        if versions := messages.versions_in(error.message):
            incident.found, incident.expected = versions
            _search(incident, ended, error)
        self.services.checks.report(incident)
        return True


def _search(incident: StaleIncident, ended: EngineRun, error: BackwardError) -> None:
    """Fill in the saver, the tensor and the writes, as far as they can be found."""
    calls, message = ended.graph, error.message
    newest_first = graph.newest_first(calls)
    for node in newest_first:
        for slot in slots.slots_of(node) or ():
            if _holds_culprit(slot, message, incident.found):
                incident.saver = _saver(calls, slot)._replace(is_result=_holds_result(slot))
                incident.tensor = tensor = slot.content
                if not _blame_traced_calls(incident, slot.node, ended.calls):
                    incident.blame_from(tracked_storage(tensor).write_log, tensor)
                return
            if not slots.SLOTS_ARE_OPEN and _raises(slot.unpack, message):
                _out_of_reach(incident, _saver(calls, slot), slot.unpack)
                return
    if error.retry is None:
        for node in list(filter(nodes.hides_what_it_saves, newest_first))[:MAX_RETRIED_NODES]:
            attempt = functools.partial(nodes.run_by_hand, node)
            if _raises(attempt, message):
                saver = Saver(calls[node], node_number=nodes.node_number(node))
                _out_of_reach(incident, saver, attempt)
                return
    elif _raises(error.retry, message):
        _out_of_reach(incident, Saver(), error.retry)


def _saver(calls: graph.NodeCalls, slot: Slot) -> Saver:
    return Saver(calls[slot.node], slot.node.name(), nodes.node_number(slot.node), slot.name)


def _holds_culprit(slot: Slot, message: str, found: int | None) -> bool:
    tensor = slot.content
    if slot.hooked or not isinstance(tensor, Tensor) or tensors.version(tensor) != found:
        return False
    # A node's list of tensors fails as a whole.
    return _raises(slot.unpack, message) and _fails_for(tensor, slot.unpack)


def _holds_result(slot: Slot) -> bool:
    """A node keeps its own result detached, and yet the error names the op that made it."""
    return messages.NAMES_AN_OP in (slot.failure() or "") and not slot.content.requires_grad


def _out_of_reach(incident: StaleIncident, saver: Saver, attempt: Attempt) -> None:
    """No slot shows the tensor, but the log may have its version counter."""
    incident.saver = saver
    for log in records.write_logs():
        for counter in log.counters():
            if tensors.version(counter) == incident.found and _fails_for(counter, attempt):
                incident.blame_from(log, counter)
                return


def _fails_for(tensor: Tensor, attempt: Attempt) -> bool:
    """Whether the attempt's error changes when this tensor's version does."""
    later, failure = tensors.version(tensor) + 1, functools.partial(slots.failure_of, attempt)
    return tensors.at_version(tensor, later, failure) != failure()


def _raises(attempt: Attempt, message: str) -> bool:
    failure = slots.failure_of(attempt)
    return failure is not None and messages.without_hint(failure) in message


def _blame_traced_calls(incident: StaleIncident, node: Node, calls: CallRecorder) -> bool:
    """False unless the node that saved the tensor is from the compiler's trial run.

    While `torch.compile` traces backward, none of the user's code runs. So the calls are made up
    from the compiler's graph.
    """
    traceback = frames.traceback_of(node)
    if not traceback or not modes.is_compiling():
        return False
    traced = frames.traced_calls()
    for position, saving in enumerate(traced):
        if saving.traceback != traceback:
            continue
        candidates = saving.results if incident.saver.is_result else saving.arguments
        writers = _writers_of_one(candidates, incident.found, traced[position + 1 :])
        stacks = [frames.frames_of(each) for each in (saving, *writers)]
        if writers and all(stacks):
            ops = [each.op for each in (saving, *writers)]
            first, *rest = map(calls.imagine, ops, stacks)
            incident.saver = incident.saver._replace(call=first)
            incident.writes = one_per_instruction(map(_logged, rest, writers))
            incident.unseen = 0
            return True
    return False


def _logged(call: Call, writer: TracedCall) -> LoggedWrite:
    return LoggedWrite(call, recorded=any(each.grad_fn is not None for each in writer.written))


def _writers_of_one(
    candidates: list[Tensor], version: int | None, later: list[TracedCall]
) -> list[TracedCall]:
    """The calls that write to the one candidate which ends at this version, if there is one."""
    found = []
    for storage in {tensors.storage_of(x) for x in candidates if tensors.version(x) == version}:
        writers = [call for call in later if storage in map(tensors.storage_of, call.written)]
        if writers:
            found.append(writers)
    return found[0] if len(found) == 1 else []
