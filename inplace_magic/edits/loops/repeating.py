"""Whether a statement can be run again, or at another time, and do nothing but compute."""

import ast
from dataclasses import dataclass

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph
from inplace_magic.edits.loops import schedule
from inplace_magic.edits.repair import Declined
from inplace_magic.source import flow, syntax
from inplace_magic.source.handling import DRAWING
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath, path_of
from inplace_magic.trace import GroupValue, OwnerValue, TensorValue, Values

_PURE = {
    *("abs", "dict", "enumerate", "float", "int", "isinstance", "len", "list", "map", "max"),
    *("min", "range", "reversed", "round", "sorted", "sum", "tuple", "zip"),
    *("items", "keys", "values", "parameters", "named_parameters"),
}
_NOT_PURE = "the code that would run again draws random numbers, or keeps state"


@dataclass(frozen=True, eq=False)
class Part:
    """One statement to run again, what its own text reads and changes, and what else it does."""

    statement: ast.stmt
    reads: set[AccessPath]
    changes: set[AccessPath]
    draws: int  # calls that draw random numbers
    updates_statistics: bool  # BatchNorm's, once more for each run
    stores: frozenset[str]  # attributes that its callees set, by their last names
    contexts: tuple[ast.With, ...] = ()  # that it ran in, and the new place lacks. Outermost first

    def check_is_pure(self) -> None:
        if self.draws or self.stores:
            raise Declined(_NOT_PURE)


def part_of(
    graph: BackwardGraph, document: Document, statement: ast.stmt, depth: int, values: Values
) -> Part:
    """For a statement of the frame at `depth`. Declines if it may keep state."""
    calls = graph.calls_of(sorted(graph.made_in([statement], depth)))
    line = f"line {statement.lineno} would have to run again"
    if schedule.trains(statement) or _jumps(statement):
        raise Declined(f"{line}, and it trains or jumps")
    if makes_parameters(statement):
        raise Declined(f"{line}, and it makes new parameters")
    seen = {place.node for call in calls for place in call.source_frames}
    functions = frames.functions_below(calls, depth)
    for call in flow.calls_in(statement):
        if call in seen or _only_computes(call, values) or is_a_distribution(call):
            continue
        definitions = schedule.definitions_of(document, syntax.called(call))
        if not definitions:
            raise Declined(f"{line}, and `{syntax.called(call)}` may do more than compute")
        functions += definitions
    functions = schedule.with_helpers(document, functions)
    draws = len(draws_in(graph, document, statement))
    draws += sum(_draws_outside_torch(graph, x) for code in functions for x in flow.calls_in(code))
    if not (calls or draws):  # it may have run outside the check, where no draw is recorded
        every = (call for code in (statement, *functions) for call in flow.calls_in(code))
        draws = sum(map(_is_a_drawing_op, every))
    updates_statistics = any(call.op == "batch_norm" for call in calls)
    stores = frozenset().union(*map(_stored_by, functions))
    reads, changes = flow.reads(statement), flow.changes(statement)
    return Part(statement, reads, changes, draws, updates_statistics, stores)


def draws_in(graph: BackwardGraph, document: Document, code: ast.AST) -> list[ast.Call]:
    """Its calls that draw random numbers, themselves or in a function that they call."""
    recorded = set()
    for place in graph.snapshot.draws:
        if place.node and place.document and place.document.has_the_text_of(document):
            recorded.add(syntax.end(place.node))
    calls = flow.calls_in(code)
    return [x for x in calls if syntax.end(x) in recorded or _draws_outside_torch(graph, x)]


def _draws_outside_torch(graph: BackwardGraph, call: ast.Call) -> bool:
    """A check sees no call of Python's or NumPy's generators, and sees where they are kept."""
    if path_of(call.func).startswith(("random.", "numpy.random.")):
        return True
    owner = flow.receiver_of(call)
    return owner is not None and owner.last_name in graph.generators


def _is_a_drawing_op(call: ast.Call) -> bool:
    is_torchs = path_of(call.func).startswith("torch.") or syntax.receiver(call) is not None
    is_layer = flow.receiver_of(call) == "self"
    return is_torchs and not is_layer and syntax.called(call).strip("_") in DRAWING


def check_can_be_called_again(
    graph: BackwardGraph, document: Document, function: syntax.Function
) -> None:
    for code in schedule.with_helpers(document, [function]):
        if makes_parameters(code):
            raise Declined(f"`{code.name}` would run again, and it makes new parameters")
        if _stored_by(code) or draws_in(graph, document, code):
            raise Declined(_NOT_PURE)


def makes_parameters(statement: ast.stmt) -> bool:
    """A new one would not be the one that the optimizer has."""
    for call in flow.calls_in(statement):
        if syntax.called(call) in ("Parameter", "requires_grad_"):
            return True
        if syntax.keyword_of(call, "requires_grad") or _builds_a_layer(call):
            return True
    return False


def _builds_a_layer(call: ast.Call) -> bool:
    """As `nn.Linear(4, 2)(x)` does, with new weights each time."""
    name = syntax.called(call)
    is_class = name[:1].isupper() and not name.endswith("Loss")
    return is_class and path_of(call.func).startswith("torch.nn.")


def is_a_distribution(call: ast.expr) -> bool:
    return isinstance(call, ast.Call) and path_of(call.func).startswith("torch.distributions.")


def _jumps(statement: ast.stmt) -> bool:
    jumps = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.Raise, ast.Global, ast.Nonlocal)
    if isinstance(statement, ast.For | ast.While):
        return syntax.has_node(statement, *jumps)
    return syntax.has_node(statement, *jumps, ast.Break, ast.Continue)


def _only_computes(call: ast.Call, values: Values) -> bool:
    """For a call that made no op of this graph."""
    name = syntax.called(call)
    if name in _PURE or isinstance(schedule.value_of(call.func, values), OwnerValue):
        return True
    if syntax.is_package(call.func):
        return not syntax.is_in_place(call) and "seed" not in name
    owner = syntax.receiver(call)
    if owner is None:
        return False
    variable = flow.owner_of(owner)
    if variable is None or variable in flow.mutates(call):
        return True  # a method of a result, or a change that the caller knows of
    held = (values.get(variable), schedule.value_of(owner, values))
    # A group is a list, a tuple or a dict that has only tensors.
    whole = schedule.value_of(owner.value, values) if isinstance(owner, ast.Subscript) else None
    return any(isinstance(each, TensorValue) for each in held) or isinstance(whole, GroupValue)


def _stored_by(function: syntax.Function) -> frozenset[str]:
    """The attributes that it sets anew. Declines if a second run could build on the first."""
    refusal = Declined(f"`{function.name}` would run again, and may keep state between its calls")
    if function.name == "__init__" or any(map(_advances, ast.walk(function))):
        raise refusal
    body = ast.Module(function.body, [])
    bound = flow.binds(body)
    stored = {path for path in bound if path.owner and path.root != "ctx"}
    if any(path.root not in {*bound, "ctx"} for path in flow.mutates(body)):
        raise refusal
    set_so_far: set[AccessPath] = set()
    for statement in function.body:
        if flow.reads_any(statement, stored - set_so_far):
            raise refusal
        if syntax.is_simple(statement):
            set_so_far |= flow.binds(statement)
    return frozenset(path.last_name for path in stored)


def _advances(node: ast.AST) -> bool:
    if isinstance(node, ast.Global | ast.Nonlocal):
        return True
    return syntax.called(node) in (*frames.BACKWARDS, "step", "zero_grad", "next", "setattr")
