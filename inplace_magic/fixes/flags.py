"""`inplace=False`, on the line that built the module."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator

from inplace_magic.code import source, syntax
from inplace_magic.code.source import Document
from inplace_magic.fixes import changes, flow, out_of_place, proof
from inplace_magic.fixes.repair import Rank, Repair
from inplace_magic.fixes.target import Target, calls_in_place_module
from inplace_magic.trace import Fault, Module, Write

# These can hand on their input itself, so the next layer's write would reach the caller.
_PASS_THROUGH = re.compile(r"Identity|Flatten|Unflatten|Dropout|Sequential")
_SAME_VALUES = "The module's output stays the same, and it leaves its input alone."


def repairs(fault: Fault, target: Target | None) -> Iterator[Repair]:
    write = fault.writes[0] if fault.writes else None
    if not (write and write.scenes and write.step.modules and write.step.modules[-1].inplace):
        return
    module, place = write.step.modules[-1], write.step.place
    if not (place and place.document and place.node and _is_torchs(write)):
        return
    direct = calls_in_place_module(write)
    if not (_is_safe_when_called(target) if direct else _is_safe_in_sequence(fault, write)):
        return
    found_proof = proof.of_rebinding(target) if direct and target else None
    lowest = Rank.LAST_RESORT if found_proof and not found_proof.sole else Rank.NATURAL
    size = write.scenes[0].nbytes
    if found := _at_constructor(write, direct, every=not direct and bool(fault.refusal)):
        title = f"build the {module.kind} with `inplace=False`"
        yield Repair("flag", lowest, title, found, size, _SAME_VALUES)
    if found := _from_outside(write, module):
        title = f"switch `inplace` off on `{_indexed(module.path)}`"
        yield Repair("flag-outside", max(lowest, Rank.CLUMSY), title, found, size, _SAME_VALUES)


def _is_torchs(write: Write) -> bool:
    """A module of the user's own may mean anything by its `inplace`."""
    forwards = [place for place in write.step.stack if place.function.endswith(".forward")]
    return bool(forwards) and forwards[-1].origin == "torch"


def _is_safe_when_called(target: Target | None) -> bool:
    """The flag holds for every line that calls the module, so each must use only its result."""
    if target is None or not isinstance(target.node, ast.Call):
        return False
    if proof.of_rebinding(target) is None or not out_of_place.only_result_is_used(target):
        return False
    document, callee = target.document, ast.unparse(target.node.func)
    around = (
        n for n in document.ancestors(target.node) if isinstance(n, ast.ClassDef | ast.Module)
    )
    others = [document.parents[use] for use in flow.uses(next(around), callee)]
    return all(each is target.node or _writes_to_its_own(document, each) for each in others)


def _writes_to_its_own(document: Document, call: ast.AST) -> bool:
    if not (isinstance(call, ast.Call) and len(call.args) == 1):
        return False
    if isinstance(document.parents[call], ast.Expr):
        return False
    for origin in flow.origins(call.args[0]):
        name = ast.unparse(origin)
        scope, (first, last) = flow.scope_of(document, call), flow.lifetime(document, call, name)
        made = [b for b in flow.bindings(document, scope, name) if first <= flow.span(b)[0] <= last]
        values = [flow.value_of(binding, name) for binding in made]
        uses = (use for use in flow.uses(scope, name) if first <= flow.span(use)[0] <= last)
        fresh = any(flow.span(each)[1] < flow.span(call)[0] for each in made)
        if not fresh or any(value is None or flow.origins(value) for value in values):
            return False
        if flow.later_reads(document, call, name) or any(
            flow.keepers(document, u) != [] for u in uses
        ):
            return False
    return True


def _is_safe_in_sequence(fault: Fault, write: Write) -> bool:
    """Between two layers, nobody has a name for the tensor."""
    modules = write.step.modules
    in_sequence = len(modules) > 1 and modules[-2].kind == "Sequential"
    is_shared = any(scene.holders for scene in write.scenes) and fault.refusal != "function-view"
    return in_sequence and not is_shared


