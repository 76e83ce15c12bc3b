"""Send the write to a new tensor, where no other name needs to see it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.code import flow, syntax
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes, out_of_place, proof
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.repair import SAME_VALUES, Rank, Repair
from inplace_magic.fixes.strategies import hook_result, new_buffer


def repairs(target: Target) -> Iterator[Repair]:
    found = proof.of_rebinding(target)
    if found is None:
        # Somebody else needs the new tensor, and these two can hand it over.
        yield from filter(None, (new_buffer.repair(target), hook_result.repair(target)))
        return
    explanation = _explanation(target, found)
    natural, clumsy = Rank.LAST_RESORT, Rank.LAST_RESORT
    if found.sole:
        natural, clumsy = Rank.NATURAL, Rank.CLUMSY
    size = whole = max(context.base_bytes for context in target.contexts)
    if target.is_whole:
        size = max(context.nbytes for context in target.contexts)
    if parts := _clone_every_part(target):
        title = "write to clones of the parts"
        yield Repair("clone-parts", natural, title, parts, whole, explanation)
    if rewritten := out_of_place.rewrite(target):
        is_view = target.write.call.op.removesuffix("_") in out_of_place.VIEWS
        title, cost = "make a new tensor instead", 0 if is_view else size
        yield Repair("out-of-place", natural, title, rewritten, cost, explanation)
    elif copied := out_of_place.clone_first(target):
        title = f"write to a clone of `{target.name}`"
        yield Repair("clone-first", clumsy, title, copied, size, explanation)
    if target.document.source.library:
        title, passed = "pass the library a clone to write to", out_of_place.clone_argument(target)
        yield Repair("clone-argument", Rank.LAST_RESORT, title, passed, size, explanation)


def _clone_every_part(target: Target) -> Changes:
    """PyTorch stopped at the first part of a `chunk`, and would refuse the writes to the others."""
    if not (target.refusal and target.contexts[0].knows_torch):
        return ()
    others = proof.siblings(target) - {target.key}
    born = flow.birth(target.document, target.node, target.key)
    if not (isinstance(born, ast.Assign) and others & syntax.written_names(target.scope)):
        return ()
    return changes.wrap(target.document, born.value, "map(torch.Tensor.clone, ", ")")


def _explanation(target: Target, found: proof.Proof) -> str:
    text = SAME_VALUES
    if target.refusal:
        text = (
            f"`{target.name}` gets the new values, and the tensor that it came from is untouched."
        )
    if found.unread and not found.sole:
        names = ", ".join(f"`{name}`" for name in found.unread)
        text += f" The write no longer reaches {names}, which the code so far does not read again."
    return text
