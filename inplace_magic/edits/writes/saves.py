"""Lets the op that saved a tensor keep a copy. Every name for the tensor still sees the write."""

import ast
import functools

from inplace_magic.diagnose import frames, variables
from inplace_magic.diagnose.variables import Variables, spelled_at
from inplace_magic.edits import changes
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.repair import Declined, Rank, Repair, Unfit
from inplace_magic.edits.writes import custom_functions, value_kinds
from inplace_magic.source import flow, lookup, syntax
from inplace_magic.source.handling import UNKNOWN, Handling
from inplace_magic.source.lookup import Document, Place
from inplace_magic.source.names import bound_by
from inplace_magic.trace import Overwritten, SilentWrite, TorchCall

# These write to an operand without saying so, and the write would go to the clone.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu")
_EVERYONE_SEES = "Backward gets a copy, and every name for the tensor still sees the write."

_LEFT_SLOTS, _RIGHT_SLOTS = {"self", "mat1"}, {"other", "mat2", "vec", "tensor"}
_READERS = {"abs", "float", "int", "len", "max", "min", "range", "sum"}  # among the builtins
_GLOBAL = "<module>"  # the function whose variables the globals are
_ALWAYS_A_TENSOR = "that what is cloned is a tensor on every pass"

# What these save and did not get as it is, is a view of an operand.
_RESHAPE_OPERANDS = ("linear", "matmul", "einsum", "tensordot", "conv", "bmm", "loss", "entropy")
_ALWAYS_NEW = "that the call gives a new tensor on every pass"

_COPYING_BLOCK = "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):"
_COPIES_ALL = (
    "The write stays, and backward gets a copy of all that the statement saves, weights too."
)
_NEVER_REPLAYED = "that the statement never runs in a checkpoint or under `torch.func`"


