"""Takes a cut out of the way from the parameters to the loss, and leaves the values as they are."""

import ast
import re
from collections.abc import Callable
from typing import NamedTuple

from inplace_magic.edits import changes
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.repair import UNEDITABLE, Declined, Proposal, known, source_of
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import path_of
from inplace_magic.source.value_flow import ValueFlow
from inplace_magic.trace import Cut, NoGradient, TorchCall, Way

# These have a method of the same name and meaning.
_MATH = re.compile(r"math\.(exp|expm1|log|log1p|log2|log10|sqrt|sin|cos|tan|tanh)")
# A tensor with a graph would raise here, be kept alive, be cut again or be printed otherwise.
_WANT_NO_GRAPH = {
    *("numpy", "tolist", "deepcopy", "tensor", "Tensor", "FloatTensor", "full", "range", "round"),
    *("isinstance", *syntax.GROWING),
}
_OTHER_FORM = "the cut is not written in a form that an edit can take out"
_OUTSIDE_TORCH = ("math.", "numpy.", "matplotlib.", "json.")


class Uncut(NamedTuple):
    """One edit."""

    title: str
    changes: Changes
    effect: str = "The line computes what it did, and the gradient passes."


class _Spot(NamedTuple):
    """A cut in the source."""

    cut: Cut
    document: Document
    node: ast.expr | ast.stmt
    needed: TorchCall | None


def edit_for(fault: NoGradient) -> Proposal:
    """Only where one line alone cuts, and nothing relies on that."""
    if len(fault.cuts) != 1:
        raise Declined("the run does not show one line that would have to change")
    (cut,) = fault.cuts
    if cut.way not in _EDITS:
        raise Declined("the repair depends on what you meant this line to do")
    if cut.rival:
        raise Declined("without the cut, two backwards would go through one graph")
    if cut.relied_on and cut.way != "checkpoint":
        raise Declined("something else in the run relies on the cut, or may do so")
    call = known(cut.call)
    document, _ = source_of(call.place)
    spot = _Spot(cut, document, known(call.node), fault.needed)
    if cut.way not in ("checkpoint", "grad-mode", "sibling"):
        _check_can_keep_its_graph(call)
    title, found, effect = _EDITS[cut.way](spot)
    if not found:
        raise Declined(_OTHER_FORM)
    found = _or_deletion(spot, found)
    for later in cut.later:
        title, found = f"{title}, and do not force the loss", found + _without_forcing(later)
    return Rewrite(found).finish(title, effect, "local")


def _or_deletion(spot: _Spot, found: Changes) -> Changes:
    """`side = side.item()` goes whole, in place of becoming `side = side`."""
    document = spot.document
    statement = document.index.statement_of(spot.node)
    edits = changes.to_edits(found)
    if not isinstance(statement, ast.Assign) or len(edits) != 1:
        return found
    target = document.text_of(statement.targets[0])
    if edits[0].text.replace(" ", "").strip() != f"{target}={target}":
        return found
    return changes.deleted(document, statement) or found


def _without_forcing(cut: Cut) -> Changes:
    """Setting the flag raises once the tensor has a graph."""
    call, removal = known(cut.call), Changes()
    document, statement = source_of(call.place)
    if _is_only_a_flag(statement):
        removal = changes.deleted(document, statement)
    elif isinstance(call.node, ast.Call) and syntax.called(call.node) == "requires_grad_":
        removal = _without_suffix(document, call.node)
    if cut.way != "forced" or not removal:
        raise Declined(f"the gradient would stop again at line {statement.lineno}")
    return removal


def _is_only_a_flag(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Attribute(attr="requires_grad", value=owner)]):
            return syntax.is_variable(owner)
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="requires_grad_", value=owner))):
            return syntax.is_variable(owner)
    return False


def _without_suffix(document: Document, node: ast.Call | ast.Attribute) -> Changes:
    """`x` for `x.detach()` or `x.data`. Brackets around `x` stay."""
    owner = node.value if isinstance(node, ast.Attribute) else syntax.receiver(node)
    if owner is None:
        return ()
    start, end = document.end_of(owner), document.end_of(node)
    between = document.text_between(start, end)
    if "\n" in between:
        return ()
    kept = between[: between.index(".")]
    return (changes.splice(document, start, end, kept),)


