"""A loop over one module's buffers can give the module a new tensor, by its name."""

from __future__ import annotations

import ast
import re

from inplace_magic.code import flow, syntax
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import NO_OTHER_READER, Rank, Repair

_OWN_BUFFERS = re.compile(r"(?:list\()?([\w.]+)\.named_buffers\(recurse=False\)\)?")


def repair(target: Target) -> Repair | None:
    if target.root is None or not target.is_statement:
        return None
    if target.saved_by is None or target.saved_by.runs_inside("checkpoint"):
        return None
    loop = flow.birth(target.document, target.node, target.key)
    if not isinstance(loop, ast.For):
        return None
    listed = _OWN_BUFFERS.fullmatch(ast.unparse(loop.iter))
    names = syntax.target_names(loop)
    if not listed or names[1:] != [target.key]:
        return None
    for context in target.contexts:
        held = target.others(context)
        if context.requires_grad or len(held) != 1 or "." not in held[0].name:
            return None
    found = changes.before(
        target.document,
        target.statement,
        f"{target.key} = {target.key}.clone()",
        f"setattr({listed[1]}, {names[0]}, {target.key})",
    )
    title = "give the module a new buffer to write to"
    size = target.contexts[0].base_bytes
    effect = "The buffer takes the same values, and backward gets those that were saved."
    return Repair("new-buffer", Rank.CLUMSY, title, found, size, effect, NO_OTHER_READER)
