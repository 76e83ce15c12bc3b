"""Describes a backward's graph and the variables around it, for an edit of the training loop."""

from __future__ import annotations

import dataclasses
import itertools
import keyword
import random
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.recorder import CallRecorder, EngineRun, drawing_sites
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence import lines, names, outline
from inplace_magic.capture.evidence.names import Namespace, Variable
from inplace_magic.capture.evidence.outline import ParameterIndex, every_optimizer, parameters_of
from inplace_magic.capture.learning.ledger import Ledger
from inplace_magic.capture.torch_api import nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import (
    Flows,
    GeneratorValue,
    GraphOp,
    GroupValue,
    OwnerValue,
    Parameters,
    Snapshot,
    TensorValue,
    TorchCall,
    Value,
    Values,
)

MAX_NODES = 50_000  # behind a backward. Beyond it, the help for its loop is in words

MAX_OBJECTS = 20_000
MAX_DEPTH = 8

_GROUPS: dict[type, Literal["tuple", "list", "dict"]] = {tuple: "tuple", list: "list", dict: "dict"}
_SKIPPED_PACKAGES = ("IPython", "ipykernel", "logging", "inplace_magic", "_pytest")


def take(
    ended: EngineRun, broken: set[Node], by_hand: list[TorchCall], ledger: Ledger, since: int
) -> Snapshot:
    """`broken` are the nodes that cannot be run as they are. The flows are those after `since`.

    `by_hand` are the calls whose weights have been overwritten, and not by an optimizer.
    """
    backward, calls = ended.outermost, ended.calls
    behind = _with_inner_nodes_placed(ended.graph)
    index = ledger.parameters
    strands = outline.copy_of(behind, index)
    pieces = outline.by_call(strands.values())
    positions = {strand: at for at, piece in enumerate(pieces) for strand in piece.strands}
    op_of = {node: positions[strand] for node, strand in strands.items()}
    broken_ops = {op_of.get(node) for node in broken}
    ops = []
    for at, piece in enumerate(pieces):
        inputs = tuple(sorted({positions[strand] for strand in piece.inputs}))
        located = lines.locate(piece.call) if piece.call else None
        ops.append(GraphOp(located, inputs, frozenset(piece.leaves), at in broken_ops))

    def describe(tensor: Tensor) -> TensorValue:
        if tensor.requires_grad and tensors.base_of(tensor) is None and tensor.is_leaf:
            return TensorValue(parameter=index.number(tensor))
        node = nodes.node_or_anchor(tensor)
        if node is None:
            return TensorValue()
        call = behind.get(node) or calls.call_of(node)
        if call is None:
            return TensorValue(op=op_of.get(node))
        return TensorValue(op=op_of.get(node), site=id(call.site), time=call.time)

    values = tuple(values_in(frame, index, describe) for frame in _variables(backward, calls))
    trained = values_in(_trained_objects(calls), index, describe)
    index.name_new()
    flows = ledger.flows(since)
    # The same lines run the target networks whose turn has not come yet.
    stacks = set(map(_lines_of, by_hand))
    copies = [op.parameters for op in ops if op.call and _lines_of(op.call) in stacks]
    optimizers = _in_use(every_optimizer(index), frozenset().union(*copies), flows)
    earlier = tuple(lines.locate(call) for call in ledger.recent if call is not backward)
    draws = tuple(place for site in drawing_sites() for place in lines.places_of(site).values())
    return Snapshot(tuple(ops), values, optimizers, earlier, flows, draws, trained)


def _lines_of(call: TorchCall) -> tuple[tuple[str, int, object], ...]:
    return tuple((place.filename, place.line, place.node) for place in call.source_frames)


