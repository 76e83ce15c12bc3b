"""Under --deep: the op that made a NaN or an infinity which has arrived, and the op that hid it.

The first one is often innocent, since ReLU, masks and hooks heal many. So each result and each
gradient is only marked as it is made, and the marks are followed back from where one has arrived.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import EngineRun
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.at_fault import users_of
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.saved import finite
from inplace_magic.capture.saved.reads import PackedRecord
from inplace_magic.capture.torch_api import nodes, ops, slots
from inplace_magic.capture.torch_api.nodes import Gradients, Node
from inplace_magic.capture.torch_api.tensors import storage_of
from inplace_magic.trace import BadValues

# Their backward hands on every element as it is, so they need no hook.
_PASSING = {
    *("AddBackward0", "NegBackward0", "CloneBackward0", "SelectBackward0", "PermuteBackward0"),
    *("TBackward0", "TransposeBackward0", "ViewBackward0", "UnsafeViewBackward0"),
}
_DERIVES = "inplace_magic_derives"  # in the metadata of a node that a backward has made
_MASKS = {"Where", "MaskedFill", "IndexPut", "Index", "MaskedSelect", "CopySlices"}
_MASKS_OF_VALUES = {"NanToNum", "Nansum", "Clamp", "ClampMin", "ClampMax", "Slice", "Gather"}


class Source(NamedTuple):
    """The call that made the values."""

    call: Call
    values: BadValues
    mask: Call | None = None
    backward: Call | None = None  # in whose graph it was found, and that graph's roots
    roots: Sequence[Node] = ()


def mark(call: Call, arguments: Sequence[Any], results: list[Tensor]) -> None:
    """For a call that autograd has recorded. `results` include what it wrote to."""
    result = finite.first_not_finite(results)
    if result is None:
        return
    is_in_place = any(argument is result for argument in arguments)
    operands = [argument for argument in arguments if argument is not result]
    is_pointwise = ops.is_pointwise(call.site.op)
    values = finite.described(result, operands if is_pointwise and not is_in_place else ())
    bad = [x for x in ops.tensors_in(operands) if finite.first_not_finite([x]) is not None]
    call.bad_values = replace(
        values,
        # What a target held before is gone, and a mask of -inf is often filled in piece by piece.
        was_given=bool(bad) or finite.has_constant(operands) or (is_in_place and not is_pointwise),
        is_of_nothing=any(not operand.numel() for operand in ops.tensors_in(operands)),
        has_overflowed=not bad and finite.any_is_huge(ops.tensors_in(operands), result),
        nan_from_graph=any(x.requires_grad and finite.has_nan(x) for x in bad),
        nan_from_data=any(not x.requires_grad and finite.has_nan(x) for x in bad),
    )


class Updates:
    """Sources between a backward and the next forward, where there is no graph to follow."""

    def __init__(self, place: Callable[[str], Call]) -> None:
        self._place = place
        self._sources: WeakKeyDictionary[torch.UntypedStorage, Source] = WeakKeyDictionary()
        self._target_was_finite = False

    def before_write(self, targets: list[Tensor]) -> None:
        self._target_was_finite = finite.first_not_finite(targets) is None

    def follow(self, op: str, arguments: Sequence[Any], results: list[Tensor]) -> None:
        is_overwritten, self._target_was_finite = self._target_was_finite, False
        result = None if ops.is_uninitialised(op) else finite.first_not_finite(results)
        if result is None:
            for storage in map(storage_of, results if self._sources else ()):
                if storage is not None:
                    self._sources.pop(storage, None)  # it has been cleaned
            return
        given = [x for x in ops.tensors_in(arguments) if finite.first_not_finite([x]) is not None]
        if is_overwritten:
            given = [tensor for tensor in given if tensor is not result]
        source = self.source_of(given)
        if not given:
            call = self._place(op)
            mark(call, arguments, [result])
            if call.bad_values and not call.bad_values.was_given:
                source = Source(call, replace(call.bad_values, in_update=True))
        storage = storage_of(result)
        if source is not None and storage is not None:
            self._sources[storage] = source

    def source_of(self, tensors: Iterable[Tensor | None]) -> Source | None:
        """That of the first one whose values have been followed."""
        for tensor in tensors:
            storage = None if tensor is None else storage_of(tensor)
            if storage is not None and storage in self._sources:
                return self._sources[storage]
        return None


class Trail:
    """Watches the nodes of one backward. It holds them, so drop it when that has ended."""

    def __init__(self, run: EngineRun, derivatives: dict[int, Source]) -> None:
        """`derivatives` has the sources of earlier backwards that made a graph, by their times."""
        self._run, self._derivatives = run, derivatives
        self._sent: dict[Node, list[Node]] = {}  # where each has sent values that are not finite
        self._made: dict[Node, BadValues] = {}  # of those that were given finite ones
        for node in graph.inner_nodes(run.graph):
            if not _passes(node):
                run.after_node(node, self._after_node)

    def source_of_loss(self) -> Source | None:
        calls = filter(None, map(self._run.graph.get, self._run.roots))
        return next(filter(None, map(self._origins.get, calls)), None)

    def source_of_gradients(self, has_arrived: Callable[[Node], bool]) -> Source | None:
        maker = self._maker_above(filter(has_arrived, self._run.graph)) if self._made else None
        call = None if maker is None else self._run.graph[maker]
        if maker is None or call is None:
            return None
        # A gradient also goes wrong where the forward has left a bad value behind.
        for suspect in (call, *self._inputs[call]):
            origin = self._origins.get(suspect)
            if origin is not None and origin.values.is_made:
                return origin._replace(mask=self._mask_above(maker, _MASKS | _MASKS_OF_VALUES))
            if origin is None and suspect.bad_values is not None:
                return None
        made = self._made[maker]
        if forward := maker.metadata.get(_DERIVES):
            call, made = forward, replace(made, operands=())
        # A mask sends a zero, and zero times an infinite slope is NaN.
        return Source(call, made, self._mask_above(maker, _MASKS) if made.has_nan else None)

    def with_graph(self, source: Source) -> Source:
        """For a report. Its feeders go back as far as there is only one way."""
        call = source.call
        feeders: list[str] = []
        while len(self._inputs[call]) == 1 and len(feeders) < 2:
            (call,) = self._inputs[call]
            feeders.append(call.site.op.strip("_"))
        values = replace(source.values, feeders=tuple(feeders))
        return source._replace(values=values, backward=self._run.outermost, roots=self._run.roots)

    @guarded
    def _after_node(self, sent: Gradients, given: Gradients) -> None:
        node: Node = nodes.running_node()
        if torch.is_grad_enabled():
            self._tag_derivative(node, sent)
        if finite.first_not_finite(sent) is None:
            return
        bad: dict[Node, Tensor] = {}
        for gradient, (receiver, _) in zip(sent, node.next_functions, strict=False):
            if receiver is not None and (found := finite.first_not_finite([gradient])) is not None:
                bad[receiver] = found
        self._sent[node] = list(bad)
        if bad and finite.first_not_finite(given) is None:
            first = next(iter(bad.values()))
            made = finite.described(first, _operands_of(node))
            is_huge = finite.any_is_huge(given, first)
            self._made[node] = replace(made, in_gradient=True, has_overflowed=is_huge)

    def _tag_derivative(self, node: Node, sent: Gradients) -> None:
        """The nodes that its backward has just made belong to its forward line."""
        older = self._run.graph
        forward = node.metadata.get(_DERIVES) or older.get(node)
        waiting = [nodes.anchor(gradient) for gradient in sent if gradient is not None]
        for new in waiting:
            if new is not None and new not in older and _DERIVES not in new.metadata:
                new.metadata[_DERIVES] = forward
                waiting += nodes.children(new)

    def _maker_above(self, arrivals: Iterable[Node]) -> Node | None:
        """Of those whose values have come all the way, the first to run."""
        waiting = list(arrivals)
        seen = set(waiting)
        for node in waiting:
            for user in users_of(self._run, node):
                if user not in seen and (_passes(user) or node in self._sent.get(user, ())):
                    seen.add(user)
                    if user not in self._made:
                        waiting.append(user)
        return max(seen & self._made.keys(), key=nodes.node_number, default=None)

    def _mask_above(self, maker: Node, masks: set[str]) -> Call | None:
        """The nearest, if every way to the loss goes through one."""
        waiting, seen, found = [maker], {maker}, []
        for node in waiting:
            if node in self._run.roots:
                return None
            for user in set(users_of(self._run, node)) - seen:
                seen.add(user)
                call = self._run.graph[user]
                is_other = call is not None and call is not self._run.graph[maker]
                if call and is_other and call.bad_values is None and nodes.op_name(user) in masks:
                    found.append(call)
                else:
                    waiting.append(user)
        return found[0] if found else None

    @functools.cached_property
    def _inputs(self) -> dict[Call, list[Call]]:
        """A view that was written to gets a node which no call has made."""
        calls = self._run.graph
        inputs: dict[Call, list[Call]] = defaultdict(list)
        for node, call in calls.items():
            waiting = nodes.children(node) if call else []
            for child in waiting:
                maker = calls.get(child)
                if maker is None and nodes.op_name(child) == "AsStrided":
                    waiting += nodes.children(child)
                elif call and maker and maker is not call and maker not in inputs[call]:
                    inputs[call].append(maker)
        return inputs

    @functools.cached_property
    def _origins(self) -> dict[Call, Source]:
        """For each call with a bad result, where that began. It lacks those that are not known."""
        origins: dict[Call, Source] = {}
        for call in sorted(set(filter(None, self._run.graph.values())), key=lambda call: call.time):
            if call.time in self._derivatives:
                origins[call] = self._derivatives[call.time]
            elif origin := _origin_of(call, self._inputs[call], origins):
                origins[call] = origin
        return origins


def _origin_of(call: Call, inputs: list[Call], origins: dict[Call, Source]) -> Source | None:
    values = call.bad_values
    if values is None:
        return None
    earlier = [origins[given] for given in inputs if given in origins]
    made = [origin for origin in earlier if origin.values.is_made]
    if made:
        return max(made, key=lambda origin: origin.values.has_nan)
    if values.nan_from_graph:
        return None  # from a weight, or from code that was not seen
    return earlier[0] if earlier and not values.has_nan else Source(call, values)


def _passes(node: Node) -> bool:
    return type(node).__name__ in _PASSING and nodes.is_built_in(node)


def _operands_of(node: Node) -> list[Tensor]:
    """Of a pointwise op with one input. Only what our own hooks hold is read, so no other runs."""
    if len(node.next_functions) != 1 or not ops.is_pointwise(nodes.op_name(node).lower()):
        return []
    for slot in slots.slots_of(node) or ():
        record = slot.content
        # The root of a number is zero just where that number is.
        is_operand = slot.name == "self" or nodes.op_name(node) == "Sqrt"
        if is_operand and isinstance(record, PackedRecord) and record.tensor is not None:
            return [record.tensor]
    return []
