"""For two losses that share a forward, with no step between them: one backward on their sum."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow, syntax
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.training import schedule
from inplace_magic.fixes.training.backward_call import BackwardCall
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.trace import TorchCall


def summed(graph: BackwardGraph, earlier: TorchCall) -> Choice | None:
    first, second = BackwardCall.of(earlier), BackwardCall.of(graph.backward)
    if first is None or second is None or first.loss is None or second.loss is None:
        return None
    document = second.document
    block = flow.block_of(document, second.statement)
    if frames.fork(earlier, graph.backward) != second.depth or first.statement not in block:
        return None
    between = block[block.index(first.statement) + 1 : block.index(second.statement)]
    if earlier.differing_iterations(graph.backward) or not syntax.is_variable(first.loss):
        return None
    if any(each.time > earlier.time for each in graph.snapshot.earlier):
        return None  # a step has used the first gradient by itself
    for statement in between:
        if schedule.trains(statement) or not _leaves_alone(statement, first.loss):
            return None
    term = document.text_of(second.loss)
    if isinstance(second.loss, ast.IfExp | ast.BoolOp | ast.NamedExpr):
        term = f"({term})"
    total = f"({document.text_of(first.loss)} + {term})"
    arguments = ", ".join(map(document.text_of, second.node.keywords))
    rewrite = Rewrite()
    rewrite.delete(document, first.statement)
    rewrite.change([changes.replace(document, second.node, f"{total}.backward({arguments})")])
    return rewrite.finish(
        "call backward once, on the sum of the losses",
        "Every parameter gets the same gradient as from the two backwards, in one pass.",
    )


def _leaves_alone(statement: ast.stmt, loss: ast.expr) -> bool:
    """It keeps the first loss and its graph as they are, and does not look at the gradients."""
    if not isinstance(statement, ast.Assign | ast.Expr) or effects.mutates(statement):
        return False
    if any("grad" in syntax.called(call) for call in effects.calls_in(statement)):
        return False  # such as `clip_grad_norm_`
    return not effects.any_within(effects.reads(loss), effects.binds(statement))
