"""Who reads the values that a write has left, through another name than the writer's.

The run shows which names held the memory. It may have stopped before they were read, so the source
shows which lines come next.
"""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from inplace_magic.diagnose.target import Target
from inplace_magic.diagnose.variables import scoped_spellings
from inplace_magic.diagnose.write_causes import TypedCause
from inplace_magic.quantities import in_backticks
from inplace_magic.report import Cause
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import Holder, TensorFacts, Write, WriteContext

MOST_READS = 3

# These write to some elements only, and the run does not record which.
_PARTIAL = ("setitem", "index", "masked", "scatter", "put")
_NO_VALUES = {"backward", "grad", "grad_fn", "is_leaf", "requires_grad_", "retain_grad"}


@dataclass(frozen=True)
class Read:
    """The first place after the write that reads a variable whose values it has changed."""

    name: AccessPath
    document: Document
    node: ast.expr


@dataclass(frozen=True)
class SharedWrite(TypedCause):
    """A write also changes what another name gives."""

    reads: tuple[Read, ...]
    document: Document  # of the write
    may_be_accident: bool  # the writer goes on with the values itself, so it needs no other reader

    @property
    def names(self) -> str:
        return in_backticks(read.name for read in self.reads)

    def reported(self) -> Cause:
        clauses = [f"`{read.name}`, which {self.line_of(read)} reads" for read in self.reads]
        return Cause("shared-write", f"This write also changes {', and '.join(clauses)}.")

    def line_of(self, read: Read) -> str:
        if read.document is self.document:
            return f"line {read.node.lineno}"
        return f"line {read.node.lineno} of {read.document.source.label}"


def shared_write(
    write: Write, target: Target | None, tensor: TensorFacts | None, *, is_activation: bool
) -> SharedWrite | None:
    """`target` is None for a layer that one of torch's containers calls."""
    place = write.call.place
    if place is None or place.document is None or not (target or write.call.in_inplace_module):
        return None
    if tensor is None or tensor.is_leaf or tensor.owner:
        return None  # a weight or a buffer is one thing, under all of its names
    reads = reads_after(write, target)
    if not reads:
        return None
    may_be_accident = target is None or goes_on(target)
    if not is_activation:  # likewise a queue or a mask that an object keeps
        own = AccessPath.of(target.root) if target and target.root else None
        is_kept = own is not None and own.has_attribute
        may_be_accident &= not (is_kept or all(read.name.has_attribute for read in reads))
    return SharedWrite(tuple(reads[:MOST_READS]), place.document, may_be_accident)


def reads_after(write: Write, target: Target | None) -> list[Read]:
    """One for each variable. Those in the function that writes come first."""
    found: dict[ast.expr, Read] = {}
    for context in write.contexts:
        holders = list(context.holders)
        if target and target.is_statement:
            holders = target.others(context)
        if target:
            holders += _collecting(target)
        for holder in holders:
            if read := _first_read(holder, context, write, target):
                found.setdefault(read.node, read)
    return list(found.values())


def _collecting(target: Target) -> Iterator[Holder]:
    """Lists that a loop puts the tensor in. They were empty on the pass that was looked at."""
    index, scope = target.document.index, target.scope
    for loop in flow.loops_around(target.document, target.node)[:1]:
        for call in flow.calls_in(loop):
            name, items = flow.receiver_of(call), list(map(syntax.base_name, call.args))
            if name and syntax.called(call) == "append" and items == [target.key]:
                bindings = index.bindings(scope, target.key) + index.bindings(scope, name)
                is_rebound = any(syntax.contains(loop, binding) for binding in bindings)
                if not (is_rebound or index.definitions("append")):  # that one may keep a copy
                    yield Holder(name.item("0"), 0, same=True)


def _first_read(
    holder: Holder, context: WriteContext, write: Write, target: Target | None
) -> Read | None:
    is_partial = any(word in write.call.op for word in _PARTIAL)
    if holder.overlap == "none" or (holder.overlap == "some" and is_partial):
        return None
    place = context.frame_of(holder)
    if place is None or place.document is None or place.node is None:
        return None
    document, node = place.document, place.node
    if target and place is context.frames[0]:
        node = target.node
    own = AccessPath.of(target.root) if target and target.root else None
    if own and own.is_item and holder.same and holder.name.owner == own.owner:
        # As after `[torch.zeros(3)] * n`: the writer's own spelling comes to the other items too.
        uses = sorted(flow.later_reads(document, node, own.container), key=_after(node))
        use = next((use for use in uses if _reads_new_values(document, node, use)), None)
        return Read(holder.name, document, use) if use else None
    for name in holder.name.lineage:
        for use in sorted(flow.later_reads(document, node, name), key=_after(node)):
            is_other_part = name != holder.name or holder.overlap != "same"
            is_indexed = isinstance(document.parents[use], ast.Subscript)
            if _reads_new_values(document, node, use) and not (is_other_part and is_indexed):
                return Read(name, document, use)
            if target and is_indexed and _meets_the_written_part(target, document, use):
                return Read(name, document, use)
        if not name.is_item:
            break
    return None


