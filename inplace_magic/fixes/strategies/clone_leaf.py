"""Let a write that is a part of the forward pass go to a clone of the leaf."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.code import flow, syntax
from inplace_magic.diagnose.causes.writes import InplaceFlag
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes, examples, out_of_place
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.repair import Attempts, Declined, Rank, Repair, Unfit, source_of
from inplace_magic.report import Fix

_EFFECT = "The leaf keeps its values, and its gradient passes through the write."
_ASSUMED = "that the write is a step of the forward pass, and is not meant to change the leaf"


def repairs(target: Target, attempt: Attempts) -> Iterator[Repair | None]:
    """For a write that is a part of the forward pass."""
    size = max(context.base_bytes for context in target.contexts)
    way, title, found = "out-of-place", "make a new tensor instead", out_of_place.rewrite(target)
    if not found:
        way, title = "clone-first", f"write to a clone of `{target.name}`"
        found = attempt(_clone_once, target) or ()
    yield attempt(Repair, way, Rank.NATURAL, title, found, size, _EFFECT, _ASSUMED)
    if target.document.source.library:
        title, passed = "pass the library a clone to write to", out_of_place.clone_argument(target)
        yield attempt(Repair, "clone-argument", Rank.COPY, title, passed, size, _EFFECT, _ASSUMED)


def for_a_layer(flag: InplaceFlag) -> Repair:
    """A container of torch's hands the leaf on to a layer with `inplace=True`."""
    call, contexts = flag.write.call, flag.write.contexts
    document, _ = source_of(call.place)
    in_sequence = len(call.modules) > 1 and call.modules[-2].kind == "Sequential"
    if not (flag.module and contexts and in_sequence and isinstance(call.node, ast.Call)):
        raise Unfit("the leaf is written to by code that is not the user's")
    names = {holder.name for holder in contexts[0].holders}
    for given in call.node.args[:1]:
        if not names.isdisjoint(map(ast.unparse, syntax.chain(given))):
            title = f"give the {flag.module.kind} a clone to write to"
            found, size = changes.cloned(document, given), contexts[0].nbytes
            return Repair("clone-argument", Rank.NATURAL, title, found, size, _EFFECT, _ASSUMED)
    raise Declined("the leaf is not what this line passes to the `Sequential`")


def advice(target: Target) -> Fix:
    name, code = target.name, examples.code(target.write.call.place)
    return examples.advice(
        f"if this is a step of the forward pass, write to a clone of `{name}`",
        f"`{name}` keeps its old values, and its gradient passes through the write.",
        f"changed = {name}.clone()  # and use this from here on",
        re.sub(rf"(?<![\w.]){re.escape(name)}(?![\w]|\.grad)", "changed", code),
    )


def _clone_once(target: Target) -> Changes:
    """Ahead of the loops that the variable was bound before."""
    document = target.document
    bindings = document.index.bindings(target.scope, target.key)
    outermost = None
    for loop in flow.loops_around(document, target.node):
        if any(syntax.contains(loop, binding) for binding in bindings):
            break
        outermost = loop
    if isinstance(outermost, ast.stmt):
        return changes.before(document, outermost, f"{target.name} = {target.name}.clone()")
    return out_of_place.clone_first(target)
