"""Cut the history of a value that one iteration hands to the next."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.code.source import Document
from inplace_magic.diagnose.causes.graphs import CarriedState
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.holders import StateVariable
from inplace_magic.diagnose.training.reuse import Reuse
from inplace_magic.diagnose.wording import quoted
from inplace_magic.fixes import examples
from inplace_magic.fixes.repair import Choice, Declined, source_of
from inplace_magic.fixes.training import backward_call, callees, schedule
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.quantities import listed

_TRUNCATED = "This is truncated backpropagation through time."


def repair(state: CarriedState) -> Choice:
    """After the step, where the state is known to be what the snapshot saw, and is not `None`."""
    reuse, variables = state.reuse, state.variables
    if reuse is None:
        raise Declined("the iterations are not those of a loop")
    if not variables or not all(variable.assignable for variable in variables):
        raise Declined("no variable of the loop that carries the graph can be assigned to")
    document, backward = source_of(reuse.place)
    from_before = {each for each in reuse.entries if not reuse.is_from_the_loop(each)}
    if not from_before.isdisjoint(reuse.graph.downstream(reuse.graph.broken)):
        raise Declined("a result from before the loop is spoiled too")
    last = _end_of_training(document, backward)
    rewrite = Rewrite()
    if not from_before:
        rewrite.change(backward_call.drop_retain(reuse))
    if state.starved:
        return _update_later(state, reuse, document, last, rewrite)
    anchor = _after_aliases(reuse, variables, document, last)
    if anchor is not None and _may_be_reset(reuse, variables, anchor):
        anchor = backward if _is_the_last_use(document, backward, variables) else None
    if anchor is None or _may_be_reset(reuse, variables, anchor):
        raise Declined("the state can be `None`, or be handed on again, where it would be detached")
    lines = [_cut(each, reuse, schedule.following(document, anchor)) for each in variables]
    rewrite.insert_after(document, anchor, lines)
    names = _names(variables)
    return rewrite.finish(
        f"detach {names} between iterations",
        f"Each step then learns from its own iteration only: the values of {names} carry over, "
        f"and the history does not. Every parameter still gets a gradient. {_kind_of_cut(reuse)}",
    )


def in_words(state: CarriedState) -> Choice:
    name = quoted(state.carrier, "the state")
    if state.starved:
        return Choice.in_words(
            f"compute {name} after the step",
            "If it is made from its own earlier value, detach that. The next loss then reaches "
            "back through that one update, and no further. Only detaching the result would leave "
            f"{state.starved} without a gradient from then on.",
        )
    return Choice.in_words(
        f"detach {name} between iterations",
        "Do that where it is stored for a later iteration, or after each backward. Each step then "
        "learns from its own iteration only. If it is not meant to carry over, reset it instead.",
    )


def detaching(variable: StateVariable) -> str:
    name = variable.name
    part = "each" if name.root == "part" else "part"
    if variable.kind == "tuple":
        return f"{name} = tuple({part}.detach() for {part} in {name})"
    if variable.kind == "list":
        return f"{name}[:] = [{part}.detach() for {part} in {name}]"
    return f"{name} = {name}.detach()"


def _cut(variable: StateVariable, reuse: Reuse, later: list[ast.stmt]) -> str:
    """State whose own gradient the loop reads, as an attack's is, must become a leaf again."""
    name = variable.name
    if reuse.loop is None or not _needs_gradient(name, reuse.loop):
        return detaching(variable)
    if variable.kind != "tensor" or any(_needs_gradient(name, each) for each in later):
        raise Declined("the loop reads the state's own gradient, which detaching would lose")
    return f"{detaching(variable)}.requires_grad_()"


def _needs_gradient(name: AccessPath, code: ast.AST) -> bool:
    if effects.any_within(effects.reads(code), [f"{name}.grad", f"{name}.retain_grad"]):
        return True
    for call in effects.calls_in(code):
        if syntax.called(call) == "grad" and any(name in effects.reads(x) for x in call.args[1:2]):
            return True
    return False


def _is_the_last_use(
    document: Document, backward: ast.stmt, variables: Sequence[StateVariable]
) -> bool:
    """Whether the rest of the iteration has no backward, and at most resets the state."""
    for statement in schedule.following(document, backward):
        if callees.may_run_a_backward(document, statement):
            return False
        for variable in variables:
            is_changed = effects.any_within([variable.name], effects.changes(statement))
            if is_changed and not _only_resets(statement, variable):
                return False
    return True


