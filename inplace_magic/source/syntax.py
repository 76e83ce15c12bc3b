"""What one expression or statement of torch code does, read off its syntax tree."""

import ast
from collections.abc import Iterable, Iterator
from typing import TypeVar

from inplace_magic.source.names import path_of

Function = ast.FunctionDef | ast.AsyncFunctionDef
Point = tuple[int, int]  # a line from 1, and a column in bytes
_Node = TypeVar("_Node", bound=ast.AST)

_VIEW_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}
VIEW_CALLS = {
    *("as_strided", "as_tensor", "asarray", "chunk", "contiguous", "cpu", "detach", "diagonal"),
    *("expand", "expand_as", "flatten", "float", "from_numpy", "movedim", "narrow", "numpy"),
    *("permute", "ravel", "reshape", "reshape_as", "select", "split", "squeeze", "t", "to"),
    *("transpose", "unbind", "unflatten", "unfold", "unsqueeze", "view", "view_as"),
}
RESHAPING = {"unsqueeze_", "squeeze_", "transpose_", "t_", "swapaxes_", "swapdims_"}
# The methods of lists, dicts, sets, queues and meters.
APPENDING = {"append", "extend"}
GROWING = APPENDING | {"add", "appendleft", "insert", "push", "put", "setdefault", "update"}
SHRINKING = {"clear", "pop", "popleft", "remove"}
# The calls whose result holds what they are given, and then all that hold it anywhere.
COLLECTING = {"dict", "enumerate", "iter", "list", "partial", "reversed", "tuple", "zip"}
HOLDING = COLLECTING | {"register_buffer", "save_for_backward", "setattr"} | GROWING - {"add"}
FOLLOW_WRITES = {"retain_grad", "register_hook"}  # and would not follow a new tensor
_PACKAGES = {"torch", "torch.nn", "torch.nn.functional", "torch.nn.init", "numpy", "math"}


def start(node: ast.AST) -> Point:
    """(0, 0) for a node that has no position, such as the `for` of a comprehension."""
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end(node: ast.AST) -> Point:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def span(node: ast.AST) -> tuple[Point, Point]:
    return start(node), end(node)


def contains(outer: ast.AST, inner: ast.AST) -> bool:
    return start(outer) <= start(inner) and end(inner) <= end(outer)


def nodes_in(tree: ast.AST, kind: type[_Node]) -> list[_Node]:
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def has_node(tree: ast.AST, *kinds: type[ast.AST]) -> bool:
    return any(isinstance(node, kinds) for node in ast.walk(tree))


def without_docstring(function: Function | ast.Module) -> list[ast.stmt]:
    return function.body if ast.get_docstring(function) is None else function.body[1:]


def is_simple(statement: ast.stmt) -> bool:
    """Whether the statement has no block of its own."""
    return not hasattr(statement, "body")


def is_variable(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def is_slice(node: ast.AST | None) -> bool:
    """Whether this indexes with something other than a string, which would be a dict's key."""
    if not isinstance(node, ast.Subscript):
        return False
    return not (isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str))


def has_slice(node: ast.Subscript) -> bool:
    """As in `x[:, 0]`, which no list or dict takes."""
    indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else []
    return any(isinstance(index, ast.Slice) for index in indices)


