"""The variables through which a backward gets into an older graph."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.code.source import Document
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph, Ops
from inplace_magic.trace import GroupValue, TensorValue, TorchCall, Values


@dataclass(frozen=True)
class StateVariable:
    """A variable that can be given a detached value, as one frame spells it."""

    name: AccessPath
    kind: Literal["tensor", "tuple", "list", "dict"]
    time: int  # when the newest of the tensors that it holds was made
    assignable: bool


def holding(values: Values, is_wanted: Callable[[TensorValue], bool]) -> list[StateVariable]:
    """For a tensor in a tuple, list or dict of tensors, the variable is the whole."""
    found: dict[str, StateVariable] = {}
    for name, value in values.items():
        if not (isinstance(value, TensorValue) and is_wanted(value)):
            continue
        variable = StateVariable(name, "tensor", value.time, value.assignable)
        whole = name.owner if name.owner and name.is_item else name
        group = values.get(whole)
        if isinstance(group, GroupValue) and (group.kind != "dict" or not value.assignable):
            variable = StateVariable(whole, group.kind, value.time, group.assignable)
        if variable.name not in found or found[variable.name].time < variable.time:
            found[variable.name] = variable
    return list(found.values())


def of_carried(
    graph: BackwardGraph, entries: Ops, depth: int, loop: ast.AST | None
) -> tuple[StateVariable, ...]:
    """What takes these results from one iteration to the next. Empty unless each has a variable.

    By the time of the backward, a variable usually holds this iteration's result of the same line.
    """
    values = graph.snapshot.values[depth]
    document = graph.backward.source_frames[depth].document
    found: dict[str, StateVariable] = {}
    for entry in sorted(entries):
        call = graph.ops[entry].call
        sites = _sites_of_line(graph, call)

        def is_same(value: TensorValue, entry: int = entry, sites: set[int] = sites) -> bool:
            return value.op == entry or value.site in sites

        attributes = _attributes_read_for(graph, entry)
        taken = [
            variable
            for variable in holding(values, is_same)
            if _is_read_again(variable.name, document, loop, attributes)
        ]
        if not taken or _pile_up(taken, document, call):
            return ()
        found.update((variable.name, variable) for variable in taken)
    return tuple(found.values())


def _pile_up(
    variables: list[StateVariable], document: Document | None, made: TorchCall | None
) -> bool:
    """Whether they are items of a growing container, so that the next has another index."""
    containers, times = [], set()
    for variable in variables:
        items = [part for part in variable.name.lineage if part.is_item]
        if items:
            containers.append(items[-1].container)
            times.add(variable.time)
    if len(set(containers)) < len(containers) and made and min(times) <= made.time < max(times):
        return True
    endings = {container.last_name for container in containers}
    documents = {document, *(place.document for place in (made.source_frames if made else ()))}
    for each in filter(None, documents):
        for growing in each.index.calls_of("append"):
            owner = effects.receiver_of(growing)
            if owner and owner.last_name in endings:
                return True
    return False


def _sites_of_line(graph: BackwardGraph, call: TorchCall | None) -> set[int]:
    if call is None:
        return set()
    return {op.call.site for op in graph.ops if op.call and frames.is_same_line(op.call, call)}


def _attributes_read_for(graph: BackwardGraph, entry: int) -> set[str]:
    """By the functions that were running when a newer op took this result."""
    found: set[str] = set()
    for consumer in graph.consumers[entry]:
        call = graph.ops[consumer].call
        if call is None:
            continue
        for place in call.source_frames:
            if place.document and place.node:
                found |= effects.attributes_read(place.document.index.function_of(place.node))
    return found


def _is_read_again(
    name: AccessPath, document: Document | None, loop: ast.AST | None, attributes: set[str]
) -> bool:
    """Whether the next iteration can read what it holds now. Others hold it only to log it."""
    if name.has_attribute:
        return name.last_name in attributes
    if document is None or loop is None:
        return False
    root = name.root
    scope = document.index.scope_of(loop)
    for use in document.index.uses(scope, root):
        if _only_grows(document, use):
            continue
        inner = document.index.scope_of(use)
        if inner is not scope and not document.index.is_own(inner, root):
            return True
        if inner is scope and flow.is_carried(document, loop, use, root):
            return True
    return False


def _only_grows(document: Document, use: ast.expr) -> bool:
    parent = document.parents[use]
    return isinstance(parent, ast.Attribute) and parent.attr in syntax.APPENDING
