"""Repairs at the save: backward keeps a tensor of its own, and every name still sees the write."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.code import source, syntax
from inplace_magic.code.source import Document, Place
from inplace_magic.fixes import changes, flow, functions
from inplace_magic.fixes.repair import SAME_VALUES, Rank, Repair
from inplace_magic.trace import Fault, Step

# These write to an operand without saying so, and the write would go to the clone.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu")
# What these save and did not get as it is, is a view of an operand.
_RESHAPE_OPERANDS = ("linear", "matmul", "einsum", "tensordot", "conv", "bmm", "loss", "entropy")
_GIVE_TUPLES = {"max", "min", "sort", "topk", "median", "mode", "kthvalue", "cummax", "cummin"}
_LEFT_SLOTS, _RIGHT_SLOTS = {"self", "mat1"}, {"other", "mat2", "vec", "tensor"}
_READERS = {"float", "int", "len", "range", "max", "min", "abs", "sum", "mean", "norm", "size"}
_READERS |= {"sigmoid", "tanh", "exp", "log", "sqrt", "pow", "softmax", "clamp", "clone", "std"}
_MAX_LINKS = 6
_EVERYONE_SEES = f"{SAME_VALUES} Every name for the tensor still sees the write."


def repairs(fault: Fault) -> Iterator[Repair]:
    place = fault.saved.place if fault.saved else None
    if not (fault.saved and place and place.document and place.node):
        return
    step, document, node = fault.saved, place.document, place.node
    size = fault.tensor.nbytes if fault.tensor else None
    if not _survives_recomputation(fault, step, document, node):
        return
    result = _result(fault, step, document, node)
    if result:
        title = f"go on with a clone of {_spoken(step)}'s result"
        yield Repair("clone-result", Rank.COPY, title, result, size, _EVERYONE_SEES)
    elif operands := _saved_operands(fault, step, document, node):
        found = tuple(change for each in operands for change in changes.cloned(document, each))
        name = " ".join(changes.text_of(document, operands[0]).split())
        title = f"let {_spoken(step)} save a clone of `{name}`"
        yield Repair("clone-operand", Rank.COPY, title, found, size, _EVERYONE_SEES)


def _spoken(step: Step) -> str:
    return "indexing" if step.op.endswith("item__") else step.op.strip("_")


def _survives_recomputation(fault: Fault, step: Step, document: Document, node: ast.AST) -> bool:
    """A checkpoint's body runs again in backward, where it would clone the spoiled values."""
    above = step.stack[: step.stack.index(step.place)] if step.place else ()
    if not any("torch/utils/checkpoint" in each.filename.replace("\\", "/") for each in above):
        return fault.route != "checkpoint"
    scope = flow.scope_of(document, node)
    written = [each.step.place.node if each.step.place else None for each in fault.writes]
    within = all(each is not None and each in set(ast.walk(scope)) for each in written)
    outlives = fault.tensor is None or fault.tensor.names or fault.tensor.aliases
    return bool(written) and within and not outlives


def _result(
    fault: Fault, step: Step, document: Document, node: ast.AST
) -> tuple[changes.Change, ...]:
    if not isinstance(node, ast.Call | ast.BinOp) or _writes(step, node):
        return ()
    parent = document.parents[node]
    if (
        step.op in _GIVE_TUPLES
        and isinstance(parent, ast.Assign)
        and len(syntax.targets_of(parent)) > 1
    ):
        known = _known(fault)
        parts = [each for each in syntax.targets_of(parent) if ast.unparse(each) in known]
        if len(parts) != 1 or _matching(fault, step, _operands(step, node)):
            return ()
        name = changes.text_of(document, parts[0])
        return (changes.after(document, parent, f"{name} = {name}.clone()"),)
    if step.op in _GIVE_TUPLES:
        picked = isinstance(parent, ast.Attribute | ast.Subscript)
        picked &= not _matching(fault, step, _operands(step, node))
        return changes.cloned(document, parent) if picked and isinstance(parent, ast.expr) else ()
    if not fault.is_result or any(word in step.op for word in _RESHAPE_OPERANDS):
        return ()
    # A later layer or a hook can write before the call returns.
    inside = any(place.node is node for write in fault.writes for place in write.step.stack)
    unpacked = isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Tuple)
    if inside or unpacked or getattr(parent, "attr", "") == "clone":
        return ()
    is_safe = functions.only_reads(step, node) and not _may_be_an_alias(step, document, node)
    return changes.cloned(document, node) if is_safe else ()


def _may_be_an_alias(step: Step, document: Document, node: ast.expr) -> bool:
    """Where the callee is an `nn.Identity` on some passes, the write reaches its argument."""
    near = (*(place.document for place in step.stack), *source.known_cells())
    if not any(each and re.search(flow.EMPTY_LAYER, each.source.text, re.M) for each in near):
        return False
    given = flow.handed_through(document, node)
    return any(flow.later_reads(document, node, ast.unparse(each)) for each in given)


def _writes(step: Step, node: ast.AST) -> bool:
    keywords = {each.arg for each in getattr(node, "keywords", ())}
    by_name = step.op.endswith("_") and not step.op.endswith("__")
    by_flag = bool(keywords & {"out", "inplace"}) or any(each.inplace for each in step.modules[-1:])
    is_true = any(getattr(each, "value", None) is True for each in getattr(node, "args", ())[1:])
    return by_name or by_flag or (is_true and "elu" in step.op)


