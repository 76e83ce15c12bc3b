"""For a write from memory that it overlaps: read all of the values before writing any."""

from __future__ import annotations

import ast

from inplace_magic.code import syntax
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Declined, Rank, Repair


def repair(target: Target) -> Repair:
    node, statement = target.node, target.statement
    values = []
    if isinstance(node, ast.Call):
        if syntax.receiver(node):
            values = node.args
    elif isinstance(statement, ast.Assign | ast.AugAssign):
        values = [statement.value]
    values = [each for each in values if syntax.origins(each)]
    if len(values) != 1:
        raise Declined("several operands can overlap the tensor")
    found = changes.cloned(target.document, values[0])
    effect = "Every element is computed from the values as they were before the write."
    title = "read from a clone of the overlapping part"
    return Repair("clone-value", Rank.COPY, title, found, target.contexts[0].nbytes, effect)
