"""Go on with a clone of the op's result, so that the one which backward keeps is left alone."""

from __future__ import annotations

import ast
import re

from inplace_magic.code import flow, sharing, source, syntax
from inplace_magic.fixes import changes, custom_functions
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.repair import Repair
from inplace_magic.fixes.saves import Save

# What these save and did not get as it is, is a view of an operand.
_RESHAPE_OPERANDS = ("linear", "matmul", "einsum", "tensordot", "conv", "bmm", "loss", "entropy")
_GIVE_TUPLES = {"max", "min", "sort", "topk", "median", "mode", "kthvalue", "cummax", "cummin"}


def repair(save: Save) -> Repair | None:
    node = save.node
    if not isinstance(node, ast.Call | ast.BinOp) or save.writes:
        return None
    found: Changes = ()
    if save.call.op in _GIVE_TUPLES:
        found = _part_of_tuple(save)
    elif _can_clone_whole(save, node):
        found = changes.cloned(save.document, node)
    if not found:
        return None
    return save.repair("clone-result", f"go on with a clone of {save.spoken}'s result", found)


def _part_of_tuple(save: Save) -> Changes:
    document, parent = save.document, save.document.parents[save.node]
    if any(map(save.diagnosis.may_hold, save.operands())):
        return ()
    if isinstance(parent, ast.Attribute | ast.Subscript):
        return changes.cloned(document, parent)
    targets = syntax.targets_of(parent)
    if not isinstance(parent, ast.Assign) or len(targets) < 2:
        return ()
    spoiled = [each for each in targets if ast.unparse(each) in save.diagnosis.memory_names]
    if len(spoiled) != 1:
        return ()
    name = document.text_of(spoiled[0])
    return (changes.after(document, parent, f"{name} = {name}.clone()"),)


def _can_clone_whole(save: Save, node: ast.expr) -> bool:
    if not save.diagnosis.fault.saving.is_result:
        return False
    if any(word in save.call.op for word in _RESHAPE_OPERANDS):
        return False
    # A later layer or a hook can write before the call returns.
    if any(place.node is node for call in save.diagnosis.culprits for place in call.stack):
        return False
    parent = save.document.parents[node]
    is_unpacked = isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Tuple)
    if is_unpacked or getattr(parent, "attr", "") == "clone":
        return False
    return custom_functions.only_reads(save.call) and not _may_be_an_alias(save, node)


def _may_be_an_alias(save: Save, node: ast.expr) -> bool:
    """Where the callee is an `nn.Identity` on some runs, the write reaches its argument."""
    near = source.documents_near(save.call.stack)
    if not any(re.search(sharing.EMPTY_LAYER, each.source.text, re.M) for each in near):
        return False
    given = sharing.handed_through(save.document, node)
    return any(flow.later_reads(save.document, node, ast.unparse(each)) for each in given)
