"""A loop over one module's buffers can give the module a new tensor, by its name."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import NO_OTHER_READER, Declined, Rank, Repair, Unfit


def repair(target: Target) -> Repair:
    """A loop over one module's buffers can give the module a new tensor, by its name."""
    loop = flow.birth(target.document, target.node, target.key)
    module = _whose_buffers(loop.iter) if isinstance(loop, ast.For) else None
    names = syntax.target_names(loop) if loop else []
    if module is None or names[1:] != [target.key] or not target.is_statement:
        raise Unfit("the write is not in a loop over one module's buffers")
    if target.saved_by is None or target.saved_by.runs_inside("checkpoint"):
        raise Declined("a checkpoint may look the buffer up again in backward")
    for context in target.contexts:
        held = target.others(context)
        if context.requires_grad or len(held) != 1 or not held[0].name.has_attribute:
            raise Declined("the module is not alone in holding the buffer")
    found = changes.before(
        target.document,
        target.statement,
        f"{target.key} = {target.key}.clone()",
        f"setattr({module}, {names[0]}, {target.key})",
    )
    title = "give the module a new buffer to write to"
    size = target.contexts[0].base_bytes
    effect = "The buffer takes the same values, and backward gets those that were saved."
    return Repair("new-buffer", Rank.CLUMSY, title, found, size, effect, NO_OTHER_READER)


def _whose_buffers(values: ast.expr) -> AccessPath | None:
    match values:
        case ast.Call(func=ast.Name(id="list"), args=[inner]):
            return _whose_buffers(inner)
        case ast.Call(args=[], keywords=[ast.keyword("recurse", ast.Constant(False))]):
            if syntax.called(values) == "named_buffers":
                return effects.receiver_of(values)
    return None
