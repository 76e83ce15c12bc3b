"""Writes to a leaf. Three edits stop the error, and each means something else.

An update belongs under `no_grad`, a step of the forward pass needs a clone, and a table that is
only there to be filled needs no `requires_grad`. An edit is offered only where one reading fits.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator

from inplace_magic.code import source, syntax
from inplace_magic.fixes import changes, flow, out_of_place, proof, rebinding
from inplace_magic.fixes.repair import Rank, Repair
from inplace_magic.fixes.target import Target
from inplace_magic.trace import Fault, Trace

_BLANK = {"zeros", "ones", "empty", "full", "eye", "zeros_like", "ones_like", "empty_like"}
_BLANK |= {"full_like", "new_zeros", "new_ones", "new_empty", "new_full", "tensor"}
_SUMS = {"add_", "sub_", "__iadd__", "__isub__"}
_SCALINGS = {"mul_", "div_"}
_THROUGH_THE_WRITE = "The leaf keeps its values, and its gradient passes through the write."
_GRADIENT = re.compile(r"\.grad\b")
_WEIGHTS = re.compile(r"\.(weight|bias)\w*\b")


def repairs(target: Target, trace: Trace) -> Iterator[Repair]:
    if target.root is None:
        return
    if table := _as_table(target):
        yield table
        return
    is_update, is_forward = _is_update(target, trace), _is_forward(target)
    if is_update and (not is_forward or _uses_gradient(target)):
        yield from _under_no_grad(target)
    elif is_forward and not is_update:
        yield from _on_a_clone(target)


def fed_to_a_layer(fault: Fault) -> Iterator[Repair]:
    """A container of torch's hands the leaf on to a layer with `inplace=True`."""
    write = fault.writes[0]
    place, modules = write.step.place, write.step.modules
    if not (place and place.document and isinstance(place.node, ast.Call) and write.scenes):
        return
    if len(modules) < 2 or modules[-2].kind != "Sequential" or not modules[-1].inplace:
        return
    names = {holder.name for holder in write.scenes[0].holders}
    for given in place.node.args[:1]:
        if names & set(map(ast.unparse, syntax.chain(given))):
            title = f"give the {modules[-1].kind} a clone to write to"
            found, size = changes.cloned(place.document, given), write.scenes[0].nbytes
            yield Repair("clone-argument", Rank.NATURAL, title, found, size, _THROUGH_THE_WRITE)


def _creation(target: Target) -> ast.Call | None:
    """The call that made the leaf, if the variable has held nothing else since."""
    born = flow.birth(target.document, target.node, target.key)
    value = flow.value_of(born, target.key) if isinstance(born, ast.Assign) else None
    return value if isinstance(value, ast.Call) and not flow.origins(value) else None


def _as_table(target: Target) -> Repair | None:
    made, scenes = _creation(target), target.scenes
    if made is None or syntax.called(made) not in _BLANK or _is_trained(target):
        return None
    if not all(s.other_leaves and not s.has_gradient and not s.is_parameter for s in scenes):
        return None
    flag = next((each for each in made.keywords if each.arg == "requires_grad"), None)
    found = out_of_place.without(target, made, flag) if flag else ()
    title = f"create `{target.name}` without `requires_grad`"
    effect = f"`{target.name}` joins the graph through what is written into it, and has no `.grad`."
    return Repair("table", Rank.NATURAL, title, found, 0, effect) if found else None


def _is_trained(target: Target) -> bool:
    """Whether the code asks for the leaf's gradient, or gives it to an optimizer."""
    document = target.document
    for use in flow.uses(target.scope, target.key):
        calls = (each for each in document.ancestors(use) if isinstance(each, ast.Call))
        wanted = any(_asks_for_gradient(call, use) for call in calls)
        if wanted or getattr(document.parents[use], "attr", "") == "grad":
            return True
    return False


def _asks_for_gradient(call: ast.Call, use: ast.expr) -> bool:
    if syntax.called(call) == "grad":
        return not (call.args and flow.contains(call.args[0], use))
    is_optimizer = re.search(r"optim|SGD|Adam|RMSprop|LBFGS", ast.unparse(call.func))
    return bool(is_optimizer) and not flow.contains(call.func, use)


def _in_a_model(target: Target) -> bool:
    return bool(target.write.step.modules)


def _is_update(target: Target, trace: Trace) -> bool:
    """Whether the write sets the leaf's value for later passes."""
    scenes = target.scenes
    if _in_a_model(target) or not target.is_statement or _differentiates_updates(target):
        return False
    is_parameter = all(scene.is_parameter for scene in scenes)
    if any(scene.other_leaves for scene in scenes) and not _uses_gradient(target):
        return is_parameter and not _is_read_on(target)  # as when weights are copied or averaged
    after_backward = trace.backwards > 0 or all(scene.has_gradient for scene in scenes)
    if _uses_gradient(target) or (after_backward and _follows_backward(target)):
        return True
    if is_parameter:
        return not _is_read_on(target) and not _feeds_a_result(target)
    return _creation(target) is not None and (_is_optimised(target) or _only_shifts(target))


