"""Tells a list that should have been emptied after each backward from one that is a memory."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.reuse import Reuse
from inplace_magic.trace import TensorValue, TorchCall

_ITEM = re.compile(r"([\w.]+)\[\d+\]")
_GROWING = ("append", "extend")
_SHRINKING = ("clear", "pop", "popleft", "remove")
# Ops that compare old items with new ones, as a loss does with a bank of negatives.
_MIXING = {"bmm", "cdist", "cosine_similarity", "einsum", "matmul", "mm", "rmatmul"}


@dataclass(frozen=True)
class GrowingLists:
    """Lists that a loss reads whole, and that nothing empties."""

    names: tuple[str, ...]  # as the frame of the loop spells them. Those with a graph come first
    is_complete: bool  # False if one that grows along with them has no name in that frame


def find(reuse: Reuse) -> GrowingLists | None:
    if reuse.loop is None or reuse.depth is None:
        return None
    graph = reuse.graph
    takers = reuse.takers()
    if any(graph.ops[each].parameters or graph.name_of(each) in _MIXING for each in takers):
        return None
    calls = [graph.backward, *(op.call for op in graph.ops if op.call)]
    code = [reuse.loop, *_functions_below(calls, reuse.depth)]
    names = _holding(reuse, code)
    if not names or not all(_only_grows(_last_part(name), code) for name in names):
        return None
    users = [graph.backward, *(graph.ops[each].call for each in takers)]
    in_the_loss = _feeding(users, code)
    is_complete = True
    for document, owner in _filled_alongside(reuse):
        last = _last_part(ast.unparse(owner))
        if last in map(_last_part, names) or last not in in_the_loss:
            continue
        if _only_grows(last, code) and not _is_made_by_a_call(document, last):
            name = _in_the_loops_frame(reuse, document, owner, names[0])
            is_complete &= name is not None
            names += filter(None, [name])
    return GrowingLists(tuple(names), is_complete)


def _holding(reuse: Reuse, code: list[ast.AST]) -> list[str]:
    """The lists whose items lead into the older graph. Empty if something else does too."""
    assert reuse.depth is not None
    ops: dict[str, set[int | None]] = {}
    newest: dict[str, int] = {}
    for name, value in reuse.graph.snapshot.values[reuse.depth].items():
        item = _ITEM.match(name)
        if item and isinstance(value, TensorValue):
            ops.setdefault(item[1], set()).add(value.op)
            newest[item[1]] = max(value.time, newest.get(item[1], 0))
    found = []
    for name, held in ops.items():
        # One that is filled after the backward is there for the next iteration.
        if held & reuse.entries and newest[name] > reuse.ended and _grows(_last_part(name), code):
            found.append(name)
    # A long list is only looked into at its start, so an entry counts by its line.
    calls = [reuse.graph.ops[each].call for each in reuse.entries]
    held_calls = [reuse.graph.ops[op].call for name in found for op in ops[name] if op is not None]
    sites = {call.site for call in held_calls if call}
    return found if all(call and call.site in sites for call in calls) else []


def _grows(last: str, code: list[ast.AST]) -> bool:
    calls = (call for tree in code for call in effects.calls_in(tree))
    growing = (call for call in calls if syntax.called(call) in _GROWING)
    return any(_is_variable_called(syntax.receiver(call), last) for call in growing)


def _last_part(variable: str) -> str:
    """A helper says `self.rewards` for the loop's `agent.rewards`."""
    return variable.rpartition(".")[2]


def _functions_below(calls: Iterable[TorchCall], depth: int) -> list[ast.AST]:
    found: dict[ast.AST, None] = {}
    for call in calls:
        for place in call.source_frames[depth + 1 :]:
            if place.origin == "user" and place.document and place.node:
                function = place.document.index.function_of(place.node)
                if isinstance(function, syntax.Function):
                    found[function] = None
    return list(found)


def _is_variable_called(node: ast.AST | None, last: str) -> bool:
    variable = None if node is None else effects.dotted(node)
    return variable is not None and _last_part(variable) == last


def _only_grows(last: str, code: list[ast.AST]) -> bool:
    """Nothing replaces it, takes from it, or reads only its end."""
    for node in (each for tree in code for each in ast.walk(tree)):
        if isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            if _is_variable_called(node, last):
                return False
        elif isinstance(node, ast.Subscript) and _is_variable_called(node.value, last):
            if not isinstance(node.ctx, ast.Load) or _counts_from_the_end(node.slice):
                return False
        elif syntax.called(node) in _SHRINKING and _is_variable_called(syntax.receiver(node), last):
            return False
    return True


def _counts_from_the_end(index: ast.expr) -> bool:
    if isinstance(index, ast.Slice):
        return index.lower is not None
    return isinstance(index, ast.UnaryOp)


def _feeding(users: Iterable[TorchCall | None], code: list[ast.AST]) -> set[str]:
    """The last parts of the variables that the lines of these calls may depend on."""
    found: set[str] = set()
    for call in filter(None, users):
        if call.user_place and call.user_place.statement:
            found.update(map(_last_part, effects.reads(call.user_place.statement)))
    headers = [effects.header_of(each) for tree in code for each in effects.statements_in(tree)]
    while True:
        known = len(found)
        for header in headers:
            if not found.isdisjoint(map(_last_part, effects.changes(header))):
                found.update(_parts_read(header))
        if len(found) == known:
            return found


def _parts_read(node: ast.AST) -> set[str]:
    return {part for variable in effects.reads(node) for part in variable.split(".")}


def _filled_alongside(reuse: Reuse) -> Iterator[tuple[Document, ast.expr]]:
    """The owner in each `owner.append(…)` that stands in a block in which the items are made."""
    assert reuse.depth is not None
    blocks = {}
    for entry in sorted(reuse.entries):
        call = reuse.graph.ops[entry].call
        for place in call.source_frames[reuse.depth :] if call else ():
            if place.origin == "user" and place.document and place.statement:
                blocks[place.statement] = place.document
    for statement, document in blocks.items():
        for each in filter(syntax.is_simple, flow.block_of(document, statement)):
            for growing in effects.calls_in(each):
                owner = syntax.receiver(growing)
                if syntax.called(growing) in _GROWING and owner and effects.dotted(owner):
                    yield document, owner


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
    reuse: Reuse, document: Document, owner: ast.expr, with_graph: str
) -> str | None:
    assert reuse.loop is not None and reuse.depth is not None
    statement = frames.statement_at(reuse.graph.backward, reuse.depth)
    if statement in document.parents and document.index.is_inside(owner, reuse.loop):
        return ast.unparse(owner)
    holder = with_graph.rpartition(".")[0]
    if holder and isinstance(owner, ast.Attribute):
        # Both are attributes of one object, if the helper fills them through the same name.
        twin = f"{ast.unparse(owner.value)}.{_last_part(with_graph)}"
        if document.index.uses(document.index.function_of(owner), twin):
            return f"{holder}.{owner.attr}"
    return None
