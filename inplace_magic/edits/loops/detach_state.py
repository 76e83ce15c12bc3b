"""Cut the history of a value that one iteration hands to the next."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

from inplace_magic.diagnose import carriers, frames
from inplace_magic.diagnose.backward_graph import Reuse
from inplace_magic.diagnose.carriers import StateVariable
from inplace_magic.diagnose.graph_causes import CarriedState, NeverEmptied
from inplace_magic.diagnose.wording import quoted
from inplace_magic.edits import changes, repair
from inplace_magic.edits.loops import backward_call, schedule
from inplace_magic.edits.repair import Attempts, Declined, Proposal, Unfit, known, source_of
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.quantities import in_backticks
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import TensorValue, TorchCall

_EMPTIED = (
    "Each step then learns from the items that were added since the last, and no older ones. If "
    "you need the items afterwards, keep detached ones in another list."
)


def after_the_step(state: CarriedState) -> Proposal:
    """After the step, where the state is known to be what the snapshot saw, and is not `None`."""
    reuse, variables = state.reuse, _without_twins(state.variables)
    if reuse is None:
        raise Declined("the iterations are not those of a loop")
    if not variables and reuse.place.origin != "user":
        raise Unfit("the loop is a library's")
    if not variables or not all(variable.assignable for variable in variables):
        raise Declined("no variable of the loop that carries the graph can be assigned to")
    document, backward = source_of(reuse.place)
    from_before = {entry for entry in reuse.entries if not reuse.is_from_the_loop(entry)}
    if not from_before.isdisjoint(reuse.graph.downstream(reuse.graph.broken)):
        raise Declined("a result from before the loop is spoiled too")
    last = end_of_training(document, backward)
    rewrite = Rewrite(() if from_before else backward_call.drop_retain(reuse))
    if state.starved:
        return _update_later(state, reuse, document, last, rewrite)
    anchor = _after_aliases(reuse, variables, document, last)
    if anchor is not None and _may_be_reset(reuse, variables, anchor):
        anchor = backward if _is_the_last_use(document, backward, variables) else None
    if anchor is None or _may_be_reset(reuse, variables, anchor):
        raise Declined("the state can be `None`, or be handed on again, where it would be detached")
    lines = [_cut(variable, reuse, schedule.following(document, anchor)) for variable in variables]
    rewrite.insert_after(document, anchor, lines)
    names = _names(variables)
    return rewrite.finish(f"detach {names} between iterations", _effect_of_cut(names, reuse))


def _effect_of_cut(names: str, reuse: Reuse) -> str:
    effect = f"The values of {names} carry over, and the gradient stops at each iteration's start."
    if reuse.is_a_store():
        return f"{effect} The older entries become constants, which train nothing."
    if reuse.is_recurrent():
        return f"{effect} This is truncated backpropagation through time."
    return effect


def before_return(state: CarriedState) -> Proposal:
    """For state on `self`, where a trainer has the loop and calls a method for each loss."""
    reuse = state.reuse
    if reuse is None or reuse.place.origin == "user" or state.starved:
        raise Unfit("the loop is not a library's")
    graph = reuse.graph
    made = [known(graph.ops[entry].call) for entry in reuse.entries]
    inner = (place for place in made[0].source_frames[reuse.depth :] if place.origin == "user")
    document, statement = source_of(next(inner, None))
    method = document.index.function_of(statement)
    returns = [each for each in flow.statements_in(method) if isinstance(each, ast.Return)]
    if not isinstance(method, ast.FunctionDef) or returns != method.body[-1:]:
        raise Declined("the method that makes the state has several ways out")
    siblings = getattr(document.parents[method], "body", [])
    code = [each for each in frames.functions_below(made, reuse.depth) if each in siblings]
    own = _as_attributes(reuse, method, code)
    ending = [op.call for op in graph.ops if op.call and _runs_in(op.call, returns[0])]
    depth = min((known(frames.fork(call, graph.backward)) for call in ending), default=0)
    after = [returns[0], *(x for x in frames.functions_below(ending, depth) if x is not method)]
    if any(x.name.last_name in flow.attributes_read(tree) for x in own for tree in after):
        raise Declined("the method's last line goes on to use the state")
    rewrite = Rewrite()
    rewrite.insert_before(document, returns[0], [detaching(variable) for variable in own])
    effect = _effect_of_cut(_names(own), reuse)
    return rewrite.finish(f"detach {_names(own)} at the end of `{method.name}`", effect)


def _runs_in(call: TorchCall, statement: ast.stmt) -> bool:
    return any(place.statement is statement for place in call.source_frames)


def _as_attributes(
    reuse: Reuse, method: ast.FunctionDef, code: list[syntax.Function]
) -> list[StateVariable]:
    """The variables as the method spells them. The run found them under the model's name."""
    depth = known(frames.innermost_own(reuse.graph.backward))
    bindings = [statement for function in code for statement in flow.statements_in(function)]
    own = {}
    values = {**reuse.graph.snapshot.owners, **reuse.graph.snapshot.values[depth]}
    for variable in carriers.of_carried(reuse.graph, reuse.entries, depth, None, values):
        name = AccessPath(syntax.parameters(method)[0]).attribute(variable.name.last_name)
        setters = [each for each in bindings if name in flow.binds(flow.header_of(each))]
        if not setters or any(isinstance(getattr(x, "value", None), ast.Constant) for x in setters):
            raise Declined("the method may leave something other than a tensor in the state")
        own[name] = replace(variable, name=name)
    return list(known(own or None, "no attribute of the model holds the state").values())


