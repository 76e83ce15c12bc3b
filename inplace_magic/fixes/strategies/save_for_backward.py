"""Keep a custom Function's tensor with `save_for_backward`, where PyTorch checks it."""

from __future__ import annotations

import ast
import dataclasses

from inplace_magic.code import syntax
from inplace_magic.fixes import changes, custom_functions
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.custom_functions import Method
from inplace_magic.fixes.repair import Rank, Repair
from inplace_magic.trace import Saving


def added_to(best: Repair, saving: Saving) -> Repair | None:
    """By itself this would only turn the wrong gradient into an error, so it joins a repair."""
    if saving.call is None:
        return None
    forward = custom_functions.method_of(saving.call, "forward")
    backward = custom_functions.method_of(saving.call, "backward")
    if forward is None or backward is None:
        return None
    found = _rewrite(forward, backward, saving.slot)
    if not found:
        return None
    return dataclasses.replace(
        best,
        way="save-for-backward",
        rank=max(best.rank, Rank.CLUMSY),
        title=f"{best.title}, and use `save_for_backward`",
        changes=(*best.changes, *found),
        explanation=f"{best.explanation} PyTorch will then catch any such write itself.",
    )


def _rewrite(forward: Method, backward: Method, attribute: str | None) -> Changes:
    document, store = forward.document, custom_functions.store_of(forward, attribute)
    if store is None or not isinstance(store.value, ast.Name):
        return ()
    if store.value.id in syntax.written_names(forward.node):
        return ()
    context = syntax.parameters(forward.node)[0]
    found = [changes.replace(document, store, f"{context}.save_for_backward({store.value.id})")]
    for node in ast.walk(document.parents[forward.node]):
        if not isinstance(node, ast.Attribute) or node in store.targets:
            continue
        if node.attr == "save_for_backward":
            return ()  # a second call would replace what the first has saved
        if node.attr != attribute:
            continue
        if not (syntax.contains(backward.node, node) and isinstance(node.ctx, ast.Load)):
            return ()
        found.append(changes.replace(document, node, f"{ast.unparse(node.value)}.saved_tensors[0]"))
    return tuple(found)
