"""Where a value goes in the source, once it has left torch as a number or an array."""

import ast
from collections.abc import Collection, Sequence

from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document, Place
from inplace_magic.source.names import AccessPath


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
        self._ends = ends
        for place in reversed(stack):
            if place.origin != "user" or place.document is None or place.node is None:
                continue
            self._calls.add(place.node)
            if not self._is_returned(place.document, place.node):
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

    def _is_returned(self, document: Document, start: ast.AST) -> bool:
        """Follows the value through the variables of one function."""
        first = document.index.statement_of(start)
        self._add(document, start, start)
        names: set[AccessPath] = set()
        # A lambda's or a comprehension's frame returns whatever it computes.
        around = document.index.ancestors(start)
        is_returned = any(isinstance(node, ast.Lambda | flow.Comprehension) for node in around)
        for statement in flow.statements_in(document.index.function_of(start)):
            if syntax.start(statement) < syntax.start(first):
                continue
            header = flow.header_of(statement)
            for name in names:
                for use in set(document.index.uses(statement, name)) & set(ast.walk(header)):
                    self._add(document, use, start)
            if statement in self.statements:
                names |= flow.changes(header)
                is_yielded = isinstance(getattr(statement, "value", None), ast.Yield)
                is_returned |= is_yielded or isinstance(statement, ast.Return)
            else:
                names -= flow.binds(header)
        return is_returned

    def _add(self, document: Document, use: ast.AST, start: ast.AST) -> None:
        for node in document.index.ancestors(use):
            if node is not start and syntax.called(node) in self._ends:
                return
            self.expressions.add(node)
            if isinstance(node, ast.stmt):
                self.statements[node] = document
                return