def in_words(state: CarriedState) -> Proposal:
    name = quoted(state.carrier, "the state")
    if state.starved:
        return Proposal.in_words(
            f"compute {name} after the step",
            "If it is made from its own earlier value, detach that. The next loss then reaches "
            "back through that one update, and no further. Only detaching the result would leave "
            f"{state.starved} without a gradient from then on.",
        )
    return Proposal.in_words(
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
    if flow.reads_any(code, [f"{name}.grad", f"{name}.retain_grad"]):
        return True
    for call in flow.calls_in(code):
        if syntax.called(call) == "grad" and any(name in flow.reads(x) for x in call.args[1:2]):
            return True
    return False


def _is_the_last_use(
    document: Document, backward: ast.stmt, variables: Sequence[StateVariable]
) -> bool:
    """Whether the rest of the iteration has no backward, and at most resets the state."""
    for statement in schedule.following(document, backward):
        if schedule.may_run_a_backward(document, statement):
            return False
        for variable in variables:
            is_changed = flow.changes_any(statement, [variable.name])
            if is_changed and not _only_resets(statement, variable):
                return False
    return True


def or_reset(cut: Proposal) -> Proposal:
    """Where no edit shows the other reading."""
    effect = f"{cut.fix.explanation} If the values are not meant to carry over, reset them instead."
    return replace(cut, fix=replace(cut.fix, explanation=effect))


def store_inputs(state: CarriedState) -> Proposal:
    return Proposal.in_words(
        "store the inputs, and run the network again on those that a step draws",
        f"Older entries then train the network too, which no detached {quoted(state.carrier)} can.",
    )


def _without_twins(variables: Sequence[StateVariable]) -> list[StateVariable]:
    """`camera.view` stands for each `cameras[i].view`, since the loop comes to them in turn."""
    current = {x.name.last_name for x in variables if x.name.owner and not x.name.owner.owner}
    return [x for x in variables if not _is_of_an_item(x.name) or x.name.last_name not in current]


def _is_of_an_item(name: AccessPath) -> bool:
    return not name.is_item and any(part.is_item for part in name.lineage)


def _names(variables: Sequence[StateVariable]) -> str:
    return in_backticks(variable.name for variable in variables)


def end_of_training(document: Document, backward: ast.stmt) -> ast.stmt:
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
            if not flow.changes_any(statement, [variable.name]):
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
    return isinstance(statement, ast.If) and not flow.reads_any(statement, [variable.name])


def _may_be_reset(reuse: Reuse, variables: Sequence[StateVariable], anchor: ast.stmt) -> bool:
    """Whether a `state = None` can come between the forward and the new line."""
    if reuse.loop is None:
        return False
    made = (frames.statement_at(reuse.graph.ops[each].call, reuse.depth) for each in reuse.entries)
    since = min((syntax.start(each) for each in made if each), default=(0, 0))
    names = [variable.name for variable in variables]
    for statement in flow.statements_in(reuse.loop):
        is_between = since < syntax.start(statement) <= syntax.end(anchor)
        if is_between and isinstance(statement, ast.Assign):
            parts = syntax.flatten(statement.value)
            is_constant = any(isinstance(part, ast.Constant) for part in parts)
            if is_constant and flow.any_within(names, flow.binds(statement)):
                return True
    return False


def _update_later(
    state: CarriedState, reuse: Reuse, document: Document, last: ast.stmt, rewrite: Rewrite
) -> Proposal:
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
    touched = flow.changes(update) | {variable.name for variable in state.variables}
    for statement in block[block.index(update) + 1 : block.index(last) + 1]:
        if flow.reads_any(statement, touched) or flow.reads_any(update, flow.changes(statement)):
            raise refusal
    lines = [detaching(each) for each in state.variables] + rewrite.take(document, update)
    rewrite.insert_after(document, last, lines)
    names = _names(state.variables)
    return rewrite.finish(
        f"run `{repair.shortened(ast.unparse(update))}` after the step, on detached state",
        f"Each loss then reaches back through one update of {names}, made with the newest "
        f"weights, so it still trains {state.starved}. Only detaching would stop that.",
    )


def where_handed_on(state: CarriedState) -> Proposal:
    """As in `bank.append(keys)`, where no loss of the same iteration reads the bank afterwards."""
    reuse = state.reuse
    if reuse is None or state.starved:
        raise Unfit("the result cannot be detached where it is handed on")
    document, backward = source_of(reuse.place)
    later = schedule.following(document, backward)
    if any(schedule.may_run_a_backward(document, each) for each in later):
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
    rewrite = Rewrite(backward_call.drop_retain(reuse))
    for argument in handed:
        rewrite.change(changes.with_method(document, argument, "detach"))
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
    simple = filter(syntax.is_simple, flow.statements_in(reuse.loop))
    return [each for each in simple if syntax.start(each) >= end and each is not backward]


def _arguments_for(
    reuse: Reuse, entry: int, document: Document, statements: list[ast.stmt]
) -> list[ast.Name]:
    """Those that hand this line's result to whatever took it. Empty if some taker has none."""
    graph = reuse.graph
    made = graph.ops[entry].call
    found = []
    for consumer in set(graph.consumers[entry]) - reuse.older:
        taker = frames.statement_at(graph.ops[consumer].call, reuse.depth)
        if made is None or taker is None:
            return []
        arguments = []
        for argument in _handed_to(taker, statements):
            value = reuse.values.get(AccessPath(argument.id))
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
        names = syntax.nodes_in(taker, ast.Name)
        yield from (name for name in names if isinstance(name.ctx, ast.Load))
        return
    for statement in statements:
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
            continue
        receiver = syntax.receiver(statement.value)
        owner = None if receiver is None else flow.owner_of(receiver)
        if owner and flow.reads_any(taker, [owner]):
            yield from (each for each in statement.value.args if isinstance(each, ast.Name))


def _is_as_it_was(document: Document, argument: ast.Name, statements: list[ast.stmt]) -> bool:
    """Whether the name still holds the tensor that it held at the backward."""
    born = flow.birth(document, argument, argument.id)
    return born is not None and born not in statements


def empty_lists(cause: NeverEmptied, attempt: Attempts) -> Proposal:
    """Empties the lists that a loss was made from, once its step is done."""
    title = f"empty {in_backticks(cause.lists.names)} after each step"
    words = f"{_EMPTIED} Do the same for any other list that is filled along with them."
    return attempt(_emptying, cause, title) or Proposal.in_words(title, words)


def _emptying(cause: NeverEmptied, title: str) -> Proposal:
    reuse, names = cause.reuse, cause.lists.names
    if not cause.lists.is_complete:
        raise Declined("a list that is filled along with it has no name in the loop")
    document, backward = source_of(reuse.place)
    below = flow.statements_after(document, known(reuse.loop))
    if any(flow.reads_any(statement, names) for statement in below):
        raise Declined("the list is read after the loop")  # then it is a log too
    anchor = backward
    for statement in schedule.following(document, backward):
        is_beside = statement in flow.block_of(document, backward)
        if flow.reads_any(statement, names) and not is_beside:
            raise Declined("the list is read outside the block of the backward")
        if is_beside and (schedule.trains(statement) or flow.reads_any(statement, names)):
            anchor = statement
    rewrite = Rewrite(backward_call.drop_retain(reuse))
    rewrite.insert_after(document, anchor, [f"{name}.clear()" for name in names])
    return rewrite.finish(title, _EMPTIED)
