"""A tensor that is only there to be filled needs no `requires_grad`."""

from __future__ import annotations

from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes, leaf_intent
from inplace_magic.fixes.repair import Rank, Repair


def repair(target: Target) -> Repair | None:
    made = leaf_intent.table_creation(target)
    if made is None:
        return None
    found = changes.without_keyword(target.document, made, "requires_grad")
    if not found:
        return None
    title = f"create `{target.name}` without `requires_grad`"
    effect = f"`{target.name}` joins the graph through what is written into it, and has no `.grad`."
    return Repair(
        "table", Rank.NATURAL, title, found, 0, effect, "that it is not meant to be trained"
    )