def _feeds_a_result(target: Target) -> bool:
    """A function that goes on to compute with the parameter is a forward, if not a module's."""
    if isinstance(target.scope, ast.Module) or _follows_backward(target):
        return False
    later = flow.later_reads(target.document, target.node, target.key)
    statements = (flow.statement_of(target.document, use) for use in later)
    return any(
        isinstance(each, ast.Return | ast.Assign) and not list(syntax.written_in(each))
        for each in statements
    )


def _only_shifts(target: Target) -> bool:
    """Adding a constant once leaves the gradient the same, whether it is differentiated or not."""
    once = not target.write.step.iterations and not flow.uses(_value(target), target.key)
    return once and target.write.step.op in _SUMS


def _value(target: Target) -> ast.AST:
    node = target.node
    if isinstance(node, ast.Call):
        return ast.Tuple([*node.args, *(each.value for each in node.keywords)])
    return getattr(target.statement, "value", node)


def _differentiates_updates(target: Target) -> bool:
    places = (place.document for place in target.write.step.stack if place.origin == "user")
    return any(document and "create_graph=True" in document.source.text for document in places)


def _uses_gradient(target: Target) -> bool:
    return bool(_GRADIENT.search(ast.unparse(target.statement)))


def _follows_backward(target: Target) -> bool:
    """Whether a backward or a step is sure to come before it, in one of the running frames."""
    return any(
        syntax.called(node) in ("backward", "grad", "step")
        for place in target.write.step.stack
        if place.document and place.node and place.origin == "user"
        for statement in flow.earlier(place.document, place.node)
        if not flow.contains(statement, place.node) and not hasattr(statement, "body")
        for node in ast.walk(statement)
    )


def _is_optimised(target: Target) -> bool:
    """A starting value, set before the leaf goes to an optimizer or to a loop that steps it."""
    if flow.loops_around(target.document, target.node):
        return False
    later = flow.later_reads(target.document, target.node, target.key)
    calls = ((call, use) for use in later for call in target.document.ancestors(use))
    found = (
        call for call, use in calls if isinstance(call, ast.Call) and _asks_for_gradient(call, use)
    )
    statements = (flow.statement_of(target.document, use) for use in later)
    by_hand = (each for each in statements if flow.uses(each, f"{target.key}.grad"))
    written = (
        ast.unparse(syntax.chain(e)[-1]) for each in by_hand for e in syntax.written_in(each)
    )
    return target.key in written or any(syntax.called(call) != "grad" for call in found)


def _is_read_on(target: Target) -> bool:
    """Whether a borrowed name for the leaf goes on into a computation."""
    document, scope = target.document, target.scope
    if not isinstance(target.root, ast.Name) or not flow.is_local(document, scope, target.key):
        return False
    born = flow.birth(document, target.node, target.key)
    value = flow.value_of(born, target.key) if isinstance(born, ast.Assign) else None
    borrowed = bool(value and flow.origins(value)) or (
        not born and target.key in syntax.parameters(scope)
    )
    return borrowed and proof.is_private(target) and not _is_trained(target)


def _is_forward(target: Target) -> bool:
    if not _is_read_on(target):
        return _splices_into_a_local(target)
    if any(scene.is_parameter for scene in target.scenes):
        # `w = self.weight; w.clamp_()` may well be meant to last. A running sum is not.
        varies = any(
            flow.uses(_value(target), name) for name in syntax.parameters(target.scope)[1:]
        )
        is_sum = varies and target.write.step.op in _SUMS and _in_a_model(target)
        return is_sum or all(scene.other_leaves for scene in target.scenes)
    return _origin_is_left_alone(target)


def _splices_into_a_local(target: Target) -> bool:
    """A function puts a value with a graph into a leaf that it got from a call, and goes on."""
    if isinstance(target.scope, ast.Module) or _creation(target) is None or _is_trained(target):
        return False
    is_local = isinstance(target.root, ast.Name) and not any(map(target.others, target.scenes))
    has_graph = all(scene.other_leaves and not scene.is_parameter for scene in target.scenes)
    later = flow.later_reads(target.document, target.node, target.key)
    handed_out = any(isinstance(target.document.parents[u], ast.Return | ast.Tuple) for u in later)
    return is_local and has_graph and proof.is_private(target) and not handed_out


def _scales_an_operand(target: Target) -> bool:
    """`net(x.mul_(2))` cannot be meant to last: the next pass would scale `x` again."""
    constant = isinstance(target.node, ast.Call) and all(
        isinstance(each, ast.Constant) for each in target.node.args
    )
    return constant and not target.is_statement and target.write.step.op in _SCALINGS


