"""What a statement does to gradients, by the optimizers and modules that its names held.

The run has stopped at the fault, so the source must tell what the rest of the iteration does.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.places import BACKWARDS
from inplace_magic.trace import OwnerValue, Parameters, TensorValue, Values

_NONE: Parameters = frozenset()


@dataclass(frozen=True)
class Action:
    """One statement's part in training."""

    steps: Parameters = _NONE  # it may update these from their gradients
    clears: Parameters = _NONE  # it is sure to clear these gradients
    touches: Parameters = _NONE  # it names these, their module or their optimizer
    has_backward: bool = False
    is_unclear: bool = False  # it steps or clears something that is not known


def action_of(statement: ast.stmt, values: Values) -> Action:
    steps: set[int] = set()
    clears: set[int] = set()
    is_unclear = False
    for call in effects.calls_in(statement):
        name = syntax.called(call)
        if name not in ("step", "zero_grad"):
            continue
        owners = [_owner(each, values) for each in (syntax.receiver(call), *call.args[:1])]
        known = _NONE.union(*(owner.parameters for owner in owners if owner))
        if name == "step":
            steps |= known
        else:
            clears |= known
        # A scheduler or an environment has a `step` too, and is no optimizer.
        is_unclear |= not known and (name == "zero_grad" or any(owners))
    touches = parameters_named(effects.reads(statement) | effects.changes(statement), values)
    for variable in effects.changes(statement):
        if variable.endswith(".grad") and _only_clears(statement):
            clears |= parameters_named({variable}, values)
    if effects.reads_a_gradient(statement) and not _only_clears(statement):
        steps |= touches
    if isinstance(statement, ast.If | ast.While | ast.Try):
        clears = set()
    return Action(frozenset(steps), frozenset(clears), touches, has_backward(statement), is_unclear)


def has_backward(node: ast.AST) -> bool:
    return any(syntax.called(call) in BACKWARDS for call in effects.calls_in(node))


def trains(node: ast.AST) -> bool:
    """Whether it visibly runs a backward, steps or clears gradients."""
    names = {syntax.called(call) for call in effects.calls_in(node)}
    return not names.isdisjoint((*BACKWARDS, "step", "zero_grad")) or effects.reads_a_gradient(node)


def parameters_named(variables: set[str], values: Values) -> Parameters:
    """Those of the innermost module, optimizer or leaf that each variable is a part of."""
    found: set[int] = set()
    for variable in variables:
        while variable and variable not in values:
            variable = variable.rpartition(".")[0]
        value = values.get(variable)
        if isinstance(value, OwnerValue):
            found |= value.parameters
        elif isinstance(value, TensorValue) and value.parameter is not None:
            found.add(value.parameter)
        elif value is not None:
            found |= _in_group(variable, values)
    return frozenset(found)


def following(document: Document, statement: ast.stmt) -> list[ast.stmt]:
    """The statements after this one, up to the end of its iteration or its function."""
    found: list[ast.stmt] = []
    for around in document.ancestors(statement):
        if around is not statement and isinstance(around, flow.Loop | syntax.Function):
            break
        if isinstance(around, ast.stmt):
            block = flow.block_of(document, around)
            found += block[block.index(around) + 1 :]
    return found


def sibling(document: Document, node: ast.AST, block: list[ast.stmt]) -> ast.stmt | None:
    """The statement of this block that holds the node."""
    around = set(document.ancestors(node))
    return next((statement for statement in block if statement in around), None)


def _owner(node: ast.expr | None, values: Values) -> OwnerValue | None:
    value = None if node is None else values.get(ast.unparse(node))
    return value if isinstance(value, OwnerValue) else None


def _in_group(variable: str, values: Values) -> set[int]:
    found = set()
    for name, value in values.items():
        is_item = name.startswith(f"{variable}[")
        if is_item and isinstance(value, TensorValue) and value.parameter is not None:
            found.add(value.parameter)
    return found


def _only_clears(statement: ast.stmt) -> bool:
    """As `w.grad = None` and `w.grad.zero_()` do."""
    if isinstance(statement, ast.Assign):
        return isinstance(statement.value, ast.Constant) and statement.value.value is None
    return isinstance(statement, ast.Expr) and syntax.called(statement.value) == "zero_"
