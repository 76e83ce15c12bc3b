"""For a `torch.autograd.grad` that frees the graph which the loss needs afterwards."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, syntax
from inplace_magic.code.source import Document
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Attempts, Choice, Declined, Unfit, known, source_of
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.trace import TorchCall

_CUTTING = {"data", "detach", "item", "numpy", "sign", "tolist"}


def choice(earlier: TorchCall, attempt: Attempts) -> Choice:
    """For a `torch.autograd.grad` whose result may be meant to go into a loss."""
    document, _ = source_of(earlier.user_place)
    call = known(earlier.user_place).node
    if not isinstance(call, ast.Call) or syntax.called(call) != "grad":
        raise Unfit("the graph was not freed by `torch.autograd.grad`")
    if _is_used_as_a_constant(document, call):
        raise Unfit("the derivative is used as a constant")
    title = "take the derivative with `create_graph=True`"
    effect = (
        "That keeps the graph, and a loss that uses the derivative then trains the network through "
        "it, as a gradient penalty should. If it is meant as a constant, run the forward again."
    )
    return attempt(_with_a_graph, document, call, title, effect) or Choice.in_words(title, effect)


def _with_a_graph(document: Document, call: ast.Call, title: str, effect: str) -> Choice:
    if any(each.arg in (None, "create_graph", "retain_graph") for each in call.keywords):
        raise Declined("the call of `grad` may already say what to do with the graph")
    if len(call.args) not in (2, 3) or not isinstance(call.args[1], ast.Name):
        raise Declined("a first-order method is as likely to be meant")
    rewrite = Rewrite()
    rewrite.change(changes.with_keyword(document, call, "create_graph=True"))
    return rewrite.finish(title, effect)


def _is_used_as_a_constant(document: Document, call: ast.Call) -> bool:
    statement = document.index.statement_of(call)
    results = effects.binds(statement)
    for node in ast.walk(document.index.function_of(call)):
        if not (isinstance(node, ast.Attribute) and node.attr in _CUTTING):
            continue
        if syntax.contains(node, call) or effects.owner_of(node.value) in results:
            return True
    return False
