"""The spellings of a write that goes to a new tensor. `proof` says when that is allowed."""

from __future__ import annotations

import ast
import re

from inplace_magic.diagnose.target import Target
from inplace_magic.edits import changes
from inplace_magic.edits.changes import Change, Changes
from inplace_magic.edits.repair import Declined
from inplace_magic.edits.writes import value_kinds
from inplace_magic.source import flow, syntax

# Each operator with how tightly it binds.
OPERATORS: dict[type[ast.operator], tuple[str, int]] = {
    ast.BitOr: ("|", 1),
    ast.BitXor: ("^", 2),
    ast.BitAnd: ("&", 3),
    ast.LShift: ("<<", 4),
    ast.RShift: (">>", 4),
    ast.Add: ("+", 5),
    ast.Sub: ("-", 5),
    ast.Mult: ("*", 6),
    ast.Div: ("/", 6),
    ast.FloorDiv: ("//", 6),
    ast.Mod: ("%", 6),
    ast.Pow: ("**", 8),
}
# Without its underscore, each of these gives the same values and dtype. `eq_` would not.
METHODS = {
    *("abs", "add", "addcdiv", "addcmul", "addmm", "ceil", "clamp", "clamp_max", "clamp_min"),
    *("clip", "cos", "cumsum", "div", "exp", "expm1", "floor", "fmod", "index_add", "index_copy"),
    *("index_fill", "index_put", "lerp", "log", "log1p", "masked_fill", "masked_scatter", "mul"),
    *("nan_to_num", "neg", "pow", "reciprocal", "relu", "remainder", "round", "rsqrt", "scatter"),
    *("scatter_add", "sigmoid", "sign", "sin", "sqrt", "square", "sub", "tanh", "tril", "triu"),
}
VIEWS = {"squeeze", "swapaxes", "t", "transpose", "unsqueeze"}  # still the same memory
_FLOAT_ONLY = {"cumsum"}  # it widens small integers
# Autocast gives these no other dtype than the in-place form has.
_SAME_UNDER_AUTOCAST = {"add", "sub", "mul", "div", "relu", "masked_fill", "clamp"}
# These return a contiguous tensor, where the in-place form keeps the strides.
_MAKE_CONTIGUOUS = {"addmm", "cumsum", "masked_fill", "masked_scatter", "scatter", "scatter_add"}
_MAKE_CONTIGUOUS |= {"index_add", "index_copy", "index_fill", "index_put", "tril", "triu"}
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant)


def rewrite(target: Target) -> Changes:
    """The out-of-place form. Nothing where there is none, or where dtype or strides differ."""
    node = target.node
    if isinstance(node, ast.Subscript):
        return _masked(target, node)
    operands, op = target.write.passes.operands, target.write.call.op.strip("_")
    if not target.is_whole or operands.promotes:
        return ()
    if operands.autocast and op not in _SAME_UNDER_AUTOCAST:
        return ()
    if isinstance(node, ast.AugAssign) and node.target is target.root:
        return _operator(target, node)
    if not isinstance(node, ast.Call):
        return ()
    found = _call(target, node)
    if not found or target.root is None:
        return found
    statement = target.statement
    if isinstance(statement, ast.Expr) and target.is_statement:
        return (*changes.wrap(target.document, statement, f"{target.name} = ", ""), *found)
    if only_result_is_used(target):
        return found
    return ()


def clone_first(target: Target) -> Changes:
    """The same write, to a clone that takes the variable's place."""
    document, name = target.document, target.name
    if target.root is None:
        return changes.cloned(document, syntax.chain(target.written)[-1])
    if target.is_statement:
        if _saves_what_it_overwrites(target):
            raise Declined("the statement saves what it overwrites, and would do so to a clone too")
        return changes.before(document, target.statement, f"{name} = {name}.clone()")
    if not only_result_is_used(target):
        raise Declined(f"the write is a part of an expression, and `{name}` may be read afterwards")
    return changes.cloned(document, target.root)


def _saves_what_it_overwrites(target: Target) -> bool:
    """As `x[t] = layer(x[t - 1])` does. It would do the same to the clone."""
    if target.saved_by is None or target.saved_by.differing_iterations(target.write.call):
        return False
    is_one_statement = any(each.statement is target.statement for each in target.saved_by.stack)
    return is_one_statement and len(target.document.index.uses(target.statement, target.key)) > 1


