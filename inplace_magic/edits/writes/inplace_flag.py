"""`inplace=False`, on the line that built the module."""

import ast
import dataclasses

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.target import Target, calls_inplace_module
from inplace_magic.diagnose.write_causes import InplaceFlag
from inplace_magic.edits import changes
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.repair import NO_OTHER_READER, Declined, Rank, Repair, Unfit, known
from inplace_magic.edits.writes import new_tensor, other_passes, proof
from inplace_magic.edits.writes.proof import Proof
from inplace_magic.source import lookup, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import CalledModule, Refusal, TorchCall, Write

# These can hand on their input itself, so the next layer's write would reach the caller.
_PASS_THROUGH = ("Identity", "Flatten", "Unflatten", "Dropout")
_SAME_OUTPUT = "The module's output stays the same, and it leaves its input alone."


def repairs(flag: InplaceFlag, target: Target | None, refusal: Refusal | None) -> list[Repair]:
    write, call, module = flag.write, flag.write.call, flag.module
    if module is None or not (flag.is_first_write and write.contexts and call.node):
        raise Unfit("the first write is not that of a layer with `inplace=True`")
    forwards = [place for place in call.stack if place.function.endswith(".forward")]
    if not forwards or forwards[-1].origin != "torch":
        raise Unfit("a module that is not torch's may mean anything by its `inplace`")
    direct = calls_inplace_module(call)
    found = _when_called(known(target)) if direct else _in_sequence(write, refusal)
    rank, size = found.rank, write.contexts[0].nbytes
    words = _SAME_OUTPUT + found.effect, NO_OTHER_READER
    built = at_constructor(call, every=not direct and refusal == "function-view")
    ways = []
    if changes.are_sound(built):
        title = f"build the {module.kind} with `inplace=False`"
        ways.append(Repair("flag", rank, title, built, size, *words))
    if changes.are_sound(switched := _from_outside(call, module)):
        title = f"switch `inplace` off on `{module.path.code}`"
        ways.append(Repair("flag-outside", max(rank, Rank.CLUMSY), title, switched, size, *words))
    if not ways:
        raise Declined(f"no one line was found that builds this {module.kind} alone")
    return ways


def _when_called(target: Target) -> Proof:
    """The flag holds for every line that calls the module, so each must use only its result."""
    found = proof.of_rebinding(target)
    if not (isinstance(target.node, ast.Call) and new_tensor.only_result_is_used(target)):
        raise Declined(f"`{target.name}` may be read after the layer has written to it")
    rank = other_passes.rank_of_others(target, target.node)
    return dataclasses.replace(found, rank=max(rank, found.rank))


def _in_sequence(write: Write, refusal: Refusal | None) -> Proof:
    """Between two layers, nobody has a name for the tensor."""
    modules = write.call.modules
    in_sequential = len(modules) > 1 and modules[-2].kind == "Sequential"
    # `checkpoint_sequential` calls the layers itself.
    is_checkpointed = (in_sequential or len(modules) == 1) and refusal == "leaf"
    if is_checkpointed and proof.inputs_are_unread(write.call):
        return Proof(Rank.LAST_RESORT, is_callers=True)
    if not in_sequential:
        raise Declined("the layer is called by code of torch's that may rely on the write")
    if refusal == "function-view":
        return Proof(Rank.NATURAL)
    if any(context.holders for context in write.contexts):
        raise Declined("something else holds the layer's input, and may rely on the write")
    if all(context.gets_new_input for context in write.contexts):
        return Proof(Rank.NATURAL)
    return Proof(Rank.UNPROVEN, is_callers=True)


def at_constructor(call: TorchCall, *, every: bool) -> Changes:
    """With `every`, also the later layers of its kind, which a refusal kept from running."""
    module, modules = call.modules[-1], _with_owner(call)
    builds_it = _is_named if calls_inplace_module(call) else _is_layer
    for document in lookup.documents_near(call.stack):
        if module.kind not in document.source.text:
            continue
        flags = []
        for constructor in document.index.calls_of(module.kind):
            flag = _flag(constructor, module)
            if flag and builds_it(document, constructor, modules):
                flags.append(flag)
        if len(flags) > 1:
            return ()
        if flags:
            if every:
                flags += _later_flags(document, flags[0], module)
            return tuple(changes.replace(document, flag, "False") for flag in flags)
    return ()


