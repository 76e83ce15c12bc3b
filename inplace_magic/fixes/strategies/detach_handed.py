"""Detach a result where it is handed to a list or a meter, which a later loss reads."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.code.source import Document
from inplace_magic.diagnose.causes.graphs import CarriedState
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.reuse import Reuse
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Choice, Unfit, source_of
from inplace_magic.fixes.training import backward_call, callees, schedule
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.quantities import in_backticks
from inplace_magic.trace import TensorValue


def repair(state: CarriedState) -> Choice:
    """As in `bank.append(keys)`, where no loss of the same iteration reads the bank afterwards."""
    reuse = state.reuse
    if reuse is None or state.starved:
        raise Unfit("the result cannot be detached where it is handed on")
    document, backward = source_of(reuse.place)
    later = schedule.following(document, backward)
    if any(callees.may_run_a_backward(document, each) for each in later):
        raise Unfit("a later backward of the iteration may need the graph")
    statements = _after_the_forward(reuse, backward)
    for op in reuse.graph.ops:
        if op.parameters and frames.statement_at(op.call, reuse.depth) in statements:
            raise Unfit("what is kept would get a graph of its own")
    handed: dict[ast.Name, None] = {}
    for entry in sorted(reuse.entries):
        arguments = _arguments_for(reuse, entry, document, statements)
        if not arguments:
            raise Unfit("the result is not handed on by name after the forward")
        handed.update(dict.fromkeys(arguments))
    rewrite = Rewrite()
    rewrite.change(backward_call.drop_retain(reuse))
    for argument in handed:
        rewrite.change(changes.wrap(document, argument, "", ".detach()"))
    names = in_backticks(dict.fromkeys(each.id for each in handed))
    return rewrite.finish(
        f"keep {names} without the graph",
        "Later iterations read the same values, as constants. Each step learns from its own "
        "iteration only, and every parameter still gets a gradient.",
    )


def _after_the_forward(reuse: Reuse, backward: ast.stmt) -> list[ast.stmt]:
    """The loop's simple statements after the last that made an op for this backward."""
    if reuse.loop is None:
        return []
    end = (0, 0)
    for op in reuse.graph.ops:
        statement = frames.statement_at(op.call, reuse.depth)
        if op.call and statement and not op.call.differing_iterations(reuse.graph.backward):
            end = max(end, syntax.end(statement))
    simple = filter(syntax.is_simple, effects.statements_in(reuse.loop))
    return [each for each in simple if syntax.start(each) >= end and each is not backward]


def _arguments_for(
    reuse: Reuse, entry: int, document: Document, statements: list[ast.stmt]
) -> list[ast.Name]:
    """Those that hand this line's result to whatever took it. Empty if some taker has none."""
    graph = reuse.graph
    made = graph.ops[entry].call
    values = reuse.values
    found = []
    for consumer in set(graph.consumers[entry]) - reuse.older:
        taker = frames.statement_at(graph.ops[consumer].call, reuse.depth)
        if made is None or taker is None:
            return []
        arguments = []
        for argument in _handed_to(taker, statements):
            value = values.get(AccessPath(argument.id))
            is_same = isinstance(value, TensorValue) and value.site == made.site
            if is_same and _is_as_it_was(document, argument, statements):
                arguments.append(argument)
        if not arguments:
            return []
        found += arguments
    return found


def _handed_to(taker: ast.stmt, statements: list[ast.stmt]) -> Iterator[ast.Name]:
    """The names that this statement reads, or that go into an `owner.method(…)` which it reads."""
    if taker in statements:
        names = (each for each in ast.walk(taker) if isinstance(each, ast.Name))
        yield from (each for each in names if isinstance(each.ctx, ast.Load))
        return
    for statement in statements:
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
            continue
        receiver = syntax.receiver(statement.value)
        owner = None if receiver is None else effects.owner_of(receiver)
        if owner and effects.any_within(effects.reads(taker), [owner]):
            yield from (each for each in statement.value.args if isinstance(each, ast.Name))


def _is_as_it_was(document: Document, argument: ast.Name, statements: list[ast.stmt]) -> bool:
    """Whether the name still holds the tensor that it held at the backward."""
    born = flow.birth(document, argument, argument.id)
    return born is not None and born not in statements
