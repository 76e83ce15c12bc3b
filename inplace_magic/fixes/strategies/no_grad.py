"""Put the update of a leaf under `torch.no_grad()`."""

from __future__ import annotations

import ast

from inplace_magic.code import flow, source, syntax
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes, examples
from inplace_magic.fixes.repair import Declined, Rank, Repair
from inplace_magic.report import Fix

_ASSUMED = "that the write is meant to last, and that nothing is to be learned through it"


def repair(target: Target) -> Repair:
    document, first = target.document, target.statement
    if _differentiates(target, first):
        raise Declined("the statement takes a gradient, which `torch.no_grad()` would prevent")
    around = document.parents[first]
    if isinstance(around, ast.For) and around.body == [first] and around.lineno == first.lineno:
        first = around  # `for p in parameters: p.clamp_()`
    block = flow.block_of(document, first)
    statements = [first]
    for statement in block[block.index(first) + 1 :]:
        if not _is_alike(target, statement) or _differentiates(target, statement):
            break
        statements.append(statement)
    head = "with torch.no_grad():"
    if not target.contexts[0].knows_torch:
        head = f"import torch\n{head}"
    found = changes.in_block(document, statements, head)
    found = found or changes.in_block(document, [first], head)
    effect = (
        f"`{target.name}` takes the new values and stays a leaf. The write is not differentiated."
    )
    title = f"update `{target.name}` under `torch.no_grad()`"
    return Repair("no-grad", Rank.NATURAL, title, found, 0, effect, _ASSUMED)


def advice(target: Target) -> Fix:
    return examples.advice(
        f"if this sets `{target.name}` for good, write under `torch.no_grad()`",
        f"`{target.name}` keeps the new values, and its gradient is taken at them. Nothing is "
        "learned through the write itself.",
        "with torch.no_grad():",
        f"    {examples.code(target.write.call.place)}",
    )


def _is_alike(target: Target, statement: ast.stmt) -> bool:
    """The run stopped at the first refusal, so the same update of the next leaf was not seen."""
    if isinstance(statement, ast.AugAssign):
        name = syntax.base_name(statement.target)
    elif isinstance(statement, ast.Expr) and syntax.is_in_place(statement.value):
        name = syntax.base_name(statement.value)
    elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Subscript):
        name = syntax.base_name(statement.targets[0])
    else:
        return False
    if name == target.key or name.endswith(".grad"):
        return True
    if not all(name in context.leaves for context in target.contexts):
        return False  # a write to any other tensor is a part of the graph
    if target.document.index.uses(statement, f"{name}.grad"):
        return True
    if _step_size(statement) is not None and _step_size(statement) == _step_size(target.statement):
        return True
    return all(context.is_parameter and context.leaves[name] for context in target.contexts)


def _differentiates(target: Target, statement: ast.stmt) -> bool:
    """Whether it runs a forward of its own to take a gradient, which `no_grad` would prevent."""
    documents = source.documents_near(target.write.call.stack)
    waiting: list[ast.AST] = [statement]
    seen = {""}
    for node in waiting:
        for name in set(map(syntax.called, ast.walk(node))) - seen:
            if name in ("grad", "backward"):
                return True
            seen.add(name)
            waiting += (each for document in documents for each in document.index.definitions(name))
    return False


def _step_size(statement: ast.stmt) -> str | None:
    """`rate` in `w -= rate * g`."""
    match statement:
        case ast.AugAssign(op=ast.Sub(), value=ast.BinOp(left=left, op=ast.Mult())):
            return ast.unparse(left)
    return None
