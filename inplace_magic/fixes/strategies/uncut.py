"""Takes a cut out of the way from the parameters to the loss, and leaves the values as they are."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import NamedTuple

from inplace_magic.code import syntax
from inplace_magic.code.imports import path_of
from inplace_magic.code.source import Document
from inplace_magic.code.value_flow import ValueFlow
from inplace_magic.fixes import changes
from inplace_magic.fixes.changes import Changes
from inplace_magic.trace import Cut, NoGradient, TorchCall, Way

# These have a method of the same name and meaning.
_MATH = {"exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "sin", "cos", "tan", "tanh"}
# A tensor with a graph would raise here, be kept alive, be cut again or be printed otherwise.
_WANT_NO_GRAPH = {
    *("numpy", "tolist", "append", "extend", "insert", "add", "update", "setdefault", "deepcopy"),
    *("tensor", "Tensor", "FloatTensor", "full", "range", "round", "isinstance"),
}
_OUTSIDE_TORCH = ("math.", "numpy.", "matplotlib.", "json.")


class Uncut(NamedTuple):
    """One edit."""

    title: str
    changes: Changes
    effect: str = ""  # where there is more to say than that the gradient passes


class _Spot(NamedTuple):
    """A cut in the source."""

    cut: Cut
    call: TorchCall
    document: Document
    node: ast.AST
    fault: NoGradient


def edit_for(fault: NoGradient) -> Uncut | None:
    if len(fault.cuts) != 1 or fault.cuts[0].way not in _EDITS:
        return None
    (cut,) = fault.cuts
    place = cut.call.place if cut.call else None
    if cut.call is None or place is None or place.document is None or place.node is None:
        return None
    if cut.relied_on and cut.way != "checkpoint":
        return None
    edit = _EDITS[cut.way](_Spot(cut, cut.call, place.document, place.node, fault))
    if edit is None or not edit.changes:
        return None
    for later in cut.later:
        removal = _without_forcing(later)
        if not removal:
            return None  # the gradient would stop again further on
        title = f"{edit.title}, and do not force the loss"
        edit = edit._replace(title=title, changes=edit.changes + removal)
    return edit


def _without_forcing(cut: Cut) -> Changes:
    """Setting the flag raises once the tensor has a graph."""
    place = cut.call.place if cut.call else None
    if cut.way != "forced" or place is None or place.document is None or not place.statement:
        return ()
    document, statement = place.document, place.statement
    if isinstance(statement, ast.Assign | ast.Expr) and _is_only_a_flag(statement):
        return changes.deleted(document, statement)
    if syntax.called(place.node) == "requires_grad_" and isinstance(place.node, ast.Call):
        return _without_suffix(document, place.node, syntax.receiver(place.node))
    return ()


def _is_only_a_flag(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Attribute(attr="requires_grad", value=owner)]):
            return syntax.is_variable(owner)
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="requires_grad_", value=owner))):
            return syntax.is_variable(owner)
    return False


def _without_suffix(document: Document, node: ast.expr, owner: ast.expr | None) -> Changes:
    """`x` for `x.detach()`. Brackets around `x` stay."""
    if owner is None:
        return ()
    start, end = document.end_of(owner), document.end_of(node)
    between = document.text_between(start, end)
    if "\n" in between:
        return ()
    kept = between[: between.index(".")]
    return (changes.splice(document, start, end, kept),)


def _as_operand(document: Document, node: ast.expr) -> str:
    text = document.text_of(node)
    return text if syntax.is_variable(node) or isinstance(node, ast.Call) else f"({text})"


def _can_keep_its_graph(spot: _Spot) -> bool:
    """The run may have stopped before the lines that use the value, so their source is read."""
    needed = spot.fault.needed
    if needed is not None and not _loops_around(needed) <= _loops_around(spot.call):
        return False  # a later iteration's backward would find its graph freed
    flow = ValueFlow(spot.call.stack, ends=("item", "detach"))
    for call in flow.calls():
        name = syntax.called(call)
        if name in _WANT_NO_GRAPH or path_of(call.func).startswith(_OUTSIDE_TORCH):
            return False
        if syntax.is_in_place(call) and name != "requires_grad_":
            return False
    return not any(_keeps_or_writes(*each, flow) for each in flow.statements.items())


def _loops_around(call: TorchCall) -> set[ast.AST]:
    found: set[ast.AST] = set()
    for place in call.source_frames:
        if place.document is not None and place.node is not None:
            around = place.document.ancestors(place.node)
            found.update(each for each in around if isinstance(each, ast.For | ast.While))
    return found


def _keeps_or_writes(statement: ast.stmt, document: Document, flow: ValueFlow) -> bool:
    """Whether it writes to the value, or keeps that for a later call or iteration."""
    if isinstance(statement, ast.AugAssign):
        is_a_term = isinstance(statement.op, ast.Add) and statement.value in flow.expressions
        if not (is_a_term and isinstance(statement.target, ast.Name)):
            return True
    for target in syntax.bound_or_updated(statement):
        if isinstance(target, ast.Attribute) and target.attr == "requires_grad":
            continue
        if not isinstance(target, ast.Name) or _is_carried(target.id, statement, document):
            return True
    return False


def _is_carried(name: str, statement: ast.stmt, document: Document) -> bool:
    """Whether a loop around the statement reads the variable before it has bound it."""
    index = document.index
    function = index.function_of(statement)
    if index.is_declared(function, name):
        return True
    for loop in document.ancestors(statement):
        if loop is function:
            break
        if not isinstance(loop, ast.For | ast.While) or loop is statement:
            continue
        for use in index.uses(loop, name):
            binding = index.last_binding(use, name)
            if binding is None or not index.is_inside(binding, loop):
                return True
    return False


def _detach(spot: _Spot) -> Uncut | None:
    node = spot.node
    if not isinstance(node, ast.Call) or syntax.called(node) != "detach" or node.args:
        return None
    if not _can_keep_its_graph(spot):
        return None
    return Uncut("remove `.detach()`", _without_suffix(spot.document, node, syntax.receiver(node)))


def _data(spot: _Spot) -> Uncut | None:
    node = spot.node
    if not isinstance(node, ast.Attribute) or node.attr != "data" or not _can_keep_its_graph(spot):
        return None
    return Uncut("remove `.data`", _without_suffix(spot.document, node, node.value))


def _number(spot: _Spot) -> Uncut | None:
    document, node, given = spot.document, spot.node, spot.cut.given
    if not isinstance(node, ast.Call) or node.keywords or not _can_keep_its_graph(spot):
        return None
    if given is None or given.shape not in ((), (1,)):
        return None
    # With a dimension, it would change the shape of what it is added to.
    squeezed = ".squeeze()" if given.shape else ""
    callee, owner = ast.unparse(node.func), syntax.receiver(node)
    if syntax.called(node) == "item" and owner is not None:
        text = _as_operand(document, owner) + squeezed
    elif len(node.args) != 1:
        return None
    elif callee == "float":
        text = _as_operand(document, node.args[0]) + squeezed
    elif callee.removeprefix("math.") in _MATH and callee.startswith("math."):
        text = f"{_as_operand(document, node.args[0])}{squeezed}.{syntax.called(node)}()"
    else:
        return None
    return Uncut("keep the value as a tensor", (changes.replace(document, node, text),))


def _tensor(spot: _Spot) -> Uncut | None:
    document, node, items = spot.document, spot.node, spot.cut.items
    if not isinstance(node, ast.Call) or len(node.args) != 1 or not items:
        return None
    if not isinstance(node.func, ast.Attribute) or not _can_keep_its_graph(spot):
        return None
    # The run has shown that the result has the dtype and the device of what it is given.
    if not {each.arg for each in node.keywords} <= {"dtype", "device", "requires_grad"}:
        return None
    if items == "tensor":
        text = f"{_as_operand(document, node.args[0])}.clone()"
        return Uncut("copy it with `.clone()`", (changes.replace(document, node, text),))
    joiner = f"{document.text_of(node.func.value)}.{'stack' if items == 'scalars' else 'cat'}"
    text = f"{joiner}({document.text_of(node.args[0])})"
    return Uncut(f"join them with `{joiner}`", (changes.replace(document, node, text),))


def _leaf(spot: _Spot) -> Uncut | None:
    """A `Parameter` is registered in its module, which the tensor itself would not be."""
    node = spot.node
    if not isinstance(node, ast.Call) or syntax.called(node) != "Variable" or len(node.args) != 1:
        return None
    if not _can_keep_its_graph(spot):
        return None
    is_whole = isinstance(spot.document.parents[node], ast.stmt)
    given = node.args[0]
    text = spot.document.text_of(given) if is_whole else _as_operand(spot.document, given)
    if "\n" in text and is_whole:
        text = f"({text})"
    return Uncut("drop the `Variable`", (changes.replace(spot.document, node, text),))


def _checkpoint(spot: _Spot) -> Uncut | None:
    node, title = spot.node, "checkpoint with `use_reentrant=False`"
    if not isinstance(node, ast.Call) or not spot.call.runs_inside("checkpoint"):
        return None
    keyword = syntax.keyword_of(node, "use_reentrant")
    if keyword is not None and syntax.is_true(keyword.value):
        return Uncut(title, (changes.replace(spot.document, keyword.value, "False"),))
    is_spelled_out = all(each.arg not in (None, "use_reentrant") for each in node.keywords)
    if is_spelled_out and syntax.called(node) == "checkpoint":
        return Uncut(title, changes.with_keyword(spot.document, node, "use_reentrant=False"))
    return None


def _grad_mode(spot: _Spot) -> Uncut | None:
    """For a helper that switches grad mode off for its own work, and returns with it off."""
    document, node = spot.document, spot.node
    statement, function = document.index.statement_of(node), document.index.function_of(node)
    if not (isinstance(statement, ast.Expr) and statement.value is node):
        return None
    if not isinstance(function, syntax.Function) or statement not in function.body[:-1]:
        return None
    if ast.unparse(statement) != "torch.set_grad_enabled(False)":
        return None
    for each in ast.walk(function):
        is_another_switch = each is not node and syntax.called(each) == "set_grad_enabled"
        if is_another_switch or isinstance(each, ast.Yield | ast.YieldFrom | ast.Await):
            return None
    rest = function.body[function.body.index(statement) + 1 :]
    block = changes.in_block(document, rest, "with torch.no_grad():")
    removal = changes.deleted(document, statement)
    if not (block and removal):
        return None
    effect = (
        f"`{function.name}` computes the same, and grad mode is as it was once that returns. "
        "Any later code that relied on it being off needs a `torch.no_grad()` of its own."
    )
    return Uncut(f"switch grad mode off only inside `{function.name}`", removal + block, effect)


def _sibling(spot: _Spot) -> Uncut | None:
    """Only if the copy serves for nothing but to ask for its gradient."""
    document, node, needed = spot.document, spot.node, spot.fault.needed
    if not isinstance(node, ast.Call) or syntax.called(node) != "clone" or needed is None:
        return None
    asking, statement = needed.node, document.index.statement_of(node)
    if asking is None:
        return None
    uses: list[ast.AST] = [node]
    if isinstance(statement, ast.Assign) and statement.value is node:
        function, names = document.index.function_of(node), syntax.target_names(statement)
        if not all(name.isidentifier() for name in names):
            return None
        uses = [use for name in names for use in document.index.uses(function, name)]
    if not uses or not all(document.index.is_inside(use, asking) for use in uses):
        return None
    removal = _without_suffix(document, node, syntax.receiver(node))
    effect = "`grad` then gives the gradient of the tensor that the loss is computed from."
    return Uncut("ask for the gradient of the original", removal, effect)


def _derivative(spot: _Spot) -> Uncut | None:
    node = spot.node
    if not isinstance(node, ast.Call) or syntax.called(node) != "grad" or len(node.args) > 3:
        return None
    if any(each.arg in (None, "create_graph") for each in node.keywords):
        return None
    retain = syntax.keyword_of(node, "retain_graph")
    if (retain and not syntax.is_true(retain.value)) or not _can_keep_its_graph(spot):
        return None
    added = changes.with_keyword(spot.document, node, "create_graph=True")
    return Uncut("give the gradient a graph, with `create_graph=True`", added)


_EDITS: dict[Way, Callable[[_Spot], Uncut | None]] = {
    "detach": _detach,
    "data": _data,
    "number": _number,
    "tensor": _tensor,
    "leaf": _leaf,
    "checkpoint": _checkpoint,
    "grad-mode": _grad_mode,
    "sibling": _sibling,
    "derivative": _derivative,
}
