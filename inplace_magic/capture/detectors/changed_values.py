"""Finds `silent`: backward is given other values than were saved, and PyTorch does not notice."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.calls.sites import Call, Instruction
from inplace_magic.capture.detectors.base import Detector, OverwrittenIncident, Use, WatchedCall
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import finite, reads, values
from inplace_magic.capture.saved.reads import PackedRecord, Reads, Unpacked, inside
from inplace_magic.capture.saved.records import (
    MAX_WRITES,
    SavedRecord,
    TrackedStorage,
    tracked_storage,
)
from inplace_magic.capture.saved.values import Strides
from inplace_magic.capture.saved.write_log import WeakList
from inplace_magic.capture.torch_api import nodes, slots, tensors
from inplace_magic.capture.torch_api.modes import unobserved
from inplace_magic.capture.torch_api.nodes import Gradients, Node
from inplace_magic.capture.torch_api.ops import Op, tensor_arguments, tensors_in
from inplace_magic.trace import Route, SilentWrite

# A kernel that adds in a varying order differs from itself. Beyond this, that hides any error.
MOST_NOISE = 1e-3
TIMES_THE_NOISE = 10

# These read only some elements of the argument at this position, or only its shape and type.
_PARTLY_READ = {
    **dict.fromkeys(("__getitem__", "index_select", "gather", "take", "masked_select"), 0),
    **dict.fromkeys(("embedding", "embedding_bag", "to", "type_as"), 1),
    **dict.fromkeys(("view_as", "reshape_as", "expand_as"), 1),
}
# Their gradients do not depend on their inputs' values, though those of later ops do.
_LINEAR = {"add", "sub", "add_", "sub_", "__rsub__", "cat", "stack", "sum", "mean", "neg", "clone"}


@dataclass(kw_only=True)
class SilentIncident(OverwrittenIncident):
    """A tensor that differs from the copy that was taken of it."""

    route: Route
    suspects: Sequence[Call] = ()

    @classmethod
    def of_record(cls, record: SavedRecord, tensor: Tensor) -> SilentIncident:
        return cls(
            saver=record.saver,
            tensor=tensor,
            writes=record.writes,
            route=_route(record),
            suspects=record.suspects,
            log_overflowed=record.is_given_up or len(record.writes) >= MAX_WRITES,
        )

    def to_fault(self, evidence: Evidence) -> SilentWrite:
        facts, suspects = self.facts(evidence), evidence.suspects(self.suspects)
        return SilentWrite(**facts, route=self.route, suspects=suspects)


class ChangedValues(Detector):
    """Compares a saved tensor with its copy as backward uses it, and then measures the harm.

    The measuring needs a hook that is on the node before it runs. A change that nothing has
    announced by then is reported without its size.
    """

    sleeps = True

    def __post_init__(self) -> None:
        self._changed: WeakList[SavedRecord] = WeakList()
        # The nodes of the running backward that may be given changed values, and those they got.
        self._met: dict[Node, list[Use]] = {}

    def after_write(self, record: SavedRecord) -> None:
        if record.doomed:
            return
        self.services.wake(self)
        self._changed.add(record)
        for run in self.services.backwards.runs:
            self._watch_savers(run, [record])

    def before_backward(self, run: EngineRun) -> None:
        changed = [each for each in self._changed.alive() if each.writes or each.suspects]
        self._changed.replace(changed)
        if changed:
            self._watch_savers(run, changed)

    def on_use(self, use: Use) -> bool:
        record = use.record
        if record.doomed or record.is_stale():
            return False  # PyTorch notices, or the user has reset the counter on purpose
        if not record.differs_from(use.tensor):
            return False
        met = self._met.get(nodes.running_node())
        if met is None or record.original is None:
            self._report(use, None)
        else:
            met.append(use)
        return True

    def at_backward_end(self) -> None:
        self.close()

    def close(self) -> None:
        for node in self._met:
            reads.given_to.pop(node, None)
        self._met = {}

    def _watch_savers(self, run: EngineRun, records: list[SavedRecord]) -> None:
        savers: list[Node] = []
        # What a checkpoint recomputes goes to a node of its first run, and nothing says to which.
        if any(each.route == "checkpoint" and not each.read_only_if_replayed for each in records):
            savers += graph.inner_nodes(run.graph)
        for record in records:
            savers += run.nodes_of(record.call, record.node_number)
        running = nodes.running_node()
        for node in savers:
            if node not in self._met and node is not running and can_measure(node):
                self.services.backwards.runs[0].after_node(node, self._after_node)
                self._met[node], reads.given_to[node] = [], {}

    @guarded
    def _after_node(self, _results: Gradients, incoming: Gradients) -> None:
        node = nodes.running_node()
        if node not in self._met:  # the graph is shared with a backward on another thread
            return
        met, self._met[node] = self._met[node], []
        given, reads.given_to[node] = reads.given_to.get(node, {}), {}
        if not met:
            return
        for use in met:
            if use.record.original is not None:
                given[use.packed] = use.record.original
        harm = harm_of(met, node, incoming, given)
        for use in harm.changes:
            self._report(use, harm.size)

    def _report(self, use: Use, error_size: float | None) -> None:
        incident = SilentIncident.of_record(use.record, use.tensor)
        incident.saver, incident.true_gradient = use.saver, use.gets_true_values
        incident.error_size = error_size
        self.services.checks.report(incident)


def _route(record: SavedRecord) -> Route:
    if not record.writes or record.writes[0].route == "outside":
        return "outside"
    return record.route or record.writes[0].route


class Damage(NamedTuple):
    """What the changes of one node do to it."""

    size: float | None  # None where it could not be measured
    changes: Sequence[Use]  # those that have a part in it


def can_measure(node: Node) -> bool:
    """Whether to run it again runs none of the user's code."""
    if not nodes.is_built_in(node):
        return False
    hooked = (slot for slot in slots.slots_of(node) or () if slot.hooked)
    return all(isinstance(slot.content, PackedRecord) for slot in hooked)


