"""Send the write to a new tensor, where no other name needs to see it."""

import ast
import re
from collections.abc import Iterator

from inplace_magic.diagnose.target import Target
from inplace_magic.edits import changes, repair
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.repair import NO_OTHER_READER, Attempts, Declined, Rank, Repair, Unfit
from inplace_magic.edits.writes import proof, value_kinds
from inplace_magic.source import flow, syntax
from inplace_magic.trace import MODULE_HOOKS

# Without its underscore, each of these gives the same values and dtype. `eq_` would not.
METHODS = {
    *("abs", "add", "addcdiv", "addcmul", "addmm", "ceil", "clamp", "clamp_max", "clamp_min"),
    *("clip", "cos", "cumsum", "div", "exp", "expm1", "floor", "fmod", "index_add", "index_copy"),
    *("index_fill", "index_put", "lerp", "log", "log1p", "masked_fill", "masked_scatter", "mul"),
    *("nan_to_num", "neg", "pow", "reciprocal", "relu", "remainder", "round", "rsqrt", "scatter"),
    *("scatter_add", "sigmoid", "sign", "sin", "sqrt", "square", "sub", "tanh", "tril", "triu"),
}
VIEWS = {"squeeze", "swapaxes", "t", "transpose", "unsqueeze"}  # still the same memory
_FLOAT_ONLY = {"cumsum"}  # it widens small integers
# Autocast gives these no other dtype than the in-place form has.
_SAME_UNDER_AUTOCAST = {"add", "sub", "mul", "div", "relu", "masked_fill", "clamp"}
# These return a contiguous tensor, where the in-place form keeps the strides.
_MAKE_CONTIGUOUS = {"addmm", "cumsum", "masked_fill", "masked_scatter", "scatter", "scatter_add"}
_MAKE_CONTIGUOUS |= {"index_add", "index_copy", "index_fill", "index_put", "tril", "triu"}


def repairs(target: Target, attempt: Attempts) -> Iterator[Repair | None]:
    found = attempt(proof.of_rebinding, target)
    if found is None:
        # Somebody else needs the new tensor, and a forward hook can hand it over.
        yield attempt(_hook_result, target)
        return
    words = _explanation(target) + found.effect, NO_OTHER_READER
    natural, clumsy = found.rank, max(found.rank, Rank.CLUMSY)
    size = whole = max(context.base_bytes for context in target.contexts)
    if target.is_whole:
        size = max(context.nbytes for context in target.contexts)
    if parts := _clone_every_part(target):
        title = "write to clones of the parts"
        yield attempt(Repair, "clone-parts", natural, title, parts, whole, *words)
    if rewritten := rewrite(target):
        is_view = target.write.call.op.removesuffix("_") in VIEWS
        title, cost = "make a new tensor instead", 0 if is_view else size
        assumed = NO_OTHER_READER
        if any(map(flow.reads, target.operands)) and not target.assigns_a_slice:
            assumed += f", and that no operand ever has a wider dtype than `{target.name}`"
        yield attempt(Repair, "out-of-place", natural, title, rewritten, cost, words[0], assumed)
    else:
        title, copied = f"write to a clone of `{target.name}`", attempt(clone_first, target)
        yield attempt(Repair, "clone-first", clumsy, title, copied or (), size, *words)
    if target.document.source.library:
        yield attempt(clone_argument, target, max(natural, Rank.LAST_RESORT), size, *words)


def _clone_every_part(target: Target) -> Changes:
    """PyTorch stopped at the first part of a `chunk`, and would refuse the writes to the others."""
    if not (target.refusal and target.contexts[0].knows_torch):
        return ()
    others = proof.siblings(target) - {target.key}
    born = target.birth
    if not (isinstance(born, ast.Assign) and others & syntax.written_names(target.scope)):
        return ()
    return changes.wrap(target.document, born.value, "map(torch.Tensor.clone, ", ")")


def _explanation(target: Target) -> str:
    if target.refusal:
        return (
            f"`{target.name}` gets the new values, and the tensor that it came from is untouched."
        )
    return "The same values go to a new tensor, and backward gets those that were saved."


def _hook_result(target: Target) -> Repair:
    """What a forward hook returns takes the place of the module's output."""
    if not (target.is_statement and _is_all_of_a_hook(target) and target.write.recorded):
        raise Unfit("the write is not all that a forward hook does")
    if any(target.others(context) != [MODULE_HOOKS] for context in target.contexts):
        raise Declined("something besides the hook holds the module's output")
    found = rewrite(target) or clone_first(target)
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


def rewrite(target: Target, *, others_keep_old: bool = False) -> Changes:
    """The out-of-place form. Nothing where there is none, or where dtype or strides differ.

    With `others_keep_old`, the variable in `y = x.relu_()` is meant to keep its values.
    """
    node = target.node
    if isinstance(node, ast.Subscript):
        return _masked(target, node)
    operands, op = target.write.passes.operands, target.write.call.op.strip("_")
    if not target.is_whole or operands.promotes:
        return ()
    if operands.autocast and op not in _SAME_UNDER_AUTOCAST:
        return ()
    if isinstance(node, ast.AugAssign):
        return _operator(target, node)
    if not isinstance(node, ast.Call) or target.is_read_in_its_chain:
        return ()
    found = _call(target, node)
    if not found or target.root is None:
        return found
    statement = target.statement
    if isinstance(statement, ast.Expr) and target.is_statement:
        return (*changes.wrap(target.document, statement, f"{target.name} = ", ""), *found)
    if others_keep_old or only_result_is_used(target):
        return found
    return ()


