"""What a refused write to a leaf was meant to do. Three edits stop the error, and each differs.

An update belongs under `no_grad`, a part of the forward pass needs a clone, and a table that is
only there to be filled needs no `requires_grad`. An edit is offered only where one reading fits.
"""

import ast
import builtins
from enum import Enum, auto

from inplace_magic.diagnose import readers
from inplace_magic.diagnose.target import Target
from inplace_magic.edits.loops import schedule
from inplace_magic.edits.repair import Declined
from inplace_magic.edits.writes import proof
from inplace_magic.source import aliasing, flow, syntax
from inplace_magic.source.lookup import Document, Place
from inplace_magic.source.names import path_of

_BLANK = {"zeros", "ones", "empty", "full", "eye", "zeros_like", "ones_like", "empty_like"}
_BLANK |= {"full_like", "new_zeros", "new_ones", "new_empty", "new_full", "tensor"}
_SUMS = {"add_", "sub_", "__iadd__", "__isub__"}
_SCALINGS = {"mul_", "div_"}


class Intent(Enum):
    """What a write to a leaf that is not a table can be for."""

    UPDATE = auto()  # it sets the leaf's value from now on
    FORWARD = auto()  # it is a part of the computation, and the leaf should keep its value
    EITHER = auto()  # its result feeds the loss, and it could be meant to last as well


def intent_of(target: Target, backwards: int) -> Intent:
    if _sets_up_a_module(target):
        return Intent.UPDATE
    is_update, is_forward = _is_update(target, backwards), _is_forward(target)
    if _is_a_trial_copy(target) or _is_a_differentiated_step(target):
        return Intent.FORWARD
    if is_update and (not is_forward or syntax.mentions_gradient(target.statement)):
        return Intent.UPDATE
    if is_forward and not is_update:
        return Intent.FORWARD
    if _is_read_on(target) and readers.goes_on(target):
        return Intent.EITHER
    raise Declined("the code does not show whether the write is meant to last")


def table_creation(target: Target) -> ast.Call | None:
    """The call that made the leaf, if it is only there to be filled with other leaves' values."""
    made = _creation(target)
    if made is None or syntax.called(made) not in _BLANK or _is_trained(target):
        return None
    for context in target.contexts:
        if not context.other_leaves or context.has_gradient or context.is_parameter:
            return None
        if target.others(context):
            return None  # whoever has it may train it, or read its gradient
    return made


def _is_a_trial_copy(target: Target) -> bool:
    """As MAML's `fast = w`: a second name goes on into a loss, and an optimizer has `w`."""
    value = _assigned_value(target)
    if not isinstance(value, ast.Name) or target.write.call.modules or not readers.goes_on(target):
        return False
    if syntax.mentions_gradient(target.statement) or target.write.call.op not in _SUMS:
        return False
    uses = target.document.index.uses(target.scope, value.id)
    return any(_goes_to_optimizer(target.document, use) for use in uses)


def _is_a_differentiated_step(target: Target) -> bool:
    """As `fast[i] -= lr * g` after `create_graph=True`, in a list of the function's own."""
    root = target.root
    if not (isinstance(root, ast.Subscript) and isinstance(root.value, ast.Name)):
        return False
    made = syntax.value_of(flow.birth(target.document, target.node, root.value.id), root.value.id)
    is_own = isinstance(made, ast.List | ast.ListComp | ast.Dict | ast.DictComp)
    if not (is_own or syntax.called(made) in ("list", "dict", "OrderedDict")):
        return False
    reads = flow.later_reads(target.document, target.node, root.value.id)
    goes_on = any(syntax.start(use) > syntax.end(target.statement) for use in reads)
    return goes_on and target.is_whole and _differentiates_updates(target)


def _sets_up_a_module(target: Target) -> bool:
    """A constructor gives a parameter its starting values, whatever it does with them next."""
    call = target.write.call
    if call.modules or not target.is_statement:
        return False
    if not all(context.is_parameter and not context.other_leaves for context in target.contexts):
        return False
    return any(place.function.endswith(".__init__") for place in call.stack)


def _assigned_value(target: Target) -> ast.expr | None:
    if not isinstance(target.birth, ast.Assign):
        return None
    return syntax.value_of(target.birth, target.key)


