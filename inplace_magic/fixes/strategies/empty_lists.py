"""Empty the lists that a loss was made from, once its step is done."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow
from inplace_magic.diagnose.causes import NeverEmptied
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.training import backward_call, schedule
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.quantities import listed

_EFFECT = "Each step then learns from the items that were added since the last, and no older ones."


def choice(cause: NeverEmptied) -> Choice:
    title = f"empty {listed([f'`{name}`' for name in cause.lists.names])} after each step"
    rewrite = _rewritten(cause)
    edit = rewrite.finish(title, f"{_EFFECT} Keep a log in a list of its own.") if rewrite else None
    return edit or Choice.in_words(
        title, f"{_EFFECT} Do the same for any other list that is filled along with them."
    )


def _rewritten(cause: NeverEmptied) -> Rewrite | None:
    reuse, names = cause.reuse, cause.lists.names
    if reuse.depth is None or not cause.lists.is_complete:
        return None
    place = reuse.graph.backward.source_frames[reuse.depth]
    document, backward = place.document, place.statement
    if document is None or backward is None:
        return None
    anchor = backward
    for statement in schedule.following(document, backward):
        is_beside = statement in flow.block_of(document, backward)
        if _reads_any(statement, names) and not is_beside:
            return None
        if is_beside and (schedule.trains(statement) or _reads_any(statement, names)):
            anchor = statement
    rewrite = Rewrite()
    rewrite.change(backward_call.drop_retain(reuse))
    rewrite.insert_after(document, anchor, [f"{name}.clear()" for name in names])
    return rewrite


def _reads_any(statement: ast.stmt, names: tuple[str, ...]) -> bool:
    return effects.any_within(effects.reads(statement), names)
