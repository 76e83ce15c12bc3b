"""What one expression or statement of torch code does, read off its syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Iterator

_VIEW_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_VIEW_CALLS = {
    *("as_strided", "as_tensor", "asarray", "chunk", "contiguous", "cpu", "detach", "diagonal"),
    *("expand", "expand_as", "flatten", "float", "from_numpy", "movedim", "narrow", "numpy"),
    *("permute", "ravel", "reshape", "reshape_as", "select", "split", "squeeze", "t", "to"),
    *("transpose", "unbind", "unflatten", "unfold", "unsqueeze", "view", "view_as"),
}
_PACKAGES = {"torch", "F", "nn", "init", "functional", "np", "numpy", "math"}
Function = ast.FunctionDef | ast.AsyncFunctionDef


def viewed(node: ast.expr) -> ast.expr | None:
    """The expression whose memory this one can share: `x` in `x[0]` or `x.detach()`."""
    if isinstance(node, ast.Subscript):
        is_key = isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)
        return None if is_key else node.value
    if isinstance(node, ast.Attribute):
        return node.value if node.attr in _VIEW_ATTRIBUTES else None
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    if node.func.attr not in _VIEW_CALLS:
        return None
    is_function = ast.unparse(node.func.value) in ("torch", "np", "numpy")
    return next(iter(node.args), None) if is_function else node.func.value


def parameters(scope: ast.AST) -> list[str]:
    if not isinstance(scope, Function | ast.Lambda):
        return []
    return [
        each.arg for each in (*scope.args.posonlyargs, *scope.args.args, *scope.args.kwonlyargs)
    ]


def called(node: ast.AST | None) -> str:
    """The last part of a called name: `relu` for `F.relu(x)`."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def is_package(node: ast.expr) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id in _PACKAGES


def is_in_place(node: ast.AST) -> bool:
    name = called(node)
    return name.endswith("_") and not name.endswith("__")


def receiver(node: ast.AST) -> ast.expr | None:
    """`x` in `x.f()`, but not `torch` in `torch.f()`."""
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    owner: ast.expr | None = node.func.value if is_method else None  # type: ignore[attr-defined]
    return None if owner is None or is_package(owner) else owner


def shared_with(node: ast.expr) -> ast.expr | None:
    """As `viewed`, and also through an in-place method, which returns its receiver."""
    return viewed(node) or (receiver(node) if is_in_place(node) else None)


def chain(node: ast.expr) -> list[ast.expr]:
    """This expression, and each one inside it whose memory it can share."""
    inner = shared_with(node)
    return [node] if inner is None else [node, *chain(inner)]


def is_variable(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def targets_of(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        whole = statement.targets
    elif isinstance(statement, ast.AnnAssign | ast.For | ast.NamedExpr | ast.comprehension):
        whole = [statement.target]
    elif isinstance(statement, ast.withitem) and statement.optional_vars:
        whole = [statement.optional_vars]
    else:
        whole = []
    return [part for each in whole for part in flatten(each)]


def bound_or_updated(statement: ast.stmt) -> list[ast.expr]:
    """As `targets_of`, and also the target of `+=`."""
    return [statement.target] if isinstance(statement, ast.AugAssign) else targets_of(statement)


def assigned_names(statement: ast.stmt | None) -> list[str]:
    """The variables that a statement binds or updates: `x` for `x[0] += 1`."""
    if statement is None:
        return []
    return [ast.unparse(chain(each)[-1]) for each in bound_or_updated(statement)]


def flatten(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Tuple | ast.List):
        return [part for each in node.elts for part in flatten(each)]
    return [node]


def argument_for(function: ast.AST, call: ast.AST | None, name: str) -> ast.expr | None:
    """The argument that this call passes for a parameter, if it is a call of that function."""
    if not (isinstance(function, Function) and isinstance(call, ast.Call)):
        return None
    if called(call) != function.name and function.name not in ("forward", "__call__"):
        return None
    if any(isinstance(each, ast.Starred) for each in call.args):
        return None
    positional = [each for each in parameters(function) if each not in ("self", "cls", "ctx")]
    given = dict(zip(positional, call.args, strict=False))
    return (given | {each.arg: each.value for each in call.keywords if each.arg}).get(name)


def written_in(tree: ast.AST) -> Iterator[ast.expr]:
    """The expressions that this code visibly writes to."""
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign):
            yield node.target
        elif isinstance(node, ast.Call):
            yield from (each.value for each in node.keywords if each.arg == "out")
            by_flag = any(each.arg == "inplace" for each in node.keywords)
            if called(node) == "mark_dirty" or by_flag:
                yield from node.args
            elif is_in_place(node):
                yield from [owner] if (owner := receiver(node)) else node.args[:1]
        else:
            yield from (each for each in targets_of(node) if shared_with(each))
