"""What the graph's box for a call says about its op, its line and its variable."""

from __future__ import annotations

import ast
from typing import NamedTuple

from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.names import Names
from inplace_magic.code.source import Document, Place

_OPERATORS = {"__getitem__": "index", "__setitem__": "assign", "data": ".data ="}
_LONGEST_CALLEE = 40


class Caption(NamedTuple):
    """All that is the same for each run of a site."""

    op: str
    module: str = ""
    variable: str | None = None
    cited: tuple[tuple[Document, int], ...] = ()  # the lines outside torch, outermost first
    loops: tuple[int, ...] = ()  # which of the site's loops lie in those


def caption_of(site: Site, names: Names) -> Caption:
    places = {depth: place for depth, place in lines.places_of(site).items() if place.document}
    modules = lines.modules_of(site, names)
    return Caption(
        _op_text(site.op),
        module=str(modules[-1].path) if modules else "",
        variable=_assigned_name(places[max(places)]) if places else None,
        cited=tuple((place.document, place.line) for place in places.values() if place.document),
        loops=tuple(index for index, loop in enumerate(site.loops) if loop.depth in places),
    )


def called_name(call: Call) -> str | None:
    """`opt.step()` says more than the `addcdiv_` within it."""
    node = lines.locate(call).node
    if not isinstance(node, ast.Call):
        return None
    return f"{ast.unparse(node.func)[-_LONGEST_CALLEE:]}()"


def _op_text(op: str) -> str:
    if op in _OPERATORS:
        return _OPERATORS[op]
    return op.strip("_") if "__" in op else op


def _assigned_name(place: Place) -> str | None:
    """The variable that gets this very expression's value, or that the statement updates."""
    statement, node = place.statement, place.node
    if isinstance(statement, ast.AugAssign) and node is statement:
        return ast.unparse(statement.target)
    if isinstance(statement, ast.Assign):
        if node is statement.value and not isinstance(statement.targets[0], ast.Tuple):
            return ast.unparse(statement.targets[0])
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            return ast.unparse(node.value)
    return None
