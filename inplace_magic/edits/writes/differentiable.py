"""The form of a write through `.data` that autograd sees."""

import ast
import dataclasses

from inplace_magic.diagnose import readers
from inplace_magic.diagnose.target import Target
from inplace_magic.edits import changes
from inplace_magic.edits.repair import Declined, Proposal, Unfit
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.edits.writes import new_tensor
from inplace_magic.source import syntax


def owner_of_data(target: Target) -> ast.expr | None:
    """`y` in `y.data.mul_(2)`."""
    for part in syntax.chain(target.written):
        if isinstance(part, ast.Attribute) and part.attr == "data":
            return part.value
    return None


def without_data(target: Target) -> Proposal:
    document, statement, owner = target.document, target.statement, owner_of_data(target)
    if not isinstance(owner, ast.Name) or owner is not target.root or not target.is_statement:
        raise Unfit("the write is not a statement of the form `y.data…`")
    is_local = document.index.is_local(target.scope, owner.id)
    if not (is_local and target.write.grad_enabled and readers.goes_on(target)):
        raise Declined(f"the code does not go on through `{owner.id}`, with grad mode on")
    if readers.reads_after(target.write, target):
        raise Declined("other names would not see the new tensor")
    if syntax.keyword_of(target.node, "out"):
        raise Declined("autograd cannot record a call with `out=`")
    if isinstance(target.node, ast.Call) and target.is_read_in_its_chain:
        raise Declined(f"a later part of the statement reads the new `{owner.id}`")
    data = f"{owner.id}.data"
    uses = [x for x in syntax.nodes_in(statement, ast.Attribute) if ast.unparse(x) == data]
    rewrite = Rewrite(changes.replace(document, use, owner.id) for use in uses)
    if target.written in uses:
        target = dataclasses.replace(target, written=owner)
    if not syntax.binds(statement, data):  # which now binds the variable itself
        rewrite.change(new_tensor.rewrite(target) or new_tensor.clone_first(target))
    return rewrite.finish(
        "leave `.data` out, so that autograd sees this op",
        f"`{owner.id}` gets the same values, and the gradient goes through this op too.",
    )
