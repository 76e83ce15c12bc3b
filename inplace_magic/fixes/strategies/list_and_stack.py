"""For a loop that fills a tensor: keep its slices in a list, and stack them afterwards."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow, syntax
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.training.rewrite import Rewrite

_EXACT = "Nothing is overwritten, so the gradient is exact and the loop needs no copies."


def choice(target: Target) -> Choice:
    title = f"collect the parts of `{target.name}` in a list, and stack them"
    rewrite = _rewritten(target)
    edited = rewrite.finish(title, _EXACT) if rewrite else None
    return edited or Choice.in_words(
        title, f"{_EXACT} Inside the loop, read earlier parts from the list."
    )


def _rewritten(target: Target) -> Rewrite | None:
    document, name = target.document, target.key
    dimensions = {context.filled_dimension for context in target.contexts}
    dimension = dimensions.pop()
    if dimensions or dimension is None or not isinstance(target.root, ast.Name):
        return None
    if not all(context.knows_torch and not target.others(context) for context in target.contexts):
        return None
    loop = next(iter(flow.loops_around(document, target.node)), None)
    born = flow.birth(document, target.node, name)
    if not (isinstance(loop, ast.For) and syntax.called(loop.iter) == "range") or loop.orelse:
        return None
    if born not in flow.block_of(document, loop) or any(
        isinstance(n, ast.Return) for n in ast.walk(loop)
    ):
        return None
    parts = f"{name}_parts"
    if parts in document.source.text or name in effects.binds(loop):
        return None
    rewrite = Rewrite()
    for use in document.index.uses(target.scope, name):
        if document.index.scope_of(use) is not target.scope:
            return None
        if syntax.contains(loop, use) and not syntax.contains(loop.iter, use):
            item = document.parents[use]
            index = _index_of(item, dimension, effects.binds(loop.target))
            if (
                index is None
                or not isinstance(item, ast.Subscript)
                or _is_another_write(target, item)
            ):
                return None
            rewrite.change([changes.replace(document, item, f"{parts}[{document.text_of(index)}]")])
    along = f", {dimension}" if dimension else ""
    rewrite.insert_before(document, loop, [f"{parts} = list(torch.unbind({name}{along}))"])
    rewrite.insert_after(document, loop, [f"{name} = torch.stack({parts}{along})"])
    return rewrite


def _index_of(item: ast.AST, dimension: int, counters: set[str]) -> ast.expr | None:
    """`t - 1` in `x[:, t - 1]`, if that takes one whole slice along this dimension."""
    if not isinstance(item, ast.Subscript):
        return None
    indices = item.slice.elts if isinstance(item.slice, ast.Tuple) else [item.slice]
    others = [ast.unparse(each) for position, each in enumerate(indices) if position != dimension]
    if len(indices) <= dimension or any(each != ":" for each in others):
        return None
    index = indices[dimension]
    arithmetic = (
        ast.Name,
        ast.Constant,
        ast.BinOp,
        ast.UnaryOp,
        ast.operator,
        ast.unaryop,
        ast.Load,
    )
    if (
        all(isinstance(each, arithmetic) for each in ast.walk(index))
        and effects.reads(index) <= counters
    ):
        return index
    return None


def _is_another_write(target: Target, item: ast.Subscript) -> bool:
    """Only the one that was seen is known to put in a value of the slice's own shape."""
    if item is target.node:
        return False
    statement = target.document.index.statement_of(item)
    return any(item in syntax.chain(each) for each in syntax.written_in(statement))