class Save:
    """A line at which backward can be given a tensor of its own."""

    def __init__(self, fault: Overwritten, variables: Variables) -> None:
        call = fault.saving.call
        if not (call and call.place and call.place.document and call.node):
            raise Declined("the line that saved the tensor is not known")
        self.fault, self.variables, self.call = fault, variables, call
        self.document, self.node = call.place.document, call.node
        self.depth = call.stack.index(call.place)  # of the line, in the call's stack
        if self.is_recomputed and not self._write_is_recomputed_too():
            raise Declined("in backward, the checkpoint would clone the overwritten values")

    @functools.cached_property
    def memory_names(self) -> dict[str, set[str]]:
        """All that gave the memory, at the write or the fault, with the functions that had each."""
        fault, names = self.fault, list[str](self.variables.known)
        if isinstance(fault, SilentWrite) and fault.route == "outside":
            # Such a write has no context.
            names += (name for write in fault.writes for name in spelled_at(write))
        calls = filter(None, (*fault.write_calls, fault.needed))
        running = {_GLOBAL, *(place.function for call in calls for place in call.stack)}
        found = {name: set(running) for name in names}
        contexts = [context for write in fault.writes[:1] for context in write.contexts]
        for context in contexts:
            for holder in context.holders:
                frame = context.frame_of(holder)
                found.setdefault(holder.name, set()).add(frame.function if frame else _GLOBAL)
        return found

    def may_hold(self, operand: ast.expr) -> bool:
        """Whether this operand can be the spoiled tensor, or a view of it."""
        spellings = variables.scoped_spellings(operand, self.call)
        return any(self._gave_the_memory(name, place) for name, place in spellings)

    @property
    def is_recomputed(self) -> bool:
        """Whether the line is in a checkpoint's body."""
        return any(depth < self.depth for depth in self.call.depths_of("checkpoint"))

    @property
    def passes_hooks(self) -> bool:
        """Whether the line calls a module with hooks, which can keep or change its tensors."""
        return any(depth > self.depth for depth in self.call.depths_of("module-hooks"))

    def handling_of(self, call: ast.Call) -> Handling | None:
        """What a call in this line does, if its function was running at a write."""
        scope = self.document.index.scope_of(self.node)
        for write in self.fault.writes:
            if aliasing := write.aliasing_of(scope):
                return aliasing.handlings.get(call)
        return None

    @property
    def spoken(self) -> str:
        """The op, for a fix's title."""
        if self.call.op.endswith("item__"):
            return "indexing"
        return self.call.op.strip("_")

    @property
    def writes(self) -> bool:
        """Whether the op is itself a write."""
        op, node = self.call.op, self.node
        if (op.endswith("_") and not op.endswith("__")) or self.call.in_inplace_module:
            return True
        if syntax.keyword_of(node, "out") or syntax.keyword_of(node, "inplace"):
            return True
        flags = node.args[1:] if isinstance(node, ast.Call) else []
        return "elu" in op and any(map(syntax.is_true, flags))

    def operands(self) -> list[ast.expr]:
        """Those that the op only reads."""
        found: list[ast.expr] = []
        match self.node:
            case ast.BinOp(left=left, right=right):
                found = [left, right]
            case ast.AugAssign(target=ast.Subscript(slice=index)) if self.spoken == "indexing":
                found = [index]
            case ast.AugAssign(value=operand) | ast.Subscript(slice=operand):
                found = [operand]
            case ast.Call():
                found = self._arguments(self.node)
        return [part for each in found for part in syntax.flatten(each)]

    def repair(self, way: str, title: str, changes: Changes, assumes: str) -> Repair:
        """A repair that copies the spoiled tensor."""
        tensor = self.fault.tensor
        size = tensor.nbytes if tensor else None
        return Repair(way, Rank.COPY, title, changes, size, _EVERYONE_SEES, assumes)

    def _arguments(self, node: ast.Call) -> list[ast.expr]:
        found = [*node.args, *(k.value for k in node.keywords if k.arg not in (None, "out"))]
        owner = syntax.receiver(node)
        if owner and self.call.is_called_by_name:
            found.insert(0, owner)
        if self.writes and not syntax.keyword_of(node, "out"):
            found = found[1:]
        if any(word in self.call.op for word in _HIDDEN_WRITERS):
            found = found[:1]
        return found

    def _write_is_recomputed_too(self) -> bool:
        index, writes = self.document.index, self.fault.write_calls
        outlives = self.fault.tensor is None or bool(self.variables.known)
        if outlives or not writes:
            return False
        body = index.scope_of(self.node)
        return all(call.node and index.is_inside(call.node, body) for call in writes)

    def _gave_the_memory(self, name: str, place: Place) -> bool:
        """One function's `x` is not another's, though a nested one sees those around it."""
        functions = self.memory_names.get(name, set())
        if place.document is None or place.node is None or not name.isidentifier():
            return bool(functions)
        scope = place.document.index.scope_of(place.node)
        is_outer = isinstance(scope, ast.Module) or not place.document.index.is_own(scope, name)
        if is_outer and _GLOBAL in functions:
            return True
        return any(f"{place.function}.".startswith(f"{function}.") for function in functions)


def operands_by_name(save: Save) -> list[ast.expr]:
    """The operands that go by one of the spoiled tensor's names."""
    if save.fault.saving.is_result and not save.writes:
        return []
    named = [each for each in _candidates(save) if save.may_hold(each)]
    # One name can mean two tensors in two functions, so autograd's own word comes first.
    certain = operands_by_position(save)
    if certain and named and set(certain).isdisjoint(named):
        return certain
    return named


def operands_by_position(save: Save) -> list[ast.expr]:
    """The operands that it must be among, going by autograd's name for what was saved."""
    node, candidates = save.node, _candidates(save)
    saving, tensor = save.fault.saving, save.fault.tensor
    if saving.is_result:
        return []
    if isinstance(node, ast.BinOp) and len(candidates) == 2:
        if saving.slot in _LEFT_SLOTS:
            return [node.left]
        if saving.slot in _RIGHT_SLOTS:
            return [node.right]
        if isinstance(node.op, ast.Mult | ast.MatMult):
            return candidates
        return []
    writers = filter(None, (call.place for call in save.fault.write_calls))
    if any(place.function.endswith(".backward") for place in writers):
        return []  # a Function can reach what its forward has computed, as no other code can
    if len(candidates) != 1 or (tensor and tensor.owner) or len(save.call.forwards_below) > 1:
        return []
    return candidates


