"""For a result that an object computes once from its parameters: compute it whenever it is read."""

import ast

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph, Ops, tensors_in
from inplace_magic.edits import changes
from inplace_magic.edits.loops import repeating, schedule
from inplace_magic.edits.repair import UNEDITABLE, Declined, Proposal, Unfit, known, source_of
from inplace_magic.edits.rewrite import Rewrite, one_level
from inplace_magic.source import flow, lookup, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath, path_of
from inplace_magic.trace import TorchCall


def repair(graph: BackwardGraph, stale: Ops) -> Proposal:
    calls = [graph.ops[index].call for index in stale]
    if not any(calls):
        return _built_unchecked(graph, stale)
    lines = set(map(_constructor_line, calls))
    depth, document, statement = lines.pop()
    if lines or not isinstance(statement, ast.Assign):
        raise Declined("the constructor makes the result in several statements")
    repeating.part_of(graph, document, statement, depth, {}).check_is_pure()
    return _as_property(graph, stale, document, statement)


def uncached(graph: BackwardGraph, made_at: TorchCall) -> Proposal:
    """For a result that a `cached_property` keeps."""
    for place in made_at.source_frames:
        document, statement = source_of(place)
        match document.index.function_of(statement):
            case ast.FunctionDef(decorator_list=[decorator]) as function:
                if not path_of(decorator).endswith(".cached_property"):
                    continue
                repeating.check_can_be_called_again(graph, document, function)
                return Rewrite([changes.replace(document, decorator, "property")]).finish(
                    f"compute `{function.name}` again whenever it is read",
                    "Each backward then has a graph of its own, from the parameters as they are "
                    "by then. Run the code that builds the object again.",
                )
    raise Declined("the result is kept by something other than a `cached_property`")


def _built_unchecked(graph: BackwardGraph, stale: Ops) -> Proposal:
    """The op has no line then. It is known by the attribute, if only one line sets that."""
    caller, _ = source_of(graph.backward.user_place)
    depth = known(frames.innermost_own(graph.backward))
    values, entries = graph.snapshot.values[depth], graph.entries(stale)
    held = {name: value.op for name, value in tensors_in(values).items()}
    names = [name for name, op in held.items() if op in entries and name.has_attribute]
    setters = _setters(graph, caller, names[0].step) if names else []
    is_one = len(setters) == 1 and len({name.step for name in names}) == 1
    if not (is_one and entries <= set(held.values())):
        raise Unfit("the result was made outside the check, by a line that is not known")
    (document, statement), owner = setters[0], known(names[0].owner)
    inside = {}
    for name, value in values.items():
        if owner in name.lineage[1:]:
            inside[name.under(owner, AccessPath("self"))] = value
    repeating.part_of(graph, document, statement, depth, inside).check_is_pure()
    read = schedule.parameters_named(flow.reads(statement), inside)
    if read.isdisjoint(graph.parameters_behind(stale)):
        raise Declined("the line that sets the attribute does not name the parameters behind it")
    return _as_property(graph, stale, document, statement)


def _setters(
    graph: BackwardGraph, caller: Document, attribute: str
) -> list[tuple[Document, ast.Assign]]:
    """The assignments to `self.attribute`, in the cells and in the files that the graph is from."""
    places = filter(None, (call.user_place for call in graph.calls))
    found = []
    for document in lookup.documents_near(list(places), caller):
        for node in document.parents:
            if isinstance(node, ast.Assign) and f"self.{attribute}" in flow.binds(node):
                found.append((document, node))
    return found


def _as_property(
    graph: BackwardGraph, stale: Ops, document: Document, statement: ast.Assign
) -> Proposal:
    constructor = document.parents[statement]
    if not isinstance(constructor, ast.FunctionDef) or constructor.name != "__init__":
        raise Declined("the result is not made at the top level of a constructor")
    this = syntax.parameters(constructor)[0]
    roots = {path.root for path in flow.reads(statement)} - {this}
    if any(document.index.is_own(constructor, root) for root in roots):
        raise Declined("the result is made from the constructor's own variables")
    if not _sets_once(document, statement):
        raise Declined("other lines set the attribute too, or write to it")
    target = known(AccessPath.of(statement.targets[0]))
    name = target.step
    if target.owner != this or statement.lineno != statement.end_lineno:
        raise Declined(UNEDITABLE)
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


def _constructor_line(call: TorchCall | None) -> tuple[int, Document, ast.stmt]:
    for depth, document, statement in reversed(frames.own_statements(call) if call else []):
        if known(call).source_frames[depth].function.endswith(".__init__"):  # no lambda in it
            return depth, document, statement
    raise Unfit("the result is not made in one constructor")


def _sets_once(document: Document, statement: ast.Assign) -> bool:
    """A property cannot be assigned to, and a write to its value would be lost."""
    target = statement.targets[0]
    if len(statement.targets) > 1 or not isinstance(target, ast.Attribute):
        return False
    others = filter(syntax.is_simple, document.index.nodes(ast.stmt))
    changed = set().union(*(flow.changes(other) for other in others if other is not statement))
    return not any(part.step == target.attr for path in changed for part in path.lineage)
