"""A tensor that is only there to be filled needs no `requires_grad`."""

from __future__ import annotations

import ast

from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Rank, Repair


def repair(target: Target, made: ast.Call) -> Repair:
    """A tensor that is only there to be filled needs no `requires_grad`."""
    found = changes.without_keyword(target.document, made, "requires_grad")
    title = f"create `{target.name}` without `requires_grad`"
    effect = f"`{target.name}` joins the graph through what is written into it, and has no `.grad`."
    assumed = "that it is not meant to be trained"
    return Repair("table", Rank.NATURAL, title, found, 0, effect, assumed)
