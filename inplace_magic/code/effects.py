"""What a statement reads, binds and changes, for moving it or running it again.

A variable is a name or a chain of attributes, such as `self.fake`. An item counts as its owner.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator

from inplace_magic.code import flow, syntax
from inplace_magic.code.paths import AccessPath

Definition = syntax.Function | ast.ClassDef


def dotted(node: ast.AST) -> AccessPath | None:
    """The variable that this very expression is."""
    path = AccessPath.of(node)
    if path is None or any(part.is_item for part in path.lineage):
        return None
    return path


def owner_of(node: ast.expr) -> AccessPath | None:
    """The variable that an item, a view or an attribute of one belongs to."""
    node = syntax.chain(node)[-1]
    while dotted(node) is None and isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return dotted(node)


def receiver_of(call: ast.AST) -> AccessPath | None:
    """The variable whose method it calls."""
    owner = syntax.receiver(call)
    return None if owner is None else dotted(owner)


def any_within(variables: Iterable[AccessPath], owners: Iterable[str]) -> bool:
    """Whether any of them is one of the owners, or a part of one."""
    owners = set(owners)
    return any(not owners.isdisjoint(variable.lineage) for variable in variables)


def reads(node: ast.AST) -> set[AccessPath]:
    """The variables from outside that it reads. `x += y` reads `x`."""
    if isinstance(node, ast.Name | ast.Attribute) and (variable := dotted(node)):
        return {variable} if isinstance(node.ctx, ast.Load) else set()
    found = set()
    for child in ast.iter_child_nodes(node):
        found |= reads(child)
    if isinstance(node, ast.AugAssign) and (variable := dotted(node.target)):
        found.add(variable)
    own, outside = set(syntax.parameters(node)), set()
    if isinstance(node, flow.Comprehension):
        own = {name for loop in node.generators for name in syntax.target_names(loop)}
        outside = reads(node.generators[0].iter)
    return outside | {variable for variable in found if variable.root not in own}


def read_before_bound(statements: Iterable[ast.stmt]) -> set[AccessPath]:
    """What these statements take from the code before them. A branch counts as taken."""
    found: set[AccessPath] = set()
    bound: set[AccessPath] = set()
    for header in map(header_of, statements):
        owners = filter(None, (variable.owner for variable in binds(header)))
        found.update(path for path in (*reads(header), *owners) if not any_within([path], bound))
        bound |= binds(header)
    return found


def binds(node: ast.AST) -> set[AccessPath]:
    """The variables that it gives a new value, in its own scope."""
    if isinstance(node, Definition):
        return {AccessPath(node.name)}
    if isinstance(node, flow.Comprehension | ast.Lambda):
        return set()
    if isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return set(filter(None, [dotted(node)]))
    found = set()
    for child in ast.iter_child_nodes(node):
        found |= binds(child)
    return found


def mutates(node: ast.AST) -> set[AccessPath]:
    """The variables whose tensor or container it visibly changes in place."""
    return set(_mutated_by(node))


@functools.lru_cache(maxsize=4096)
def _mutated_by(tree: ast.AST) -> frozenset[AccessPath]:
    written = []
    dropped = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        name, owner = syntax.called(node), syntax.receiver(node)
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            written.append(node.value)
        elif owner and name in syntax.GROWING | syntax.SHRINKING:
            if name != "add" or node in dropped:  # nobody drops the result of a tensor's `add`
                written.append(owner)
        elif name != "requires_grad_":
            written += syntax.written_by(node)
    return frozenset(filter(None, map(owner_of, written)))


def changes(node: ast.AST) -> set[AccessPath]:
    return binds(node) | mutates(node)


def header_of(statement: ast.stmt) -> ast.AST:
    """A statement without the blocks that it holds."""
    if syntax.is_simple(statement) or isinstance(statement, Definition):
        return statement
    parts = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr)]
    for item in getattr(statement, "items", ()):
        parts += filter(None, (item.context_expr, item.optional_vars))
    return ast.Tuple(parts, ast.Load())


def statements_in(owner: ast.AST) -> Iterator[ast.stmt]:
    """Those in its blocks, at any depth and in order, but not those of an inner definition."""
    for child in ast.iter_child_nodes(owner):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, Definition | ast.expr):
            yield from statements_in(child)


def calls_in(node: ast.AST) -> list[ast.Call]:
    """In the order in which they end."""
    return sorted((each for each in ast.walk(node) if isinstance(each, ast.Call)), key=syntax.end)


def attributes_read(node: ast.AST) -> set[str]:
    """The last parts of the attributes that it reads, whoever owns them."""
    attributes = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
    updated = {each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign)}
    return {each.attr for each in attributes if isinstance(each.ctx, ast.Load) or each in updated}


def reads_a_gradient(node: ast.AST) -> bool:
    """Whether it reads a tensor's `.grad`. `torch.autograd.grad(…)` is no such read."""
    callees = {call.func for call in calls_in(node)}
    for each in ast.walk(node):
        is_grad = isinstance(each, ast.Attribute) and each.attr == "grad"
        if is_grad and each not in callees and isinstance(getattr(each, "ctx", None), ast.Load):
            return True
    return False