def harm_of(
    changes: Sequence[Use], node: Node, incoming: Gradients, true_values: Unpacked
) -> Damage:
    """Call this just after the node has run on these gradients. `true_values` are as it saved them.

    Before that, a kernel that writes to its own work space would spoil the real run.
    """
    arrived = [each for each in incoming if each is not None]
    if not all(map(tensors.is_real, arrived)):
        return Damage(None, changes)
    # A backward on zeros that builds a graph is there for its own derivative, as in a JVP.
    if torch.is_grad_enabled() and all(map(values.is_all_zero, arrived)):
        return Damage(None, changes)
    try:
        damage = _measured(changes, node, incoming, true_values)
        if damage is not None:
            return damage
        # A GradScaler's first steps overflow. Small gradients still show whether there is harm.
        small = [None if gradient is None else values.small_like(gradient) for gradient in incoming]
        damage = _measured(changes, node, small, true_values)
        return Damage(None, () if damage is None else damage.changes)  # the op's own NaNs stay
    except (RuntimeError, TypeError, KeyError):
        return Damage(None, changes)


@unobserved
def _measured(
    changes: Sequence[Use], node: Node, incoming: Gradients, true_values: Unpacked
) -> Damage | None:
    """None if no harm shows, and that may be because the true gradients are not finite."""

    def gradients_with(applied: Sequence[Use]) -> Gradients:
        saved = dict(true_values)
        for use in applied:
            # A copy has the strides of the old values' copy, and so takes the same kernel.
            copy = values.copy_of(use.tensor)
            saved[use.packed] = use.tensor if copy is None else copy
        try:
            inside.substitutes = saved
            return nodes.wanted_gradients(node, incoming)
        finally:
            inside.substitutes = None

    true = gradients_with([])
    size = _error(true, gradients_with(changes))
    if not size:
        return Damage(0.0, ()) if finite.first_not_finite(true) is None else None
    noise = _error(true, gradients_with([]))
    if noise > MOST_NOISE:
        return Damage(None, changes)
    if size <= TIMES_THE_NOISE * noise:
        return Damage(0.0, ())
    if len(changes) == 1:
        return Damage(size, changes)
    alone = [x for x in changes if _error(true, gradients_with([x])) > TIMES_THE_NOISE * noise]
    return Damage(size, alone or changes)


def _error(true: Gradients, found: Gradients) -> float:
    """That of the worst among the node's gradients."""
    errors = [0.0]
    for one, other in zip(true, found, strict=True):
        if one is not None and other is not None:
            errors.append(values.relative_error(one, other))
    return max(errors)


Changes = dict[SavedRecord, SilentIncident]


