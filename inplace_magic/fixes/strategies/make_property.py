"""For a result that a constructor computes from parameters: compute it whenever it is read."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.training.graph import BackwardGraph, Ops
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.training import repeating
from inplace_magic.fixes.training.rewrite import Rewrite, one_level
from inplace_magic.trace import TorchCall


def repair(graph: BackwardGraph, stale: Ops) -> Choice | None:
    calls = [graph.ops[index].call for index in stale]
    depths = {_constructor_depth(call) for call in calls}
    if len(depths) != 1 or (depth := depths.pop()) is None:
        return None
    made = [call for call in calls if call is not None]
    document = made[0].source_frames[depth].document
    statements = {call.source_frames[depth].statement for call in made}
    statement = statements.pop()
    if statements or document is None or not isinstance(statement, ast.Assign):
        return None
    constructor = document.parents[statement]
    if not isinstance(constructor, ast.FunctionDef) or not _sets_once(document, statement):
        return None
    behaviour = repeating.behaviour_of(document, statement, made, depth, {})
    if behaviour is None or behaviour.is_random or behaviour.stores:
        return None
    this = syntax.parameters(constructor)[0]
    roots = set(map(effects.root_of, effects.reads(statement))) - {this}
    if any(document.index.is_own(constructor, root) for root in roots):
        return None
    return _as_property(graph, stale, document, constructor, statement)


def _as_property(
    graph: BackwardGraph,
    stale: Ops,
    document: Document,
    constructor: ast.FunctionDef,
    statement: ast.Assign,
) -> Choice | None:
    this = syntax.parameters(constructor)[0]
    owner, _, name = ast.unparse(statement.targets[0]).rpartition(".")
    if owner != this or statement.lineno != statement.end_lineno:
        return None
    body = f"{one_level(document, constructor)}return {document.text_of(statement.value)}"
    rewrite = Rewrite()
    rewrite.delete(document, statement)
    rewrite.insert_after(document, constructor, ["", "@property", f"def {name}({this}):", body])
    makers = graph.describe(graph.parameters_behind(stale))
    return rewrite.finish(
        f"compute `{this}.{name}` again whenever it is read",
        f"Each backward then has a graph of its own, and {makers} learns through it as it "
        "changes. Run the code that builds the object again.",
    )


def _constructor_depth(call: TorchCall | None) -> int | None:
    if call is None:
        return None
    for depth, place in reversed(list(enumerate(call.source_frames))):
        if place.origin == "user" and place.function.endswith(".__init__"):
            return depth
    return None


def _sets_once(document: Document, statement: ast.Assign) -> bool:
    """A property cannot be assigned to, and a write to its value would be lost."""
    target = statement.targets[0]
    if len(statement.targets) > 1 or not isinstance(target, ast.Attribute) or not document.tree:
        return False
    for other in ast.walk(document.tree):
        if other is statement or not (isinstance(other, ast.stmt) and syntax.is_simple(other)):
            continue
        if any(f".{target.attr}." in f"{each}." for each in effects.changes(other)):
            return False
    return True
