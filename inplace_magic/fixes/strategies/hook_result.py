"""What a forward hook returns takes the place of the module's output."""

from __future__ import annotations

from inplace_magic.code import syntax
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import changes, out_of_place
from inplace_magic.fixes.repair import NO_OTHER_READER, Declined, Rank, Repair, Unfit
from inplace_magic.trace import MODULE_HOOKS


def repair(target: Target) -> Repair:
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