def _kind_of_cut(reuse: Reuse) -> str:
    if all(reuse.graph.name_of(each) in ("add", "iadd", "radd") for each in reuse.takers()):
        return "If the total is not meant to add up over the iterations, set it to 0 there instead."
    return f"{_TRUNCATED} If the values are not meant to carry over, reset them there instead."


def _names(variables: Sequence[StateVariable]) -> str:
    return listed([f"`{each.name}`" for each in variables])


def _end_of_training(document: Document, backward: ast.stmt) -> ast.stmt:
    """The last statement in the backward's block that runs a backward or steps."""
    block = flow.block_of(document, backward)
    later = block[block.index(backward) + 1 :]
    return [backward, *filter(schedule.trains, later)][-1]


def _after_aliases(
    reuse: Reuse, variables: Sequence[StateVariable], document: Document, last: ast.stmt
) -> ast.stmt | None:
    """A `previous = state` further down would hand on the history after all."""
    block = flow.block_of(document, last)
    anchor = last
    is_updated = False
    for statement in schedule.following(document, last):
        for variable in variables:
            if not effects.any_within([variable.name], effects.changes(statement)):
                continue
            if variable.time > reuse.ended or _only_resets(statement, variable):
                is_updated = True
            elif statement in block and not is_updated:
                anchor = statement
            else:
                return None
    if anchor is not last and is_updated:
        return None
    return anchor


def _only_resets(statement: ast.stmt, variable: StateVariable) -> bool:
    return isinstance(statement, ast.If) and not effects.any_within(
        effects.reads(statement), [variable.name]
    )


def _may_be_reset(reuse: Reuse, variables: Sequence[StateVariable], anchor: ast.stmt) -> bool:
    """Whether a `state = None` can come between the forward and the new line."""
    if reuse.loop is None:
        return False
    made = (frames.statement_at(reuse.graph.ops[each].call, reuse.depth) for each in reuse.entries)
    since = min((syntax.start(each) for each in made if each), default=(0, 0))
    for statement in effects.statements_in(reuse.loop):
        if isinstance(statement, ast.Assign) and since < syntax.start(statement) <= syntax.end(
            anchor
        ):
            names = [each.name for each in variables]
            is_constant = any(
                isinstance(each, ast.Constant) for each in syntax.flatten(statement.value)
            )
            if is_constant and effects.any_within(names, effects.binds(statement)):
                return True
    return False


def _update_later(
    state: CarriedState, reuse: Reuse, document: Document, last: ast.stmt, rewrite: Rewrite
) -> Choice:
    """For state that is updated after the loss, whose maker learns only from the next one."""
    graph, depth = reuse.graph, reuse.depth
    refusal = Declined(f"detaching the state would leave {state.starved} without a gradient")
    by_statement: dict[ast.stmt | None, set[int]] = {}
    for index, op in enumerate(graph.ops):
        by_statement.setdefault(frames.statement_at(op.call, depth), set()).add(index)
    updates = {each for each, ops in by_statement.items() if ops & reuse.entries}
    block = flow.block_of(document, last)
    update = updates.pop()
    if updates or update is None or update not in block[: block.index(last)]:
        raise refusal
    if not by_statement[update] <= reuse.older or not syntax.is_simple(update):
        raise refusal  # this iteration's loss uses it
    if graph.starved_without(reuse.older - by_statement[update]):
        raise refusal
    touched = effects.changes(update) | {each.name for each in state.variables}
    for statement in block[block.index(update) + 1 : block.index(last) + 1]:
        if effects.any_within(effects.reads(statement), touched):
            raise refusal
        if effects.any_within(effects.reads(update), effects.changes(statement)):
            raise refusal
    lines = [detaching(each) for each in state.variables] + rewrite.lines_of(document, update)
    rewrite.insert_after(document, last, lines)
    rewrite.delete(document, update)
    names = _names(state.variables)
    return rewrite.finish(
        f"run `{examples.shortened(ast.unparse(update))}` after the step, on detached state",
        f"Each loss then reaches back through one update of {names}, made with the newest "
        f"weights, so it still trains {state.starved}. Only detaching would stop that.",
    )
