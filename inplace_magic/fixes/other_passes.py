"""Who can hold a written tensor on the passes that were not looked at, or that never ran."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.code import flow, source, syntax
from inplace_magic.code.aliasing import Aliasing, Sharing
from inplace_magic.code.source import Document
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import value_kinds
from inplace_magic.fixes.repair import Rank
from inplace_magic.trace import WriteContext


def rank_of(target: Target, siblings: set[str]) -> Rank | None:
    """How sure it is that the variable alone needs the write. None if another one reads it."""
    ranks = []
    for context in target.contexts:
        rank = _in_own_function(target, context, siblings)
        if rank is None:
            return None
        ranks.append(rank)
    if _is_stored_outside(target):
        ranks.append(Rank.NATURAL if _stays_put(target) else Rank.UNPROVEN)
    if _may_get_another_owner(target) or _may_get_other_operands(target):
        ranks.append(Rank.LAST_RESORT)
    return max(ranks)


def is_callers(target: Target) -> bool:
    """Whether the tensor can be one that the function was given."""
    if isinstance(target.scope, ast.Module) or isinstance(target.root, ast.Subscript):
        return False
    every = (_sharing(target, context) for context in target.contexts)
    return any(sharing.given for sharing in every if sharing)


def aliasing_in(target: Target, document: Document, node: ast.AST) -> Aliasing:
    """Of the scope around this node: with its real callees, if it was running at the write."""
    scope = document.index.scope_of(node)
    for context in target.contexts:
        for each in context.aliasing:
            if each and each.scope is scope:
                return each
    return Aliasing(document, scope)


def is_read_later(document: Document, node: ast.AST, names: frozenset[str]) -> bool:
    return any(flow.later_reads(document, node, name) for name in names)


def _may_get_another_owner(target: Target) -> bool:
    """`pair.gate.mul_(2)` works on a named tuple too, which `pair.gate = …` does not."""
    if not isinstance(target.root, ast.Attribute) or isinstance(target.node, ast.AugAssign):
        return False
    owner = target.root.value
    while isinstance(owner, ast.Attribute | ast.Subscript):
        owner = owner.value
    return ast.unparse(owner) != "self" and not value_kinds.has_one_source(target.document, owner)


def _may_get_other_operands(target: Target) -> bool:
    """A caller that has not run yet may pass a wider dtype, which a new tensor would take on.

    What goes through a module's `forward` has the dtype of the model's weights.
    """
    if getattr(target.scope, "name", "forward") == "forward":
        return False
    given = set(syntax.parameters(target.scope)) - {"self", target.key}
    names = {each.id for each in ast.walk(target.node) if isinstance(each, ast.Name)}
    return bool(given & names) and not _are_all_callers_seen(target, 1)


def _sharing(target: Target, context: WriteContext) -> Sharing | None:
    if not context.aliasing or context.aliasing[0] is None:
        return None
    value = target.root or syntax.chain(target.written)[-1]
    return context.aliasing[0].sharing(target.node, value)


def _in_own_function(target: Target, context: WriteContext, siblings: set[str]) -> Rank | None:
    sharing = _sharing(target, context)
    if sharing is None:
        return Rank.UNPROVEN
    container = _container(target)
    others = sharing.names - siblings - {target.key, container and ast.unparse(container)}
    if is_read_later(target.document, target.node, others):
        return None
    if _is_stored_outside(target):
        return Rank.NATURAL
    if sharing.escaped or sharing.outer:
        return Rank.UNPROVEN
    if isinstance(target.scope, ast.Module):
        return _with_globals(target.document, others)
    if not sharing.given:
        return Rank.NATURAL
    if isinstance(target.root, ast.Subscript):
        return Rank.LAST_RESORT  # the caller's list gets the new item, and may have shared the old
    return _in_caller(target, context, 1, sharing.given)


def _with_globals(document: Document, names: frozenset[str]) -> Rank:
    """A cell that has not been typed yet can read them."""
    return Rank.LAST_RESORT if names and not document.is_file else Rank.NATURAL


def _in_caller(
    target: Target, context: WriteContext, depth: int, parameters: frozenset[str]
) -> Rank | None:
    """For a tensor that has come into the frame below this one by one of these parameters."""
    if target.write.passes.some_harmless or not _are_all_callers_seen(target, depth):
        return Rank.UNPROVEN
    if depth >= len(context.aliasing):
        return Rank.UNPROVEN
    callee, aliasing, call = context.aliasing[depth - 1], *_caller(context, depth)
    if callee is None or aliasing is None or not isinstance(call, ast.Call):
        return Rank.UNPROVEN
    if _is_called_by_a_container(target, context, depth):
        return Rank.LAST_RESORT  # the layer before made it, and the counts show no other holder
    ranks = []
    for parameter in parameters:
        argument = syntax.argument_for(callee.scope, call, parameter)
        sharing = argument and aliasing.sharing(call, argument)
        if not sharing:
            return Rank.UNPROVEN
        if is_read_later(aliasing.document, call, sharing.names):
            return None
        rank: Rank | None = Rank.NATURAL
        if sharing.escaped or sharing.outer:
            rank = Rank.UNPROVEN
        elif isinstance(aliasing.scope, ast.Module):
            rank = _with_globals(aliasing.document, sharing.names)
        elif sharing.given:
            rank = _in_caller(target, context, depth + 1, sharing.given)
        if rank is None:
            return None
        ranks.append(rank)
    return max(ranks)


def _caller(context: WriteContext, depth: int) -> tuple[Aliasing | None, ast.AST | None]:
    return context.aliasing[depth], context.frames[depth].node


def _is_called_by_a_container(target: Target, context: WriteContext, depth: int) -> bool:
    """Whether a `forward` of torch's lies between this frame and the one that it calls."""
    stack = target.write.call.stack
    outside_torch = [index for index, place in enumerate(stack) if place.origin != "torch"][::-1]
    if len(outside_torch) != len(context.frames):
        return True
    between = stack[outside_torch[depth] + 1 : outside_torch[depth - 1]]
    return any(place.function.endswith(".forward") for place in between)


