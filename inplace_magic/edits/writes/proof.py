"""Whether a write may go to a new tensor, which only its own variable will then see.

The run shows which variables held the tensor on the passes that did harm. For holders out of
sight, for the other passes, and for the branches that did not run, `other_passes` reads the source.
"""

import ast
from collections.abc import Set
from dataclasses import dataclass

from inplace_magic.diagnose import readers
from inplace_magic.diagnose.target import Target
from inplace_magic.edits.repair import Declined, Rank
from inplace_magic.edits.writes import other_passes
from inplace_magic.quantities import in_backticks
from inplace_magic.source import aliasing, flow, lookup, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.trace import MODULE_HOOKS, UNNAMED, Holder, TorchCall, WriteContext

# No write to these ever reached their base, so no program can rely on one.
_SHARED_BY_ACCIDENT = {"function-view", "expanded"}
_FIRST_INPUTS = {"checkpoint": 1, "checkpoint_sequential": 2}  # among their arguments
_SPLITTERS = {"chunk", "split", "tensor_split", "unbind"}


@dataclass(frozen=True)
class Proof:
    """That no code which can be seen reads the tensor through another name after the write."""

    rank: Rank  # NATURAL if that is shown for every pass
    unread: tuple[str, ...] = ()  # other holders, which will keep the old values
    is_callers: bool = False  # the tensor can be one that a caller has passed

    @property
    def effect(self) -> str:
        """What no longer changes, as sentences to add to an explanation."""
        text = ""
        if self.is_callers:
            text += " The tensor that the caller passes is no longer changed."
        if self.unread and self.rank > Rank.NATURAL:
            names = in_backticks(self.unread)
            text += (
                f" The write no longer reaches {names}, which the code so far does not read again."
            )
        return text


def of_rebinding(target: Target) -> Proof:
    """Declines unless every name that would lose sight of the write is never read again."""
    check_can_rebind(target)
    if _in_custom_backward(target) or target.refusal in _SHARED_BY_ACCIDENT:
        if not is_private(target):
            raise Declined(f"the code does not go on through `{target.name}` alone")
        return Proof(Rank.NATURAL)
    if target.refusal == "multi-view" and _is_a_part_on_its_own(target):
        return Proof(Rank.NATURAL)
    if writes_to_its_input(target):
        return _of_checkpoints_input(target)
    parts = siblings(target)
    holders = _unread_holders(target, parts)
    is_callers = other_passes.is_callers(target)
    if is_callers and not _is_passed_on(target):
        raise Declined("the function writes for the sake of its caller")
    rank = other_passes.rank_of(target, parts)
    unread = tuple(dict.fromkeys(holder.name for holder in holders))
    if _leaves_a_global_behind(target):
        return Proof(max(rank, Rank.LAST_RESORT), (target.name, *unread))
    return Proof(rank, unread, is_callers)


def is_private(target: Target) -> bool:
    """Whether the code goes on through this variable alone, once it has written to it."""
    document = target.document
    for binding in flow.live_bindings(document, target.node, target.key):
        if isinstance(binding, ast.Assign) and len(binding.targets) > 1:
            return False
    uses = document.index.uses(target.scope, target.key)
    alive = flow.since_birth(document, target.node, target.key, uses)
    earlier = [use for use in alive if not syntax.contains(target.node, use)]
    spread = aliasing.spread(document, target.scope, earlier)
    if spread.escaped or not _is_passed_on(target):
        return False
    others = {node.id for node in spread.expressions if isinstance(node, ast.Name)} - {target.key}
    return not any(flow.later_reads(document, target.node, name) for name in others)


def _is_a_part_on_its_own(target: Target) -> bool:
    """Whether the code goes on with this part, and no name is left for any of its elements."""
    if not isinstance(target.root, ast.Name) or other_passes.is_callers(target):
        return False
    for context in target.contexts:
        for holder in target.others(context):
            if holder is not UNNAMED and holder.overlap != "none":
                return False
    return readers.goes_on(target) and is_private(target)


def siblings(target: Target) -> set[str]:
    """The other parts of one `chunk` share its storage, but none of its elements."""
    document, node = target.document, target.node
    found = flow.live_bindings(document, node, target.key)
    if len(found) != 1 or not _deals_out_parts(found[0], target):
        return set()
    names = syntax.target_names(found[0])
    return {name for name in names if flow.live_bindings(document, node, name) == found}


def _deals_out_parts(binding: ast.AST, target: Target) -> bool:
    value = getattr(binding, "value", None)
    if syntax.called(value) in _SPLITTERS:
        return True
    # Unpacking a tensor is an `unbind`, and PyTorch says so when it refuses the write.
    is_unpacked = len(syntax.targets_of(binding)) > len(getattr(binding, "targets", ()))
    return is_unpacked and target.refusal == "multi-view" and not isinstance(value, ast.Tuple)


def _of_checkpoints_input(target: Target) -> Proof:
    """The checkpoint holds its input in ways that cannot be counted, and needs it unchanged."""
    if not (is_private(target) and inputs_are_unread(target.write.call, target)):
        raise Declined("the code may go on with the checkpoint's input, and rely on the write")
    if not target.refusal:
        _unread_holders(target, {UNNAMED.name})
    return Proof(Rank.LAST_RESORT, is_callers=True)


