"""Copy the result into the tensor that was given as `out=`, which autograd can record."""

from __future__ import annotations

import ast

from inplace_magic.code import syntax
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import REACHES_BASE, Declined, Rank, Repair


def repair(target: Target) -> Repair:
    node, document, size = target.node, target.document, target.contexts[0].nbytes
    if not isinstance(node, ast.Call) or any(context.is_parameter for context in target.contexts):
        raise Declined("`out=` is given a parameter")
    dropped = changes.without_keyword(document, node, "out")
    if not (dropped and syntax.is_variable(target.written) and size):
        raise Declined("`out=` is given no variable that has the result's size")
    name = document.text_of(target.written)
    found = (*dropped, *changes.wrap(document, node, f"{name}.copy_(", ")"))
    return Repair("copy", Rank.COPY, f"copy the result into `{name}`", found, size, REACHES_BASE)
