"""Repairs at the write, which send it to a new tensor."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.code import syntax
from inplace_magic.fixes import changes, flow, out_of_place, proof
from inplace_magic.fixes.changes import Change
from inplace_magic.fixes.proof import Proof
from inplace_magic.fixes.repair import SAME_VALUES, Rank, Repair
from inplace_magic.fixes.target import Target

_OWN_BUFFERS = re.compile(r"(?:list\()?([\w.]+)\.named_buffers\(recurse=False\)\)?")


def repairs(target: Target) -> Iterator[Repair]:
    found = proof.of_rebinding(target)
    if found is None:
        yield from _replace_buffer(target)
        yield from _return_from_hook(target)
        return
    explanation = _explanation(target, found)
    size = max(s.nbytes if target.is_whole else s.base_bytes for s in target.scenes)
    if parts := _clone_every_part(target):
        rank = Rank.NATURAL if found.sole else Rank.LAST_RESORT
        whole = max(scene.base_bytes for scene in target.scenes)
        yield Repair("clone-parts", rank, "write to clones of the parts", parts, whole, explanation)
    if rewritten := out_of_place.rewrite(target):
        rank = Rank.NATURAL if found.sole else Rank.LAST_RESORT
        is_view = target.write.step.op.removesuffix("_") in out_of_place.VIEWS
        cost = 0 if is_view else size
        yield Repair(
            "out-of-place", rank, "make a new tensor instead", rewritten, cost, explanation
        )
    elif copied := clone_first(target):
        rank = Rank.CLUMSY if found.sole else Rank.LAST_RESORT
        title = f"write to a clone of `{target.name}`"
        yield Repair("clone-first", rank, title, copied, size, explanation)
    if target.document.source.library and (passed := clone_argument(target)):
        title = "pass the library a clone to write to"
        yield Repair("clone-argument", Rank.LAST_RESORT, title, passed, size, explanation)


def _clone_every_part(target: Target) -> tuple[Change, ...]:
    """PyTorch stopped at the first part of a `chunk`, and would refuse the writes to the others."""
    document, others = target.document, proof.siblings(target) - {target.key}
    written = {ast.unparse(syntax.chain(each)[-1]) for each in syntax.written_in(target.scope)}
    born = flow.birth(document, target.node, target.key)
    if not (target.fault.refusal and others & written and isinstance(born, ast.Assign)):
        return ()
    return (
        changes.wrap(document, born.value, "map(torch.Tensor.clone, ", ")")
        if target.scenes[0].knows_torch
        else ()
    )


def _replace_buffer(target: Target) -> Iterator[Repair]:
    """A loop over one module's buffers can give the module a new tensor, by its name."""
    loop = flow.birth(target.document, target.node, target.key) if target.root else None
    if not (isinstance(loop, ast.For) and target.is_statement and target.fault.saved):
        return
    listed = _OWN_BUFFERS.fullmatch(ast.unparse(loop.iter))
    names = [ast.unparse(each) for each in syntax.targets_of(loop)]
    if not listed or names[1:] != [target.key] or target.fault.saved.inside("utils/checkpoint"):
        return
    for scene in target.scenes:
        held = target.others(scene)
        if scene.requires_grad or len(held) != 1 or "." not in held[0].name:
            return
    code = f"{target.key} = {target.key}.clone()"
    found = changes.before(
        target.document, target.statement, code, f"setattr({listed[1]}, {names[0]}, {target.key})"
    )
    title = "give the module a new buffer to write to"
    yield Repair("new-buffer", Rank.CLUMSY, title, found, target.scenes[0].base_bytes)


def _return_from_hook(target: Target) -> Iterator[Repair]:
    """What a forward hook returns takes the place of the module's output."""
    scope, step = target.scope, target.write.step
    if not (isinstance(scope, syntax.Function) and step.place and target.is_statement):
        return
    caller = step.stack[step.stack.index(step.place) - 1]
    is_hook = caller.function.endswith("_call_impl.<locals>.inner") and scope.name != "forward"
    given = [name for name in syntax.parameters(scope) if name != "self"]
    if not (is_hook and given[2:] == [target.key] and scope.body == [target.statement]):
        return
    if not target.write.recorded or any(map(target.others, target.scenes)):
        return
    found = out_of_place.rewrite(target) or clone_first(target)
    returned = changes.after(target.document, target.statement, f"return {target.name}")
    if found:
        size, title = target.scenes[0].base_bytes, "return a new tensor from the hook"
        yield Repair("hook", Rank.NATURAL, title, (*found, returned), size)


def clone_first(target: Target) -> tuple[Change, ...]:
    if target.root is None:
        return changes.cloned(target.document, syntax.chain(target.written)[-1])
    if not target.is_statement:
        is_safe = out_of_place.only_result_is_used(target)
        return changes.cloned(target.document, target.root) if is_safe else ()
    return changes.before(
        target.document, target.statement, f"{target.name} = {target.name}.clone()"
    )


def clone_argument(target: Target) -> tuple[Change, ...]:
    """At the caller, for a function that writes to its parameter."""
    frames = target.scenes[0].frames
    caller = frames[1] if len(frames) > 1 else None
    if not (caller and caller.document and caller.origin == "user"):
        return ()
    argument = syntax.argument_for(target.scope, caller.node, target.key)
    if argument is None or flow.bindings(target.document, target.scope, target.key):
        return ()
    # What the function itself has saved would be saved from the clone.
    saved = target.fault.saved
    if saved and saved.user_place and saved.user_place.node is caller.node:
        return ()
    return () if isinstance(argument, ast.Constant) else changes.cloned(caller.document, argument)


def _explanation(target: Target, found: Proof) -> str:
    text = SAME_VALUES
    if target.fault.refusal:
        text = (
            f"`{target.name}` gets the new values, and the tensor that it came from is untouched."
        )
    if found.unread and not found.sole:
        names = ", ".join(f"`{name}`" for name in found.unread)
        text += f" The write no longer reaches {names}, which the code so far does not read again."
    return text
