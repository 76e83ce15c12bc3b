"""The way to an object from a variable, as the run found it or as the source spells it."""

from __future__ import annotations

import ast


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
