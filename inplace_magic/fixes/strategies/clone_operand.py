"""Let the op save a clone of its operand. Every name for the tensor still sees the write."""

from __future__ import annotations

import ast

from inplace_magic.code import syntax
from inplace_magic.fixes import changes, custom_functions, value_kinds
from inplace_magic.fixes.repair import Declined, Repair, Unfit
from inplace_magic.fixes.saves import Save

_LEFT_SLOTS, _RIGHT_SLOTS = {"self", "mat1"}, {"other", "mat2", "vec", "tensor"}
_SLOTS = _LEFT_SLOTS | _RIGHT_SLOTS
_READERS = {"abs", "float", "int", "len", "max", "min", "range", "sum"}  # among the builtins
_ASSUMED = "that what is cloned is a tensor on every pass"


def by_name(save: Save) -> list[ast.expr]:
    """The operands that go by one of the spoiled tensor's names."""
    named = [each for each in _candidates(save) if save.may_hold(each)]
    # One name can mean two tensors in two functions, so autograd's own word comes first.
    if isinstance(save.node, ast.BinOp) and save.fault.saving.slot in _SLOTS:
        certain = by_position(save)
        if certain and named and not set(certain) & set(named):
            return certain
    return named


def by_position(save: Save) -> list[ast.expr]:
    """The operands that it must be among, going by autograd's name for what was saved."""
    node, candidates = save.node, _candidates(save)
    saving, tensor = save.fault.saving, save.fault.tensor
    if saving.is_result:
        return []
    if isinstance(node, ast.BinOp) and len(candidates) == 2:
        if saving.slot in _LEFT_SLOTS:
            return [node.left]
        if saving.slot in _RIGHT_SLOTS:
            return [node.right]
        if isinstance(node.op, ast.Mult | ast.MatMult):
            return candidates
        return []
    if len(candidates) != 1 or (tensor and tensor.owner) or len(save.call.forwards_below) > 1:
        return []
    return candidates


def repair(save: Save, operands: list[ast.expr], *, never_written: bool = False) -> Repair:
    """`never_written` is whether the tensor is known to have had no write before it was saved."""
    candidates = _candidates(save)
    operands = [each for each in operands if each in candidates]
    if not operands or _is_modules_own(save):
        raise Unfit("the tensor that was saved is no operand of that line")
    if not custom_functions.only_reads(save.call):
        raise Declined("the Function that saves the tensor may write to it too")
    if not never_written and _may_be_written_on_the_way(save, operands[0]):
        raise Declined("the operand can be written to before the op gets it")
    if save.passes_hooks or not all(_is_always_a_tensor(save, each) for each in operands):
        raise Declined("a hook may keep the operand, or it may not be a tensor on every pass")
    found = [change for each in operands for change in changes.cloned(save.document, each)]
    name = " ".join(save.document.text_of(operands[0]).split())
    title = f"let {save.spoken} save a clone of `{name}`"
    return save.repair("clone-operand", title, tuple(found), _ASSUMED)


def _is_always_a_tensor(save: Save, operand: ast.expr) -> bool:
    """It was one on the pass that saved it. On another it could be None, or a number."""
    node = save.node
    if isinstance(node, ast.Call):
        is_method = syntax.receiver(node) and save.call.is_called_by_name
        if operand is syntax.receiver(node) or (not is_method and operand in node.args[:1]):
            return True
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return True
    return value_kinds.is_always_a_tensor(save.call.source_frames, operand)


def _candidates(save: Save) -> list[ast.expr]:
    return [each for each in save.operands() if syntax.origins(each)]


def _is_modules_own(save: Save) -> bool:
    """A layer of torch's saves its own weight, which is no operand of the user's line."""
    module = save.call.module
    if module is None or not save.call.forwards_below:
        return False
    return any(module.path in name.lineage[1:] for name in save.variables.known)


def _may_be_written_on_the_way(save: Save, operand: ast.expr) -> bool:
    """Whether code that runs between the clone and the op can write to the operand."""
    # An earlier layer of a `Sequential` gets it before the saving one does.
    nested = sum(place.function == "Sequential.forward" for place in save.call.forwards_below)
    module = save.call.module
    if nested and (
        module is None or any(path.step != "0" for path in module.path.lineage[:nested])
    ):
        return True
    # The clone is taken before the operands to its right run.
    for child in ast.iter_child_nodes(save.node):
        value = child.value if isinstance(child, ast.keyword) else child
        if syntax.start(value) >= syntax.end(operand) and not _is_pure(save, value):
            return True
    return False


def _is_pure(save: Save, node: ast.AST) -> bool:
    return all(_only_reads(save, each) for each in ast.walk(node) if isinstance(each, ast.Call))


def _only_reads(save: Save, call: ast.Call) -> bool:
    if syntax.is_in_place(call) or any(each.arg in ("out", "inplace") for each in call.keywords):
        return False
    does = save.handling_of(call)
    if (does and does.is_method) or syntax.is_package(call.func):
        return True
    return ast.unparse(call.func) in _READERS or syntax.viewed(call) is not None