def _are_all_callers_seen(target: Target, depth: int) -> bool:
    """A line that has not called the function yet may rely on the write."""
    callers = [each.frames[depth] for each in target.contexts if len(each.frames) > depth]
    if len(callers) < len(target.contexts):
        return False
    seen = {caller.node for caller in callers}
    names = set(map(syntax.called, seen))
    # Each instance of a module's class has callers of its own.
    owner, _, method = target.contexts[0].frames[depth - 1].function.rpartition(".")
    is_forward = method in ("forward", "__call__")
    instances = 0
    for document in _documents(target):
        for name in names if is_forward else {*names, method}:
            if not seen.issuperset(document.index.calls_of(name)):
                return False
        if not is_forward and _is_handed_on(document, method):
            return False
        instances += len(document.index.calls_of(owner.rpartition(".")[2])) if is_forward else 0
    return instances <= len(seen)


def _is_handed_on(document: Document, function: str) -> bool:
    """As in `map(function, rows)`, where the calls cannot be seen."""
    for read in document.index.reads_ending(function):
        if getattr(document.parents[read], "func", None) is not read:
            return True
    return False


def _documents(target: Target) -> list[Document]:
    """Of several runs of one cell, only the latest."""
    near = source.documents_near([place for each in target.contexts for place in each.frames])
    return list({document.source.text.strip(): document for document in reversed(near)}.values())


def _container(target: Target) -> ast.expr | None:
    """`states` for `states[i]`, and the variable itself for any other."""
    found = target.root
    while isinstance(found, ast.Subscript):
        found = found.value
    return found


def _is_stored_outside(target: Target) -> bool:
    """Whether the variable is an attribute, or an item of something that is no local."""
    container = _container(target)
    if isinstance(container, ast.Name):
        return not target.document.index.is_local(target.scope, container.id)
    return container is not None


def _stays_put(target: Target) -> bool:
    """Whether no known code hands on the tensor in this attribute, or puts a shared one there."""
    container = _container(target)
    ending = f".{container.attr}" if isinstance(container, ast.Attribute) else ""
    ending = ending or getattr(container, "id", "")
    for document in _documents(target):
        for read in document.index.reads_ending(ending):
            aliasing = aliasing_in(target, document, read)
            if aliasing.leaves_scope(read) or _is_aliased(aliasing, read):
                return False
        for store, value in _later_stores(document, ending):
            if not _is_its_own(aliasing_in(target, document, store), store, value, ending):
                return False
    return True


def _is_aliased(aliasing: Aliasing, read: ast.expr) -> bool:
    """At the top level of a cell, every variable has a name."""
    return not isinstance(read, ast.Name) and aliasing.gets_a_name(read)


def _later_stores(document: Document, ending: str) -> Iterator[tuple[ast.expr, ast.expr]]:
    """What a constructor or a top level has stored was there when the holders were counted."""
    index = document.index
    for node in document.parents:
        if not isinstance(node, ast.Assign) or index.runs_once(node):
            continue
        if getattr(index.scope_of(node), "name", "") == "__init__":
            continue
        for store in syntax.targets_of(node):
            if isinstance(store, ast.Attribute) and f".{store.attr}" == ending:
                yield store, syntax.value_of(node, ast.unparse(store)) or node.value


def _is_its_own(aliasing: Aliasing, store: ast.expr, value: ast.expr, ending: str) -> bool:
    sharing = aliasing.sharing(store, value)
    if sharing is None or sharing.given or sharing.escaped or sharing.names:
        return False
    if not all(ast.unparse(read).endswith(ending) for read in sharing.outer):
        return False
    return not aliasing.leaves_scope(value, besides=store)