def _in_use(
    optimizers: tuple[Parameters, ...], set_by_hand: Parameters, flows: Flows
) -> tuple[Parameters, ...]:
    """Less those of target networks, which get one from the class that they share with others.

    Such a network is updated by hand, while others are stepped and its own optimizer is not.
    """
    stepped = frozenset().union(*(step.updates for step in flows.steps))
    if not stepped:
        return optimizers
    return tuple(held for held in optimizers if held & stepped or not held & set_by_hand)


def _with_inner_nodes_placed(behind: graph.NodeCalls) -> graph.NodeCalls:
    """A derivative's graph leads into the middle of a call, past the node that has its tag."""
    placed = dict(behind)
    call = None
    for node in graph.newest_first(behind):
        if behind[node] is not None:
            call = behind[node]
        elif call is not None and call.first_node <= nodes.node_number(node):
            placed[node] = call
    return placed


def _trained_objects(calls: CallRecorder) -> Namespace:
    """The user's objects whose inherited methods are running, as a `LightningModule`'s do."""
    frames = lines.frames_outside_torch(calls.boundary)
    owners = (names.variables_of(frame).get("self") for frame in frames)
    return {type(owner).__name__: owner for owner in owners if names.is_users(owner)}


def _variables(backward: Call, calls: CallRecorder) -> Iterator[Namespace]:
    """Those of each frame around it that has a source. A library's are left out."""
    places = [each for each in lines.places_of(backward.site).values() if each.origin != "torch"]
    frames = reversed(lines.frames_outside_torch(calls.boundary))
    for place, frame in zip(places, frames, strict=False):
        if place.document is not None:
            yield names.visible_in(frame) if place.origin == "user" else {}


def values_in(
    namespace: Namespace, index: ParameterIndex, describe: Callable[[Tensor], TensorValue]
) -> Values:
    """By expressions that can be pasted into the frame's code."""
    found: dict[AccessPath, Value] = {}
    queue = [Variable(AccessPath(name), value) for name, value in namespace.items()]
    opened: set[int] = set()
    for variable in itertools.islice(queue, MAX_OBJECTS):
        if names.is_tensor(variable.value):
            value = describe(variable.value)
            found[variable.name] = dataclasses.replace(value, assignable=variable.assignable)
            continue
        if other := _describe_other(variable, index):
            found[variable.name] = other
        if len(variable.name.lineage) <= MAX_DEPTH and id(variable.value) not in opened:
            opened.add(id(variable.value))
            queue += _parts(variable)
    return found


def _describe_other(variable: Variable, index: ParameterIndex) -> Value | None:
    value, kind = variable.value, type(variable.value)
    if issubclass(kind, nn.Module):
        parameters = [leaf for _, leaf in names.parameters_in([(variable.name, value)])]
        has_frozen = not all(leaf.requires_grad for leaf in parameters)
        return OwnerValue("module", index.numbers(parameters), has_frozen)
    if issubclass(kind, torch.optim.Optimizer):
        return OwnerValue("optimizer", index.numbers(parameters_of(value)))
    if issubclass(kind, random.Random) or str(kind.__module__).startswith("numpy.random"):
        return GeneratorValue()
    if kind in _GROUPS and value:
        items = value.values() if kind is dict else value
        if all(map(names.is_tensor, items)):
            return GroupValue(_GROUPS[kind], variable.assignable)
    return None


def _parts(whole: Variable) -> Iterator[Variable]:
    kind = type(whole.value)
    if str(kind.__module__).startswith(_SKIPPED_PACKAGES):
        return
    members = list(names.registered_in(whole)) if issubclass(kind, nn.Module) else []
    for position, part in enumerate([*members, *names.parts_of(whole, private=True)]):
        step = part.name.step
        # Python mangles a name like `_Net__state` inside a class.
        is_name = step.isidentifier() and not keyword.iskeyword(step) and "__" not in step
        if is_name or part.name.is_item:
            yield part
        elif issubclass(kind, nn.Sequential | nn.ModuleList) and position < names.MAX_ITEMS:
            yield part._replace(name=whole.name.item(str(position)))
