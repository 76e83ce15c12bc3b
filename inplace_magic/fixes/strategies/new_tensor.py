"""Send the write to a new tensor, where no other name needs to see it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.code import flow, syntax
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes, out_of_place, proof
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.repair import NO_OTHER_READER, Attempts, Rank, Repair
from inplace_magic.fixes.strategies import hook_result, new_buffer


def repairs(target: Target, attempt: Attempts) -> Iterator[Repair | None]:
    found = attempt(proof.of_rebinding, target)
    if found is None:
        # Somebody else needs the new tensor, and these two can hand it over.
        yield attempt(new_buffer.repair, target)
        yield attempt(hook_result.repair, target)
        return
    words = _explanation(target) + found.effect, NO_OTHER_READER
    natural, clumsy = found.rank, max(found.rank, Rank.CLUMSY)
    size = whole = max(context.base_bytes for context in target.contexts)
    if target.is_whole:
        size = max(context.nbytes for context in target.contexts)
    if parts := _clone_every_part(target):
        title = "write to clones of the parts"
        yield attempt(Repair, "clone-parts", natural, title, parts, whole, *words)
    if rewritten := out_of_place.rewrite(target):
        is_view = target.write.call.op.removesuffix("_") in out_of_place.VIEWS
        title, cost = "make a new tensor instead", 0 if is_view else size
        assumed = NO_OTHER_READER
        if _has_variable_operands(target):
            assumed += f", and that no operand ever has a wider dtype than `{target.name}`"
        yield attempt(Repair, "out-of-place", natural, title, rewritten, cost, words[0], assumed)
    else:
        title, copied = (
            f"write to a clone of `{target.name}`",
            attempt(out_of_place.clone_first, target),
        )
        yield attempt(Repair, "clone-first", clumsy, title, copied or (), size, *words)
    if target.document.source.library:
        title, passed = "pass the library a clone to write to", out_of_place.clone_argument(target)
        yield attempt(
            Repair, "clone-argument", max(natural, Rank.LAST_RESORT), title, passed, size, *words
        )


def _has_variable_operands(target: Target) -> bool:
    node = target.node
    if isinstance(node, ast.AugAssign):
        operands = [node.value]
    else:
        operands = []
        if isinstance(node, ast.Call) and syntax.receiver(node):
            operands = [*node.args, *(keyword.value for keyword in node.keywords)]
    return any(isinstance(part, ast.Name) for each in operands for part in ast.walk(each))


def _clone_every_part(target: Target) -> Changes:
    """PyTorch stopped at the first part of a `chunk`, and would refuse the writes to the others."""
    if not (target.refusal and target.contexts[0].knows_torch):
        return ()
    others = proof.siblings(target) - {target.key}
    born = flow.birth(target.document, target.node, target.key)
    if not (isinstance(born, ast.Assign) and others & syntax.written_names(target.scope)):
        return ()
    return changes.wrap(target.document, born.value, "map(torch.Tensor.clone, ", ")")


def _explanation(target: Target) -> str:
    if target.refusal:
        return (
            f"`{target.name}` gets the new values, and the tensor that it came from is untouched."
        )
    return "The same values go to a new tensor, and backward gets those that were saved."
