"""Empty the lists that a loss was made from, once its step is done."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.code.source import Document
from inplace_magic.diagnose.causes.graphs import NeverEmptied
from inplace_magic.fixes.repair import Attempts, Choice, Declined, known, source_of
from inplace_magic.fixes.training import backward_call, schedule
from inplace_magic.fixes.training.rewrite import Rewrite
from inplace_magic.quantities import in_backticks

_EFFECT = (
    "Each step then learns from the items that were added since the last, and no older ones. If "
    "you need the items afterwards, keep detached ones in another list."
)


def choice(cause: NeverEmptied, attempt: Attempts) -> Choice:
    """Empties the lists that a loss was made from, once its step is done."""
    title = f"empty {in_backticks(cause.lists.names)} after each step"
    words = f"{_EFFECT} Do the same for any other list that is filled along with them."
    return attempt(_rewritten, cause, title) or Choice.in_words(title, words)


def _rewritten(cause: NeverEmptied, title: str) -> Choice:
    reuse, names = cause.reuse, cause.lists.names
    if not cause.lists.is_complete:
        raise Declined("a list that is filled along with it has no name in the loop")
    document, backward = source_of(reuse.place)
    if _is_read_afterwards(document, known(reuse.loop), names):
        raise Declined("the list is read after the loop")
    anchor = backward
    for statement in schedule.following(document, backward):
        is_beside = statement in flow.block_of(document, backward)
        if _reads_any(statement, names) and not is_beside:
            raise Declined("the list is read outside the block of the backward")
        if is_beside and (schedule.trains(statement) or _reads_any(statement, names)):
            anchor = statement
    rewrite = Rewrite()
    rewrite.change(backward_call.drop_retain(reuse))
    rewrite.insert_after(document, anchor, [f"{name}.clear()" for name in names])
    return rewrite.finish(title, _EFFECT)


def _is_read_afterwards(document: Document, loop: ast.stmt, names: tuple[AccessPath, ...]) -> bool:
    """Then it is a log too."""
    every = effects.statements_in(document.index.scope_of(loop))
    return any(_reads_any(each, names) for each in every if syntax.start(each) >= syntax.end(loop))


def _reads_any(statement: ast.stmt, names: tuple[AccessPath, ...]) -> bool:
    return effects.any_within(effects.reads(statement), names)
