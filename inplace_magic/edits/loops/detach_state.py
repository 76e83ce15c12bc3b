"""Cut the history of a value that one iteration hands to the next."""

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
from inplace_magic.trace import TensorValue

_EMPTIED = (
    "Each step then learns from the items that were added since the last, and no older ones. If "
    "you need the items afterwards, keep detached ones in another list."
)


def after_the_step(state: CarriedState) -> Proposal:
    """After the step, where the state is known to be what the snapshot saw, and is not `None`."""
    reuse = known(state.reuse, "the iterations are not those of a loop")
    variables = _without_twins(state.variables)
    if not variables and reuse.place.origin != "user":
        raise Unfit("the loop is a library's")
    if not variables or not all(variable.assignable for variable in variables):
        raise Declined("no variable of the loop that carries the graph can be assigned to")
    document, _ = source_of(reuse.place)
    from_before = {entry for entry in reuse.entries if not reuse.is_from_the_loop(entry)}
    if not from_before.isdisjoint(reuse.graph.downstream(reuse.graph.broken)):
        raise Declined("a result from before the loop is spoiled too")
    rewrite = Rewrite(() if from_before else backward_call.drop_retain(reuse))
    if state.starved:
        return _update_later(state, reuse, rewrite)
    anchor = _where_to_detach(reuse, variables)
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
    inner = iter(frames.own_statements(made[0], reuse.depth))
    depth, document, statement = known(next(inner, None))
    method = document.index.function_of(statement)
    returns = [each for each in flow.statements_in(method) if isinstance(each, ast.Return)]
    if not isinstance(method, ast.FunctionDef) or returns != method.body[-1:]:
        raise Declined("the method that makes the state has several ways out")
    siblings = getattr(document.parents[method], "body", [])
    code = [each for each in frames.functions_below(made, reuse.depth) if each in siblings]
    own = _as_attributes(reuse, method, code)
    ending = graph.calls_of(graph.made_in(returns, depth))
    after = [returns[0], *frames.functions_below(ending, depth)]
    if any(x.name.last_name in flow.attributes_read(tree) for x in own for tree in after):
        raise Declined("the method's last line goes on to use the state")
    rewrite = Rewrite()
    rewrite.insert_before(document, returns[0], [detaching(variable) for variable in own])
    effect = _effect_of_cut(_names(own), reuse)
    return rewrite.finish(f"detach {_names(own)} at the end of `{method.name}`", effect)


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


def end_of_training(reuse: Reuse) -> tuple[Document, ast.stmt]:
    """The last statement in the backward's block that runs a backward or steps."""
    document, backward = source_of(reuse.place)
    block = flow.block_of(document, backward)
    later = block[block.index(backward) + 1 :]
    return document, [backward, *filter(schedule.trains, later)][-1]


def _where_to_detach(reuse: Reuse, variables: Sequence[StateVariable]) -> ast.stmt:
    """The statement after which to do so: the step, or the backward if a reset comes between."""
    document, backward = source_of(reuse.place)
    refusal = Declined("the state can be `None`, or be handed on again, where it would be detached")
    names = {variable.name for variable in variables}
    outdated = {variable.name for variable in variables if variable.time <= reuse.ended}
    last = anchor = end_of_training(reuse)[1]
    # A `previous = state` further down would hand on the history after all.
    if handing_on := _updates_after(reuse, last, outdated):
        anchor = handing_on[-1]
        is_beside = anchor in flow.block_of(document, last)
        if not is_beside or _updates_after(reuse, last, names - outdated):
            raise refusal
        later = schedule.following(document, last)
        if isinstance(anchor, ast.If) and any(_starts_as_none(reuse, name) for name in names):
            raise refusal
        names = names | flow.reads(anchor)  # `previous = state` hands on a first state too
        if any(_may_start_anew(reuse, each, names) for each in later[: later.index(anchor) + 1]):
            raise refusal
    if not _may_be_reset(reuse, names, anchor):
        return anchor
    if schedule.a_backward_follows(document, backward) or _updates_after(reuse, backward, names):
        raise refusal
    if _may_be_reset(reuse, names, backward):
        raise refusal
    return backward


def _updates_after(reuse: Reuse, first: ast.stmt, names: set[AccessPath]) -> list[ast.stmt]:
    """The later statements of the iteration that change one of these, and do not just reset it."""
    found = []
    for statement in schedule.following(known(reuse.place.document), first):
        changed = [name for name in names if flow.changes_any(statement, [name])]
        if changed and not _only_resets(reuse, statement, changed):
            found.append(statement)
    return found


def _only_resets(reuse: Reuse, statement: ast.stmt, names: list[AccessPath]) -> bool:
    """As `if done: state = None` does, unlike `if keep: previous = state`."""
    if not isinstance(statement, ast.If) or flow.reads_any(statement, names):
        return False
    setters = (each for each in flow.statements_in(statement) if flow.changes_any(each, names))
    return reuse.ops_held_by(flow.read_before_bound(setters)) <= {None}