def _leaves_a_global_behind(target: Target) -> bool:
    """As `y = x.relu_()` does in a cell, after which a later cell may still look at `x`."""
    if target.root is None or not isinstance(target.scope, ast.Module) or target.is_statement:
        return False
    return not syntax.binds(target.statement, target.key) and not target.document.is_file


def _is_passed_on(target: Target) -> bool:
    """Whether the written tensor is used afterwards, as opposed to being changed for a caller."""
    if not target.is_statement:
        return True
    return not all(_leads_nowhere(target.document, use) for use in target.later_reads)


def _leads_nowhere(document: Document, use: ast.expr) -> bool:
    statement = document.index.statement_of(use)
    if isinstance(statement, ast.Expr):
        return syntax.called(statement.value) == "print" or use in syntax.chain(statement.value)
    return any(use in syntax.chain(target) for target in syntax.bound_or_updated(statement))


def check_can_rebind(target: Target, *, needs_graph: bool = True) -> None:
    root, name = target.root, target.name
    is_leaf = target.tensor is not None and target.tensor.is_leaf
    is_weight = is_leaf or any(context.is_parameter for context in target.contexts)
    if is_weight and not target.refusal:
        raise Declined("a new tensor would not be the leaf that is trained")
    needs_graph &= any(context.requires_grad for context in target.contexts)
    if needs_graph and not target.write.grad_enabled and not _in_custom_backward(target):
        raise Declined("a new tensor would have no graph, since grad mode is off at the write")
    if isinstance(root, ast.Name) and not target.document.index.is_local(target.scope, root.id):
        raise Declined(f"`{name}` is not a variable of the function that writes to it")
    if not all(map(target.is_assignable, target.contexts)):
        raise Declined(f"`{name}` cannot be assigned to")
    if target.saved_by and target.saved_by.runs_inside("checkpoint"):
        is_local = isinstance(root, ast.Name | None) and not isinstance(target.scope, ast.Module)
        if not (is_local and target.write.call.runs_inside("checkpoint")):
            raise Declined("in backward, the checkpoint could look the new tensor up")


def _in_custom_backward(target: Target) -> bool:
    """Whether the variable is one of the `saved_tensors` in a Function's `backward`."""
    bindings = flow.live_bindings(target.document, target.node, target.key)
    values = filter(None, (syntax.value_of(binding, target.key) for binding in bindings))
    sources = {syntax.base_name(value).rpartition(".")[2] for value in values}
    return getattr(target.scope, "name", "") == "backward" and sources == {"saved_tensors"}


def _unread_holders(target: Target, parts: Set[str]) -> list[Holder]:
    """The other holders that the run showed, besides these `parts`. None may be read later."""
    found = []
    for context in target.contexts:
        for holder in target.others(context):
            if not holder.depth and holder.name in parts:
                continue
            if holder in (UNNAMED, MODULE_HOOKS):
                raise Declined("something else holds the tensor, and may rely on the write")
            if not _is_unread(holder, context):
                raise Declined(f"`{holder.name}` shares the memory, and may rely on the write")
            found.append(holder)
    return found


def _is_unread(holder: Holder, context: WriteContext) -> bool:
    if holder.name.owner:
        return False  # whoever has the container or the object can read it
    place = context.frame_of(holder)
    if place is None or place.document is None or place.node is None:
        return False
    if flow.later_reads(place.document, place.node, holder.name):
        return False
    if holder.depth is not None:
        return True
    elsewhere = lookup.documents_near(context.frames)
    return not any(_may_read_later(other, place.document, holder.name) for other in elsewhere)


def _may_read_later(document: Document, running: Document, name: str) -> bool:
    if document.has_the_text_of(running) or document.tree is None:
        return False
    if document.number > running.number:
        return flow.reads_global(document, name)
    index = document.index
    uses = index.uses(document.tree, name)
    return any(not index.is_local(index.scope_of(use), name) for use in uses)


def writes_to_its_input(target: Target) -> bool:
    """Whether a checkpoint has called the function, and the tensor is one that it was given."""
    call = target.write.call
    depths = call.depths_of("checkpoint")
    if not depths or call.place is None:
        return False
    below = call.stack[depths[-1] + 1 :]
    if [place for place in below if place.origin != "torch"] != [call.place]:
        return False
    return other_passes.is_callers(target)


def inputs_are_unread(write: TorchCall, target: Target | None = None) -> bool:
    """Whether no known checkpoint's caller goes on with the input that the body writes to.

    In a recomputation, the line that called the checkpoint is no longer on the stack.
    """
    if not write.runs_inside("checkpoint"):
        return False
    position = 0
    if target is not None:
        parameters = [name for name in syntax.parameters(target.scope) if name != "self"]
        if target.key not in parameters:
            return False
        position = parameters.index(target.key)
    found = False
    for document in lookup.documents_near(write.stack):
        for call in document.index.calls_of(*_FIRST_INPUTS):
            found = True
            inputs = call.args[_FIRST_INPUTS[syntax.called(call)] :]
            for argument in inputs[position : position + 1]:
                if isinstance(argument, ast.Starred):
                    return False
                given = syntax.origins(argument)
                if any(flow.later_reads(document, call, ast.unparse(each)) for each in given):
                    return False
    return found