def clone_argument(target: Target) -> Changes:
    """At the caller, for a function that writes to its parameter."""
    frames = target.contexts[0].frames
    if len(frames) < 2:
        return ()
    caller = frames[1]
    if caller.document is None or caller.origin != "user":
        return ()
    argument = syntax.argument_for(target.scope, caller.node, target.key)
    if argument is None or isinstance(argument, ast.Constant):
        return ()
    if target.document.index.bindings(target.scope, target.key):
        return ()
    # What the function itself has saved would be saved from the clone.
    saved_at = target.saved_by and target.saved_by.user_place
    if saved_at and saved_at.node is caller.node:
        return ()
    return changes.cloned(caller.document, argument)


def only_result_is_used(target: Target) -> bool:
    """As in `y = x.relu_()`, when `x` is not read again."""
    if target.root is None:
        return True
    is_name = isinstance(target.root, ast.Name) and not target.is_statement
    return is_name and not flow.later_reads(target.document, target.node, target.key)


def _operator(target: Target, node: ast.AugAssign) -> Changes:
    document, value = target.document, node.value
    symbol, strength = OPERATORS.get(type(node.op), ("", 0))
    line, column = document.end_of(node.target)
    gap = document.text_between((line, column), document.start_of(value))
    found = re.match(rf"( *){re.escape(symbol)}=", gap)
    if not (symbol and found) or node.target.lineno != line:
        return ()
    new = f"{found[1]}={found[1]}{target.name}{found[1]}{symbol}"
    operator = changes.splice(document, (line, column), (line, column + found.end()), new)
    if "(" in gap or _strength(value) > strength:
        return (operator,)
    return (operator, *changes.wrap(document, value, "(", ")"))


def _strength(value: ast.expr) -> int:
    if isinstance(value, ast.BinOp):
        return OPERATORS.get(type(value.op), ("@", 6))[1]
    if isinstance(value, ast.UnaryOp) and not isinstance(value.op, ast.Not):
        return 7
    if isinstance(value, _ATOMS):
        return 9
    return 0


def _masked(target: Target, node: ast.Subscript) -> Changes:
    document, statement = target.document, target.statement
    if not (isinstance(statement, ast.Assign) and statement.targets == [node]):
        return ()
    if node.value is not target.root or statement.lineno != statement.end_lineno:
        return ()
    operands = target.write.passes.operands
    if operands.partial_mask or operands.strided or not _is_number(statement.value):
        return ()
    if not value_kinds.has_one_source(document, node.slice):
        return ()  # `masked_fill` would spread a mask of rows over the columns
    mask, value = document.text_of(node.slice), document.text_of(statement.value)
    text = f"{target.name} = {target.name}.masked_fill({mask}, {value})"
    return (changes.replace(document, statement, text),)


def _is_number(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _is_number(node.operand)
    return isinstance(node, ast.Constant) or syntax.called(node) == "float"


def _call(target: Target, node: ast.Call) -> Changes:
    if syntax.keyword_of(node, "out"):
        # `out` decides the dtype and the strides. Without it, sums of integers are widened.
        operands = target.write.passes.operands
        fits = syntax.called(node) in METHODS | {"matmul", "mm", "bmm"} and target.is_statement
        if not fits or operands.mixed or operands.strided or operands.autocast:
            return ()
        if operands.integral and syntax.called(node) in _FLOAT_ONLY:
            return ()
        return changes.without_keyword(target.document, node, "out")
    flag = syntax.keyword_of(node, "inplace")
    if flag:
        if not syntax.is_true(flag.value):
            return ()
        return changes.without_keyword(target.document, node, "inplace")
    found = []
    for call in (node, *filter(syntax.is_in_place, syntax.chain(target.written))):
        change = _without_underscore(target, call)
        if change is None:
            return ()
        found.append(change)
    return tuple(found)


def _without_underscore(target: Target, call: ast.AST) -> Change | None:
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
        return None
    if not (syntax.is_in_place(call) and _has_twin(target, call.func.attr.removesuffix("_"))):
        return None
    line, column = target.document.end_of(call.func)
    return changes.splice(target.document, (line, column - 1), (line, column), "")


def _has_twin(target: Target, method: str) -> bool:
    if method in VIEWS:
        return target.is_only_write
    operands = target.write.passes.operands
    if method in _FLOAT_ONLY and operands.integral:
        return False
    if method in _MAKE_CONTIGUOUS and operands.strided:
        return False
    return method in METHODS
