"""Let each iteration start from the first state again, for state that was not meant to last."""

from __future__ import annotations

import ast

from inplace_magic.diagnose.backward_graph import Reuse
from inplace_magic.diagnose.graph_causes import CarriedState
from inplace_magic.edits import changes
from inplace_magic.edits.loops import backward_call, repeating, schedule
from inplace_magic.edits.repair import Declined, Proposal, Unfit, known, source_of
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.quantities import in_backticks
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document

_WHOLE_SEQUENCES = {"gru", "lstm", "rnn_relu", "rnn_tanh"}  # ops that run all steps of one


def each_iteration(state: CarriedState) -> Proposal:
    """Takes the lines that set the state before the loop to the top of its body."""
    reuse = state.reuse
    if reuse is None or reuse.loop is None or not state.variables or state.is_store:
        raise Unfit("no loop of your own carries the state in a variable")
    document, backward = source_of(reuse.place)
    loop = reuse.loop
    if not (reuse.only_adds_up() or _is_unrolled(reuse)):
        raise Unfit("an iteration updates the state once, so it is there to be carried")
    if not _runs_in_every_iteration(document, backward, loop):
        raise Unfit("one backward serves several iterations")
    setters = sorted({_setter(document, loop, x.name) for x in state.variables}, key=syntax.start)
    rewrite = Rewrite()
    lines = [line for setter in setters for line in rewrite.lines_of(document, setter)]
    rewrite.insert_before(document, loop.body[0], lines)
    for setter in setters:
        if _is_only_for_the_loop(document, setter, loop):
            rewrite.delete(document, setter)
    rewrite.change(backward_call.drop_retain(reuse))
    names = in_backticks(variable.name for variable in state.variables)
    effect = f"Each iteration starts from the first value of {names}, and nothing carries over."
    if first := reuse.graph.starved_without(reuse.older):
        effect += f" Every step then trains {reuse.graph.describe(first)} too."
    return rewrite.finish(f"reset {names} in each iteration", effect)


def _is_unrolled(reuse: Reuse) -> bool:
    """Whether one iteration takes the state through a whole sequence."""
    graph = reuse.graph
    if any(graph.name_of(taker) in _WHOLE_SEQUENCES for taker in reuse.takers()):
        return True
    made = (graph.ops[entry].call for entry in reuse.entries)
    return any(call and call.loops - graph.backward.loops for call in made)


def _runs_in_every_iteration(document: Document, statement: ast.stmt, loop: ast.stmt) -> bool:
    around = list(document.ancestors(statement))
    return all(isinstance(block, ast.With) for block in around[1 : around.index(loop)])


def _setter(document: Document, loop: ast.stmt, name: str) -> ast.stmt:
    for statement in flow.earlier(document, loop):
        if syntax.contains(statement, loop) or name not in flow.changes(statement):
            continue
        if not isinstance(statement, ast.Assign) or repeating.makes_parameters(statement):
            break
        changed = set().union(flow.changes(loop), *map(flow.changes, flow.statements_in(loop)))
        if schedule.trains(statement) or flow.any_within(flow.reads(statement), changed):
            break
        return statement
    raise Unfit(f"no plain line before the loop gives `{name}` its first value")


def _is_only_for_the_loop(document: Document, setter: ast.stmt, loop: ast.stmt) -> bool:
    block = flow.block_of(document, loop)
    if setter not in block:
        return False
    between = [*block[block.index(setter) + 1 : block.index(loop)], flow.header_of(loop)]
    return not any(flow.any_within(flow.reads(code), flow.binds(setter)) for code in between)


def write_to_a_copy(state: CarriedState) -> Proposal:
    """For a forward that takes a part of a stored tensor, and adds to it in place."""
    reuse = known(state.reuse)
    stored = {variable.name.last_name for variable in state.variables}
    for index in sorted(reuse.older):
        call = reuse.graph.ops[index].call
        if call is None or call.place is None or call.place.origin != "user":
            continue
        document, statement = source_of(call.place)
        for name in syntax.written_names(statement) - stored:
            born = flow.earlier_binding(document, statement, name)
            if not isinstance(born, ast.Assign) or not syntax.binds(born, name):
                continue
            origin = flow.owner_of(born.value)
            is_view = syntax.is_variable(syntax.chain(born.value)[-1])
            if is_view and origin and origin.last_name in stored:
                return _copying(reuse, document, born, name, origin)
    raise Unfit("no line writes to the state through another name")


def _copying(
    reuse: Reuse, document: Document, born: ast.Assign, name: str, origin: str
) -> Proposal:
    if isinstance(born.targets[0], ast.Tuple):
        raise Declined("the line makes several names")
    rewrite = Rewrite()
    rewrite.change(changes.cloned(document, born.value))
    rewrite.change(backward_call.drop_retain(reuse))
    return rewrite.finish(
        f"give `{name}` a copy of its own",
        f"`{origin}` then keeps its values. As written, each iteration's write to `{name}` stays "
        "in it, on top of all the earlier ones.",
    )