def _with_owner(call: TorchCall) -> tuple[CalledModule, ...]:
    """In a checkpoint's recomputation, the module that has the layer is not being called."""
    if len(call.modules) > 1 or call.place is None:
        return call.modules
    path, kind = call.modules[0].path.owner or AccessPath(), "Sequential"
    if calls_inplace_module(call):
        node = call.node
        is_own = isinstance(node, ast.Call) and ast.unparse(node.func).startswith("self.")
        kind = call.place.function.split(".")[-2:][0] if is_own else ""
    return CalledModule(path, kind), *call.modules


def _later_flags(document: Document, flag: ast.expr, module: CalledModule) -> list[ast.expr]:
    sequence = document.index.calls_around(flag)[1]
    found = []
    for position, layer in enumerate(sequence.args):
        if not isinstance(layer, ast.Call) or syntax.span(layer) <= syntax.span(flag):
            continue
        later = _flag(layer, module)
        if later and _make_a_new_tensor(sequence.args[:position]):
            found.append(later)
    return found


def _make_a_new_tensor(layers: list[ast.expr]) -> bool:
    """Whether one of these layers does, and those after it at most hand that on."""
    for layer in reversed(layers):
        if not (isinstance(layer, ast.Call) and syntax.is_package(layer.func)):
            return False
        if syntax.called(layer) == "Sequential":
            return False  # it can hold a layer that keeps its result
        in_place = syntax.keyword_of(layer, "inplace") or any(map(syntax.is_true, layer.args))
        if not (in_place or any(word in syntax.called(layer) for word in _PASS_THROUGH)):
            return True
    return False


def _flag(constructor: ast.Call, module: CalledModule) -> ast.expr | None:
    """The `True` that this call gives as `inplace`, if it builds such a module."""
    given = [keyword.value for keyword in constructor.keywords if keyword.arg == "inplace"]
    given = given or constructor.args[-1:]
    if given and syntax.is_true(given[0]) and syntax.called(constructor) == module.kind:
        return given[0]
    return None


def _is_named(document: Document, node: ast.AST, modules: tuple[CalledModule, ...]) -> bool:
    """Whether this expression is assigned to the name that the last module goes by."""
    parent = document.parents[node]
    if not (isinstance(parent, ast.Assign) and len(parent.targets) == 1):
        return False
    path = modules[-1].path
    owner = document.index.class_around(node)
    if not owner:
        return not path.owner and syntax.binds(parent, path)
    is_owners_class = len(modules) > 1 and owner == modules[-2].kind
    return is_owners_class and syntax.binds(parent, f"self.{path.step or path}")


def _is_layer(document: Document, node: ast.AST, modules: tuple[CalledModule, ...]) -> bool:
    """Other sequences come from the same line, so a layer before it must make a new tensor."""
    parent, index = document.parents[node], modules[-1].path.step
    if not (isinstance(parent, ast.Call) and syntax.called(parent) == "Sequential"):
        return False
    if node not in parent.args or str(parent.args.index(node)) != index:
        return False
    # A first layer is edited only for a checkpoint, whose input no layer may write to.
    if index != "0" and not _make_a_new_tensor(parent.args[: int(index)]):
        return False
    is_assigned = isinstance(document.parents[parent], ast.Assign)
    return not is_assigned or _is_named(document, parent, modules[:-1])


def _from_outside(call: TorchCall, module: CalledModule) -> Changes:
    """For a model that a library has built, or that another cell has."""
    top = module.path.root
    if any(top == each.kind for each in call.modules):
        return ()  # no variable holds the model, and its path starts with a class
    for _, document, statement in frames.own_statements(call):
        if not document.index.uses(statement, top):
            continue
        in_class = isinstance(document.index.scope_of(statement), ast.ClassDef)
        if in_class or syntax.binds(statement, top):
            return ()
        return changes.before(document, statement, f"{module.path.code}.inplace = False")
    return ()