def clone_operand(save: Save, operands: list[ast.expr], *, never_written: bool = False) -> Repair:
    """`never_written` is whether the tensor is known to have had no write before it was saved."""
    candidates = _candidates(save)
    operands = [operand for operand in operands if operand in candidates]
    if not operands or _is_modules_own(save):
        raise Unfit("the tensor that was saved is no operand of that line")
    if not custom_functions.only_reads(save.call):
        raise Declined("the Function that saves the tensor may write to it too")
    if not never_written and _may_be_written_on_the_way(save, operands[0]):
        raise Declined("the operand can be written to before the op gets it")
    if save.passes_hooks or not all(_is_always_a_tensor(save, operand) for operand in operands):
        raise Declined("a hook may keep the operand, or it may not be a tensor on every pass")
    found = [change for operand in operands for change in changes.cloned(save.document, operand)]
    name = " ".join(save.document.text_of(operands[0]).split())
    title = f"let {save.spoken} save a clone of `{name}`"
    return save.repair("clone-operand", title, tuple(found), _ALWAYS_A_TENSOR)


def _is_always_a_tensor(save: Save, operand: ast.expr) -> bool:
    """It was one on the pass that saved it. On another it could be None, or a number."""
    node = save.node
    if isinstance(node, ast.Call):
        is_method = syntax.receiver(node) and save.call.is_called_by_name
        if operand is syntax.receiver(node) or (not is_method and operand in node.args[:1]):
            return True
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return True
    return value_kinds.is_always_a_tensor(save.call.source_frames, operand)


def _candidates(save: Save) -> list[ast.expr]:
    return [each for each in save.operands() if syntax.origins(each)]


def _is_modules_own(save: Save) -> bool:
    """A layer of torch's saves its own weight, which is no operand of the user's line."""
    module = save.call.module
    if module is None or not save.call.forwards_below:
        return False
    return any(module.path in name.lineage[1:] for name in save.variables.known)


def _may_be_written_on_the_way(save: Save, operand: ast.expr) -> bool:
    """Whether code that runs between the clone and the op can write to the operand."""
    # An earlier layer of a `Sequential` gets it before the saving one does.
    nested = sum(place.function == "Sequential.forward" for place in save.call.forwards_below)
    module = save.call.module
    is_first = module is not None and all(path.step == "0" for path in module.path.lineage[:nested])
    if nested and not is_first:
        return True
    # The clone is taken before the operands to its right run.
    for child in ast.iter_child_nodes(save.node):
        value = child.value if isinstance(child, ast.keyword) else child
        is_later = syntax.start(value) >= syntax.end(operand)
        if is_later and not all(_only_reads(save, call) for call in flow.calls_in(value)):
            return True
    return False


def _only_reads(save: Save, call: ast.Call) -> bool:
    if syntax.is_in_place(call) or any(each.arg in ("out", "inplace") for each in call.keywords):
        return False
    does = save.handling_of(call)
    if (does and does.is_method) or syntax.is_package(call.func):
        return True
    return ast.unparse(call.func) in _READERS or syntax.viewed(call) is not None


def clone_result(save: Save) -> Repair:
    """Go on with a clone of the op's result, so that the one which backward keeps is left alone."""
    node = save.node
    if not isinstance(node, ast.Call | ast.BinOp) or save.writes or save.passes_hooks:
        raise Unfit("the op that saves the tensor writes in place, or has hooks")
    found: Changes = ()
    if save.fault.saving.gave_several:
        found = _part_of_tuple(save)
    elif _can_clone_whole(save, node):
        found = changes.cloned(save.document, node)
    if not found:
        raise Unfit("the tensor that was saved is not plainly the op's result")
    title = f"go on with a clone of {save.spoken}'s result"
    return save.repair("clone-result", title, found, _ALWAYS_NEW)


