"""The index of one document: its scopes, and where each variable is bound and read.

A variable is a name, an attribute or an item, spelled as `ast.unparse` spells it.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

from inplace_magic.source import syntax

Scope = syntax.Function | ast.Lambda | ast.ClassDef | ast.Module

_ITEM = "[]"
_Node = TypeVar("_Node", bound=ast.AST)


class BindingIndex:
    """Answers questions about one syntax tree. Each table is built when it is first needed."""

    def __init__(self, parents: dict[ast.AST, ast.AST]) -> None:
        self._parents = parents
        self._uses: dict[str, dict[ast.AST, list[ast.expr]]] = {}  # by each node around them
        self._nodes: dict[type, list[Any]] = {}

    def nodes(self, kind: type[_Node]) -> list[_Node]:
        """All of this kind, outermost first."""
        if kind not in self._nodes:
            self._nodes[kind] = [node for node in self._parents if isinstance(node, kind)]
        return self._nodes[kind]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node itself, then each one around it."""
        current: ast.AST | None = node
        while current is not None:
            yield current
            current = self._parents.get(current)

    def is_inside(self, node: ast.AST, outer: ast.AST) -> bool:
        return outer in self.ancestors(node)

    def scope_of(self, node: ast.AST) -> Scope:
        """The innermost scope around the node. A definition is not its own scope."""
        return next(n for n in self.ancestors(self._parents[node]) if isinstance(n, Scope))

    def function_of(self, node: ast.AST) -> syntax.Function | ast.Module:
        """The `def` around the node, or else the module."""
        return next(n for n in self.ancestors(node) if isinstance(n, syntax.Function | ast.Module))

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(around for around in self.ancestors(node) if isinstance(around, ast.stmt))

    def class_around(self, node: ast.AST) -> str:
        """The name of the innermost class. Empty if there is none."""
        return next((n.name for n in self.ancestors(node) if isinstance(n, ast.ClassDef)), "")

    def calls_around(self, node: ast.AST) -> list[ast.Call]:
        """Innermost first."""
        return [around for around in self.ancestors(node) if isinstance(around, ast.Call)]

    def calls_of(self, *names: str) -> list[ast.Call]:
        """The calls whose callee ends in one of these names."""
        return [call for call in self.nodes(ast.Call) if syntax.called(call) in names]

    def calls_in(self, scope: ast.AST) -> list[ast.Call]:
        """Those of this very scope."""
        return [call for call in syntax.nodes_in(scope, ast.Call) if self.scope_of(call) is scope]

    def captured_in(self, scope: ast.AST) -> set[str]:
        """The names that a function within this scope takes from outside itself."""
        found = set()
        for node in syntax.nodes_in(scope, ast.Name):
            inner = self.scope_of(node)
            if inner is not scope and not self.is_own(inner, node.id):
                found.add(node.id)
        return found

    def runs_once(self, node: ast.AST) -> bool:
        """Whether no loop or function lies around it, and it is none itself."""
        repeats = syntax.Function | ast.Lambda | ast.For | ast.While | ast.comprehension
        return not any(isinstance(around, repeats) for around in self.ancestors(node))

    def bindings(self, scope: ast.AST, name: str) -> list[ast.AST]:
        """The nodes that bind the variable in this very scope, in the order of the text."""
        return list(self._bindings.get((scope, name), ()))

    def last_binding(self, node: ast.AST, name: str) -> ast.Assign | ast.For | None:
        """The nearest assignment or loop above the node in its function. It may not have run."""
        for binding in reversed(self.bindings(self.function_of(node), name)):
            if isinstance(binding, ast.Assign) and syntax.end(binding.value) <= syntax.start(node):
                return binding
            if isinstance(binding, ast.For) and syntax.end(binding.iter) <= syntax.start(node):
                return binding
        return None

    def uses(self, within: ast.AST, name: str) -> list[ast.expr]:
        """Each place that reads the variable. An augmented assignment reads its target."""
        if name not in self._uses:
            self._uses[name] = defaultdict(list)
            for use in self._like(name):
                if ast.unparse(use) == name:
                    for around in self.ancestors(use):
                        self._uses[name][around].append(use)
        return list(self._uses[name].get(within, ()))

    def reads_ending(self, ending: str) -> list[ast.expr]:
        """Each place that loads a variable with this ending, such as `.state`, whoever owns it."""
        found = []
        for read in self._like(ending):
            is_load = isinstance(getattr(read, "ctx", None), ast.Load)
            if is_load and ast.unparse(read).endswith(ending):
                found.append(read)
        return found

    def is_own(self, scope: ast.AST, name: str) -> bool:
        """Whether the name is a parameter of this scope, or a local variable of it."""
        if not name.isidentifier() or self.is_declared(scope, name):
            return False
        return name in syntax.every_parameter(scope) or (scope, name) in self._bindings

    def is_declared(self, scope: ast.AST, name: str) -> bool:
        """Whether a `global` or a `nonlocal` in this scope has the name."""
        declarations = self.nodes(ast.Global) + self.nodes(ast.Nonlocal)
        return any(name in each.names and self.is_inside(each, scope) for each in declarations)

    def definitions(self, name: str) -> list[syntax.Function]:
        """The functions and methods of this name."""
        functions = (node for node in self._parents if isinstance(node, syntax.Function))
        return [function for function in functions if function.name == name]

    def is_local(self, scope: ast.AST, name: str) -> bool:
        """Whether an assignment in this scope binds the very variable that the scope reads."""
        return isinstance(scope, ast.Module) or self.is_own(scope, name)

    def _like(self, name: str) -> list[ast.expr]:
        """The reads of variables whose last part is the same."""
        if name.endswith("]"):
            return self._reads.get(_ITEM, [])
        return self._reads.get(name.rpartition(".")[2], [])

    @functools.cached_property
    def _bindings(self) -> dict[tuple[ast.AST, str], list[ast.AST]]:
        found: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        for node in sorted(filter(syntax.targets_of, self._parents), key=syntax.span):
            for name in set(syntax.target_names(node)):
                found[self.scope_of(node), name].append(node)
        return dict(found)

    @functools.cached_property
    def _reads(self) -> dict[str, list[ast.expr]]:
        """By the last part of the variable, since spelling out all of a large file's is slow."""
        found: dict[str, list[ast.expr]] = defaultdict(list)
        for node, parent in self._parents.items():
            if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
                continue
            if isinstance(node.ctx, ast.Load) or isinstance(parent, ast.AugAssign):
                found[getattr(node, "id", None) or getattr(node, "attr", _ITEM)].append(node)
        return dict(found)