def is_true(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is True


def is_false(node: ast.AST) -> bool:
    """Also for `0` and `None`."""
    return isinstance(node, ast.Constant) and not node.value


def is_package(node: ast.expr) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return path_of(node) in _PACKAGES


def called(node: ast.AST | None) -> str:
    """The last part of a called name: `relu` for `F.relu(x)`."""
    match node:
        case ast.Call(func=ast.Attribute(attr=name)):
            return name
        case ast.Call(func=ast.Name(id=name) as function):
            return path_of(function).rpartition(".")[2] or name
    return ""


def keyword_of(node: ast.AST | None, name: str) -> ast.keyword | None:
    """The keyword argument of this name, if the node is a call that has one."""
    keywords = node.keywords if isinstance(node, ast.Call) else []
    return next((keyword for keyword in keywords if keyword.arg == name), None)


def is_in_place(node: ast.AST) -> bool:
    name = called(node)
    return name.endswith("_") and not name.endswith("__")


def receiver(node: ast.AST) -> ast.expr | None:
    """`x` in `x.f()`, but not `torch` in `torch.f()`."""
    match node:
        case ast.Call(func=ast.Attribute(value=owner)) if not is_package(owner):
            return owner
    return None


def viewed(node: ast.expr) -> ast.expr | None:
    """The expression whose memory this one can share: `x` in `x[0]` or `x.detach()`."""
    match node:
        case ast.Subscript() if is_slice(node):
            return node.value
        case ast.Attribute() if node.attr in _VIEW_ATTRIBUTES:
            return node.value
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in VIEW_CALLS:
            if path_of(owner) in ("torch", "numpy"):
                return next(iter(node.args), None)
            return owner
    return None


def shared_with(node: ast.expr) -> ast.expr | None:
    """As `viewed`, and also through an in-place method, which returns its receiver."""
    if is_in_place(node):
        return receiver(node)
    return viewed(node)


def chain(node: ast.expr) -> list[ast.expr]:
    """This expression, and each one inside it whose memory it can share."""
    inner = shared_with(node)
    if inner is None:
        return [node]
    return [node, *chain(inner)]


def origins(value: ast.expr) -> list[ast.expr]:
    """The variables whose tensor this expression can hand on without a copy."""
    base = chain(value)[-1]
    if is_variable(base):
        return [base]
    parts: list[ast.expr] = []
    if isinstance(base, ast.IfExp):
        parts = [base.body, base.orelse]
    elif isinstance(base, ast.BoolOp):
        parts = base.values
    elif isinstance(base, ast.Tuple | ast.List):
        parts = base.elts
    elif isinstance(base, ast.Call) and called(base) in HOLDING:
        parts = base.args
    return [origin for part in parts for origin in origins(part)]


def base_name(node: ast.expr) -> str:
    """The end of its `chain`, as text: `x` for `x[0].detach()`."""
    return ast.unparse(chain(node)[-1])


def flatten(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Tuple | ast.List):
        return [part for item in node.elts for part in flatten(item)]
    return [node]


def targets_of(statement: ast.AST | None) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return [part for target in statement.targets for part in flatten(target)]
    if isinstance(statement, ast.AnnAssign | ast.For | ast.NamedExpr | ast.comprehension):
        return flatten(statement.target)
    if isinstance(statement, ast.withitem) and statement.optional_vars:
        return flatten(statement.optional_vars)
    return []


def target_names(statement: ast.AST) -> list[str]:
    return [ast.unparse(target) for target in targets_of(statement)]


def binds(statement: ast.AST, name: str) -> bool:
    return name in target_names(statement)


def paired(targets: Iterable[ast.expr], value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target with what it gets. In `a, b = x, y`, each name gets only its own part."""
    for target in targets:
        names, parts = getattr(target, "elts", []), getattr(value, "elts", [])
        has_star = any(isinstance(each, ast.Starred) for each in (*names, *parts))
        if names and len(names) == len(parts) and not has_star and not isinstance(value, ast.Set):
            for name, part in zip(names, parts, strict=True):
                yield from paired([name], part)
        else:
            yield target, value


def value_of(binding: ast.AST | None, name: str) -> ast.expr | None:
    """What the variable is bound to, or is bound to a part of."""
    if isinstance(binding, ast.Assign):
        for target, value in paired(binding.targets, binding.value):
            if name in map(ast.unparse, flatten(target)):
                return value
    return getattr(binding, "value", None) or getattr(binding, "iter", None)


def bound_or_updated(statement: ast.stmt | None) -> list[ast.expr]:
    """As `targets_of`, and also the target of `+=`."""
    if isinstance(statement, ast.AugAssign):
        return [statement.target]
    return targets_of(statement)


def assigned_names(statement: ast.stmt | None) -> list[str]:
    """The variables that a statement binds or updates: `x` for `x[0] += 1`."""
    return [base_name(target) for target in bound_or_updated(statement)]


def parameters(scope: ast.AST) -> list[str]:
    if not isinstance(scope, Function | ast.Lambda):
        return []
    given = scope.args
    return [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]


def every_parameter(scope: ast.AST) -> list[str]:
    """With `*args` and `**kwargs`."""
    if not isinstance(scope, Function | ast.Lambda):
        return []
    return [each.arg for each in ast.iter_child_nodes(scope.args) if isinstance(each, ast.arg)]


def optional_parameters(function: Function) -> list[str]:
    """Those that have a default."""
    defaults = [*function.args.defaults, *function.args.kw_defaults]
    pairs = zip(reversed(parameters(function)), reversed(defaults), strict=False)
    return [name for name, default in pairs if default]


def iterated(names: ast.expr, values: ast.expr, name: str) -> ast.expr | None:
    """What a loop takes this variable's values from, also through `zip` and `enumerate`."""
    if isinstance(names, ast.Name):
        return values
    if not (isinstance(names, ast.Tuple) and isinstance(values, ast.Call)):
        return None
    skipped = {"zip": 0, "enumerate": 1}.get(called(values))
    if skipped is None:
        return None
    for part, value in zip(names.elts[skipped:], values.args, strict=False):
        if name in map(ast.unparse, flatten(part)):
            return iterated(part, value, name)
    return None


def argument_for(function: ast.AST, call: ast.AST | None, name: str) -> ast.expr | None:
    """The argument that this call passes for a parameter, if it is a call of that function."""
    if not (isinstance(function, Function) and isinstance(call, ast.Call)):
        return None
    if called(call) != function.name and function.name not in ("forward", "__call__"):
        return None
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    keyword = keyword_of(call, name)
    if keyword:
        return keyword.value
    positional = [each for each in parameters(function) if each not in ("self", "cls", "ctx")]
    return dict(zip(positional, call.args, strict=False)).get(name)


def written_by(node: ast.AST) -> list[ast.expr]:
    """The expressions that this very node visibly writes to, the likeliest first."""
    if isinstance(node, ast.AugAssign):
        return [node.target]
    if not isinstance(node, ast.Call):
        return [target for target in targets_of(node) if shared_with(target)]
    found = [keyword.value for keyword in node.keywords if keyword.arg == "out"]
    if called(node) == "mark_dirty" or keyword_of(node, "inplace"):
        found += node.args
    elif is_in_place(node):
        owner = receiver(node)
        found += [owner] if owner else node.args[:1]
    return found


def written_in(tree: ast.AST) -> Iterator[ast.expr]:
    """The expressions that this code visibly writes to."""
    for node in ast.walk(tree):
        yield from written_by(node)


def written_names(tree: ast.AST) -> set[str]:
    """The variables behind those expressions."""
    return {base_name(written) for written in written_in(tree)}


def mentions_gradient(statement: ast.stmt) -> bool:
    return any(node.attr == "grad" for node in nodes_in(statement, ast.Attribute))
