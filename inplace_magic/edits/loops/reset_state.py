"""Let each iteration start afresh, for state or a cache that was not meant to last."""

import ast
from collections import Counter

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import Reuse, tensors_in
from inplace_magic.diagnose.graph_causes import CarriedState, KeptResult
from inplace_magic.edits import changes
from inplace_magic.edits.loops import backward_call, detach_state, repeating, schedule
from inplace_magic.edits.repair import Declined, Proposal, Unfit, known, source_of
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.quantities import in_backticks
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document, Place
from inplace_magic.source.names import AccessPath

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
    rewrite, lines = Rewrite(backward_call.drop_retain(reuse)), []
    setters = {each.name: _setter(document, loop, each.name) for each in state.variables}
    for setter in sorted(set(filter(None, setters.values())), key=syntax.start):
        lines += rewrite.lines_of(document, setter)
        if _is_only_for_the_loop(document, setter, loop):
            rewrite.delete(document, setter)
    of_objects = (_as_its_class_does(reuse, name) for name in setters if setters[name] is None)
    rewrite.insert_before(document, loop.body[0], [*lines, *dict.fromkeys(of_objects)])
    names = in_backticks(variable.name for variable in state.variables)
    effect = f"Each iteration starts from the first value of {names}, and nothing carries over."
    if first := reuse.graph.starved_without(reuse.older):
        effect += f" Every step then trains {reuse.graph.describe(first)} too."
    return rewrite.finish(f"reset {names} in each iteration", effect)


def _is_unrolled(reuse: Reuse) -> bool:
    """Whether one iteration takes the state through a whole sequence."""
    graph = reuse.graph
    if any(graph.name_of(taker) in _WHOLE_SEQUENCES for taker in reuse.takers):
        return True
    made = graph.calls_of(reuse.entries)
    runs = Counter(call.site for call in graph.calls_of(reuse.takers & graph.made_like(made)))
    is_in_a_loop = any(call.loops - graph.backward.loops for call in made)
    return is_in_a_loop or max(runs.values(), default=0) > 1


def _runs_in_every_iteration(document: Document, statement: ast.stmt, loop: ast.stmt) -> bool:
    around = list(document.index.ancestors(statement))
    return all(isinstance(block, ast.With) for block in around[1 : around.index(loop)])


def _setter(document: Document, loop: ast.stmt, name: str) -> ast.stmt | None:
    for statement in flow.earlier(document, loop):
        if syntax.contains(statement, loop) or name not in flow.changes(statement):
            continue
        if not isinstance(statement, ast.Assign) or repeating.makes_parameters(statement):
            raise Unfit(f"no plain line before the loop gives `{name}` its first value")
        if schedule.trains(statement) or flow.reads_any(statement, flow.changes(loop)):
            raise Unfit(f"the first value of `{name}` depends on what the loop changes")
        return statement
    return None


def _as_its_class_does(reuse: Reuse, name: AccessPath) -> str:
    """A call of the method that resets this attribute, or else its constructor's own line."""
    if name.owner is None or name.is_item or name.root in flow.binds(known(reuse.loop)):
        raise Unfit(f"no line is known to give `{name}` its first value")
    attribute = f"self.{name.step}"
    classes = set()
    for call in reuse.graph.calls_of(reuse.entries):
        for _, document, statement in frames.own_statements(call):
            if attribute in flow.binds(statement):
                classes.add(document.parents.get(document.index.function_of(statement)))
    members = (member for owner in classes for member in getattr(owner, "body", ()))
    methods = [member for member in members if isinstance(member, ast.FunctionDef)]
    for method in sorted(methods, key=lambda method: method.name == "__init__"):
        for statement in method.body:
            if not isinstance(statement, ast.Assign) or not syntax.binds(statement, attribute):
                continue
            if method.name != "__init__" and _only_resets(method):
                return f"{name.owner}.{method.name}()"
            roots = {path.root for path in flow.reads(statement.value)}
            is_constant = roots <= {"torch"} and len(syntax.targets_of(statement)) == 1
            if method.name == "__init__" and is_constant:
                return f"{name} = {ast.unparse(statement.value)}"
    raise Unfit(f"no line is known to give `{name}` its first value")


def _only_resets(method: ast.FunctionDef) -> bool:
    """It takes no argument, and sets attributes to what owes nothing to their former values."""
    body = syntax.without_docstring(method)
    bound = set().union(*map(flow.binds, body))
    if syntax.parameters(method) != ["self"] or any(map(repeating.makes_parameters, body)):
        return False
    return all(isinstance(x, ast.Assign) and not flow.reads_any(x, bound) for x in body)


def _is_only_for_the_loop(document: Document, setter: ast.stmt, loop: ast.stmt) -> bool:
    block = flow.block_of(document, loop)
    if setter not in block:
        return False
    between = [*block[block.index(setter) + 1 : block.index(loop)], flow.header_of(loop)]
    return not any(flow.reads_any(code, flow.binds(setter)) for code in between)


def write_to_a_copy(state: CarriedState) -> Proposal:
    """For a forward that takes a part of a stored tensor, and adds to it in place."""
    reuse = known(state.reuse)
    stored = {variable.name.last_name for variable in state.variables}
    for call in reuse.graph.calls_of(sorted(reuse.older)):
        if call.place is None or call.place.origin != "user":
            continue
        document, statement = source_of(call.place)
        for name in syntax.written_names(statement) - stored:
            born = flow.earlier_binding(document, statement, name)
            if not isinstance(born, ast.Assign):
                continue
            origin = flow.owner_of(born.value)
            is_view = syntax.is_variable(syntax.chain(born.value)[-1])
            if not (is_view and origin and origin.last_name in stored):
                continue
            if isinstance(born.targets[0], ast.Tuple):
                raise Declined("the line makes several names")
            found = changes.cloned(document, born.value) + backward_call.drop_retain(reuse)
            return Rewrite(found).finish(
                f"give `{name}` a copy of its own",
                f"`{origin}` then keeps its values. As written, each iteration's write to `{name}` "
                "stays in it, on top of all the earlier ones.",
            )
    raise Unfit("no line writes to the state through another name")


def empty_cache(kept: KeptResult) -> Proposal:
    """For a result that is made under `if self.cache is None`."""
    reuse = kept.reuse
    ops = {name: value.op for name, value in tensors_in(reuse.values).items()}
    guarded = set(filter(None, map(_guarded_attribute, kept.made_at.source_frames)))
    names = [name for name, op in ops.items() if op in reuse.entries and name.step in guarded]
    names = [name for name in names if not name.is_item]
    if reuse.loop is None or not names or not reuse.entries <= reuse.ops_held_by(names):
        raise Unfit("the result is not in an attribute that is filled whenever it is `None`")
    document, last = detach_state.end_of_training(reuse)
    rewrite = Rewrite(backward_call.drop_retain(reuse))
    rewrite.insert_after(document, last, [f"{name} = None" for name in names])
    effect = "The next forward computes the result again, from the newest weights."
    return rewrite.finish(f"empty {in_backticks(names)} after each step", effect)


def _guarded_attribute(place: Place) -> str | None:
    if place.document is None or not isinstance(place.statement, ast.Assign):
        return None
    guard, target = place.document.parents[place.statement], place.statement.targets[0]
    if not (isinstance(guard, ast.If) and isinstance(target, ast.Attribute)):
        return None
    is_guarded = ast.unparse(guard.test) == f"{ast.unparse(target)} is None"
    return target.attr if is_guarded and place.statement in guard.body else None