def _unwrapped(spot: _Spot, inner: ast.expr, suffix: str = "") -> Changes:
    """`x` and the suffix, for `f(x)`. Only the call's brackets may have let `x` span lines."""
    document, node = spot.document, spot.node
    text = changes.as_operand(document, inner)
    is_whole = not suffix and isinstance(document.parents[node], ast.stmt)
    if "\n" in text:
        text = f"({document.text_of(inner)})"
    elif is_whole and isinstance(inner, ast.BinOp):
        text = document.text_of(inner)
    return (changes.replace(document, node, text + suffix),)


def _check_can_keep_its_graph(cutting: TorchCall) -> None:
    """The run may have stopped before the lines that use the value, so their source is read."""
    value = ValueFlow(cutting.stack, ends=("item", "detach"))
    for call in sorted(value.calls(), key=syntax.span):
        name = syntax.called(call)
        writes = syntax.is_in_place(call) and name != "requires_grad_"
        if writes or name in _WANT_NO_GRAPH or path_of(call.func).startswith(_OUTSIDE_TORCH):
            raise Declined(f"the value goes to `{name}`, which may need it without a graph")
    for statement, document in value.statements.items():
        if _keeps_or_writes(statement, document, value):
            raise Declined(f"line {statement.lineno} keeps the value, or writes to it")


def _keeps_or_writes(statement: ast.stmt, document: Document, value: ValueFlow) -> bool:
    """Whether it writes to the value, or keeps that for a later call or iteration."""
    if isinstance(statement, ast.AugAssign):
        is_a_term = isinstance(statement.op, ast.Add) and statement.value in value.expressions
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
    # A generator's loop can hand one value to several iterations of its caller.
    yields = [node for node in index.nodes(ast.Yield) if index.function_of(node) is function]
    if yields or index.is_declared(function, name):
        return True
    for loop in flow.loops_around(document, statement):
        assert isinstance(loop, ast.stmt)  # no comprehension holds a statement
        if flow.any_within(flow.read_before_bound([loop, *flow.statements_in(loop)]), [name]):
            return True
        for branch in syntax.nodes_in(loop, ast.If):  # an iteration may skip a binding in there
            if name in flow.binds(branch) and index.uses(branch, name) != index.uses(loop, name):
                return True
    return False


def _suffix(spot: _Spot) -> Uncut:
    match spot.cut.way, spot.node:
        case "detach", ast.Call(ast.Attribute(attr="detach"), []) as call:
            return Uncut("remove `.detach()`", _without_suffix(spot.document, call))
        case "data", ast.Attribute(attr="data") as node:
            return Uncut("remove `.data`", _without_suffix(spot.document, node))
    raise Declined(_OTHER_FORM)


def _number(spot: _Spot) -> Uncut:
    given, title = spot.cut.given, "keep the value as a tensor"
    if given is None or given.shape not in ((), (1,)):
        raise Declined("the tensor is not of one element on every pass")
    # With a dimension, it would change the shape of what it is added to.
    squeezed = ".squeeze()" if given.shape else ""
    match spot.node:
        case ast.Call(ast.Attribute(tensor, "item"), []) | ast.Call(ast.Name("float"), [tensor]):
            return Uncut(title, _unwrapped(spot, tensor, squeezed))
        case ast.Call(callee, [tensor], []) if function := _MATH.fullmatch(path_of(callee)):
            return Uncut(title, _unwrapped(spot, tensor, f"{squeezed}.{function[1]}()"))
    raise Declined(_OTHER_FORM)


def _tensor(spot: _Spot) -> Uncut:
    document, node, items = spot.document, spot.node, spot.cut.items
    if not isinstance(node, ast.Call) or len(node.args) != 1 or not items:
        raise Declined(
            "the call does not only join tensors that have the result's dtype and device"
        )
    # The run has shown that the result has the dtype and the device of what it is given.
    is_plain = {keyword.arg for keyword in node.keywords} <= {"dtype", "device", "requires_grad"}
    if not (is_plain and isinstance(node.func, ast.Attribute)):
        raise Declined(_OTHER_FORM)
    if items == "tensor":
        return Uncut("copy it with `.clone()`", _unwrapped(spot, node.args[0], ".clone()"))
    torch, given = document.text_of(node.func.value), document.text_of(node.args[0])
    joiner = f"{torch}.{'cat' if items == 'singles' else 'stack'}"
    if items == "mixed":
        if node.keywords:
            raise Declined(_OTHER_FORM)
        given = f"[{torch}.as_tensor(item) for item in {given}]"
    text = f"{joiner}({given})"
    return Uncut(f"join them with `{joiner}`", (changes.replace(document, node, text),))


