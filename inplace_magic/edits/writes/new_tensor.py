"""Send the write to a new tensor, where no other name needs to see it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.diagnose.target import Target
from inplace_magic.edits import changes
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.repair import NO_OTHER_READER, Attempts, Declined, Rank, Repair, Unfit
from inplace_magic.edits.writes import out_of_place, proof
from inplace_magic.source import flow, syntax
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import MODULE_HOOKS


def repairs(target: Target, attempt: Attempts) -> Iterator[Repair | None]:
    found = attempt(proof.of_rebinding, target)
    if found is None:
        # Somebody else needs the new tensor, and these two can hand it over.
        yield attempt(_new_buffer, target)
        yield attempt(_hook_result, target)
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


def _new_buffer(target: Target) -> Repair:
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
                return flow.receiver_of(values)
    return None


def _hook_result(target: Target) -> Repair:
    """What a forward hook returns takes the place of the module's output."""
    if not (target.is_statement and _is_all_of_a_hook(target) and target.write.recorded):
        raise Unfit("the write is not all that a forward hook does")
    if any(target.others(context) != [MODULE_HOOKS] for context in target.contexts):
        raise Declined("something besides the hook holds the module's output")
    found = out_of_place.rewrite(target) or out_of_place.clone_first(target)
    returned = changes.after(target.document, target.statement, f"return {target.name}")
    size, title = target.contexts[0].base_bytes, "return a new tensor from the hook"
    effect = "The module's caller gets the same values, and backward gets those that were saved."
    return Repair("hook", Rank.NATURAL, title, (*found, returned), size, effect, NO_OTHER_READER)


def _is_all_of_a_hook(target: Target) -> bool:
    """Whether a forward hook does nothing but write to the output that it is given."""
    scope, call = target.scope, target.write.call
    if not isinstance(scope, syntax.Function) or scope.name == "forward" or call.place is None:
        return False
    if call.stack.index(call.place) - 1 not in call.depths_of("module-hooks"):
        return False
    given = [name for name in syntax.parameters(scope) if name != "self"]
    return given[2:] == [target.key] and scope.body == [target.statement]