def _may_start_anew(reuse: Reuse, block: ast.stmt, names: set[AccessPath]) -> bool:
    """Whether a branch does more than hand a result on. A first state may be `None`, or learn."""
    for statement in filter(syntax.is_simple, flow.statements_in(block)):
        if flow.changes_any(statement, names):
            given = flow.dotted(statement.value) if isinstance(statement, ast.Assign) else None
            if given is None or reuse.ops_held_by([given]) <= {None}:
                return True
    return False


def _starts_as_none(reuse: Reuse, name: AccessPath) -> bool:
    first = reuse.loop and flow.birth(known(reuse.place.document), reuse.loop, name)
    return isinstance(syntax.value_of(first, name), ast.Constant)


def _may_be_reset(reuse: Reuse, names: set[AccessPath], anchor: ast.stmt) -> bool:
    """Whether a `state = None` can come between the forward and the new line."""
    if reuse.loop is None:
        return False
    made = (frames.statement_at(reuse.graph.ops[each].call, reuse.depth) for each in reuse.entries)
    since = min((syntax.start(each) for each in made if each), default=(0, 0))
    for statement in flow.statements_in(reuse.loop):
        is_between = since < syntax.start(statement) <= syntax.end(anchor)
        if is_between and isinstance(statement, ast.Assign):
            parts = syntax.flatten(statement.value)
            if isinstance(statement.value, ast.IfExp):
                parts = [statement.value.body, statement.value.orelse]
            is_constant = any(isinstance(part, ast.Constant) for part in parts)
            if is_constant and flow.any_within(names, flow.binds(statement)):
                return True
    return False


def _update_later(state: CarriedState, reuse: Reuse, rewrite: Rewrite) -> Proposal:
    """For state that is updated after the loss, whose maker learns only from the next one."""
    document, last = end_of_training(reuse)
    graph, depth = reuse.graph, reuse.depth
    refusal = Declined(f"detaching the state would leave {state.starved} without a gradient")
    updates = {frames.statement_at(graph.ops[entry].call, depth) for entry in reuse.entries}
    block = flow.block_of(document, last)
    update = updates.pop()
    if updates or update is None or update not in block[: block.index(last)]:
        raise refusal
    made = graph.made_in([update], depth)
    if not made <= reuse.older or not syntax.is_simple(update):
        raise refusal  # this iteration's loss uses it
    if graph.starved_without(reuse.older - made):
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
    if schedule.a_backward_follows(document, backward):
        raise Unfit("a later backward of the iteration may need the graph")
    graph, statements = reuse.graph, _after_the_forward(reuse, backward)
    if any(graph.ops[index].parameters for index in graph.made_in(statements, reuse.depth)):
        raise Unfit("what is kept would get a graph of its own")
    joins = graph.joins(reuse.older)
    found = [_arguments_for(reuse, entry, taker, document, statements) for entry, taker in joins]
    if not all(found) or not reuse.older.isdisjoint(graph.roots):
        raise Unfit("the result is not handed on by name after the forward")
    handed = dict.fromkeys(argument for arguments in found for argument in arguments)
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
    for call in reuse.graph.calls:
        statement = frames.statement_at(call, reuse.depth)
        if statement and not call.differing_iterations(reuse.graph.backward):
            end = max(end, syntax.end(statement))
    simple = filter(syntax.is_simple, flow.statements_in(reuse.loop))
    return [each for each in simple if syntax.start(each) >= end and each is not backward]


def _arguments_for(
    reuse: Reuse, entry: int, taker: int, document: Document, statements: list[ast.stmt]
) -> list[ast.Name]:
    """Those that hand the result of the op `entry` to the op `taker`."""
    made = reuse.graph.ops[entry].call
    taking = frames.statement_at(reuse.graph.ops[taker].call, reuse.depth)
    if made is None or taking is None:
        return []
    found = []
    for argument in _handed_to(taking, statements):
        value = schedule.value_of(argument, reuse.values)
        is_same = isinstance(value, TensorValue) and value.site == made.site
        if is_same and _is_as_it_was(document, argument, statements):
            found.append(argument)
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
    title = f"empty {in_backticks(filter(None, cause.lists))} after each step"
    words = f"{_EMPTIED} Do the same for any other list that is filled along with them."
    return attempt(_emptying, cause, title) or Proposal.in_words(title, words)


def _emptying(cause: NeverEmptied, title: str) -> Proposal:
    unnamed = "a list that is filled along with it has no name in the loop"
    reuse, names = cause.reuse, [known(name, unnamed) for name in cause.lists]
    document, last = end_of_training(reuse)
    below = flow.statements_after(document, known(reuse.loop))
    if any(flow.reads_any(statement, names) for statement in below):
        raise Declined("the list is read after the loop")  # then it is a log too
    readers = [each for each in schedule.following(document, last) if flow.reads_any(each, names)]
    if not set(readers) <= set(flow.block_of(document, last)):
        raise Declined("the list is read outside the block of the backward")
    rewrite = Rewrite(backward_call.drop_retain(reuse))
    rewrite.insert_after(document, [last, *readers][-1], [f"{name}.clear()" for name in names])
    return rewrite.finish(title, _EMPTIED)
