"""What the user calls the tensor, at the line that saved it and at the line that wrote to it."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from inplace_magic.carrier import carrier_of
from inplace_magic.code.syntax import (
    assigned_names,
    is_in_place,
    is_variable,
    receiver,
    shared_with,
)
from inplace_magic.diagnose import aliases
from inplace_magic.trace import Fault, Step

MAX_NAME = 48


@dataclass(frozen=True)
class Variables:
    name: str | None  # the one to lead with
    saved: str | None = None
    written: str | None = None
    links: tuple[aliases.Link, ...] = ()  # how the two came to share memory
    carrier: str | None = None  # took an older graph into a newer one

    @classmethod
    def of(cls, fault: Fault) -> Variables:
        carrier = carrier_of(fault)
        if fault.kind == "freed-graph":
            return cls(carrier, carrier=carrier)
        facts = fault.tensor
        known = (*facts.names, *facts.aliases) if facts else ()
        write = fault.writes[0].step if fault.writes else None
        written = _written(write, known) if write else None
        saved = _saved(fault, (*known, written or "")) if fault.saved else None
        member = next((name for name in known if "." in name), None)
        if facts and facts.owner and member and (saved is None or saved.startswith("self")):
            saved = member
            written = member if written and written.startswith("self.") else written
        elif fault.saved is None and fault.refusal is None and facts and facts.names:
            saved = written if written in facts.names else facts.names[0]
        links: tuple[aliases.Link, ...] = ()
        if write and written and written != saved:
            links = aliases.between(written, write, saved, fault.saved, known)
        name = (written if fault.refusal else saved) or written
        name = name or next(iter((*known, *_holders(fault))), None)
        name = name if name and len(name) <= MAX_NAME else None
        return cls(name, saved, written, links, carrier)


def _holders(fault: Fault) -> list[str]:
    """The names that it had at the write, whose functions may have returned by now."""
    scenes = fault.writes[0].scenes if fault.writes else ()
    return [holder.name for scene in scenes for holder in scene.holders if holder.same]


def _written(step: Step, known: tuple[str, ...]) -> str | None:
    target = _target(step)
    if target is None:
        return None
    inner: ast.expr | None = target
    while inner is not None:
        target = inner
        if ast.unparse(target) in known:
            break
        inner = shared_with(target)
    return ast.unparse(target) if is_variable(target) else None


def _target(step: Step) -> ast.expr | None:
    node = step.node
    if isinstance(node, ast.Expr):
        node = node.value
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Assign):
        return node.targets[0]
    if isinstance(node, ast.Subscript | ast.Attribute):
        return node
    if not isinstance(node, ast.Call):
        return None
    keywords = {keyword.arg: keyword.value for keyword in node.keywords}
    if "out" in keywords:
        return keywords["out"]
    by_module = bool(step.modules) and step.modules[-1].inplace
    first = next(iter(node.args), None)
    if is_in_place(node):
        return receiver(node) or first
    return first if "inplace" in keywords or by_module else None


def _saved(fault: Fault, known: tuple[str, ...]) -> str | None:
    place = fault.saved.place if fault.saved else None
    if place is None or place.node is None:
        return None
    node, statement = place.node, place.statement
    if isinstance(statement, ast.Assign) and statement.value is node:
        assigned = assigned_names(statement)
        if fault.is_result and len(assigned) == 1:
            return assigned[0]
        if fault.is_result or fault.slot == "indices":
            return next((name for name in assigned if name in known), None)
    if fault.is_result and not (fault.saved and fault.saved.op.endswith("_")):
        return None
    parts = (ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.expr))
    return next((part for part in parts if part in known), None)