def _leaf(spot: _Spot) -> Uncut:
    node = spot.node
    if not isinstance(node, ast.Call) or syntax.called(node) != "Variable" or len(node.args) != 1:
        raise Declined("the new leaf may be meant to be trained, or to belong to a module")
    return Uncut("drop the `Variable`", _unwrapped(spot, node.args[0]))


def _checkpoint(spot: _Spot) -> Uncut:
    node, title = spot.node, "checkpoint with `use_reentrant=False`"
    if not isinstance(node, ast.Call) or not known(spot.cut.call).runs_inside("checkpoint"):
        raise Declined(_OTHER_FORM)
    keyword = syntax.keyword_of(node, "use_reentrant")
    if keyword is not None and syntax.is_true(keyword.value):
        return Uncut(title, (changes.replace(spot.document, keyword.value, "False"),))
    is_spelled_out = all(keyword.arg not in (None, "use_reentrant") for keyword in node.keywords)
    if is_spelled_out and syntax.called(node) == "checkpoint":
        return Uncut(title, changes.with_keyword(spot.document, node, "use_reentrant=False"))
    raise Declined(_OTHER_FORM)


def _grad_mode(spot: _Spot) -> Uncut:
    """For a helper that switches grad mode off for its own work, and returns with it off."""
    document, node = spot.document, spot.node
    statement, function = document.index.statement_of(node), document.index.function_of(node)
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(torch, "set_grad_enabled"), [ast.Constant(False)])):
            head = f"with {ast.unparse(torch)}.no_grad():"
        case _:
            raise Declined("the code may be meant to run with grad mode off")
    if not isinstance(function, syntax.Function) or statement not in function.body[:-1]:
        raise Declined("it is not known where grad mode is meant to go on again")
    for each in ast.walk(function):
        is_another_switch = each is not node and syntax.called(each) == "set_grad_enabled"
        if is_another_switch or isinstance(each, ast.Yield | ast.YieldFrom | ast.Await):
            raise Declined("the function switches grad mode again, or can be paused")
    rest = function.body[function.body.index(statement) + 1 :]
    block = changes.in_block(document, rest, head)
    removal = changes.deleted(document, statement)
    if not (block and removal):
        raise Declined(UNEDITABLE)
    effect = (
        f"`{function.name}` computes the same, and grad mode is as it was once that returns. "
        "Any later code that relied on it being off needs a `torch.no_grad()` of its own."
    )
    return Uncut(f"switch grad mode off only inside `{function.name}`", removal + block, effect)


def _sibling(spot: _Spot) -> Uncut:
    """Only if the copy serves for nothing but to ask for its gradient."""
    document, node = spot.document, spot.node
    if not isinstance(node, ast.Call) or syntax.called(node) != "clone":
        raise Declined(_OTHER_FORM)
    asking, statement = known(known(spot.needed).node), document.index.statement_of(node)
    uses: list[ast.AST] = [node]
    if isinstance(statement, ast.Assign) and statement.value is node:
        function, names = document.index.function_of(node), syntax.target_names(statement)
        if not all(name.isidentifier() for name in names):
            raise Declined(_OTHER_FORM)
        uses = [use for name in names for use in document.index.uses(function, name)]
    if not uses or not all(document.index.is_inside(use, asking) for use in uses):
        raise Declined("the copy is used for more than to ask for its gradient")
    removal = _without_suffix(document, node)
    effect = "`grad` then gives the gradient of the tensor that the loss is computed from."
    return Uncut("ask for the gradient of the original", removal, effect)


def _derivative(spot: _Spot) -> Uncut:
    node = spot.node
    if not isinstance(node, ast.Call) or syntax.called(node) != "grad" or len(node.args) > 3:
        raise Declined(_OTHER_FORM)
    if any(keyword.arg in (None, "create_graph") for keyword in node.keywords):
        raise Declined("the call may already say whether to create a graph")
    retain = syntax.keyword_of(node, "retain_graph")
    if retain and not syntax.is_true(retain.value):
        raise Declined("the call asks not to retain the graph")
    added = changes.with_keyword(spot.document, node, "create_graph=True")
    return Uncut("give the gradient a graph, with `create_graph=True`", added)


_EDITS: dict[Way, Callable[[_Spot], Uncut]] = {
    "detach": _suffix,
    "data": _suffix,
    "number": _number,
    "tensor": _tensor,
    "leaf": _leaf,
    "checkpoint": _checkpoint,
    "grad-mode": _grad_mode,
    "sibling": _sibling,
    "derivative": _derivative,
}
