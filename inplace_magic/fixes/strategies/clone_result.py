"""Go on with a clone of the op's result, so that the one which backward keeps is left alone."""

from __future__ import annotations

import ast

from inplace_magic.code import flow, source, syntax
from inplace_magic.code.handling import UNKNOWN
from inplace_magic.code.source import Document
from inplace_magic.fixes import changes, custom_functions
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.repair import Repair, Unfit
from inplace_magic.fixes.saves import Save

# What these save and did not get as it is, is a view of an operand.
_RESHAPE_OPERANDS = ("linear", "matmul", "einsum", "tensordot", "conv", "bmm", "loss", "entropy")
_ASSUMED = "that the call gives a new tensor on every pass"


def repair(save: Save) -> Repair:
    node = save.node
    if not isinstance(node, ast.Call | ast.BinOp) or save.writes or save.passes_hooks:
        raise Unfit("the op that saves the tensor writes in place, or has hooks")
    found: Changes = ()
    if save.fault.saving.gave_several:
        found = _part_of_tuple(save)
    elif _can_clone_whole(save, node):
        found = changes.cloned(save.document, node)
    if not found:
        raise Unfit("the tensor that was saved is not plainly the op's result")
    title = f"go on with a clone of {save.spoken}'s result"
    return save.repair("clone-result", title, found, _ASSUMED)


def _part_of_tuple(save: Save) -> Changes:
    document, parent = save.document, save.document.parents[save.node]
    if any(map(save.may_hold, save.operands())) or _writes_before_returning(save):
        return ()
    # A module's result can be a tuple of tuples, and so can a slice of one.
    if isinstance(parent, ast.Attribute | ast.Subscript):
        if save.call.forwards_below or isinstance(getattr(parent, "slice", None), ast.Slice):
            return ()
        return changes.cloned(document, parent)
    targets = syntax.targets_of(parent)
    if not isinstance(parent, ast.Assign) or len(targets) < 2:
        return ()
    spoiled = [each for each in targets if ast.unparse(each) in save.memory_names]
    if len(spoiled) != 1 or not isinstance(spoiled[0], ast.Name):
        return ()
    name = document.text_of(spoiled[0])
    return (changes.after(document, parent, f"{name} = {name}.clone()"),)


def _can_clone_whole(save: Save, node: ast.expr) -> bool:
    if not save.fault.saving.is_result:
        return False
    if any(word in save.call.op for word in _RESHAPE_OPERANDS):
        return False
    if _writes_before_returning(save):
        return False
    parent = save.document.parents[node]
    is_unpacked = isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Tuple)
    if is_unpacked or getattr(parent, "attr", "") == "clone":
        return False
    return custom_functions.only_reads(save.call) and not _may_be_an_alias(save, node)


def _writes_before_returning(save: Save) -> bool:
    """As a later layer of a `Sequential` does."""
    return any(place.node is save.node for call in save.fault.write_calls for place in call.stack)


def _may_be_an_alias(save: Save, node: ast.expr) -> bool:
    """Where the callee is an `nn.Identity` on some passes, the write reaches its argument."""
    if not isinstance(node, ast.Call) or save.call.is_called_by_name:
        return False
    given = [ast.unparse(each) for argument in node.args for each in syntax.origins(argument)]
    scope = save.document.index.scope_of(node)
    is_needed = any(
        name in syntax.parameters(scope) or flow.later_reads(save.document, node, name)
        for name in given
    )
    if not is_needed:
        return False
    does = save.handling_of(node)
    if does is not None and does != UNKNOWN:
        return does.returns_argument
    return any(map(_builds_an_empty_layer, source.documents_near(save.call.stack)))


def _builds_an_empty_layer(document: Document) -> bool:
    index = document.index
    if index.reads_ending(".Identity") or index.calls_of("Identity"):
        return True
    if any(not call.args for call in index.calls_of("Sequential")):
        return True
    lambdas = (each for each in document.parents if isinstance(each, ast.Lambda))
    return any(ast.unparse(each.body) in syntax.parameters(each) for each in lambdas)
