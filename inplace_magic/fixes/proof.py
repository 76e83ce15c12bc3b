"""Whether a write may go to a new tensor, which only its own variable will then see.

The run shows who held the tensor on a few passes. The source has to vouch for the other passes.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.code import source, syntax
from inplace_magic.code.source import Document
from inplace_magic.fixes import flow
from inplace_magic.fixes.target import Target
from inplace_magic.trace import Holder, Scene

# No write to these ever reached their base, so no program can rely on one.
_SHARED_BY_ACCIDENT = {"function-view", "expanded"}
_SPLITTERS = {"chunk", "split", "tensor_split", "unbind"}


@dataclass(frozen=True)
class Proof:
    sole: bool  # nothing else can hold the tensor, whoever calls this code
    unread: tuple[str, ...] = ()  # other holders, which will keep the old values


def of_rebinding(target: Target) -> Proof | None:
    """None unless every name that would lose sight of the write is never read again."""
    if not _can_rebind(target) or (kept := _keepers(target)) is None:
        return None
    document, node = target.document, target.node
    if _in_custom_backward(target) or target.fault.refusal in _SHARED_BY_ACCIDENT:
        return Proof(sole=True) if is_private(target) else None
    sources = list(_sources(target))
    named = {*kept, *sources} - {target.key} - siblings(target)
    if any(not n.isidentifier() or flow.later_reads(document, node, n) for n in named):
        return None
    holders = [(h, scene) for scene in target.scenes for h in target.others(scene)]
    holders = [(h, s) for h, s in holders if h.depth or h.name not in siblings(target)]
    if not all(_is_unread(holder, scene) for holder, scene in holders):
        return None
    borrowed = [name for name in (target.key, *sources) if _is_parameter(target, name)]
    if borrowed and not (is_passed_on(target) and _is_called_once(target)):
        return None
    if isinstance(target.root, ast.Attribute | ast.Subscript) and not _stays_put(target):
        return None
    unread = tuple(dict.fromkeys(holder.name for holder, _ in holders))
    outlives = any(holder.depth != 0 for holder, _ in holders)
    if _leaves_a_global_behind(target):
        outlives, unread = True, (target.name, *unread)
    is_any_item = isinstance(getattr(target.root, "slice", None), ast.Name)
    return Proof(not (outlives or borrowed or is_any_item), unread)


def _leaves_a_global_behind(target: Target) -> bool:
    """As `y = x.relu_()` does in a cell, after which a later cell may still look at `x`."""
    is_global = target.root is not None and isinstance(target.scope, ast.Module)
    return is_global and not target.is_statement and not flow.binds(target.statement, target.key)


def is_private(target: Target) -> bool:
    """Whether the code goes on through this variable alone, once it has written to it."""
    kept = _keepers(target)
    if kept is None or not is_passed_on(target):
        return False
    others = set(kept) - {target.key}
    return not any(flow.later_reads(target.document, target.node, name) for name in others)


def is_passed_on(target: Target) -> bool:
    """Whether the written tensor is used afterwards, as opposed to being changed for a caller."""
    if not target.is_statement:
        return True
    reads = flow.later_reads(target.document, target.node, target.key)
    return any(not _only_writes(target.document, use) for use in reads)


def _only_writes(document: Document, use: ast.expr) -> bool:
    statement = flow.statement_of(document, use)
    if isinstance(statement, ast.Expr):
        return syntax.called(statement.value) == "print" or use in syntax.chain(statement.value)
    return any(use in syntax.chain(each) for each in syntax.bound_or_updated(statement))


def _can_rebind(target: Target) -> bool:
    fault, root = target.fault, target.root
    if any(scene.is_parameter for scene in target.scenes) and not fault.refusal:
        return False
    # Under no_grad the new tensor would be cut off from the graph.
    needs_graph = any(scene.requires_grad for scene in target.scenes)
    if needs_graph and not target.write.grad_enabled and not _in_custom_backward(target):
        return False
    if fault.tensor and fault.tensor.is_leaf and not fault.refusal:
        return False
    if isinstance(root, ast.Name) and not flow.is_local(target.document, target.scope, root.id):
        return False
    # A checkpoint looks its variables up again in backward, and would find the new tensor.
    if fault.saved and fault.saved.inside("torch/utils/checkpoint"):
        is_local = isinstance(root, ast.Name | None) and not isinstance(target.scope, ast.Module)
        return is_local and target.write.step.inside("torch/utils/checkpoint")
    return True


def _in_custom_backward(target: Target) -> bool:
    scope = target.scope
    if not (isinstance(scope, syntax.Function) and scope.name == "backward"):
        return False
    sources = list(_sources(target))
    return bool(sources) and all(name.endswith(".saved_tensors") for name in sources)


def _keepers(target: Target) -> list[str] | None:
    """The names that the variable can have been handed to before the write."""
    if target.root is None:
        return []
    document = target.document
    first, last = flow.lifetime(document, target.node, target.key)
    found: list[str] = []
    for use in flow.uses(target.scope, target.key):
        if first <= flow.span(use)[0] <= last and not flow.contains(target.node, use):
            if (names := flow.keepers(document, use)) is None:
                return None
            found += names
    for binding in _bindings(target):
        if isinstance(binding, ast.Assign) and len(binding.targets) > 1:
            found += map(ast.unparse, syntax.targets_of(binding))
    return found


def _bindings(target: Target) -> list[ast.AST]:
    first, last = flow.lifetime(target.document, target.node, target.key)
    every = flow.bindings(target.document, target.scope, target.key)
    return [
        each for each in every if first <= flow.span(each)[0] <= last or not flow.span(each)[0][0]
    ]


def _sources(target: Target) -> Iterator[str]:
    """The variables that this one can be another name for, or a view of."""
    for binding in _bindings(target) if target.root else ():
        if value := flow.value_of(binding, target.key):
            yield from map(
                ast.unparse, flow.origins(value) + flow.handed_through(target.document, value)
            )


def siblings(target: Target) -> set[str]:
    """The other parts of one `chunk` share its storage, but none of its elements."""
    found = _bindings(target) if target.root else []
    if len(found) != 1 or syntax.called(getattr(found[0], "value", None)) not in _SPLITTERS:
        return set()
    names = {ast.unparse(each) for each in syntax.targets_of(found[0])}
    first, last = flow.lifetime(target.document, target.node, target.key)
    again = (b for n in names for b in flow.bindings(target.document, target.scope, n))
    return set() if any(first < flow.span(b)[0] < last and _aliases(b) for b in again) else names


def _aliases(binding: ast.AST) -> bool:
    value = getattr(binding, "value", None)
    return value is None or bool(flow.origins(value))


def _is_parameter(target: Target, name: str) -> bool:
    """Whether the name can still hold what the caller passed."""
    for statement in flow.earlier(target.document, target.node):
        is_sure = isinstance(statement, ast.Assign) and flow.binds(statement, name)
        value = flow.value_of(statement, name) if is_sure else None
        if value and name not in map(
            ast.unparse, flow.origins(value) + flow.handed_through(target.document, value)
        ):
            return False
    return name in syntax.parameters(target.scope)


def _is_called_once(target: Target) -> bool:
    """A caller that did no harm was not looked at, and may rely on the write."""
    scope = target.scope
    if not isinstance(scope, syntax.Function):
        return False
    callers = [scene.frames[1] for scene in target.scenes if len(scene.frames) > 1]
    seen = {(each.document.key, each.line) for each in callers if each.document}
    name = syntax.called(callers[0].node) if callers else ""
    documents = {d.key: d for d in (target.document, *(c.document for c in callers)) if d}
    calls = {
        (document.key, node.lineno)
        for document in documents.values()
        for node in document.parents
        if isinstance(node, ast.Call) and syntax.called(node) == name
    }
    return bool(callers) and calls <= seen


def _stays_put(target: Target) -> bool:
    """Whether no known code hands on the tensor in this attribute or item."""
    ending = re.sub(r"^\w+", "", target.key)
    for document in {d.key: d for d in (*source.known_cells(), target.document)}.values():
        for node in document.parents if ending.strip(".[]'") in document.source.text else ():
            is_read = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(
                node.ctx, ast.Load
            )
            if is_read and isinstance(node, ast.expr) and ast.unparse(node).endswith(ending):
                returned = isinstance(document.parents[node], ast.Return | ast.Tuple)
                if returned or flow.keepers(document, node) != []:
                    return False
    return True


def _is_unread(holder: Holder, scene: Scene) -> bool:
    if not holder.name.isidentifier():
        return False  # whoever has the container or the object can read it
    if holder.depth is not None:
        place = scene.frames[holder.depth] if holder.depth < len(scene.frames) else None
        if not (place and place.document and place.node):
            return False
        return not flow.later_reads(place.document, place.node, holder.name)
    top = next((each for each in scene.frames if each.function == "<module>"), None)
    if not (top and top.document and top.node):
        return False
    if flow.later_reads(top.document, top.node, holder.name):
        return False
    elsewhere = [each.document for each in scene.frames if each.document]
    return not any(
        _may_read_later(document, top.document, holder.name)
        for document in (*elsewhere, *source.known_cells())
    )


def _may_read_later(document: Document, running: Document, name: str) -> bool:
    if document.source.text.strip() == running.source.text.strip() or document.tree is None:
        return False
    if _number(document) > _number(running):
        return flow.reads_global(document, name)
    inner = (flow.scope_of(document, use) for use in flow.uses(document.tree, name))
    return any(not flow.is_local(document, scope, name) for scope in inner)


def _number(document: Document) -> int:
    found = re.fullmatch(r"In\[(\d+)\]", document.source.label)
    return int(found[1]) if found else 0
