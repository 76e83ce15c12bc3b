"""A write as it stands in the source: what it writes to, and through which variable."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from inplace_magic.code import syntax
from inplace_magic.code.source import Document
from inplace_magic.fixes import changes, flow
from inplace_magic.trace import Fault, Holder, Scene, Write


@dataclass(frozen=True)
class Target:
    fault: Fault
    write: Write
    document: Document
    node: ast.expr | ast.stmt  # the call, the assigned subscript or the augmented assignment
    written: ast.expr  # `x[0]` in `x[0] += 1`
    root: ast.expr | None  # the variable that held the tensor: `x`. None for a temporary

    @classmethod
    def of(cls, fault: Fault) -> Target | None:
        """The first write, after which the saved tensor is lost whatever the others do."""
        write = fault.writes[0] if fault.writes else None
        place = write.step.place if write else None
        if not (write and write.scenes and place and place.document and place.node):
            return None
        node = place.node.value if isinstance(place.node, ast.Expr) else place.node
        written = _written(node, write)
        if written is None:
            return None
        parts = syntax.chain(written)
        held = (part for part in parts if all(_holder(part, node, s) for s in write.scenes))
        root = next(held, None)
        if root is None and syntax.is_variable(parts[-1]):
            return None
        return cls(fault, write, place.document, node, written, root)

    @property
    def statement(self) -> ast.stmt:
        return flow.statement_of(self.document, self.node)

    @property
    def scope(self) -> flow.Scope:
        return flow.scope_of(self.document, self.node)

    @property
    def key(self) -> str:
        """The variable, spelled as the syntax tree spells it."""
        return ast.unparse(self.root) if self.root else ""

    @property
    def name(self) -> str:
        """The variable, spelled as the user did."""
        return changes.text_of(self.document, self.root or self.written)

    @property
    def is_whole(self) -> bool:
        """Whether it writes to the variable's own tensor, and not to a view that it takes."""
        parts = syntax.chain(self.written)
        return all(map(syntax.is_in_place, parts[: parts.index(self.root) if self.root else -1]))

    @property
    def is_statement(self) -> bool:
        """Whether the write is all that its statement is there for."""
        statement = self.statement
        if isinstance(statement, ast.Expr):
            parts = syntax.chain(statement.value)
            return self.node in parts and all(
                map(syntax.is_in_place, parts[: parts.index(self.node)])
            )
        return self.node in (statement, *syntax.bound_or_updated(statement))

    @property
    def scenes(self) -> tuple[Scene, ...]:
        return self.write.scenes

    def others(self, scene: Scene) -> list[Holder]:
        own = _holder(self.root, self.node, scene) if self.root else None
        return [holder for holder in scene.holders if holder is not own]


def _written(node: ast.AST, write: Write) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript | ast.Attribute):
        return node
    if not isinstance(node, ast.Call):
        return None
    keywords = {each.arg: each.value for each in node.keywords}
    first = next(iter(node.args), None)
    if "out" in keywords:
        return keywords["out"]
    if syntax.called(node) == write.step.op and syntax.is_in_place(node):
        return syntax.receiver(node) or first
    by_flag = syntax.called(node) == write.step.op and "inplace" in keywords
    return first if by_flag or calls_in_place_module(write) else None


def calls_in_place_module(write: Write) -> bool:
    """Whether the line itself calls a module with `inplace=True`, and not a container of one."""
    step = write.step
    return len(step.forwards_below) == 1 and bool(step.modules) and step.modules[-1].inplace


def _holder(part: ast.expr, node: ast.AST, scene: Scene) -> Holder | None:
    pattern = re.escape(ast.unparse(part))
    # `states[i] += …` on a list: the run has shown which item that was.
    is_updated = isinstance(node, ast.AugAssign) and part is node.target
    if is_updated and isinstance(part, ast.Subscript) and isinstance(part.slice, ast.Name):
        pattern = re.escape(ast.unparse(part.value)) + r"\[[^\]]+\]"
    near = (each for each in scene.holders if each.depth in (0, None))
    matches = [each for each in near if re.fullmatch(pattern, each.name)]
    return min(matches, key=lambda each: (each.depth is None, not each.same), default=None)
