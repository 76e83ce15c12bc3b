"""Keep a write from the other names for its tensor, which changes what the program computes."""

import ast

from inplace_magic.diagnose.readers import SharedWrite
from inplace_magic.diagnose.target import Target, calls_inplace_module
from inplace_magic.diagnose.write_causes import InplaceFlag
from inplace_magic.edits import changes, repair
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.repair import Attempts, Declined, Proposal, Unfit
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.edits.writes import inplace_flag, new_tensor, other_passes, proof
from inplace_magic.quantities import listed
from inplace_magic.source import flow, syntax

Titled = tuple[str, Changes]


def proposal(
    shared: SharedWrite, target: Target | None, flag: InplaceFlag | None, attempt: Attempts
) -> Proposal:
    found = None
    if flag and flag.is_first_write and flag.module:
        found = attempt(_flag_off, flag, target) or attempt(_clone_for_layer, flag)
    elif target:
        found = attempt(_own_copy, target) or attempt(_new_tensor, target)
    title, edit = repair.known(found, "no edit keeps the write from the other names")
    effect = f"The write no longer changes {shared.names}, so {_readers(shared)} the old values."
    return Rewrite(edit).finish(title, effect)


def keeping(shared: SharedWrite, edit: Proposal) -> Proposal:
    """A local edit, as the other side of the choice."""
    effect = f"The write still changes {shared.names}, so {_readers(shared)} the new values."
    return repair.as_written(edit, effect)


def _readers(shared: SharedWrite) -> str:
    lines = list(dict.fromkeys(map(shared.line_of, shared.reads)))
    return f"{listed(lines)} {'gets' if len(lines) == 1 else 'get'}"


def _flag_off(flag: InplaceFlag, target: Target | None) -> Titled:
    """Only if no other line that calls the layer is seen to rely on its write."""
    call = flag.write.call
    if calls_inplace_module(call) and target and isinstance(target.node, ast.Call):
        other_passes.rank_of_others(target, target.node)
    found = inplace_flag.at_constructor(call, every=False)
    if not changes.are_sound(found) or changes.in_library(found):
        raise Unfit("no line of your own builds this layer alone")
    return f"build the {repair.known(flag.module).kind} with `inplace=False`", found


def _clone_for_layer(flag: InplaceFlag) -> Titled:
    call = flag.write.call
    document, _ = repair.source_of(call.place)
    if not isinstance(call.node, ast.Call) or len(call.node.args) != 1:
        raise Declined("the line gives the layer more than its input")
    found = changes.cloned(document, call.node.args[0])
    return f"give the {repair.known(flag.module).kind} a clone to write to", found


def _own_copy(target: Target) -> Titled:
    """On the line that makes the second name, as in `target = prediction.detach().clone()`."""
    document = target.document
    born = flow.earlier_binding(document, target.node, target.key)
    if not (isinstance(born, ast.Assign) and syntax.is_variable(syntax.chain(born.value)[-1])):
        raise Unfit("no line of this function makes a second name for the tensor")
    if len(syntax.targets_of(born)) > 1:
        raise Unfit("the line makes several names")
    if target.write.recorded and new_tensor.rewrite(target):
        raise Unfit("the write has an out-of-place form")
    if _is_saved_since(target, born):
        raise Unfit("the copy would be saved and overwritten in its turn")
    return f"give `{target.name}` a copy of its own", changes.cloned(document, born.value)


def _is_saved_since(target: Target, born: ast.stmt) -> bool:
    saved_at = target.saved_by.stack if target.saved_by else ()
    document = target.document
    saving = [x.statement for x in saved_at if x.document is document and x.statement]
    for statement in flow.since_birth(document, target.node, target.key, saving):
        if syntax.start(statement) >= syntax.end(born):
            return bool(document.index.uses(statement, target.key))
    return False


def _new_tensor(target: Target) -> Titled:
    proof.check_can_rebind(target, needs_graph=_leaves_its_grad_mode(target))
    if found := new_tensor.rewrite(target, others_keep_old=True):
        return "make a new tensor instead", found
    title = f"write to a clone of `{target.name}`"
    if not target.is_statement and target.root:
        return title, changes.cloned(target.document, target.root)
    return title, new_tensor.clone_first(target)


def _leaves_its_grad_mode(target: Target) -> bool:
    """Whether the variable can be read where grad mode is not as it is at the write."""
    document = target.document
    blocks = [x for x in document.index.ancestors(target.node) if isinstance(x, ast.With)]
    blocks = [block for block in blocks if document.index.scope_of(block) is target.scope]
    if blocks:
        return not all(syntax.contains(blocks[0], read) for read in target.later_reads)
    # The mode is the whole function's, and only the tensor itself can leave that.
    returns = (x for x in flow.statements_in(target.scope) if isinstance(x, ast.Return))
    given = (origin for x in returns if x.value for origin in syntax.origins(x.value))
    return isinstance(target.scope, ast.Module) or target.key in map(ast.unparse, given)
