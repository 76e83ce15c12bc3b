"""Let a write that is a part of the forward pass go to a clone of the leaf."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.code import flow, syntax
from inplace_magic.diagnose.causes import InplaceFlag
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import assumptions, changes, examples, out_of_place
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.repair import Rank, Repair
from inplace_magic.report import Fix

_EFFECT = "The leaf keeps its values, and its gradient passes through the write."
_ASSUMED = "that the write is a step of the forward pass, and is not meant to change the leaf"


def repairs(target: Target) -> Iterator[Repair]:
    size = max(context.base_bytes for context in target.contexts)
    rewritten = out_of_place.rewrite(target)
    if rewritten:
        title = assumptions.OUT_OF_PLACE
        yield Repair("out-of-place", Rank.NATURAL, title, rewritten, size, _EFFECT, _ASSUMED)
    else:
        title = f"write to a clone of `{target.name}`"
        yield Repair(
            "clone-first", Rank.NATURAL, title, _clone_once(target), size, _EFFECT, _ASSUMED
        )
    if target.document.source.library:
        title, passed = "pass the library a clone to write to", out_of_place.clone_argument(target)
        yield Repair("clone-argument", Rank.COPY, title, passed, size, _EFFECT, _ASSUMED)


def for_a_layer(flag: InplaceFlag | None) -> Iterator[Repair]:
    """A container of torch's hands the leaf on to a layer with `inplace=True`."""
    if flag is None or flag.module is None or not flag.write.contexts:
        return
    place, modules = flag.write.call.place, flag.write.call.modules
    if not (place and place.document and isinstance(place.node, ast.Call) and place.node.args):
        return
    if len(modules) < 2 or modules[-2].kind != "Sequential":
        return
    given, context = place.node.args[0], flag.write.contexts[0]
    names = {holder.name for holder in context.holders}
    if names & set(map(ast.unparse, syntax.chain(given))):
        title = f"give the {flag.module.kind} a clone to write to"
        found = changes.cloned(place.document, given)
        yield Repair(
            "clone-argument", Rank.NATURAL, title, found, context.nbytes, _EFFECT, _ASSUMED
        )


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
