"""Where a tensor can come from and where it can go, without being copied.

Each answer errs towards "somebody else may see this tensor".
"""

from __future__ import annotations

import ast

from inplace_magic.code import flow, syntax
from inplace_magic.code.source import Document

_KEEPERS = {"append", "appendleft", "extend", "insert", "update", "setdefault", "put", "push"}
_KEEPERS |= {"setattr", "register_buffer", "save_for_backward", "dict", "list", "tuple", "zip"}
_KEEPERS |= {"enumerate", "iter", "reversed", "partial"}
_TIES = {"retain_grad", "register_hook"}  # these follow a write, and do not follow a new tensor


def origins(value: ast.expr) -> list[ast.expr]:
    """The variables whose tensor this expression can hand on without a copy."""
    base = syntax.chain(value)[-1]
    if syntax.is_variable(base):
        return [base]
    parts: list[ast.expr] = []
    if isinstance(base, ast.IfExp):
        parts = [base.body, base.orelse]
    elif isinstance(base, ast.BoolOp):
        parts = base.values
    elif isinstance(base, ast.Tuple | ast.List):
        parts = base.elts
    elif isinstance(base, ast.Call) and syntax.called(base) in _KEEPERS:
        parts = base.args
    return [origin for part in parts for origin in origins(part)]


def keepers(document: Document, use: ast.expr) -> list[str] | None:
    """The plain names that this use hands the tensor to. None if it goes out of sight."""
    node: ast.AST = use
    for parent in list(document.ancestors(use))[1:]:
        if isinstance(parent, ast.Attribute) and parent.attr in _TIES:
            return None
        if _hands_on(document, parent, node, use):
            node = parent
        elif isinstance(parent, ast.Yield | ast.Dict | ast.Set | ast.Lambda | flow.Comprehension):
            return None
        elif syntax.called(parent) in ("zip", "enumerate", "reversed"):
            node = parent
        elif syntax.called(parent) in _KEEPERS:
            return None
        else:
            return _names_bound(parent, use)
    return []


def _names_bound(binding: ast.AST, use: ast.expr) -> list[str] | None:
    targets = syntax.targets_of(binding)
    if any(syntax.contains(each, use) for each in targets):
        return []
    if not all(isinstance(each, ast.Name) for each in targets):
        return None
    return syntax.target_names(binding)


def _hands_on(document: Document, parent: ast.AST, child: ast.AST, use: ast.expr) -> bool:
    if isinstance(parent, ast.Tuple | ast.List | ast.IfExp | ast.BoolOp | ast.keyword):
        return True
    call = document.parents.get(parent)
    if isinstance(parent, ast.Attribute) and isinstance(call, ast.Call) and call.func is parent:
        return syntax.shared_with(call) is child
    if isinstance(parent, ast.Call) and parent.func is child:
        return child is not use
    return isinstance(parent, ast.expr) and syntax.shared_with(parent) is child
