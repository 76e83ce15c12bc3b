"""The variables and the lists through which a backward gets into an older graph."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph, Ops, Reuse
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import GroupValue, TensorValue, TorchCall, Values

# Ops that compare old items with new ones, as a loss does with a bank of negatives.
_MIXING = {"bmm", "cdist", "cosine_similarity", "einsum", "matmul", "mm", "rmatmul"}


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
    graph: BackwardGraph, entries: Ops, depth: int, loop: ast.AST | None, values: Values
) -> tuple[StateVariable, ...]:
    """What takes these results from one iteration to the next. Empty unless each has a variable.

    By the time of the backward, a variable usually holds this iteration's result of the same line.
    """
    document = graph.backward.source_frames[depth].document
    found: dict[str, StateVariable] = {}
    for entry in sorted(entries):
        call = graph.ops[entry].call
        attributes = _attributes_read_for(graph, entry)
        taken = [
            variable
            for variable in _holding_its_line(graph, entry, values)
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
            owner = flow.receiver_of(growing)
            if owner and owner.last_name in endings:
                return True
    return False


def _holding_its_line(graph: BackwardGraph, entry: int, values: Values) -> list[StateVariable]:
    call = graph.ops[entry].call
    sites = {other.site for other in graph.calls if call and frames.is_same_line(other, call)}
    return holding(values, lambda value: value.op == entry or value.site in sites)


def _attributes_read_for(graph: BackwardGraph, entry: int) -> set[str]:
    """By the functions that were running when a newer op took this result."""
    found: set[str] = set()
    for call in graph.calls_of(graph.consumers[entry]):
        for place in call.source_frames:
            if place.document and place.node:
                found |= flow.attributes_read(place.document.index.function_of(place.node))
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


@dataclass(frozen=True)
class GrowingLists:
    """Lists that a loss reads whole, and that nothing empties."""

    names: tuple[AccessPath, ...]  # as the loop's frame spells them, first those with a graph
    is_complete: bool  # False if one that grows along with them has no name in that frame


def growing_lists(reuse: Reuse) -> GrowingLists | None:
    if reuse.loop is None:
        return None
    graph = reuse.graph
    takers = reuse.takers()
    if any(graph.ops[each].parameters or graph.name_of(each) in _MIXING for each in takers):
        return None
    calls = [graph.backward, *graph.calls]
    code: list[ast.AST] = [reuse.loop, *frames.functions_below(calls, reuse.depth)]
    names = _lists_holding(reuse, code)
    if not names or not all(_list_only_grows(name.last_name, code) for name in names):
        return None
    in_the_loss = _feeding([graph.backward, *graph.calls_of(takers)], code)
    is_complete = True
    for document, growing, owner in _filled_alongside(reuse):
        last = owner.last_name
        if last in _last_names(names) or last not in in_the_loss:
            continue
        if _list_only_grows(last, code) and not _is_made_by_a_call(document, last):
            name = _in_the_loops_frame(reuse, document, growing, owner, names[0])
            is_complete &= name is not None
            names += filter(None, [name])
    return GrowingLists(tuple(names), is_complete)


def _lists_holding(reuse: Reuse, code: list[ast.AST]) -> list[AccessPath]:
    """The lists whose items lead into the older graph. Empty if something else does too."""
    ops: dict[AccessPath, set[int | None]] = {}
    newest: dict[AccessPath, int] = {}
    for name, value in reuse.values.items():
        item = next((part for part in reversed(name.lineage) if part.is_item), None)
        if item and item.step.isdigit() and isinstance(value, TensorValue):
            ops.setdefault(item.container, set()).add(value.op)
            newest[item.container] = max(value.time, newest.get(item.container, 0))
    found = []
    for name, held in ops.items():
        # One that is filled after the backward is there for the next iteration.
        if held & reuse.entries and newest[name] > reuse.ended and _grows(name.last_name, code):
            found.append(name)
    # A long list is only looked into at its start, so an entry counts by its line.
    listed = reuse.graph.calls_of(op for name in found for op in ops[name] if op is not None)
    return found if reuse.entries <= reuse.graph.made_like(listed) else []


def _grows(last: str, code: list[ast.AST]) -> bool:
    calls = (call for tree in code for call in flow.calls_in(tree))
    growing = (call for call in calls if syntax.called(call) in syntax.APPENDING)
    return any(_is_variable_called(syntax.receiver(call), last) for call in growing)


def _last_names(variables: Iterable[AccessPath]) -> set[str]:
    return {variable.last_name for variable in variables}


def _is_variable_called(node: ast.AST | None, last: str) -> bool:
    variable = None if node is None else flow.dotted(node)
    return variable is not None and variable.last_name == last


def _list_only_grows(last: str, code: list[ast.AST]) -> bool:
    """Nothing replaces it, takes from it, or reads only its end."""
    for node in (node for tree in code for node in ast.walk(tree)):
        changed: ast.AST | None = None
        if isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            changed = node
        elif isinstance(node, ast.Subscript):
            if not isinstance(node.ctx, ast.Load) or _counts_from_the_end(node.slice):
                changed = node.value
        elif syntax.called(node) in syntax.SHRINKING:
            changed = syntax.receiver(node)
        if _is_variable_called(changed, last):
            return False
    return True


def _counts_from_the_end(index: ast.expr) -> bool:
    if isinstance(index, ast.Slice):
        return index.lower is not None
    return isinstance(index, ast.UnaryOp)


def _feeding(users: Iterable[TorchCall], code: list[ast.AST]) -> set[str]:
    """The last parts of the variables that the lines of these calls may depend on."""
    found: set[str] = set()
    for call in users:
        if call.user_place and call.user_place.statement:
            found.update(_last_names(flow.reads(call.user_place.statement)))
    headers = [flow.header_of(statement) for tree in code for statement in flow.statements_in(tree)]
    while True:
        known = len(found)
        for header in headers:
            if not found.isdisjoint(_last_names(flow.changes(header))):
                found.update(_parts_read(header))
        if len(found) == known:
            return found


def _parts_read(node: ast.AST) -> set[str]:
    return _last_names(part for variable in flow.reads(node) for part in variable.lineage)


def _filled_alongside(reuse: Reuse) -> Iterator[tuple[Document, ast.Call, AccessPath]]:
    """Each `owner.append(…)`, with its owner, in a block in which the items are made."""
    blocks = {}
    for call in reuse.graph.calls_of(sorted(reuse.entries)):
        for place in call.source_frames[reuse.depth :]:
            if place.origin == "user" and place.document and place.statement:
                blocks[place.statement] = place.document
    for statement, document in blocks.items():
        for each in filter(syntax.is_simple, flow.block_of(document, statement)):
            for growing in flow.calls_in(each):
                owner = flow.receiver_of(growing)
                if owner and syntax.called(growing) in syntax.APPENDING:
                    yield document, growing, owner


def _is_made_by_a_call(document: Document, last: str) -> bool:
    """As by `deque(maxlen=100)`, which is meant to keep its items."""
    assert document.tree is not None
    for node in ast.walk(document.tree):
        if not isinstance(node, ast.Assign) or syntax.called(node.value) in ("", "list"):
            continue
        if any(_is_variable_called(target, last) for target in node.targets):
            return True
    return False


def _in_the_loops_frame(
    reuse: Reuse, document: Document, growing: ast.Call, owner: AccessPath, with_graph: AccessPath
) -> AccessPath | None:
    if reuse.loop and document.index.is_inside(growing, reuse.loop):
        return owner
    if with_graph.owner and owner.owner:
        # Both are attributes of one object, if the helper fills them through the same name.
        twin = owner.owner.attribute(with_graph.last_name)
        if document.index.uses(document.index.function_of(growing), twin):
            return with_graph.owner.attribute(owner.last_name)
    return None
