"""A hook or a custom backward works on its own copy of the gradient that it is given."""

from __future__ import annotations

import ast

from inplace_magic.code import syntax
from inplace_magic.code.source import Document, Place
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Declined, Rank, Repair, known, source_of


def repair(place: Place, name: str, size: int | None) -> Repair:
    """`place` is in the function whose parameter `name` is the gradient."""
    document, _ = source_of(place)
    function = document.index.scope_of(known(place.node))
    if not isinstance(function, ast.FunctionDef) or name not in syntax.parameters(function):
        raise Declined("the gradient is no parameter of a `def`")
    # A hook that returns nothing relies on its write.
    if not _always_returns_a_value(function) or _is_rebound_to_another(document, function, name):
        raise Declined(
            "the function relies on its write, or gives the gradient's name to another tensor"
        )
    body = function.body[1:] if ast.get_docstring(function) is not None else function.body
    copy = f"{name} = {name}.clone()"
    if _asks_for_none(function):
        copy = f"{name} = None if {name} is None else {name}.clone()"
    return Repair(
        "clone-gradient",
        Rank.COPY,
        f"work on a copy of `{name}`",
        changes.before(document, body[0], copy),
        size,
        "This function returns the same values, and the other branch keeps its gradient.",
        f"that `{name}` is a tensor in every call",
    )


def _always_returns_a_value(function: ast.FunctionDef) -> bool:
    returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
    if function.body[-1] not in returns:
        return False
    return all(node.value is not None and ast.unparse(node.value) != "None" for node in returns)


def _is_rebound_to_another(document: Document, function: ast.FunctionDef, name: str) -> bool:
    """`dy = dy.contiguous()` still stands for the gradient, and `dy = other` does not."""
    for binding in document.index.bindings(function, name):
        if isinstance(binding, ast.AugAssign):
            continue
        value = syntax.value_of(binding, name)
        if value is None or not document.index.uses(value, name):
            return True
    return False


def _asks_for_none(function: ast.FunctionDef) -> bool:
    comparisons = (node for node in ast.walk(function) if isinstance(node, ast.Compare))
    return any(ast.unparse(node.comparators[0]) == "None" for node in comparisons)
