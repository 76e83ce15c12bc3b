"""Runs a cell's body for a caller of `run_cell_magic`, where IPython does not run it for us."""

from __future__ import annotations

import ast
from typing import Any

from inplace_magic.code import cells


def run_body(shell: Any, typed: str) -> object:
    """Run all but the magic's own line, and return the value of a last expression.

    A nested `run_cell` would swallow an exception, and so let a failing cell pass.
    """
    cells.register(shell).remember(typed)
    python = shell.transform_cell(typed)
    name = shell.compile.cache(python, shell.execution_count, raw_code=typed)
    tree = shell.transform_ast(shell.compile.ast_parse(python, filename=name))
    body = tree.body[1:]
    last = None
    if body and isinstance(body[-1], ast.Expr):
        last = body.pop().value
    namespaces = shell.user_global_ns, shell.user_ns
    exec(shell.compile(ast.Module(body, []), name, "exec"), *namespaces)
    if last is None:
        return None
    return eval(shell.compile(ast.Expression(last), name, "eval"), *namespaces)
