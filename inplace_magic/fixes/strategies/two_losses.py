"""For two losses that share a forward, with no step between them: one backward on their sum."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Choice, Declined, Unfit
from inplace_magic.fixes.training import callees, schedule
from inplace_magic.fixes.training.backward_call import BackwardCall
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.trace import TorchCall


def summed(graph: BackwardGraph, earlier: TorchCall) -> Choice:
    first, second = BackwardCall.of(earlier), BackwardCall.of(graph.backward)
    document = second.document
    block = flow.block_of(document, second.statement)
    if frames.fork(earlier, graph.backward) != second.depth or first.statement not in block:
        raise Declined("the two backwards are not in one block")
    between = block[block.index(first.statement) + 1 : block.index(second.statement)]
    if earlier.differing_iterations(graph.backward) or not syntax.is_variable(first.loss):
        raise Declined("the first loss has no variable, or is from another iteration")
    if any(each.time > earlier.time for each in graph.snapshot.earlier):
        raise Unfit("a step or a backward comes between the two backwards")
    for statement in between:
        if schedule.trains(statement) or not _leaves_alone(document, statement, first.loss):
            raise Declined("a line between the two backwards may depend on the first")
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


def _leaves_alone(document: Document, statement: ast.stmt, loss: ast.expr) -> bool:
    """It keeps the first loss and its graph as they are, and does not look at the gradients."""
    if not isinstance(statement, ast.Assign | ast.Expr) or effects.mutates(statement):
        return False
    for code in (statement, *callees.called_by(document, statement)):
        clips = any(syntax.called(call).startswith("clip_grad") for call in effects.calls_in(code))
        if clips or effects.reads_a_gradient(code):
            return False
    return not effects.any_within(effects.reads(loss), effects.binds(statement))