def _meets_the_written_part(target: Target, document: Document, use: ast.expr) -> bool:
    """Whether `use[…]` is the slice that the writer took, or a window that moves over it."""
    written = syntax.value_of(target.birth, target.key)
    read = document.parents[use]
    if not (isinstance(written, ast.Subscript) and isinstance(read, ast.Subscript)):
        return False
    if not syntax.is_variable(written.value) or read.value is not use:
        return False
    spellings = scoped_spellings(written.value, target.write.call)
    if flow.is_written_to(document, use) or ast.unparse(use) not in {name for name, _ in spellings}:
        return False
    ours, theirs = syntax.flatten(written.slice), syntax.flatten(read.slice)
    if len(ours) != len(theirs):
        return False
    loops = flow.loops_around(target.document, target.node)
    moving = set().union(*map(flow.binds, loops))
    pairs = zip(ours, theirs, strict=True)
    unlike = [index for pair in pairs if len(set(map(ast.dump, pair))) > 1 for index in pair]
    if unlike:
        return all(flow.reads_any(index, moving) for index in unlike)
    return read is not written and not flow.reads_any(written.slice, moving)


def _after(node: ast.AST) -> Callable[[ast.expr], tuple[bool, syntax.Point]]:
    """The order in which lines run after this node: those of the next iteration come last."""
    line = syntax.start(node)[0]
    return lambda use: (use.lineno < line, syntax.start(use))


def _reads_new_values(document: Document, write: ast.AST, use: ast.expr) -> bool:
    index = document.index
    if index.scope_of(use) is not index.scope_of(write) or flow.is_written_to(document, use):
        return False
    parent = document.parents[use]
    if isinstance(parent, ast.Attribute) and parent.attr in _NO_VALUES | syntax.GROWING:
        return False
    statement = index.statement_of(use)
    if isinstance(statement, ast.Assign) and use in syntax.chain(statement.value):
        return not syntax.start(use) < syntax.start(write)  # as the next `row = rows[i]` does
    if statement is index.statement_of(write) and syntax.start(use) < syntax.start(write):
        return syntax.contains(_consumer(document, use), write)
    return True


def _consumer(document: Document, use: ast.expr) -> ast.AST:
    """The expression that computes with it, which waits for all of its operands."""
    for around in list(document.index.ancestors(use))[1:]:
        hands_on = isinstance(around, ast.Attribute | ast.keyword | ast.List | ast.Tuple)
        if not (hands_on or (isinstance(around, ast.expr) and use in syntax.chain(around))):
            return around
    return use


def goes_on(target: Target) -> bool:
    """Whether the code has a use for the new values through the writer's own variable."""
    document = target.document
    if not target.is_statement:
        return not isinstance(target.statement, ast.Return) or _caller_takes_result(target)
    waiting = target.later_reads
    seen = set()
    for use in waiting:
        statement = document.index.statement_of(use)
        if statement in seen or syntax.written_names(statement) == {target.key}:
            continue
        seen.add(statement)
        names = syntax.target_names(statement)
        if isinstance(statement, ast.Assign) and all(name.isidentifier() for name in names):
            if isinstance(target.scope, ast.Module):
                return True
            for name in names:  # a step on the way, to a further write or to a result
                waiting += _uses_after(document, statement, name)
        elif _is_a_use(statement, target):
            return True
    return False


def _uses_after(document: Document, binding: ast.stmt, name: str) -> list[ast.expr]:
    uses = document.index.uses(document.index.scope_of(binding), name)
    return [use for use in uses if syntax.start(use) >= syntax.end(binding)]


def _is_a_use(statement: ast.stmt, target: Target) -> bool:
    if isinstance(statement, ast.Return):
        return _caller_takes_result(target)
    if isinstance(statement, ast.Expr) and syntax.called(statement.value) == "print":
        return not target.write.recorded  # nobody detaches a tensor in order to change it
    return not isinstance(statement, ast.Assert)


def _caller_takes_result(target: Target) -> bool:
    for context in target.contexts:
        for caller in context.frames[1:2]:
            statement = caller.statement
            if isinstance(statement, ast.Expr) and statement.value is caller.node:
                return False
    return True
