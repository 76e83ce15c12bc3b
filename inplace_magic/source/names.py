"""What an expression names: the way to an object from a variable, or what an import has bound."""

from __future__ import annotations

import ast
import sys
from collections import ChainMap
from collections.abc import Mapping
from types import FunctionType, ModuleType

_MARK = "imported"  # an attribute of a `Name`, which so travels with the tree
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# For a name that nothing in sight binds, as after `from fastai.basics import *`.
_USUAL = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "np": "numpy",
    "numpy": "numpy",
    "math": "math",
}


class AccessPath(str):
    """Such as `model.layers[0].weight`. It is its own text, and it knows its parts."""

    owner: AccessPath | None = None  # None for a plain variable
    step: str = ""  # the attribute's name, or the item's key as code
    is_item: bool = False

    @classmethod
    def of(cls, node: ast.AST) -> AccessPath | None:
        """None unless the expression is a variable, or a chain of its attributes and items."""
        match node:
            case ast.Name(id=name):
                return cls(name)
            case ast.Attribute(value=value, attr=name) if owner := cls.of(value):
                return owner.attribute(name)
            case ast.Subscript(value=value, slice=key) if owner := cls.of(value):
                return owner.item(ast.unparse(key))
        return None

    def attribute(self, name: str) -> AccessPath:
        path = AccessPath(f"{self}.{name}")
        path.owner, path.step = self, name
        return path

    def item(self, key: str) -> AccessPath:
        path = AccessPath(f"{self}[{key}]")
        path.owner, path.step, path.is_item = self, key, True
        return path

    @property
    def lineage(self) -> list[AccessPath]:
        """Itself, then each of its owners."""
        if self.owner is None:
            return [self]
        return [self, *self.owner.lineage]

    @property
    def root(self) -> AccessPath:
        return self.lineage[-1]

    @property
    def container(self) -> AccessPath:
        """`self.states` for `self.states[0][1]`, and the path itself if it is no item."""
        return next(path for path in self.lineage if not path.is_item)

    @property
    def last_name(self) -> str:
        """`states` for `agent.states[0]`. A method says `self.states` for the same."""
        return self.container.step or str(self.container)

    @property
    def has_attribute(self) -> bool:
        return self.container.owner is not None

    @property
    def code(self) -> str:
        """As Python takes it: a `Sequential` registers its first layer as `net.0`."""
        if self.owner is None:
            return str(self)
        if self.is_item or self.step.isdigit():
            return f"{self.owner.code}[{self.step}]"
        return f"{self.owner.code}.{self.step}"

    def under(self, owner: str, other: AccessPath) -> AccessPath:
        """The same way, from `other` in place of this owner."""
        if self == owner or self.owner is None:
            return other
        above = self.owner.under(owner, other)
        return above.item(self.step) if self.is_item else above.attribute(self.step)


def path_of(node: ast.expr) -> str:
    """Such as `torch.nn.functional.relu` for `fn.relu`. Empty for what no import has bound."""
    if isinstance(node, ast.Attribute):
        owner = path_of(node.value)
        return owner and f"{owner}.{node.attr}"
    if isinstance(node, ast.Name):
        return getattr(node, _MARK, _USUAL.get(node.id, ""))
    return ""


def mark(tree: ast.Module, *, is_cell: bool) -> None:
    """Note on each name what it stands for. A cell also has the imports of those before it."""
    names = []
    waiting: list[tuple[ast.AST, ChainMap[str, str]]] = [(tree, ChainMap())]
    while waiting:
        node, bound = waiting.pop()
        for name, path in bound_by(node):
            if not path or name not in bound.maps[0]:  # a name that is also assigned to is none
                bound[name] = path
        if isinstance(node, ast.Name):
            names.append((node, bound))
        if isinstance(node, _SCOPES):
            bound = bound.new_child()
        waiting += ((child, bound) for child in ast.iter_child_nodes(node))
    shell: Mapping[str, object] = vars(sys.modules["__main__"]) if is_cell else {}
    for node, bound in names:
        if node.id in bound:
            setattr(node, _MARK, bound[node.id])
        elif node.id in shell:
            setattr(node, _MARK, _path_of_object(shell[node.id]))


def bound_by(node: ast.AST) -> list[tuple[str, str]]:
    """Each name with its path, which is empty unless it is imported."""
    match node:
        case ast.Import(names=aliases):
            return [_of_module(alias) for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            package = "." * level + (module or "")
            return [(alias.asname or alias.name, f"{package}.{alias.name}") for alias in aliases]
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return [(name, "")]
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [(name, "")]
    return []


def _of_module(alias: ast.alias) -> tuple[str, str]:
    if alias.asname:
        return alias.asname, alias.name
    package = alias.name.partition(".")[0]
    return package, package


def _path_of_object(value: object) -> str:
    if issubclass(type(value), ModuleType):
        return str(vars(value).get("__name__", ""))
    if issubclass(type(value), type | FunctionType):
        module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
        return "" if module == "__main__" else f"{module}.{name}"
    return ""
