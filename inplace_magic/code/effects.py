"""What a statement reads, binds and changes, for moving it or running it again.

A variable is a name or a chain of attributes, such as `self.fake`. An item counts as its owner.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator

from inplace_magic.code import syntax

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CONTAINER_WRITERS = {
    *("append", "appendleft", "clear", "extend", "insert", "pop", "popleft", "push", "put"),
    *("remove", "setdefault", "update"),
}


def dotted(node: ast.AST) -> str | None:
    """The variable that this very expression is."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        if owner is not None:
            return f"{owner}.{node.attr}"
    return None


def owner_of(node: ast.expr) -> str | None:
    """The variable that an item, a view or an attribute of one belongs to."""
    node = syntax.chain(node)[-1]
    while dotted(node) is None and isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return dotted(node)


def root_of(variable: str) -> str:
    """`self` for `self.state[0]`."""
    return variable.replace("[", ".").partition(".")[0]


def is_within(variable: str, owner: str) -> bool:
    """Whether it is that variable, or a part of it."""
    return variable == owner or variable.startswith((f"{owner}.", f"{owner}["))


def any_within(variables: Iterable[str], owners: Iterable[str]) -> bool:
    owners = list(owners)
    return any(is_within(variable, owner) for variable in variables for owner in owners)


def reads(node: ast.AST) -> set[str]:
    """The variables from outside that it reads. `x += y` reads `x`."""
    if isinstance(node, ast.Name | ast.Attribute) and (variable := dotted(node)):
        return {variable} if isinstance(node.ctx, ast.Load) else set()
    found = set()
    for child in ast.iter_child_nodes(node):
        found |= reads(child)
    if isinstance(node, ast.AugAssign) and (variable := dotted(node.target)):
        found.add(variable)
    own = set(syntax.parameters(node))
    if isinstance(node, _COMPREHENSIONS):
        for generator in node.generators:
            own.update(syntax.target_names(generator))
        found = {each for each in found if root_of(each) not in own}
        return found | reads(node.generators[0].iter)
    return {each for each in found if root_of(each) not in own}


def binds(node: ast.AST) -> set[str]:
    """The variables that it gives a new value, in its own scope."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, (*_COMPREHENSIONS, ast.Lambda)):
        return set()
    if isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return set(filter(None, [dotted(node)]))
    found = set()
    for child in ast.iter_child_nodes(node):
        found |= binds(child)
    return found


def mutates(node: ast.AST) -> set[str]:
    """The variables whose tensor or container it visibly changes in place."""
    return set(_mutated_by(node))


@functools.lru_cache(maxsize=4096)
def _mutated_by(node: ast.AST) -> frozenset[str]:
    written = []
    for each in ast.walk(node):
        if isinstance(each, ast.Subscript) and not isinstance(each.ctx, ast.Load):
            written.append(each.value)
        elif syntax.called(each) in _CONTAINER_WRITERS and (owner := syntax.receiver(each)):
            written.append(owner)
        elif syntax.called(each) != "requires_grad_":
            written += syntax.written_by(each)
    return frozenset(filter(None, map(owner_of, written)))


def changes(node: ast.AST) -> set[str]:
    return binds(node) | mutates(node)


def header_of(statement: ast.stmt) -> ast.AST:
    """A statement without the blocks that it holds."""
    if syntax.is_simple(statement) or isinstance(statement, _DEFINITIONS):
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
        if not isinstance(child, (*_DEFINITIONS, ast.expr)):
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
