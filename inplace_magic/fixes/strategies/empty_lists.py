"""Empty the lists that a loss was made from, once its step is done."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.causes import NeverEmptied
from inplace_magic.fixes.repair import Choice
from inplace_magic.fixes.training import backward_call, schedule
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.quantities import listed

_EFFECT = (
    "Each step then learns from the items that were added since the last, and no older ones. If "
    "you need the items afterwards, keep detached ones in another list."
)


def choice(cause: NeverEmptied) -> Choice:
    title = f"empty {listed([f'`{name}`' for name in cause.lists.names])} after each step"
    rewrite = _rewritten(cause)
    edit = rewrite.finish(title, _EFFECT) if rewrite else None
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
    if reuse.loop is None or _is_read_afterwards(document, reuse.loop, names):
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


def _is_read_afterwards(document: Document, loop: ast.stmt, names: tuple[str, ...]) -> bool:
    """Then it is a log too."""
    every = effects.statements_in(document.index.scope_of(loop))
    return any(_reads_any(each, names) for each in every if syntax.start(each) >= syntax.end(loop))


def _reads_any(statement: ast.stmt, names: tuple[str, ...]) -> bool:
    return effects.any_within(effects.reads(statement), names)
