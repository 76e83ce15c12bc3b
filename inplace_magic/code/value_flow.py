"""Where a value goes in the source, once it has left torch as a number or an array."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

from inplace_magic.code import syntax
from inplace_magic.code.source import Document, Place

_COLLECTORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}


class ValueFlow:
    """The expressions that are computed from the result of one call, in its frame and its callers.

    It reads each function once, downward from the call. So it misses what goes round a loop, or
    through an attribute into another method.
    """

    def __init__(self, stack: Sequence[Place], ends: Collection[str] = ()) -> None:
        """It is not followed out of a call whose name is among `ends`."""
        self.statements: dict[ast.stmt, Document] = {}  # those that are given the value
        self.expressions: set[ast.AST] = set()  # with every expression around them
        self._calls: set[ast.AST] = set()  # those that the stack itself is in
        for place in reversed(stack):
            if place.origin != "user" or place.document is None or place.node is None:
                continue
            self._calls.add(place.node)
            found: set[ast.AST] = set()
            is_returned = _Function(place.document, place.node, found, ends).returns_it()
            self.expressions |= found
            self.statements |= {x: place.document for x in found if isinstance(x, ast.stmt)}
            if not is_returned:
                break

    def reaches(self, stack: Sequence[Place]) -> bool:
        """Whether the call with this stack, or one that it runs inside, is given the value."""
        nodes = {place.node for place in stack} - self._calls
        for place in stack:
            if isinstance(getattr(place.node, "ctx", None), ast.Store):  # as in `x[0] = value`
                nodes.add(place.statement)
        return not self.expressions.isdisjoint(nodes)

    def calls(self) -> list[ast.Call]:
        """The calls that are given the value, or something that is made of it."""
        return [node for node in self.expressions - self._calls if isinstance(node, ast.Call)]


class _Function:
    """Follows the value through the variables of one function."""

    def __init__(
        self, document: Document, start: ast.AST, found: set[ast.AST], ends: Collection[str]
    ) -> None:
        self._ends = ends
        self._document = document
        self._start = start
        self._found = found
        self._names: set[str] = set()
        self._returned = False

    def returns_it(self) -> bool:
        index = self._document.index
        first = index.statement_of(self._start)
        function = index.function_of(self._start)
        self._add(self._start)
        statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt)]
        for statement in sorted(statements, key=syntax.start):
            is_below = syntax.start(statement) >= syntax.start(first)
            if is_below and index.function_of(statement) is function:
                self._read(statement)
        # A lambda's or a comprehension's frame returns whatever it computes.
        inner = (ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)
        around = self._document.ancestors(self._start)
        return self._returned or any(isinstance(node, inner) for node in around)

    def _add(self, node: ast.AST) -> None:
        for each in self._document.ancestors(node):
            if each is not self._start and syntax.called(each) in self._ends:
                return
            self._found.add(each)
            if isinstance(each, ast.stmt):
                return

    def _read(self, statement: ast.stmt) -> None:
        parts = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr)]
        for node in (node for part in parts for node in ast.walk(part)):
            if not isinstance(node, ast.Name | ast.Attribute):
                continue
            is_read = isinstance(node.ctx, ast.Load) or isinstance(statement, ast.AugAssign)
            if is_read and ast.unparse(node) in self._names:
                self._add(node)
        match statement:
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                self._bind(syntax.targets_of(statement), value)
            case ast.For(target=target, iter=value):
                self._bind(syntax.flatten(target), value)
            case ast.AugAssign(target=target) if statement in self._found:
                self._names.add(_variable(target))
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=holder, attr=method))):
                if method in _COLLECTORS and statement in self._found:
                    self._names.add(_variable(holder))
            case ast.Return() | ast.Expr(value=ast.Yield()):
                self._returned |= statement in self._found

    def _bind(self, targets: list[ast.expr], value: ast.expr) -> None:
        for target in targets:
            if value in self._found:
                self._names.add(_variable(target))
            elif not isinstance(target, ast.Subscript):
                self._names.discard(_variable(target))


def _variable(target: ast.expr) -> str:
    while isinstance(target, ast.Subscript):
        target = target.value
    return ast.unparse(target)
