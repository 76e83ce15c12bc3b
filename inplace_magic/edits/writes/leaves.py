"""The edits of a refused write to a leaf: a clone, `no_grad`, or no `requires_grad` at all."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.diagnose.target import Target
from inplace_magic.diagnose.write_causes import InplaceFlag
from inplace_magic.edits import changes, repair
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.repair import Attempts, Declined, Proposal, Rank, Repair, Unfit, source_of
from inplace_magic.edits.writes import new_tensor
from inplace_magic.search import reachable
from inplace_magic.source import flow, lookup, syntax

_CLONE_WORDS = (
    "The leaf keeps its values, and its gradient passes through the write.",
    "that the write is a step of the forward pass, and is not meant to change the leaf",
)
_IS_UPDATE = "that the write is meant to last, and that nothing is to be learned through it"


def clones(target: Target, attempt: Attempts) -> Iterator[Repair | None]:
    """For a write that is a part of the forward pass."""
    size = max(context.base_bytes for context in target.contexts)
    way, title, found = "out-of-place", "make a new tensor instead", new_tensor.rewrite(target)
    if not found:
        way, title = "clone-first", f"write to a clone of `{target.name}`"
        found = attempt(_clone_once, target) or ()
    yield attempt(Repair, way, Rank.NATURAL, title, found, size, *_CLONE_WORDS)
    if target.document.source.library:
        yield attempt(new_tensor.clone_argument, target, Rank.COPY, size, *_CLONE_WORDS)


def clone_for_a_layer(flag: InplaceFlag) -> Repair:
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
            return Repair("clone-argument", Rank.NATURAL, title, found, size, *_CLONE_WORDS)
    raise Declined("the leaf is not what this line passes to the `Sequential`")


def advice_to_clone(target: Target) -> Proposal:
    name, code = target.name, repair.code_at(target.write.call.place)
    return repair.with_example(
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
    return new_tensor.clone_first(target)


def under_no_grad(target: Target) -> Repair:
    """Put the update of a leaf under `torch.no_grad()`."""
    document, first = target.document, target.statement
    if _differentiates(target, first):
        raise Declined("the statement takes a gradient, which `torch.no_grad()` would prevent")
    around = document.parents[first]
    if isinstance(around, ast.For) and around.body == [first] and around.lineno == first.lineno:
        first = around  # `for p in parameters: p.clamp_()`
    block = flow.block_of(document, first)
    statements = [first]
    for statement in block[block.index(first) + 1 :]:
        if not _is_alike(target, statement) or _differentiates(target, statement):
            break
        statements.append(statement)
    head = "with torch.no_grad():"
    if not target.contexts[0].knows_torch:
        head = f"import torch\n{head}"
    found = changes.in_block(document, statements, head)
    found = found or changes.in_block(document, [first], head)
    effect = (
        f"`{target.name}` takes the new values and stays a leaf. The write is not differentiated."
    )
    title = f"update `{target.name}` under `torch.no_grad()`"
    return Repair("no-grad", Rank.NATURAL, title, found, 0, effect, _IS_UPDATE)


def advice_for_no_grad(target: Target) -> Proposal:
    return repair.with_example(
        f"if this sets `{target.name}` for good, write under `torch.no_grad()`",
        f"`{target.name}` keeps the new values, and its gradient is taken at them. Nothing is "
        "learned through the write itself.",
        "with torch.no_grad():",
        f"    {repair.code_at(target.write.call.place)}",
    )


def _is_alike(target: Target, statement: ast.stmt) -> bool:
    """The run stopped at the first refusal, so the same update of the next leaf was not seen."""
    written = syntax.written_by(statement.value if isinstance(statement, ast.Expr) else statement)
    if len(written) != 1 or len(syntax.targets_of(statement)) > 1:
        return False
    name = syntax.base_name(written[0])
    if name == target.key or name.endswith(".grad"):
        return True
    if not all(name in context.leaves for context in target.contexts):
        return False  # a write to any other tensor is a part of the graph
    if target.document.index.uses(statement, f"{name}.grad"):
        return True
    if _step_size(statement) is not None and _step_size(statement) == _step_size(target.statement):
        return True
    return all(context.is_parameter and context.leaves[name] for context in target.contexts)


def _differentiates(target: Target, statement: ast.stmt) -> bool:
    """Whether it runs a forward of its own to take a gradient, which `no_grad` would prevent."""
    documents = lookup.documents_near(target.write.call.stack)

    def called_by(name: str) -> Iterator[str]:
        for document in documents:
            for function in document.index.definitions(name):
                yield from map(syntax.called, ast.walk(function))

    names = reachable(map(syntax.called, ast.walk(statement)), called_by)
    return not {"grad", "backward"}.isdisjoint(names)


def _step_size(statement: ast.stmt) -> str | None:
    """`rate` in `w -= rate * g`."""
    match statement:
        case ast.AugAssign(op=ast.Sub(), value=ast.BinOp(left=left, op=ast.Mult())):
            return ast.unparse(left)
    return None


def plain_table(target: Target, made: ast.Call) -> Repair:
    """A tensor that is only there to be filled needs no `requires_grad`."""
    found = changes.without_keyword(target.document, made, "requires_grad")
    title = f"create `{target.name}` without `requires_grad`"
    effect = f"`{target.name}` joins the graph through what is written into it, and has no `.grad`."
    assumed = "that it is not meant to be trained"
    return Repair("table", Rank.NATURAL, title, found, 0, effect, assumed)