def _at_constructor(write: Write, direct: bool, every: bool) -> tuple[changes.Change, ...]:
    """With `every`, also the later layers of its kind, which a refusal kept from running."""
    near = [place.document for place in reversed(write.step.stack) if place.document]
    for document in (*near, *source.known_cells()):
        flags = [
            flag
            for node in (
                document.parents if write.step.modules[-1].kind in document.source.text else ()
            )
            if isinstance(node, ast.Call) and (flag := _flag(node, write.step.modules[-1]))
            if (_is_named if direct else _is_layer)(document, node, write.step.modules)
        ]
        if len(flags) == 1:
            flags += _later_flags(document, flags[0], write.step.modules[-1]) if every else []
            return tuple(changes.replace(document, flag, "False") for flag in flags)
        if flags:
            break
    return ()


def _later_flags(document: Document, flag: ast.expr, module: Module) -> list[ast.expr]:
    _, sequence, *_ = (each for each in document.ancestors(flag) if isinstance(each, ast.Call))
    return [
        found
        for previous, layer in itertools.pairwise(sequence.args)
        if isinstance(layer, ast.Call) and flow.span(layer) > flow.span(flag)
        if _makes_a_new_tensor(previous) and (found := _flag(layer, module))
    ]


def _makes_a_new_tensor(layer: ast.expr) -> bool:
    if not (isinstance(layer, ast.Call) and syntax.is_package(layer.func)):
        return False
    flagged = re.search(r"(inplace=|\(|, )True", ast.unparse(layer))
    return not flagged and not _PASS_THROUGH.search(syntax.called(layer))


def _flag(call: ast.Call, module: Module) -> ast.expr | None:
    given = [each.value for each in call.keywords if each.arg == "inplace"] or call.args[-1:]
    is_set = bool(given) and getattr(given[0], "value", None) is True
    return given[0] if is_set and syntax.called(call) == module.kind else None


def _is_named(document: Document, node: ast.AST, modules: tuple[Module, ...]) -> bool:
    """Whether this expression is assigned to the name that the last module goes by."""
    parent, (owner, _, name) = document.parents[node], modules[-1].path.rpartition(".")
    if not (isinstance(parent, ast.Assign) and len(parent.targets) == 1):
        return False
    classes = [each.name for each in document.ancestors(node) if isinstance(each, ast.ClassDef)]
    if not classes:
        return not owner and flow.binds(parent, name)
    return flow.binds(parent, f"self.{name}") and classes[0] in [m.kind for m in modules[-2:-1]]


def _is_layer(document: Document, node: ast.AST, modules: tuple[Module, ...]) -> bool:
    """Other sequences come from the same line, so the layer before must make a new tensor."""
    parent, index = document.parents[node], modules[-1].path.rpartition(".")[2]
    if not (isinstance(parent, ast.Call) and syntax.called(parent) == "Sequential"):
        return False
    if node not in parent.args[1:] or str(parent.args.index(node)) != index:
        return False
    if not _makes_a_new_tensor(parent.args[int(index) - 1]):
        return False
    is_assigned = isinstance(document.parents[parent], ast.Assign)
    return not is_assigned or _is_named(document, parent, modules[:-1])


def _from_outside(write: Write, module: Module) -> tuple[changes.Change, ...]:
    """For a model that a library has built, or that another cell has."""
    top = module.path.partition(".")[0]
    if any(top == each.kind for each in write.step.modules):
        return ()  # no variable holds the model, and its path starts with a class
    for place in write.step.stack:
        document, statement = place.document, place.statement
        if place.origin == "user" and document and statement and flow.uses(statement, top):
            if flow.binds(statement, top) or isinstance(
                flow.scope_of(document, statement), ast.ClassDef
            ):
                return ()
            return changes.before(document, statement, f"{_indexed(module.path)}.inplace = False")
    return ()


def _indexed(path: str) -> str:
    return re.sub(r"\.(\d+)\b", r"[\1]", path)
