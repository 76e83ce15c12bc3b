"""For a result that an object computes once from its parameters: compute it whenever it is read."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph, Ops
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.training import callees, repeating, schedule
from inplace_magic.fixes.training.rewrite import Rewrite, one_level
from inplace_magic.trace import Parameters, TensorValue, TorchCall, Values


def repair(graph: BackwardGraph, stale: Ops) -> Choice | None:
    calls = [graph.ops[index].call for index in stale]
    if not any(calls):
        return _built_unchecked(graph, stale)
    depths = {_constructor_depth(call) for call in calls}
    if len(depths) != 1 or (depth := depths.pop()) is None:
        return None
    made = [call for call in calls if call is not None]
    document = made[0].source_frames[depth].document
    statements = {call.source_frames[depth].statement for call in made}
    statement = statements.pop()
    if statements or document is None or not isinstance(statement, ast.Assign):
        return None
    behaviour = repeating.behaviour_of(document, statement, made, depth, {})
    if behaviour is None or not behaviour.is_pure:
        return None
    return _as_property(graph, stale, document, statement)


def uncached(made_at: TorchCall | None) -> Choice | None:
    """For a result that a `cached_property` keeps."""
    if made_at is None:
        return None
    for place in made_at.source_frames:
        if place.document is None or place.node is None:
            continue
        function = place.document.index.function_of(place.node)
        if not isinstance(function, ast.FunctionDef) or len(function.decorator_list) != 1:
            continue
        (decorator,) = function.decorator_list
        if ast.unparse(decorator).rpartition(".")[2] != "cached_property":
            continue
        if not repeating.can_be_called_again(place.document, function):
            return None
        rewrite = Rewrite()
        rewrite.change([changes.replace(place.document, decorator, "property")])
        return rewrite.finish(
            f"compute `{function.name}` again whenever it is read",
            "Each backward then has a graph of its own, from the parameters as they are by then. "
            "Run the code that builds the object again.",
        )
    return None


def _built_unchecked(graph: BackwardGraph, stale: Ops) -> Choice | None:
    """The op has no line then. It is known by the attribute, if only one line sets that."""
    depth = frames.innermost_own(graph.backward)
    caller = None if depth is None else graph.backward.source_frames[depth].document
    if depth is None or caller is None:
        return None
    values, entries = graph.snapshot.values[depth], graph.entries(stale)
    held = {name: each.op for name, each in values.items() if isinstance(each, TensorValue)}
    names = [name for name, op in held.items() if op in entries]
    attributes = {name.rpartition(".")[2] for name in names if "." in name}
    if len(attributes) != 1 or not entries <= set(held.values()):
        return None
    owner, _, attribute = next(name for name in names if "." in name).rpartition(".")
    setters = _setters(graph, caller, attribute)
    if len(setters) != 1:
        return None
    document, statement = setters[0]
    inside = {
        f"self{name[len(owner) :]}": each
        for name, each in values.items()
        if name.startswith(f"{owner}.")
    }
    behaviour = repeating.behaviour_of(document, statement, [], depth, inside)
    if behaviour is None or not behaviour.is_pure:
        return None
    if not _leads_to(statement, inside, graph.parameters_behind(stale)):
        return None
    return _as_property(graph, stale, document, statement)


def _setters(
    graph: BackwardGraph, caller: Document, attribute: str
) -> list[tuple[Document, ast.Assign]]:
    """The assignments to `self.attribute`, in the cells and in the files that the graph is from."""
    documents = callees.documents_beside(caller)
    for op in graph.ops:
        place = op.call.user_place if op.call else None
        if place and place.document:
            documents.append(place.document)
    found = []
    for document in {each.source.text.strip(): each for each in documents}.values():
        for node in document.parents:
            if isinstance(node, ast.Assign) and f"self.{attribute}" in effects.binds(node):
                found.append((document, node))
    return found


def _leads_to(statement: ast.Assign, values: Values, parameters: Parameters) -> bool:
    return not parameters.isdisjoint(schedule.parameters_named(effects.reads(statement), values))


def _as_property(
    graph: BackwardGraph, stale: Ops, document: Document, statement: ast.Assign
) -> Choice | None:
    constructor = document.parents[statement]
    if not isinstance(constructor, ast.FunctionDef) or constructor.name != "__init__":
        return None
    this = syntax.parameters(constructor)[0]
    roots = set(map(effects.root_of, effects.reads(statement))) - {this}
    if any(document.index.is_own(constructor, root) for root in roots):
        return None
    if not _sets_once(document, statement):
        return None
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
        f"Each backward then has a graph of its own, through which it trains {makers}. Run the "
        "code that builds the object again.",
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