def _creation(target: Target) -> ast.Call | None:
    """The call that made the leaf, if the variable has held nothing else since."""
    value = _assigned_value(target)
    if isinstance(value, ast.Call) and not syntax.origins(value):
        return value
    return None


def _is_trained(target: Target) -> bool:
    """Whether the code asks for the leaf's gradient, or gives it to an optimizer."""
    document = target.document
    spread = aliasing.spread(document, target.scope, document.index.uses(target.scope, target.key))
    for use in spread.expressions:
        parent = document.parents[use]
        is_item = isinstance(parent, ast.List | ast.Tuple | ast.Dict)
        is_lost = spread.escaped or isinstance(document.parents.get(parent), ast.AugAssign)
        if is_lost and (is_item or syntax.called(parent) in syntax.APPENDING):
            return True  # a list that we cannot follow may go to an optimizer
        if _is_differentiated(document, use) or _goes_to_optimizer(document, use):
            return True
    return False


def _is_differentiated(document: Document, use: ast.expr) -> bool:
    """Whether this use is `x.grad`, or asks `autograd.grad` for the gradient of `x`."""
    for call in document.index.calls_around(use):
        is_output = bool(call.args) and syntax.contains(call.args[0], use)
        if syntax.called(call) == "grad" and not is_output:
            return True
    return getattr(document.parents[use], "attr", "") == "grad"


def _goes_to_optimizer(document: Document, use: ast.expr) -> bool:
    for call in document.index.calls_around(use):
        if syntax.called(call) == "grad" or syntax.contains(call.func, use):
            continue
        name = syntax.called(call)
        helpers = schedule.with_helpers(document, schedule.definitions_of(document, name))
        calls = [call, *(inner for helper in helpers for inner in flow.calls_in(helper))]
        if any(path_of(call.func).startswith("torch.optim.") for call in calls):
            return True
        # Any other optimizer, a library's or the user's own, is known by the list that it takes.
        is_builtin = name in (*vars(builtins), *syntax.GROWING)
        if _is_listed(document, use) and not (
            helpers or is_builtin or syntax.is_package(call.func)
        ):
            return True
    return False


def _is_listed(document: Document, use: ast.expr) -> bool:
    """Whether it stands in a list or a dict, or is a list."""
    if isinstance(document.parents[use], ast.List | ast.Dict):
        return True
    name = ast.unparse(use)
    return isinstance(syntax.value_of(document.index.last_binding(use, name), name), ast.List)


def _is_update(target: Target, backwards: int) -> bool:
    contexts = target.contexts
    if target.write.call.modules or not target.is_statement or _differentiates_updates(target):
        return False
    if syntax.mentions_gradient(target.statement):
        return True
    is_parameter = all(context.is_parameter for context in contexts)
    if any(context.other_leaves for context in contexts):
        return is_parameter and not _is_read_on(target)  # as when weights are copied or averaged
    after_backward = backwards > 0 or all(context.has_gradient for context in contexts)
    if after_backward and _follows_backward(target):
        return True
    if is_parameter:
        return not _is_read_on(target) and not _feeds_a_result(target)
    return _creation(target) is not None and (_is_optimised(target) or _only_shifts(target))


def _feeds_a_result(target: Target) -> bool:
    """A function that goes on to compute with the parameter is a forward, if not a module's."""
    if isinstance(target.scope, ast.Module) or _follows_backward(target):
        return False
    for use in target.later_reads:
        statement = target.document.index.statement_of(use)
        if isinstance(statement, ast.Return | ast.Assign) and not syntax.written_names(statement):
            return True
    return False


def _only_shifts(target: Target) -> bool:
    """Adding a constant once leaves the gradient the same, whether it is differentiated or not."""
    call = target.write.call
    return call.op in _SUMS and not call.iterations and not _value_reads(target, target.key)


def _value_reads(target: Target, name: str) -> bool:
    """Whether the value that is written depends on this variable."""
    return any(target.document.index.uses(operand, name) for operand in target.operands)


def _differentiates_updates(target: Target) -> bool:
    for place in target.write.call.stack:
        document = place.document
        if place.origin != "user" or document is None:
            continue
        for call in document.index.calls_of("grad", "backward"):
            keyword = syntax.keyword_of(call, "create_graph")
            if keyword and not syntax.is_false(keyword.value):
                return True
    return False


