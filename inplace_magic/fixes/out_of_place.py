"""The spelling of a write that makes a new tensor instead. `proof` says when that is allowed."""

from __future__ import annotations

import ast
import re

from inplace_magic.code import syntax
from inplace_magic.fixes import changes, flow
from inplace_magic.fixes.changes import Change
from inplace_magic.fixes.target import Target

Changes = tuple[Change, ...]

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
_NUMBER_KEYWORDS = {"alpha", "value", "dim", "dim0", "dim1", "diagonal", "decimals"}
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant)


def rewrite(target: Target) -> Changes:
    """Nothing where there is no such spelling, or where it could change the dtype."""
    node = target.node
    if isinstance(node, ast.Subscript):
        return _masked(target, node)
    if not target.is_whole or any(scene.promotes for scene in target.scenes):
        return ()
    if isinstance(node, ast.AugAssign):
        return _operator(target, node) if node.target is target.root else ()
    found = _call(target, node) if isinstance(node, ast.Call) else ()
    if not found or target.root is None:
        return found
    statement = target.statement
    if isinstance(statement, ast.Expr) and target.is_statement:
        return (*changes.wrap(target.document, statement, f"{target.name} = ", ""), *found)
    return found if only_result_is_used(target) else ()


def only_result_is_used(target: Target) -> bool:
    """As in `y = x.relu_()`, when `x` is not read again."""
    if target.root is None:
        return True
    is_name = isinstance(target.root, ast.Name) and not target.is_statement
    return is_name and not flow.later_reads(target.document, target.node, target.key)


def _operator(target: Target, node: ast.AugAssign) -> Changes:
    document, value = target.document, node.value
    symbol, strength = OPERATORS.get(type(node.op), ("", 0))
    line, column = changes.end_of(document, node.target)
    gap = changes.between(document, (line, column), changes.start_of(document, value))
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
    return 9 if isinstance(value, _ATOMS) else 0


def _masked(target: Target, node: ast.Subscript) -> Changes:
    document, statement = target.document, target.statement
    if not (isinstance(statement, ast.Assign) and statement.targets == [node]):
        return ()
    plain = node.value is target.root and statement.lineno == statement.end_lineno
    if not (plain and _is_number(statement.value) and all(s.full_mask for s in target.scenes)):
        return ()
    mask, value = (changes.text_of(document, each) for each in (node.slice, statement.value))
    text = f"{target.name} = {target.name}.masked_fill({mask}, {value})"
    return (changes.replace(document, statement, text),)


def _is_number(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _is_number(node.operand)
    return isinstance(node, ast.Constant) or syntax.called(node) == "float"


def _call(target: Target, node: ast.Call) -> Changes:
    keywords = {each.arg: each for each in node.keywords}
    if "out" in keywords:
        # `out` decides the dtype, and is not among the operands whose dtypes were compared.
        fits = syntax.called(node) in METHODS | {"matmul", "mm", "bmm"} and target.is_statement
        same = not any(scene.mixed for scene in target.scenes)
        return without(target, node, keywords["out"]) if fits and same else ()
    if "inplace" in keywords:
        is_set = getattr(keywords["inplace"].value, "value", None) is True
        return without(target, node, keywords["inplace"]) if is_set else ()
    links = [node, *(part for part in syntax.chain(target.written) if syntax.is_in_place(part))]
    found = [_without_underscore(target, link) for link in links]
    return tuple(each for each in found if each) if all(found) else ()


def _without_underscore(target: Target, call: ast.AST) -> Change | None:
    assert isinstance(call, ast.Call)
    fault, name = target.fault, syntax.called(call).removesuffix("_")
    is_float = fault.tensor is not None and "float" in fault.tensor.info.dtype
    known = name in METHODS and (is_float or name not in _FLOAT_ONLY)
    known |= name in VIEWS and len(fault.writes) == 1
    numbers = all(k.arg in _NUMBER_KEYWORDS or _is_number(k.value) for k in call.keywords)
    if not (
        known and numbers and syntax.is_in_place(call) and isinstance(call.func, ast.Attribute)
    ):
        return None
    line, column = changes.end_of(target.document, call.func)
    return changes.splice(target.document, (line, column - 1), (line, column), "")


def without(target: Target, call: ast.Call, keyword: ast.keyword) -> Changes:
    """Drop a keyword argument, and the comma before it."""
    document = target.document
    given: list[changes.Located] = [*call.args, *call.keywords]
    ahead = [each for each in given if flow.span(each) < flow.span(keyword)]
    if not ahead:
        return ()
    start = changes.end_of(document, max(ahead, key=flow.span))
    gap = changes.between(document, start, changes.start_of(document, keyword))
    if gap.strip() != ",":
        return ()  # a comment or a bracket would go with it
    return (changes.splice(document, start, changes.end_of(document, keyword), ""),)