class ChangedReads(Detector):
    """Notes what a checkpoint's body reads. A change counts if a gradient depends on it."""

    sleeps = True

    def __post_init__(self) -> None:
        # For each storage that a recomputation has made, the changes that its values come from.
        self._tainted: weakref.WeakKeyDictionary[TrackedStorage, Changes]
        self._tainted = weakref.WeakKeyDictionary()
        # The changes that each op's gradient would depend on, if a backward came to that op.
        self._waiting: dict[Instruction, Changes] = {}

    def after_call(self, finished: WatchedCall) -> None:
        if inside.replay is not None:
            self.services.wake(self)
            self._compare(finished, inside.replay)
        if finished.checkpoint is not None:
            self._note(finished, finished.checkpoint)

    def before_function(self, call: Call, arguments: list[Tensor]) -> None:
        if inside.replay is not None and inside.replay.is_checkpoint:
            self.services.wake(self)
            dense = list(filter(tensors.is_dense, arguments))
            self._wait_for(call, _changes_in(dense, inside.replay) | self._behind(arguments))

    def before_backward(self, run: EngineRun) -> None:
        """A reentrant checkpoint runs a backward of its own, on what it has recomputed."""
        if not self._waiting:
            return
        changes: Changes = {}
        for call in filter(None, run.graph.values()):
            changes |= self._waiting.pop(call.site.instruction, {})
        self._report(changes)

    def after_backward(self, ended: EngineRun) -> None:
        self.before_backward(ended)  # any other has recomputed by now

    def at_backward_end(self) -> None:
        self._tainted.clear()
        self._waiting.clear()

    def _note(self, finished: WatchedCall, reads: Reads) -> None:
        if finished.op.role != "unknown":
            for target in finished.targets:
                reads.claim(target)
        for tensor in _read_by(finished):
            if reads.is_new(tensor):
                record = SavedRecord()
                record.call = finished.call
                record.route = "checkpoint"
                reads.add(record, tensor)
                if self.services.checks.options.deep:
                    self.services.protect(record)
        given = set(map(tracked_storage, finished.arguments))
        for result in tensors_in(finished.result):
            if tracked_storage(result) not in given:
                reads.claim(result)

    def _compare(self, finished: WatchedCall, replay: Reads) -> None:
        for target in finished.targets:
            replay.claim(target)
        changes = _changes_in(_read_by(finished), replay)
        if not replay.is_checkpoint:
            self._report(changes)
            return
        if not _takes_only_a_shape(finished.op):
            changes |= self._behind(finished.arguments)
        if not changes:
            return
        made = [*tensors_in(finished.result), *finished.targets]
        for storage in map(tracked_storage, made):
            self._tainted[storage] = self._tainted.get(storage, {}) | changes
        if finished.made_nodes:
            if finished.op.name not in _LINEAR:
                self._wait_for(finished.call, changes)
        elif not made and not isinstance(finished.result, str):
            self._report(changes)  # as a Python number, it can go anywhere

    def _behind(self, arguments: list[Tensor]) -> Changes:
        changes: Changes = {}
        if self._tainted:
            for storage in map(tracked_storage, arguments):
                changes |= self._tainted.get(storage, {})
        return changes

    def _wait_for(self, call: Call, changes: Changes) -> None:
        if changes:
            self._waiting.setdefault(call.site.instruction, {}).update(changes)

    def _report(self, changes: Changes) -> None:
        for incident in changes.values():
            self.services.checks.report(incident)


def _changes_in(read: list[Tensor], replay: Reads) -> Changes:
    changes: Changes = {}
    for tensor in read:
        for record in replay.records_on(tensor):
            if _sees_change(record, tensor):
                whole = tensor if record.tensor is None else record.tensor
                changes[record] = SilentIncident.of_record(record, whole)
    return changes


def _takes_only_a_shape(op: Op) -> bool:
    return op.name.endswith("_like") or op.name.startswith("new_")


def _read_by(finished: WatchedCall) -> list[Tensor]:
    """The arguments on whose every value the result depends."""
    op, args, kwargs = finished.op, finished.args, finished.kwargs
    if _takes_only_a_shape(op):
        return []
    unread = [*op.written(args, kwargs), *tensors_in(finished.result)]  # a view reads nothing
    skipped = set(map(tracked_storage, unread))
    partly_read = _PARTLY_READ.get(op.name)
    whole = tuple(each for position, each in enumerate(args) if position != partly_read)
    return [
        tensor
        for tensor in tensor_arguments(whole, kwargs)
        if tensors.is_dense(tensor) and tracked_storage(tensor) not in skipped
    ]


def _sees_change(record: SavedRecord, tensor: Tensor) -> bool:
    """Whether `tensor`, which is on the record's storage, shows values that have changed."""
    if record.tensor is None:
        return record.layout == Strides.of(tensor) and record.differs_from(tensor)
    if not record.differs_from(record.tensor):
        return False
    if tensor is record.tensor or record.original is None:
        return True
    return values.differs_within(tensor, Strides.of(record.tensor), record.original)