def clone_first(target: Target) -> Changes:
    """The same write, to a clone that takes the variable's place."""
    document, name = target.document, target.name
    if target.root is None:
        return changes.cloned(document, syntax.chain(target.written)[-1])
    if target.is_statement:
        if _saves_what_it_overwrites(target):
            raise Declined("the statement saves what it overwrites, and would do so to a clone too")
        return changes.before(document, target.statement, f"{name} = {name}.clone()")
    if not only_result_is_used(target):
        raise Declined(f"the write is a part of an expression, and `{name}` may be read afterwards")
    return changes.cloned(document, target.root)


def _saves_what_it_overwrites(target: Target) -> bool:
    """As `x[t] = layer(x[t - 1])` does. It would do the same to the clone."""
    if target.saved_by is None or target.saved_by.differing_iterations(target.write.call):
        return False
    is_one_statement = any(place.statement is target.statement for place in target.saved_by.stack)
    return is_one_statement and len(target.document.index.uses(target.statement, target.key)) > 1


def clone_argument(target: Target, rank: Rank, size: int, effect: str, assumed: str) -> Repair:
    """At the caller, for a library's function that writes to its parameter."""
    frames = target.contexts[0].frames
    caller = frames[1] if len(frames) > 1 else None
    if caller is None or caller.document is None or caller.origin != "user":
        raise Declined(repair.UNEDITABLE)
    argument = syntax.argument_for(target.scope, caller.node, target.key)
    is_rebound = target.document.index.bindings(target.scope, target.key)
    if argument is None or isinstance(argument, ast.Constant) or is_rebound:
        raise Declined(repair.UNEDITABLE)
    # What the function itself has saved would be saved from the clone.
    saved_at = target.saved_by and target.saved_by.user_place
    if saved_at and saved_at.node is caller.node:
        raise Declined(repair.UNEDITABLE)
    found = changes.cloned(caller.document, argument)
    title = "pass the library a clone to write to"
    return Repair("clone-argument", rank, title, found, size, effect, assumed)


def only_result_is_used(target: Target) -> bool:
    """As in `y = x.relu_()`, when `x` is not read again."""
    if target.root is None:
        return True
    is_name = isinstance(target.root, ast.Name) and not target.is_statement
    return is_name and not target.later_reads


def _operator(target: Target, node: ast.AugAssign) -> Changes:
    document, value = target.document, node.value
    # `unparse` knows the operator's symbol, and whether its operand needs brackets.
    _, symbol, operand = ast.unparse(ast.BinOp(ast.Name("x"), node.op, value)).split(" ", 2)
    line, column = document.end_of(node.target)
    gap = document.text_between((line, column), document.start_of(value))
    found = re.match(rf"( *){re.escape(symbol)}=", gap)
    if not found or node.target.lineno != line:
        return ()
    new = f"{found[1]}={found[1]}{target.name}{found[1]}{symbol}"
    operator = changes.splice(document, (line, column), (line, column + found.end()), new)
    if "(" in gap or operand == ast.unparse(ast.Expr(value)):
        return (operator,)
    return (operator, *changes.wrap(document, value, "(", ")"))


def _masked(target: Target, node: ast.Subscript) -> Changes:
    document, statement = target.document, target.statement
    if not (isinstance(statement, ast.Assign) and statement.targets == [node]):
        return ()
    if node.value is not target.root or statement.lineno != statement.end_lineno:
        return ()
    operands = target.write.passes.operands
    if operands.partial_mask or operands.strided or not _is_number(statement.value):
        return ()
    if not value_kinds.has_one_source(document, node.slice):
        return ()  # `masked_fill` would spread a mask of rows over the columns
    mask, value = document.text_of(node.slice), document.text_of(statement.value)
    text = f"{target.name} = {target.name}.masked_fill({mask}, {value})"
    return (changes.replace(document, statement, text),)


def _is_number(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _is_number(node.operand)
    return isinstance(node, ast.Constant) or syntax.called(node) == "float"


def _call(target: Target, node: ast.Call) -> Changes:
    if syntax.keyword_of(node, "out"):
        # `out` decides the dtype and the strides. Without it, sums of integers are widened.
        operands = target.write.passes.operands
        fits = syntax.called(node) in METHODS | {"matmul", "mm", "bmm"} and target.is_statement
        if not fits or operands.mixed or operands.strided or operands.autocast:
            return ()
        if operands.integral and syntax.called(node) in _FLOAT_ONLY:
            return ()
        return changes.without_keyword(target.document, node, "out")
    flag = syntax.keyword_of(node, "inplace")
    if flag:
        if not syntax.is_true(flag.value):
            return ()
        return changes.without_keyword(target.document, node, "inplace")
    found = []
    for call in (node, *filter(syntax.is_in_place, syntax.chain(target.written))):
        method = getattr(call, "func", None)
        if not (isinstance(method, ast.Attribute) and _has_twin(target, method.attr)):
            return ()
        line, column = target.document.end_of(method)
        found.append(changes.splice(target.document, (line, column - 1), (line, column), ""))
    return tuple(found)


def _has_twin(target: Target, in_place: str) -> bool:
    """Whether the method does the same without its underscore."""
    method = in_place.removesuffix("_")
    if method == in_place:
        return False
    if method in VIEWS:
        return target.is_only_write
    operands = target.write.passes.operands
    if method in _FLOAT_ONLY and operands.integral:
        return False
    if method in _MAKE_CONTIGUOUS and operands.strided:
        return False
    return method in METHODS
