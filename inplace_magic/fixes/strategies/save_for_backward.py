"""Keep a custom Function's tensor with `save_for_backward`, where PyTorch checks it."""

from __future__ import annotations

import ast
import dataclasses

from inplace_magic.code import syntax
from inplace_magic.fixes import changes, custom_functions
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.custom_functions import Method
from inplace_magic.fixes.repair import Declined, Rank, Repair, known
from inplace_magic.trace import TorchCall


def added_to(best: Repair, call: TorchCall, attribute: str | None) -> Repair:
    """By itself this would only turn the wrong gradient into an error, so it joins a repair."""
    forward = known(custom_functions.method_of(call, "forward"))
    backward = known(custom_functions.method_of(call, "backward"))
    return dataclasses.replace(
        best,
        way="save-for-backward",
        rank=max(best.rank, Rank.CLUMSY),
        title=f"{best.title}, and use `save_for_backward`",
        changes=(*best.changes, *_rewrite(forward, backward, attribute)),
        explanation=f"{best.explanation} PyTorch will then catch any such write itself.",
    )


def _rewrite(forward: Method, backward: Method, attribute: str | None) -> Changes:
    document, store = forward.document, custom_functions.store_of(forward, attribute)
    if store is None or not isinstance(store.value, ast.Name):
        raise Declined("`forward` does not keep one variable on `ctx`")
    if store.value.id in syntax.written_names(forward.node):
        raise Declined("`forward` writes to what it keeps")
    context = syntax.parameters(forward.node)[0]
    found = [changes.replace(document, store, f"{context}.save_for_backward({store.value.id})")]
    for node in ast.walk(document.parents[forward.node]):
        if not isinstance(node, ast.Attribute) or node in store.targets:
            continue
        if node.attr == "save_for_backward":
            raise Declined("a second `save_for_backward` would replace what the first has saved")
        if node.attr != attribute:
            continue
        if not (syntax.contains(backward.node, node) and isinstance(node.ctx, ast.Load)):
            raise Declined("the attribute is used outside `backward`")
        found.append(changes.replace(document, node, f"{ast.unparse(node.value)}.saved_tensors[0]"))
    return tuple(found)
