"""Who can hold a written tensor on the passes that were not looked at, or that never ran."""

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.target import Target
from inplace_magic.edits.repair import Declined, Rank
from inplace_magic.search import reachable
from inplace_magic.source import flow, lookup, syntax
from inplace_magic.source.aliasing import Aliasing, Sharing
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import WriteContext


def rank_of(target: Target, siblings: set[str]) -> Rank:
    """How sure it is that the variable alone needs the write. Declines if another one reads it."""
    ranks = [_in_own_function(target, context, siblings) for context in target.contexts]
    if _may_get_other_operands(target):
        ranks.append(Rank.LAST_RESORT)
    return max(ranks)


def is_callers(target: Target) -> bool:
    """Whether the tensor can be one that the function was given."""
    if isinstance(target.scope, ast.Module) or isinstance(target.root, ast.Subscript):
        return False
    every = (_sharing(target, context) for context in target.contexts)
    return any(sharing.given for sharing in every if sharing)


def check_unread(document: Document, node: ast.AST, names: frozenset[str]) -> None:
    for name in sorted(names):
        if flow.later_reads(document, node, name):
            raise Declined(f"`{name}` can hold the same tensor, and may rely on the write")


def _may_get_other_operands(target: Target) -> bool:
    """A caller that has not run yet may pass a wider dtype, which a new tensor would take on.

    What goes through a module's `forward` has the dtype of the model's weights.
    """
    if getattr(target.scope, "name", "forward") == "forward":
        return False
    given = set(syntax.parameters(target.scope)) - {"self", target.key}
    names = {node.id for node in syntax.nodes_in(target.node, ast.Name)}
    return bool(given & names) and not _are_all_callers_seen(target, 1)


def _sharing(target: Target, context: WriteContext) -> Sharing | None:
    if not context.aliasing or context.aliasing[0] is None:
        return None
    value = target.root or syntax.chain(target.written)[-1]
    return context.aliasing[0].sharing(target.node, value)


def _in_own_function(target: Target, context: WriteContext, siblings: set[str]) -> Rank:
    sharing = _sharing(target, context)
    if sharing is None:
        return Rank.UNPROVEN
    path = target.root and AccessPath.of(target.root)
    others = sharing.names - siblings - {path and path.container}  # `states`, for `states[i]`
    check_unread(target.document, target.node, others)
    return _in_frame(target, context, 0, sharing._replace(names=others))


def _in_frame(target: Target, context: WriteContext, depth: int, sharing: Sharing) -> Rank:
    """For a tensor whose other names in this frame are not read again."""
    aliasing = context.aliasing[depth]
    if aliasing is None or sharing.escaped:
        return Rank.UNPROVEN  # whoever has an attribute's owner can have kept it
    if isinstance(aliasing.scope, ast.Module):
        return _with_globals(context, aliasing.document, sharing)
    if not sharing.given:
        return Rank.NATURAL
    if depth == 0 and isinstance(target.root, ast.Subscript):
        return Rank.LAST_RESORT  # the caller's list gets the new item, and may have shared the old
    return _in_caller(target, context, depth + 1, sharing.given)


def _with_globals(context: WriteContext, document: Document, sharing: Sharing) -> Rank:
    """Another cell can have handed a global on, and one that is yet to be typed can read it."""
    others = [cell for cell in context.cells if not cell.document.has_the_text_of(document)]
    for name in sharing.given:
        for cell in others:  # newest first, back to the one that made the tensor
            if cell.lets_out(name):
                return Rank.UNPROVEN
            if name in cell.made_anew():
                break
    return Rank.LAST_RESORT if sharing.names and not document.is_file else Rank.NATURAL


def _in_caller(
    target: Target, context: WriteContext, depth: int, parameters: frozenset[str]
) -> Rank:
    """For a tensor that has come into the frame below this one by one of these parameters."""
    if target.write.passes.some_harmless or not _are_all_callers_seen(target, depth):
        return Rank.UNPROVEN
    if depth >= len(context.aliasing):
        return Rank.UNPROVEN
    callee, aliasing = context.aliasing[depth - 1], context.aliasing[depth]
    call = context.frames[depth].node
    if callee is None or aliasing is None or not isinstance(call, ast.Call):
        return Rank.UNPROVEN
    if _is_called_by_a_container(target, context, depth):
        return Rank.LAST_RESORT if context.gets_new_input else Rank.UNPROVEN
    ranks = []
    for parameter in parameters:
        argument = syntax.argument_for(callee.scope, call, parameter)
        sharing = argument and aliasing.sharing(call, argument)
        if not sharing:
            return Rank.UNPROVEN
        check_unread(aliasing.document, call, sharing.names)
        ranks.append(_in_frame(target, context, depth, sharing))
    return max(ranks)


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
    callers = [context.frames[depth] for context in target.contexts if len(context.frames) > depth]
    if len(callers) < len(target.contexts):
        return False
    seen = {caller.node for caller in callers}
    names = set(map(syntax.called, seen))
    callees = {call.func for call in seen if isinstance(call, ast.Call)}
    # Each instance of a module's class has callers of its own.
    owner, _, method = target.contexts[0].frames[depth - 1].function.rpartition(".")
    is_forward = method in ("forward", "__call__")
    instances = 0
    places = [place for context in target.contexts for place in context.frames]
    for document in lookup.documents_near(places):
        index = document.index
        if not seen.issuperset(index.calls_of(*names)):
            return False
        if is_forward:
            instances += len(index.calls_of(owner.rpartition(".")[2]))
        elif not callees.issuperset(index.reads_ending(method)):
            return False  # another call, or one that cannot be seen, as in `map(function, rows)`
    return instances <= len(seen)


def rank_of_others(target: Target, call: ast.Call) -> Rank:
    """How sure it is that each other line that calls the module uses only its result."""
    worst = Rank.NATURAL
    for document, use in _uses(target, call):
        other = document.parents[use]
        if other is call:
            continue
        if not (isinstance(other, ast.Call) and other.func is use and len(other.args) == 1):
            raise Declined(f"line {use.lineno} hands the module on to code that may rely on it")
        if isinstance(document.parents[other], ast.Expr):
            raise Declined(f"line {use.lineno} calls the same module only for its write")
        scope = document.index.scope_of(other)
        aliasing = target.write.aliasing_of(scope) or Aliasing(document, scope)
        sharing = aliasing.sharing(other, other.args[0])
        if sharing:
            check_unread(document, other, sharing.names)
        if sharing is None or sharing.escaped or sharing.given:
            worst = Rank.UNPROVEN
    return worst


def _uses(target: Target, call: ast.Call) -> Iterator[tuple[Document, ast.expr]]:
    documents = lookup.documents_near(target.write.call.stack, *target.write.passes.documents)
    ending = (
        f".{call.func.attr}" if isinstance(call.func, ast.Attribute) else ast.unparse(call.func)
    )
    family = _family(target.document.index.class_around(call), documents)
    for document in documents:
        for use in document.index.reads_ending(ending):
            if ast.unparse(use) != f"self{ending}" or document.index.class_around(use) in family:
                yield document, use


def _family(name: str, documents: list[Document]) -> set[str]:
    """The classes in which `self` can be an instance that this one's constructor has built."""
    classes = [node for document in documents for node in document.index.nodes(ast.ClassDef)]
    kin: dict[str, list[str]] = {node.name: [] for node in classes}
    for node in classes:
        for base in kin.keys() & {ast.unparse(base).rpartition(".")[2] for base in node.bases}:
            kin[node.name].append(base)
            kin[base].append(node.name)
    return set(reachable([name], lambda member: kin.get(member, ())))
