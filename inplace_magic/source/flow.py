"""What a statement reads, binds and changes, which binding reaches a read, and who reads next.

Every question about the data flow in the source is asked here, or of `aliasing.py`. A variable is
a name or a chain of attributes, such as `self.fake`, and an item counts as its owner. Each answer
errs towards "somebody else may see this tensor".
"""

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from inplace_magic.source import syntax
from inplace_magic.source.bindings import Scope
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath
from inplace_magic.source.syntax import contains, end, start

Definition = syntax.Function | ast.ClassDef

Loop = ast.For | ast.AsyncFor | ast.While
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_Node = TypeVar("_Node", bound=ast.AST)

METADATA = {"shape", "size", "dim", "ndim", "dtype", "device", "numel", "requires_grad"}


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
    found = set().union(*map(reads, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and (variable := dotted(node.target)):
        found.add(variable)
    own, outside = set(syntax.parameters(node)), set()
    if isinstance(node, Comprehension):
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
    if isinstance(node, Comprehension | ast.Lambda):
        return set()
    if isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return set(filter(None, [dotted(node)]))
    return set().union(*map(binds, ast.iter_child_nodes(node)))


@functools.lru_cache(maxsize=4096)
def mutates(tree: ast.AST) -> frozenset[AccessPath]:
    """The variables whose tensor or container it visibly changes in place."""
    written = []
    dropped = {node.value for node in syntax.nodes_in(tree, ast.Expr)}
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


def reads_any(node: ast.AST, owners: Iterable[str]) -> bool:
    """Whether it reads one of these variables, or a part of one."""
    return any_within(reads(node), owners)


def changes_any(node: ast.AST, variables: Iterable[AccessPath]) -> bool:
    """Whether it changes one of these variables, or an owner of one."""
    return any_within(variables, changes(node))


def header_of(statement: ast.stmt) -> ast.AST:
    """A statement without the blocks that it holds."""
    if syntax.is_simple(statement) or isinstance(statement, Definition):
        return statement
    parts = [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr)]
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


def statements_after(document: Document, statement: ast.stmt) -> list[ast.stmt]:
    """Those that stand below it in its scope."""
    every = statements_in(document.index.scope_of(statement))
    return [later for later in every if start(later) >= end(statement)]


def calls_in(node: ast.AST) -> list[ast.Call]:
    """In the order in which they end."""
    return sorted(syntax.nodes_in(node, ast.Call), key=syntax.end)


def attributes_read(node: ast.AST) -> set[str]:
    """The last parts of the attributes that it reads, whoever owns them."""
    attributes = syntax.nodes_in(node, ast.Attribute)
    updated = {each.target for each in syntax.nodes_in(node, ast.AugAssign)}
    return {each.attr for each in attributes if isinstance(each.ctx, ast.Load) or each in updated}


def reads_a_gradient(node: ast.AST) -> bool:
    """Whether it reads a tensor's `.grad`. `torch.autograd.grad(…)` is no such read."""
    callees = {call.func for call in calls_in(node)}
    named = (each for each in syntax.nodes_in(node, ast.Attribute) if each.attr == "grad")
    return any(isinstance(each.ctx, ast.Load) and each not in callees for each in named)


def loops_around(document: Document, node: ast.AST) -> list[ast.AST]:
    """Innermost first, within its function."""
    found: list[ast.AST] = []
    for around in document.index.ancestors(node):
        if isinstance(around, Scope) and around is not node:
            break
        if isinstance(around, Loop | Comprehension):
            found.append(around)
    return found


def counters_of(nodes: Iterable[ast.AST]) -> set[AccessPath]:
    """The variables of the `for` loops among them."""
    return set().union(*(binds(node.target) for node in nodes if isinstance(node, ast.For)))


def block_of(document: Document, statement: ast.AST) -> list[ast.stmt]:
    parent = document.parents.get(statement)
    for name in ("body", "orelse", "finalbody"):
        block = getattr(parent, name, None)
        if isinstance(block, list) and statement in block:
            return block
    return []


def earlier(document: Document, node: ast.AST) -> Iterator[ast.stmt]:
    """The statements that run before this node whenever it runs, nearest first."""
    for around in document.index.ancestors(node):
        if isinstance(around, Scope) and around is not node:
            return
        if isinstance(around, ast.For) and not contains(around.iter, node) and around is not node:
            yield around
        if isinstance(around, ast.stmt):
            block = block_of(document, around)
            if block:
                yield from reversed(block[: block.index(around)])


def birth(document: Document, node: ast.AST, name: str) -> ast.stmt | None:
    """The last binding that is sure to precede `node` and owes nothing to the former value."""
    for statement in earlier(document, node):
        if isinstance(statement, ast.For) and not contains(statement, node):
            continue  # it may not have run at all
        if renews(document, statement, name):
            return statement
    return None


def renews(document: Document, statement: ast.AST, name: str) -> bool:
    """Whether it binds the variable to something that owes nothing to the former value."""
    value = syntax.value_of(statement, name) if syntax.binds(statement, name) else None
    return value is not None and not document.index.uses(value, name)


def earlier_binding(document: Document, node: ast.AST, name: str) -> ast.stmt | None:
    """The statement that has given the variable what it holds at `node`, if only one can have."""
    last = live_bindings(document, node, name)[-1:]
    return next((statement for statement in earlier(document, node) if statement in last), None)


def since_birth(document: Document, node: ast.AST, name: str, nodes: list[_Node]) -> list[_Node]:
    """Those of the nodes that can run between the variable's birth and `node`."""
    born = birth(document, node, name)
    last: ast.AST = document.index.statement_of(node)
    for loop in loops_around(document, node):
        if born is None or not contains(loop, born):
            last = loop
    first = start(born) if born else (0, 0)
    # A `with` item or a comprehension's `for` has no position, so it always counts.
    return [each for each in nodes if first <= start(each) <= end(last) or start(each) == (0, 0)]


def live_bindings(document: Document, node: ast.AST, name: str) -> list[ast.AST]:
    """The bindings that can have given the variable what it holds at `node`."""
    every = document.index.bindings(document.index.scope_of(node), name)
    return since_birth(document, node, name, every)


def later_reads(document: Document, node: ast.AST, name: str) -> list[ast.expr]:
    """Reads that can get what the variable holds as `node` ends.

    To ask for its shape is no read, unless the node changes that.
    """
    index = document.index
    scope, statement = index.scope_of(node), index.statement_of(node)
    rebound = isinstance(statement, ast.Assign) and syntax.binds(statement, name)
    born = birth(document, node, name)
    reshapes = any(syntax.called(call) in syntax.RESHAPING for call in calls_in(node))
    found = []
    for use in index.uses(scope, name):
        if not (reshapes or _reads_values(document, use)):
            continue
        inner = index.scope_of(use)
        if inner is not scope:
            if not index.is_own(inner, name):
                found.append(use)
            continue
        beside = contains(statement, use) and not contains(node, use)
        if beside or (not rebound and _can_follow(document, node, use, born, name)):
            found.append(use)
    return found


def reads_global(document: Document, name: str) -> bool:
    """Whether this document can read a global that another one has set."""
    if name not in document.source.text or document.tree is None:
        return False
    for use in document.index.uses(document.tree, name):
        scope = document.index.scope_of(use)
        if isinstance(scope, ast.Module):
            if birth(document, use, name) is None:
                return True
        elif not document.index.is_own(scope, name):
            return True
    return False


def is_written_to(document: Document, use: ast.expr) -> bool:
    """Whether its statement visibly writes to this very expression, or to a view of it."""
    statement = document.index.statement_of(use)
    return any(use in syntax.chain(written) for written in syntax.written_in(statement))


def _reads_values(document: Document, use: ast.expr) -> bool:
    parent = document.parents[use]
    is_metadata = isinstance(parent, ast.Attribute) and parent.attr in METADATA
    return not is_metadata and syntax.called(parent) != "len"


def _can_follow(
    document: Document, node: ast.AST, use: ast.expr, born: ast.stmt | None, name: str
) -> bool:
    if _is_renewed_before(document, node, use, name):
        return False
    if start(use) >= end(node):
        renewed = birth(document, use, name)
        return renewed is None or start(renewed) < end(node)
    for loop in loops_around(document, node):
        is_header = isinstance(loop, ast.For) and contains(loop.iter, use)
        renewed_first = born and contains(loop, born) and start(born) < start(use)
        if contains(loop, use) and not is_header and not renewed_first:
            return True
    return False


def _is_renewed_before(document: Document, node: ast.AST, use: ast.expr, name: str) -> bool:
    """Whether a later statement of the node's own block, above the use, is sure to bind it anew."""
    statement = document.index.statement_of(node)
    block = block_of(document, statement)
    is_guarded = any(isinstance(around, ast.Try) for around in document.index.ancestors(node))
    if is_guarded or not syntax.is_simple(statement):
        return False
    for later in block[block.index(statement) + 1 :]:
        if not syntax.is_simple(later) or isinstance(later, ast.Break | ast.Continue):
            break
        if renews(document, later, name):
            return end(later) <= start(use)
    return False


def is_carried(document: Document, loop: ast.AST, use: ast.expr, name: str) -> bool:
    """Whether this read can get what an earlier iteration of the loop has left in the variable."""
    born = birth(document, use, name)
    return contains(loop, use) and (born is None or not contains(loop, born))