def _follows_backward(target: Target) -> bool:
    """Whether a backward or a step is sure to come before it, in one of the running frames."""
    for place in target.write.call.stack:
        if not (place.document and place.node and place.origin == "user"):
            continue
        for statement in filter(syntax.is_simple, flow.earlier(place.document, place.node)):
            if {"backward", "grad", "step"} & set(map(syntax.called, ast.walk(statement))):
                return True
    return False


def _is_optimised(target: Target) -> bool:
    """A starting value, set before the leaf goes to an optimizer or to a loop that steps it."""
    document = target.document
    if flow.loops_around(document, target.node):
        return False
    for use in target.later_reads:
        statement = document.index.statement_of(use)
        reads_gradient = document.index.uses(statement, f"{target.key}.grad")
        if reads_gradient and target.key in syntax.written_names(statement):
            return True
        if _goes_to_optimizer(document, use):
            return True
    return False


def _is_read_on(target: Target) -> bool:
    """Whether a borrowed name for the leaf goes on into a computation."""
    document, scope = target.document, target.scope
    if not isinstance(target.root, ast.Name) or not document.index.is_local(scope, target.key):
        return False
    value = _assigned_value(target)
    if value is not None:
        borrowed = bool(syntax.origins(value))
    else:
        borrowed = target.birth is None and target.key in syntax.parameters(scope)
    return borrowed and proof.is_private(target) and not _is_trained(target)


def _is_forward(target: Target) -> bool:
    if not _is_read_on(target):
        return _is_a_functions_own(target)
    if not any(context.is_parameter for context in target.contexts):
        return _origin_is_left_alone(target)
    # `w = self.weight; w.clamp_()` may well be meant to last. A running sum is not.
    call = target.write.call
    varies = any(_value_reads(target, name) for name in syntax.parameters(target.scope)[1:])
    is_sum = varies and call.op in _SUMS and bool(call.modules)
    return is_sum or all(context.other_leaves for context in target.contexts)


def _is_a_functions_own(target: Target) -> bool:
    """A function goes on with a leaf that it got from a call, and that nobody trains or holds."""
    made = _creation(target)
    if made is None or not isinstance(target.root, ast.Name) or _is_trained(target):
        return False
    if any(target.others(context) or context.is_parameter for context in target.contexts):
        return False
    is_a_layers_result = bool(target.write.call.modules) and not syntax.is_package(made.func)
    return (is_a_layers_result or _splices_into_a_local(target)) and proof.is_private(target)


def _splices_into_a_local(target: Target) -> bool:
    """A function puts a value with a graph into the leaf, and does not hand the leaf back."""
    has_a_graph = all(context.other_leaves for context in target.contexts)
    if isinstance(target.scope, ast.Module) or not has_a_graph:
        return False
    parents = target.document.parents
    return not any(isinstance(parents[use], ast.Return | ast.Tuple) for use in target.later_reads)


def _scales_an_operand(target: Target) -> bool:
    """`net(x.mul_(2))` cannot be meant to last: the next forward would scale `x` again."""
    is_constant = all(isinstance(operand, ast.Constant) for operand in target.operands)
    return is_constant and not target.is_statement and target.write.call.op in _SCALINGS


def _origin_is_left_alone(target: Target) -> bool:
    """Whether the leaf's own names are read afterwards for nothing but their gradient."""
    for context in target.contexts:
        for holder in target.others(context):
            place = context.frame_of(holder) or context.frames[-1]
            if not _only_gradient_is_read(target, place, holder.name):
                return False
    if target.key not in syntax.parameters(target.scope):
        return True
    return not any(map(_ignores_result, target.contexts[0].frames[1:2]))


def _only_gradient_is_read(target: Target, place: Place, name: str) -> bool:
    if not (place.document and place.node):
        return False
    for use in flow.later_reads(place.document, place.node, name):
        if target.birth and syntax.contains(target.birth, use):
            continue
        if _scales_an_operand(target) and syntax.contains(place.node, use):
            continue
        if not _is_differentiated(place.document, use):
            return False
    return True


def _ignores_result(place: Place) -> bool:
    """Or rebinds the leaf's own name to it, which would then have no gradient."""
    statement, call = place.statement, place.node
    if isinstance(statement, ast.Expr) and statement.value is call:
        return True
    if statement is None or not isinstance(call, ast.Call):
        return False
    return any(syntax.binds(statement, ast.unparse(argument)) for argument in call.args)