def _saved_operands(fault: Fault, step: Step, document: Document, node: ast.AST) -> list[ast.expr]:
    every = _operands(step, node)
    if not functions.only_reads(step, node) or _is_modules_own(fault, step):
        return []
    candidates = [each for each in every if flow.origins(each)]
    chosen = functions.saved_arguments(fault, step, node) or _matching(fault, step, candidates)
    if not chosen and not fault.is_result and fault.kind != "silent":
        chosen = _by_position(fault, step, node, candidates)
    chosen = [each for each in chosen if each in candidates]
    if not chosen or not _is_handed_straight_on(fault, step):
        return []
    # The clone is taken before the operands to its right run, and they might write to it.
    later = [each for each in _evaluated(node) if flow.span(each)[0] >= flow.span(chosen[0])[1]]
    return chosen if fault.expected == 0 or all(map(_is_pure, later)) else []


def _evaluated(node: ast.AST) -> list[ast.expr]:
    children = (
        getattr(each, "value", each) if isinstance(each, ast.keyword) else each
        for each in ast.iter_child_nodes(node)
    )
    return [each for each in children if isinstance(each, ast.expr)]


def _operands(step: Step, node: ast.AST) -> list[ast.expr]:
    """Those that the op only reads."""
    found: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        found = [node.left, node.right]
    elif isinstance(node, ast.AugAssign):
        indexed = node.target if step.op.endswith("item__") else None
        found = [indexed.slice if isinstance(indexed, ast.Subscript) else node.value]
    elif isinstance(node, ast.Subscript):
        found = [node.slice]
    elif isinstance(node, ast.Call):
        is_method = syntax.called(node) == step.op and (owner := syntax.receiver(node)) is not None
        found = [owner] if is_method and owner else []
        found += [*node.args, *(k.value for k in node.keywords if k.arg not in (None, "out"))]
        if _writes(step, node) and not any(each.arg == "out" for each in node.keywords):
            found = found[1:]
        if any(word in step.op for word in _HIDDEN_WRITERS):
            found = found[:1]
    return [part for each in found for part in syntax.flatten(each)]


def _is_modules_own(fault: Fault, step: Step) -> bool:
    """A layer of torch's saves its own weight, which is no operand of the user's line."""
    known = (*fault.tensor.names, *fault.tensor.aliases) if fault.tensor else ()
    prefix = f"{step.modules[-1].path}." if step.forwards_below and step.modules else None
    return prefix is not None and any(name.startswith(prefix) for name in known)


def _is_handed_straight_on(fault: Fault, step: Step) -> bool:
    """An earlier layer of a `Sequential` may write to the operand on its way to the saving one."""
    below = step.forwards_below
    nested = sum(place.function == "Sequential.forward" for place in below)
    path = step.modules[-1].path.split(".") if step.modules else []
    return not nested or fault.expected == 0 or path[-nested:] == ["0"] * nested


def _known(fault: Fault) -> set[str]:
    names = {*fault.tensor.names, *fault.tensor.aliases} if fault.tensor else set()
    scenes = (scene for write in fault.writes[:1] for scene in write.scenes)
    names |= {holder.name for scene in scenes for holder in scene.holders}
    # A write from outside torch has no scene, and its function's variables may be gone by now.
    for write in fault.writes if fault.route == "outside" else ():
        frames = [place for place in write.step.stack if place.document]
        statement = frames[-1].statement if frames else None
        written = list(syntax.written_in(statement)) if statement else []
        names.update(_spellings(written[0], frames, _MAX_LINKS) if len(written) == 1 else ())
    return names


def _matching(fault: Fault, step: Step, candidates: list[ast.expr]) -> list[ast.expr]:
    known, frames = _known(fault), [place for place in step.stack if place.document]
    return [each for each in candidates if known & set(_spellings(each, frames, _MAX_LINKS))]


def _spellings(node: ast.expr, frames: list[Place], links: int) -> Iterator[str]:
    """The variables that this operand can share memory with, here and in the callers."""
    yield from (ast.unparse(part) for part in syntax.chain(node) if syntax.is_variable(part))
    document = frames[-1].document
    assert document is not None
    scope = flow.scope_of(document, node)
    for origin in flow.origins(node) if links else ():
        name = ast.unparse(origin)
        born = flow.birth(document, node, name)
        if value := born and flow.value_of(born, name):
            for each in flow.origins(value):
                yield from _spellings(each, frames, links - 1)
        elif len(frames) > 1 and (given := syntax.argument_for(scope, frames[-2].node, name)):
            yield from _spellings(given, frames[:-1], links - 1)


def _by_position(
    fault: Fault, step: Step, node: ast.AST, candidates: list[ast.expr]
) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and len(candidates) == 2:
        if fault.slot in _LEFT_SLOTS | _RIGHT_SLOTS:
            return [node.left if fault.slot in _LEFT_SLOTS else node.right]
        return candidates if isinstance(node.op, ast.Mult | ast.MatMult) else []
    is_sole = len(candidates) == 1 and not (fault.tensor and fault.tensor.owner)
    return candidates if is_sole and len(step.forwards_below) < 2 else []


def _is_pure(node: ast.expr) -> bool:
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return all(_only_reads(call) for call in calls)


def _only_reads(call: ast.Call) -> bool:
    known = (
        syntax.is_package(call.func) or syntax.called(call) in _READERS or syntax.shared_with(call)
    )
    flagged = any(each.arg in ("out", "inplace") for each in call.keywords)
    return bool(known) and not flagged and not syntax.is_in_place(call)
