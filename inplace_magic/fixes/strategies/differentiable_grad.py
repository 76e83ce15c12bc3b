"""For a `torch.autograd.grad` that frees the graph which the loss needs afterwards."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, syntax
from inplace_magic.code.source import Document
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.trace import TorchCall

_CUTTING = {"data", "detach", "item", "numpy", "sign", "tolist"}


def choice(earlier: TorchCall) -> Choice | None:
    """None unless it is such a call, whose result may be meant to go into a loss."""
    place = earlier.user_place
    if place is None or place.document is None or not isinstance(place.node, ast.Call):
        return None
    document, call = place.document, place.node
    if syntax.called(call) != "grad" or _is_used_as_a_constant(document, call):
        return None
    title = "take the derivative with `create_graph=True`"
    effect = (
        "That keeps the graph, and a loss that uses the derivative then trains the network through "
        "it, as a gradient penalty should. If it is meant as a constant, run the forward again."
    )
    rewrite = Rewrite()
    rewrite.change(changes.with_keyword(document, call, "create_graph=True"))
    flags = any(each.arg in (None, "create_graph", "retain_graph") for each in call.keywords)
    # With respect to parameters, a first-order method is as likely to be meant.
    is_of_an_input = len(call.args) in (2, 3) and isinstance(call.args[1], ast.Name)
    edit = rewrite.finish(title, effect) if is_of_an_input and not flags else None
    return edit or Choice.in_words(title, effect)


def _is_used_as_a_constant(document: Document, call: ast.Call) -> bool:
    statement = document.index.statement_of(call)
    results = effects.binds(statement)
    for node in ast.walk(document.index.function_of(call)):
        if not (isinstance(node, ast.Attribute) and node.attr in _CUTTING):
            continue
        if syntax.contains(node, call) or effects.owner_of(node.value) in results:
            return True
    return False