def _origin_is_left_alone(target: Target) -> bool:
    """Whether the leaf's own names are read afterwards for nothing but their gradient."""
    born = flow.birth(target.document, target.node, target.key)
    for scene in target.scenes:
        for holder in target.others(scene):
            frames = (
                scene.frames[holder.depth :][:1] if holder.depth is not None else scene.frames[-1:]
            )
            for place in frames:
                if not (place.document and place.node):
                    return False
                reads = flow.later_reads(place.document, place.node, holder.name)
                reads = [use for use in reads if not (born and flow.contains(born, use))]
                if _scales_an_operand(target):
                    reads = [use for use in reads if not flow.contains(place.node, use)]
                if not all(_is_for_gradient(place.document, use) for use in reads):
                    return False
    caller = target.scenes[0].frames[1:2] if target.key in syntax.parameters(target.scope) else ()
    return not any(_ignores_result(place) for place in caller)


def _is_for_gradient(document: source.Document, use: ast.expr) -> bool:
    calls = (each for each in document.ancestors(use) if isinstance(each, ast.Call))
    asked = any(syntax.called(call) == "grad" and _asks_for_gradient(call, use) for call in calls)
    return asked or getattr(document.parents[use], "attr", "") == "grad"


def _ignores_result(place: source.Place) -> bool:
    """Or rebinds the leaf's own name to it, which would then have no gradient."""
    statement, call = place.statement, place.node
    if isinstance(statement, ast.Expr) and statement.value is call:
        return True
    given = call.args if isinstance(call, ast.Call) and statement else []
    return any(statement and flow.binds(statement, ast.unparse(each)) for each in given)


def _under_no_grad(target: Target) -> Iterator[Repair]:
    document, first = target.document, target.statement
    around = document.parents[first]
    if isinstance(around, ast.For) and around.body == [first] and around.lineno == first.lineno:
        first = around  # `for p in parameters: p.clamp_()`
    block = flow.block_of(document, first)
    rest = itertools.takewhile(
        lambda each: _is_alike(target, each), block[block.index(first) + 1 :]
    )
    head = "with torch.no_grad():"
    head = head if target.scenes[0].knows_torch else f"import torch\n{head}"
    found = changes.in_block(document, [first, *rest], head) or changes.in_block(
        document, [first], head
    )
    effect = (
        f"`{target.name}` takes the new values and stays a leaf. The write is not differentiated."
    )
    title = f"update `{target.name}` under `torch.no_grad()`"
    yield Repair("no-grad", Rank.NATURAL, title, found, 0, effect)


def _is_alike(target: Target, statement: ast.stmt) -> bool:
    """The run stopped at the first refusal, so the same update of the next leaf was not seen."""
    written: ast.expr
    if isinstance(statement, ast.AugAssign):
        written = statement.target
    elif isinstance(statement, ast.Expr) and syntax.is_in_place(statement.value):
        written = statement.value
    elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Subscript):
        written = statement.targets[0]
    else:
        return False
    name = ast.unparse(syntax.chain(written)[-1])
    if name == target.key or name.endswith(".grad") or flow.uses(statement, f"{name}.grad"):
        return True
    if _step_size(statement) is not None and _step_size(statement) == _step_size(target.statement):
        return True
    return bool(_WEIGHTS.search(name) and _WEIGHTS.search(target.key))


def _step_size(statement: ast.stmt) -> str | None:
    """`rate` in `w -= rate * g`."""
    match statement:
        case ast.AugAssign(op=ast.Sub(), value=ast.BinOp(left=left, op=ast.Mult())):
            return ast.unparse(left)
    return None


def _on_a_clone(target: Target) -> Iterator[Repair]:
    size = max(scene.base_bytes for scene in target.scenes)
    effect = _THROUGH_THE_WRITE
    if rewritten := out_of_place.rewrite(target):
        yield Repair(
            "out-of-place", Rank.NATURAL, "make a new tensor instead", rewritten, size, effect
        )
    else:
        title = f"write to a clone of `{target.name}`"
        yield Repair("clone-first", Rank.NATURAL, title, _clone_once(target), size, effect)
    if target.document.source.library:
        title = "pass the library a clone to write to"
        yield Repair(
            "clone-argument", Rank.COPY, title, rebinding.clone_argument(target), size, effect
        )


def _clone_once(target: Target) -> tuple[changes.Change, ...]:
    """Ahead of the loops that the variable was bound before."""
    document = target.document
    made = flow.bindings(document, target.scope, target.key)
    loops = flow.loops_around(document, target.node)
    outer = list(itertools.takewhile(lambda e: not any(flow.contains(e, b) for b in made), loops))
    if outer and isinstance(outer[-1], ast.stmt):
        return changes.before(document, outer[-1], f"{target.name} = {target.name}.clone()")
    return rebinding.clone_first(target)
