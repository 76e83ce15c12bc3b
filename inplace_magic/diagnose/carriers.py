"""The variables and the lists through which a backward gets into an older graph."""

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph, Ops, Reuse, tensors_in
from inplace_magic.search import reachable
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
    for name, value in tensors_in(values).items():
        if not is_wanted(value):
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
    if made is None or not containers:
        return False
    if len(set(containers)) < len(containers) and min(times) <= made.time < max(times):
        return True
    documents = filter(None, {document, *(place.document for place in made.source_frames)})
    growing = _appended_to([each.tree for each in documents if each.tree])
    return not _last_names(containers).isdisjoint(_last_names(growing))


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


def growing_lists(reuse: Reuse) -> list[AccessPath | None]:
    """The lists that a loss reads whole, and that nothing empties. Those with a graph come first.

    They are spelled as in the loop's frame. `None` stands for one that has no name there.
    """
    graph, takers = reuse.graph, reuse.takers
    if reuse.loop is None:
        return []
    if any(graph.ops[each].parameters or graph.name_of(each) in _MIXING for each in takers):
        return []
    code = [reuse.loop, *frames.functions_below([graph.backward, *graph.calls], reuse.depth)]
    names, limited = _lists_holding(reuse, code), _replaced_or_cut(code)
    if not names or not limited.isdisjoint(_last_names(names)):
        return []
    found: dict[str, AccessPath | None] = {}
    in_the_loss = _feeding([graph.backward, *graph.calls_of(takers)], code)
    others = in_the_loss - limited - _last_names(names)
    for document, statement in _beside_the_makers(reuse):
        for owner in _appended_to([statement]):
            if owner.last_name in others and not _is_made_by_a_call(document, owner.last_name):
                name = _in_the_loops_frame(reuse, document, statement, owner, names[0])
                found.setdefault(owner.last_name, name)
    return [*names, *found.values()]


def _lists_holding(reuse: Reuse, code: Sequence[ast.AST]) -> list[AccessPath]:
    """The lists whose items lead into the older graph. Empty if something else does too."""
    lists: dict[AccessPath, list[TensorValue]] = {}
    for name, value in tensors_in(reuse.values).items():
        item = next((part for part in reversed(name.lineage) if part.is_item), None)
        if item and item.step.isdigit():
            lists.setdefault(item.container, []).append(value)
    growing = _last_names(_appended_to(code))
    found = []
    for name, items in lists.items():
        # One that is filled after the backward is there for the next iteration.
        is_current = any(value.time > reuse.ended for value in items)
        if is_current and name.last_name in growing and reuse.entries & reuse.ops_held_by([name]):
            found.append(name)
    # A long list is only looked into at its start, so an entry counts by its line.
    listed = reuse.graph.calls_of(op for op in reuse.ops_held_by(found) if op is not None)
    return found if reuse.entries <= reuse.graph.made_like(listed) else []


def _appended_to(code: Sequence[ast.AST]) -> list[AccessPath]:
    calls = (call for tree in code for call in flow.calls_in(tree))
    growing = (call for call in calls if syntax.called(call) in syntax.APPENDING)
    return list(filter(None, map(flow.receiver_of, growing)))


def _last_names(variables: Iterable[AccessPath | None]) -> set[str]:
    return {variable.last_name for variable in variables if variable}


def _replaced_or_cut(code: Sequence[ast.AST]) -> set[str]:
    """The last names of the lists that it replaces, takes from, or reads only the end of."""
    found = []
    for node in (node for tree in code for node in ast.walk(tree)):
        if isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            found.append(flow.dotted(node))
        elif isinstance(node, ast.Subscript):
            if not isinstance(node.ctx, ast.Load) or _counts_from_the_end(node.slice):
                found.append(flow.dotted(node.value))
        elif syntax.called(node) in syntax.SHRINKING:
            found.append(flow.receiver_of(node))
    return _last_names(found)


def _counts_from_the_end(index: ast.expr) -> bool:
    if isinstance(index, ast.Slice):
        return index.lower is not None
    return isinstance(index, ast.UnaryOp)


def _feeding(users: Iterable[TorchCall], code: Sequence[ast.AST]) -> set[str]:
    """The last parts of the variables that the lines of these calls may depend on."""
    found: set[str] = set()
    for call in users:
        if call.user_place and call.user_place.statement:
            found.update(_last_names(flow.reads(call.user_place.statement)))
    inputs: dict[str, set[str]] = {}  # what the statements read that change each variable
    for tree in code:
        for header in map(flow.header_of, flow.statements_in(tree)):
            for name in _last_names(flow.changes(header)):
                inputs.setdefault(name, set()).update(_parts_read(header))
    return set(reachable(found, lambda name: inputs.get(name, ())))


def _parts_read(node: ast.AST) -> set[str]:
    return _last_names(part for variable in flow.reads(node) for part in variable.lineage)


def _beside_the_makers(reuse: Reuse) -> Iterator[tuple[Document, ast.stmt]]:
    """The simple statements of each block in which the items are made."""
    makers = {}
    for call in reuse.graph.calls_of(sorted(reuse.entries)):
        for _, document, statement in frames.own_statements(call, reuse.depth):
            makers[statement] = document
    for maker, document in makers.items():
        for statement in filter(syntax.is_simple, flow.block_of(document, maker)):
            yield document, statement


def _is_made_by_a_call(document: Document, last: str) -> bool:
    """As by `deque(maxlen=100)`, which is meant to keep its items."""
    for node in document.index.nodes(ast.Assign):
        values = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
        for target, value in zip(syntax.targets_of(node), itertools.cycle(values)):
            is_it = last in _last_names([flow.dotted(target)])
            if is_it and syntax.called(value) not in ("", "list"):
                return True
    return False


def _in_the_loops_frame(
    reuse: Reuse, document: Document, growing: ast.stmt, owner: AccessPath, with_graph: AccessPath
) -> AccessPath | None:
    if reuse.loop and document.index.is_inside(growing, reuse.loop):
        return owner
    if with_graph.owner and owner.owner:
        # Both are attributes of one object, if the helper fills them through the same name.
        twin = owner.owner.attribute(with_graph.last_name)
        if document.index.uses(document.index.function_of(growing), twin):
            return with_graph.owner.attribute(owner.last_name)
    return None
