"""Whether an expression that gave a tensor on one pass gives the like on every pass."""

import ast
from collections.abc import Sequence

from inplace_magic.source import flow, lookup, syntax
from inplace_magic.source.lookup import Document, Place

MAX_LINKS = 6
_GIVE_NUMBERS = {"item", "size", "dim", "numel", "tolist", "get", "pop", "getattr", "next"}


def has_one_source(document: Document, node: ast.expr) -> bool:
    """Whether the same expression makes it on every pass, and not a caller or a list."""
    if isinstance(node, ast.UnaryOp):
        return has_one_source(document, node.operand)
    if not isinstance(node, ast.Name):
        return not isinstance(node, ast.IfExp | ast.BoolOp)
    index = document.index
    if node.id in syntax.every_parameter(index.scope_of(node)):
        return False
    bindings = flow.live_bindings(document, node, node.id)
    return len(bindings) <= 1 and all(isinstance(binding, ast.Assign) for binding in bindings)


def is_always_a_tensor(frames: Sequence[Place], node: ast.expr, links: int = MAX_LINKS) -> bool:
    """`node` stands in the last of these frames, and was a tensor on the pass that they show."""
    document = frames[-1].document
    if document is None or links == 0:
        return False
    if isinstance(node, ast.Subscript) and not syntax.has_slice(node):
        return _are_all_tensors(frames, node.value, links - 1)
    if isinstance(node, ast.Attribute) and not syntax.viewed(node):
        return _is_attribute_a_tensor(frames, node)
    if not isinstance(node, ast.Name):
        return _can_only_be_one_kind(node)
    if _is_used_as_a_tensor(document, node):
        return True
    scope = document.index.scope_of(node)
    bindings = flow.live_bindings(document, node, node.id)
    if not document.index.is_local(scope, node.id) and document.tree:
        bindings = document.index.bindings(document.tree, node.id)
    for binding in bindings:
        if not _binds_a_tensor(frames, binding, node.id, links - 1):
            return False
    is_given = node.id in syntax.parameters(scope) and not flow.birth(document, node, node.id)
    return not is_given or _is_given_a_tensor(frames, scope, node.id, links - 1)


def _can_only_be_one_kind(node: ast.expr) -> bool:
    """A call or a sum that gave a tensor once is taken to give one always."""
    if isinstance(node, ast.Constant | ast.IfExp | ast.BoolOp | ast.Tuple | ast.List):
        return False
    return syntax.called(node) not in _GIVE_NUMBERS | {"float", "int", "len"}


def _is_used_as_a_tensor(document: Document, node: ast.Name) -> bool:
    """Whether a statement that is sure to run first asks it for something that no number has."""
    for statement in flow.earlier(document, node):
        if node.id in flow.binds(statement):
            return False
        if not syntax.is_simple(statement):
            continue
        parents = (document.parents[use] for use in document.index.uses(statement, node.id))
        is_optional = syntax.has_node(statement, ast.IfExp, ast.BoolOp)
        if not is_optional and any(isinstance(parent, ast.Attribute) for parent in parents):
            return True
    return False


def _binds_a_tensor(frames: Sequence[Place], binding: ast.AST, name: str, links: int) -> bool:
    if isinstance(binding, ast.For | ast.comprehension):
        values = syntax.iterated(binding.target, binding.iter, name)
        return _are_all_tensors(frames, values or binding.iter, links)
    value = syntax.value_of(binding, name)
    if value is None:
        return False
    is_unpacked = len(syntax.targets_of(binding)) > 1 and value is getattr(binding, "value", None)
    if is_unpacked:
        return _are_all_tensors(frames, value, links)
    if name in map(ast.unparse, syntax.chain(value)[1:]):
        return True
    return is_always_a_tensor(frames, value, links)


def _are_all_tensors(frames: Sequence[Place], whole: ast.expr, links: int) -> bool:
    """The items of a list are taken to be alike, unless the code spells out one that is not."""
    document = frames[-1].document
    spelled = [whole]
    if document and isinstance(whole, ast.Name):
        bindings = document.index.bindings(document.index.scope_of(whole), whole.id)
        if not bindings and document.tree:
            bindings = document.index.bindings(document.tree, whole.id)
        spelled = list(filter(None, (syntax.value_of(binding, whole.id) for binding in bindings)))
    for value in spelled:
        items = getattr(value, "elts", None) or getattr(value, "values", [])
        for item in (part for group in items for part in syntax.flatten(group)):
            if not is_always_a_tensor(frames, item, links):
                return False
    return True


def _is_attribute_a_tensor(frames: Sequence[Place], node: ast.Attribute) -> bool:
    """Another instance may have None there, or a number that its constructor was given."""
    for document in lookup.documents_near(frames):
        for value in _stored_as(document, node.attr):
            is_given = isinstance(value, ast.Name) and not has_one_source(document, value)
            if is_given or not _can_only_be_one_kind(value):
                return False
    return node.attr != "bias"  # any of torch's layers can be built without one


def _stored_as(document: Document, attribute: str) -> list[ast.expr]:
    found = []
    for node in document.parents:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for store in syntax.targets_of(node):
                if getattr(store, "attr", "") == attribute:
                    found.append(syntax.value_of(node, ast.unparse(store)))
        elif isinstance(node, ast.Call) and syntax.called(node).startswith("register_"):
            names = [getattr(argument, "value", None) for argument in node.args[:1]]
            if attribute in names:
                found += node.args[1:2]
    return list(filter(None, found))


def _is_given_a_tensor(frames: Sequence[Place], function: ast.AST, name: str, links: int) -> bool:
    if len(frames) < 2 or not isinstance(function, syntax.Function):
        return False
    if name in syntax.optional_parameters(function):
        return False
    seen = frames[-2].node
    given = syntax.argument_for(function, seen, name)
    if given is None or not is_always_a_tensor(frames[:-1], given, links):
        return False
    for document in lookup.documents_near(frames):
        for call in document.index.calls_of(syntax.called(seen)):
            other = syntax.argument_for(function, call, name)
            if other is None or ast.unparse(other) == ast.unparse(given):
                continue
            if not is_always_a_tensor([Place("", "", "user", 0, document, call)], other, links):
                return False
    return True
