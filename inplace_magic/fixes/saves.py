"""The op that saved a spoiled tensor, as it stands in the source."""

from __future__ import annotations

import ast
import functools
from dataclasses import dataclass

from inplace_magic.code import syntax
from inplace_magic.code.handling import Handling
from inplace_magic.code.source import Document, Place
from inplace_magic.diagnose import aliases
from inplace_magic.diagnose.variables import Variables, held_at, spelled_at
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.repair import Declined, Rank, Repair
from inplace_magic.trace import Overwritten, SilentWrite, TorchCall

# These write to an operand without saying so, and the write would go to the clone.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu")
_EVERYONE_SEES = "Backward gets a copy, and every name for the tensor still sees the write."


@dataclass(frozen=True)
class Save:
    """A line at which backward can be given a tensor of its own."""

    fault: Overwritten
    variables: Variables
    call: TorchCall
    document: Document
    node: ast.expr | ast.stmt

    @classmethod
    def of(cls, fault: Overwritten, variables: Variables) -> Save:
        call = fault.saving.call
        if not (call and call.place and call.place.document and call.node):
            raise Declined("the line that saved the tensor is not known")
        save = cls(fault, variables, call, call.place.document, call.node)
        if save.is_recomputed and not save._write_is_recomputed_too():
            raise Declined("in backward, the checkpoint would clone the overwritten values")
        return save

    @functools.cached_property
    def memory_names(self) -> set[str]:
        """All that gave the memory, at the write or when the fault was met."""
        names: set[str] = set(self.variables.known)
        for write in self.fault.writes[:1]:
            names.update(held_at(write))
        if (
            isinstance(self.fault, SilentWrite) and self.fault.route == "outside"
        ):  # such a write has no context
            names.update(name for write in self.fault.writes for name in spelled_at(write))
        return names

    def may_hold(self, operand: ast.expr) -> bool:
        """Whether this operand can be the spoiled tensor, or a view of it."""
        for name, place in aliases.scoped_spellings(operand, self.call.source_frames):
            if name in self.memory_names and self._means_the_same(name, place):
                return True
        return False

    @property
    def is_recomputed(self) -> bool:
        """Whether the line is in a checkpoint's body."""
        place = self.call.place
        if place is None:
            return False
        return any(
            each < self.call.stack.index(place) for each in self.call.depths_of("checkpoint")
        )

    @property
    def passes_hooks(self) -> bool:
        """Whether the line calls a module with hooks, which can keep or change its tensors."""
        place = self.call.place
        depths = self.call.depths_of("module-hooks")
        return place is not None and any(each > self.call.stack.index(place) for each in depths)

    def handling_of(self, call: ast.Call) -> Handling | None:
        """What a call in this line does, if its function was running at a write."""
        scope = self.document.index.scope_of(self.node)
        aliasing = next(
            filter(None, (write.aliasing_of(scope) for write in self.fault.writes)), None
        )
        return aliasing.handlings.get(call) if aliasing else None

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
        return (
            "elu" in op and isinstance(node, ast.Call) and any(map(syntax.is_true, node.args[1:]))
        )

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

    def _means_the_same(self, name: str, place: Place) -> bool:
        """A local variable of a function that had returned by the write is not the writer's."""
        if place.document is None or place.node is None or not name.isidentifier():
            return True
        scope = place.document.index.scope_of(place.node)
        if isinstance(scope, ast.Module) or not place.document.index.is_own(scope, name):
            return True
        calls = filter(None, (*self.fault.write_calls, self.fault.needed))
        running = {(each.filename, each.function) for call in calls for each in call.stack}
        return (place.filename, place.function) in running