def _part_of_tuple(save: Save) -> Changes:
    document, parent = save.document, save.document.parents[save.node]
    if any(map(save.may_hold, save.operands())) or _writes_before_returning(save):
        return ()
    # A module's result can be a tuple of tuples, and so can a slice of one.
    if isinstance(parent, ast.Attribute | ast.Subscript):
        if save.call.forwards_below or isinstance(getattr(parent, "slice", None), ast.Slice):
            return ()
        return changes.cloned(document, parent)
    targets = syntax.targets_of(parent)
    if not isinstance(parent, ast.Assign) or len(targets) < 2:
        return ()
    spoiled = [target for target in targets if ast.unparse(target) in save.memory_names]
    if len(spoiled) != 1 or not isinstance(spoiled[0], ast.Name):
        return ()
    name = document.text_of(spoiled[0])
    return (changes.after(document, parent, f"{name} = {name}.clone()"),)


def _can_clone_whole(save: Save, node: ast.expr) -> bool:
    if not save.fault.saving.is_result or _writes_before_returning(save):
        return False
    if any(word in save.call.op for word in _RESHAPE_OPERANDS):
        return False
    parent = save.document.parents[node]
    is_unpacked = isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Tuple)
    if is_unpacked or getattr(parent, "attr", "") == "clone":
        return False
    return custom_functions.only_reads(save.call) and not _may_be_an_alias(save, node)


def _writes_before_returning(save: Save) -> bool:
    """As a later layer of a `Sequential` does."""
    return any(place.node is save.node for call in save.fault.write_calls for place in call.stack)


def _may_be_an_alias(save: Save, node: ast.expr) -> bool:
    """Where the callee is an `nn.Identity` on some passes, the write reaches its argument."""
    if not isinstance(node, ast.Call) or save.call.is_called_by_name:
        return False
    given = [ast.unparse(origin) for argument in node.args for origin in syntax.origins(argument)]
    scope = save.document.index.scope_of(node)
    is_needed = any(
        name in syntax.parameters(scope) or flow.later_reads(save.document, node, name)
        for name in given
    )
    if not is_needed:
        return False
    does = save.handling_of(node)
    if does is not None and does != UNKNOWN:
        return does.returns_argument
    return any(map(_builds_an_empty_layer, lookup.documents_near(save.call.stack)))


def _builds_an_empty_layer(document: Document) -> bool:
    index = document.index
    if index.reads_ending(".Identity") or index.calls_of("Identity"):
        return True
    if any(not call.args for call in index.calls_of("Sequential")):
        return True
    lambdas = index.nodes(ast.Lambda)
    return any(ast.unparse(each.body) in syntax.parameters(each) for each in lambdas)


def copy_all(call: TorchCall | None) -> Repair:
    """Lets autograd copy all that the statement saves, which needs no knowledge of it."""
    if call is None or call.runs_inside("checkpoint"):
        raise Unfit("the tensor was saved outside the check, or in a checkpoint")
    if call.runs_inside("compiler") or call.runs_inside("tracing"):
        raise Declined("hooks around the statement would break `torch.compile`'s graph")
    for depth, document, statement in reversed(frames.own_statements(call)):
        if not _runs_within(call.source_frames[depth], statement):
            continue
        documents = [document] if document.is_file else [document, *lookup.known_cells()]
        head = _COPYING_BLOCK
        if not any(map(_knows_torch, documents)):
            head = f"import torch\n{head}"
        if found := changes.in_block(document, [statement], head):
            title = "let this statement save copies for backward"
            return Repair("copy-all", Rank.BLUNT, title, found, None, _COPIES_ALL, _NEVER_REPLAYED)
    raise Unfit("the statement that saves the tensor cannot be put in a block")


def _runs_within(place: Place, statement: ast.stmt) -> bool:
    """Whether the op runs while the statement does, and nothing else is let into the block."""
    if not syntax.is_simple(statement) or place.function.endswith(("<lambda>", "<genexpr>")):
        return False
    return not syntax.has_node(statement, ast.Yield, ast.YieldFrom, ast.Await)


def _knows_torch(document: Document) -> bool:
    """An import inside a function would hide a global `torch` from the lines above it."""
    if document.tree is None or document.index.uses(document.tree, "torch"):
        return True
    return any(("torch", "torch") in bound_by(statement) for statement in document.tree.body)
