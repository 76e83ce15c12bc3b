"""What a statement does to gradients, by the optimizers and modules that its names held.

The run has stopped at the fault, so the source must tell what the rest of the iteration does.
"""

import ast
from dataclasses import dataclass

from inplace_magic.diagnose.frames import BACKWARDS
from inplace_magic.source import flow, lookup, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import GroupValue, OwnerValue, Parameters, TensorValue, Value, Values

MAX_FUNCTIONS = 200


@dataclass(frozen=True)
class Action:
    """One statement's part in training."""

    steps: Parameters  # it may update these from their gradients
    clears: Parameters  # it is sure to clear these gradients
    touches: Parameters  # it names these, their module or their optimizer
    has_backward: bool
    is_unclear: bool  # it steps or clears something that is not known


def action_of(statement: ast.stmt | ast.Module, values: Values) -> Action:
    steps: set[int] = set()
    clears: set[int] = set()
    is_unclear = False
    for call in flow.calls_in(statement):
        name = syntax.called(call)
        if name not in ("step", "zero_grad"):
            continue
        held = [value_of(each, values) for each in (syntax.receiver(call), *call.args[:1]) if each]
        owners = [value for value in held if isinstance(value, OwnerValue)]
        known = set[int]().union(*(owner.parameters for owner in owners))
        if name == "step":
            steps |= known
        else:
            clears |= known
        # A scheduler or an environment has a `step` too, and is no optimizer.
        is_unclear |= not known and (name == "zero_grad" or any(owners))
    touches = parameters_named(flow.reads(statement) | flow.changes(statement), values)
    if _only_clears(statement):
        gradients = {variable for variable in flow.changes(statement) if variable.step == "grad"}
        clears |= parameters_named(gradients, values)
    elif flow.reads_a_gradient(statement):
        steps |= touches
    if isinstance(statement, ast.If | ast.While | ast.Try):
        clears = set()
    return Action(frozenset(steps), frozenset(clears), touches, has_backward(statement), is_unclear)


def has_backward(node: ast.AST) -> bool:
    return any(syntax.called(call) in BACKWARDS for call in flow.calls_in(node))


def trains(node: ast.AST) -> bool:
    """Whether it visibly runs a backward, steps or clears gradients."""
    names = {syntax.called(call) for call in flow.calls_in(node)}
    return not names.isdisjoint((*BACKWARDS, "step", "zero_grad")) or flow.reads_a_gradient(node)


def parameters_named(variables: set[AccessPath], values: Values) -> Parameters:
    """Those of the innermost module, optimizer or leaf that each variable is a part of."""
    found: set[int] = set()
    for variable in variables:
        path = next((path for path in variable.lineage if path in values), variable)
        held = [values.get(path)]
        if isinstance(held[0], GroupValue):
            held = [value for name, value in values.items() if name.owner == path]
        for value in held:
            if isinstance(value, OwnerValue):
                found |= value.parameters
            elif isinstance(value, TensorValue) and value.parameter is not None:
                found.add(value.parameter)
    return frozenset(found)


def following(document: Document, statement: ast.stmt) -> list[ast.stmt]:
    """The statements after this one, up to the end of its iteration or its function."""
    found: list[ast.stmt] = []
    for around in document.index.ancestors(statement):
        if around is not statement and isinstance(around, flow.Loop | syntax.Function):
            break
        if isinstance(around, ast.stmt):
            block = flow.block_of(document, around)
            found += block[block.index(around) + 1 :]
    return found


def a_backward_follows(document: Document, statement: ast.stmt) -> bool:
    """In the rest of its iteration."""
    return any(may_run_a_backward(document, later) for later in following(document, statement))


def sibling(document: Document, node: ast.AST, block: list[ast.stmt]) -> ast.stmt | None:
    """The statement of this block that holds the node."""
    around = set(document.index.ancestors(node))
    return next((statement for statement in block if statement in around), None)


def value_of(node: ast.expr, values: Values) -> Value | None:
    """What the run found in the variable that this expression is."""
    path = AccessPath.of(node)
    return None if path is None else values.get(path)


def _only_clears(statement: ast.AST) -> bool:
    """As `w.grad = None` and `w.grad.zero_()` do."""
    if isinstance(statement, ast.Assign):
        return isinstance(statement.value, ast.Constant) and statement.value.value is None
    return isinstance(statement, ast.Expr) and syntax.called(statement.value) == "zero_"


def definitions_of(document: Document, name: str) -> list[syntax.Function]:
    """In the document itself, and for a cell in the other cells, which share its global names."""
    cells = lookup.known_cells() if document.source.path is None else []
    found = []
    for each in (document, *cells):
        if f"def {name}" in each.source.text:
            found += each.index.definitions(name)
    return found


def with_helpers(document: Document, functions: list[syntax.Function]) -> list[syntax.Function]:
    """A helper that made no op can still count, draw or append."""
    found = dict.fromkeys(functions)
    waiting = list(found)
    while waiting and len(found) < MAX_FUNCTIONS:
        for call in flow.calls_in(waiting.pop()):
            if isinstance(call.func, ast.Name) or flow.receiver_of(call) == "self":
                fresh = set(definitions_of(document, syntax.called(call))) - found.keys()
                found.update(dict.fromkeys(fresh))
                waiting += fresh
    return list(found)


def may_run_a_backward(document: Document, statement: ast.stmt) -> bool:
    """Itself or through a helper, also in a branch that has not run yet."""
    return any(map(has_backward, [statement, *called_by(document, statement)]))


def may_train(document: Document, statement: ast.stmt) -> bool:
    return trains(statement) or may_run_a_backward(document, statement)


def called_by(document: Document, statement: ast.stmt) -> list[syntax.Function]:
    """The user's functions that it calls, and their helpers, found by their names."""
    called = []
    for call in flow.calls_in(statement):
        # `optimizer.step()` is not the user's `step`, which may hold this very statement.
        for function in definitions_of(document, syntax.called(call)):
            if statement not in flow.statements_in(function):
                called.append(function)
    return with_helpers(document, called)
