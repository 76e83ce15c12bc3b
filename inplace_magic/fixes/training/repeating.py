"""Whether a statement can be run again, or at another time, and do nothing but compute."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inplace_magic.code import effects, syntax
from inplace_magic.code.imports import path_of
from inplace_magic.code.source import Document
from inplace_magic.diagnose.places import BACKWARDS
from inplace_magic.fixes.training import callees, schedule
from inplace_magic.trace import OwnerValue, TensorValue, TorchCall, Values

# Torch's ops and methods that draw random numbers. A test compares them with torch's own tags.
DRAWING = {
    *("alpha_dropout", "bernoulli", "binomial", "cauchy", "dropout", "dropout1d", "dropout2d"),
    *("dropout3d", "exponential", "feature_alpha_dropout", "feature_dropout", "geometric"),
    *("gumbel_softmax", "kaiming_normal", "kaiming_uniform", "log_normal", "multinomial"),
    *("native_dropout", "normal", "poisson", "rand", "rand_like", "randint", "randint_like"),
    *("randn", "randn_like", "random", "randperm", "rrelu", "rsample", "sample", "sample_n"),
    *("trunc_normal", "uniform", "xavier_normal", "xavier_uniform"),
}
_PURE = {
    *("abs", "dict", "enumerate", "float", "int", "isinstance", "len", "list", "map", "max"),
    *("min", "range", "reversed", "round", "sorted", "sum", "tuple", "zip"),
    *("items", "keys", "values", "parameters", "named_parameters"),
}


@dataclass(frozen=True)
class Behaviour:
    """What a statement does besides what its own text binds and reads."""

    draws: int  # calls that draw random numbers
    updates_statistics: bool  # BatchNorm's, once more for each run
    stores: frozenset[str]  # attributes that its callees set, by their last names

    @property
    def is_random(self) -> bool:
        return self.draws > 0

    @property
    def is_pure(self) -> bool:
        """Whether it gives the same result each time, and leaves nothing behind."""
        return not (self.is_random or self.stores)


def is_random(document: Document, call: ast.Call) -> bool:
    """Whether it draws by itself. A user's function or layer does not, whatever it is called."""
    path, name = path_of(call.func), syntax.called(call)
    if path.startswith(("random.", "numpy.random.")):
        return True
    if name.rstrip("_") not in DRAWING:
        return False
    owner = syntax.receiver(call)
    if path or owner is None:
        return path.startswith("torch.")
    return effects.dotted(owner) != "self" and not callees.definitions(document, name)


def callees_of(calls: Iterable[TorchCall], depth: int) -> list[syntax.Function]:
    """The functions that these calls went through, below the frame at `depth`."""
    found: dict[syntax.Function, None] = {}
    for call in calls:
        for place in call.source_frames[depth + 1 :]:
            if place.document and place.node:
                function = place.document.index.function_of(place.node)
                is_inner = place.function.endswith(">")  # a comprehension's or a lambda's frame
                if isinstance(function, syntax.Function) and not is_inner:
                    found[function] = None
    return list(found)


def behaviour_of(
    document: Document, statement: ast.stmt, calls: Sequence[TorchCall], depth: int, values: Values
) -> Behaviour | None:
    """`calls` are those that it made for the graph. None if it may keep state, or is not known."""
    if schedule.trains(statement) or _makes_a_leaf(statement) or _jumps(statement):
        return None
    seen = {place.node for call in calls for place in call.source_frames}
    functions = callees_of(calls, depth)
    for call in effects.calls_in(statement):
        if _builds_a_layer(call):
            return None
        if call in seen or _only_computes(call, values) or is_a_distribution(call):
            continue
        definitions = callees.definitions(document, syntax.called(call))
        if not definitions:
            return None
        functions += definitions
    functions = callees.with_helpers(document, functions)
    stores: set[str] = set()
    for function in functions:
        stored = _stored_by(function)
        if stored is None:
            return None
        stores |= stored
    # The graph tells what the calls that it went through have done, and the source the rest.
    others = [
        x for tree in (statement, *functions) for x in effects.calls_in(tree) if x not in seen
    ]
    draws = [call for call in others if is_random(document, call)]
    drawing_ops = [call for call in calls if _draws(call)]
    return Behaviour(
        draws=len(draws) + len(drawing_ops),
        updates_statistics=any(call.op == "batch_norm" for call in calls),
        stores=frozenset(stores),
    )


def _draws(call: TorchCall) -> bool:
    """The ops of a distribution's `rsample` only scale what it has drawn."""
    within_torch = (place.function for place in call.stack if place.origin == "torch")
    names = (name.rpartition(".")[2].rstrip("_") for name in (call.op, *within_torch))
    return not DRAWING.isdisjoint(names)


def can_be_called_again(document: Document, function: syntax.Function) -> bool:
    """Whether neither it nor a helper draws, keeps state, or makes a leaf or a layer."""
    for each in callees.with_helpers(document, [function]):
        calls = effects.calls_in(each)
        if _stored_by(each) != set() or _makes_a_leaf(each):
            return False
        if any(is_random(document, call) or _builds_a_layer(call) for call in calls):
            return False
    return True


def _makes_a_leaf(statement: ast.stmt) -> bool:
    """A new one would not be the one that the optimizer has."""
    for call in effects.calls_in(statement):
        if syntax.called(call) in ("Parameter", "requires_grad_"):
            return True
        if syntax.keyword_of(call, "requires_grad"):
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
        return any(isinstance(each, jumps) for each in ast.walk(statement))
    return any(isinstance(each, (*jumps, ast.Break, ast.Continue)) for each in ast.walk(statement))


def _only_computes(call: ast.Call, values: Values) -> bool:
    """For a call that made no op of this graph."""
    name = syntax.called(call)
    if name in _PURE or isinstance(values.get(ast.unparse(call.func)), OwnerValue):
        return True
    if syntax.is_package(call.func):
        return not syntax.is_in_place(call) and "seed" not in name
    owner = syntax.receiver(call)
    if owner is None:
        return False
    variable = effects.owner_of(owner)
    if variable is None or variable in effects.mutates(call):
        return True  # a method of a result, or a change that the caller knows of
    held = (values.get(variable), values.get(ast.unparse(owner)))
    return any(isinstance(each, TensorValue) for each in held)


def _stored_by(function: syntax.Function) -> set[str] | None:
    """The attributes that it sets anew. None if a second run could build on the first."""
    if function.name == "__init__" or any(map(_advances, ast.walk(function))):
        return None
    body = ast.Module(function.body, [])
    bound = effects.binds(body)
    stored = {each for each in bound if "." in each and effects.root_of(each) != "ctx"}
    own = {each for each in bound if "." not in each} | {"ctx"}
    if any(effects.root_of(each) not in own for each in effects.mutates(body)):
        return None
    set_so_far: set[str] = set()
    for statement in function.body:
        if effects.any_within(effects.reads(statement), stored - set_so_far):
            return None
        if syntax.is_simple(statement):
            set_so_far |= effects.binds(statement)
    return {each.rpartition(".")[2] for each in stored}


def _advances(node: ast.AST) -> bool:
    if isinstance(node, ast.Global | ast.Nonlocal):
        return True
    return syntax.called(node) in (*BACKWARDS, "step", "zero_grad", "next", "setattr")
