"""The op that saved a spoiled tensor, as it stands in the source."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from inplace_magic.code import syntax
from inplace_magic.code.aliasing import Aliasing
from inplace_magic.code.source import Document
from inplace_magic.diagnose.kinds.overwritten import OverwrittenDiagnosis
from inplace_magic.fixes.changes import Changes
from inplace_magic.fixes.repair import Rank, Repair
from inplace_magic.trace import Overwritten, TorchCall

# These write to an operand without saying so, and the write would go to the clone.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu")
_EVERYONE_SEES = "Backward gets a copy, and every name for the tensor still sees the write."


@dataclass(frozen=True)
class Save:
    """A line at which backward can be given a tensor of its own."""

    diagnosis: OverwrittenDiagnosis[Overwritten]
    call: TorchCall
    document: Document
    node: ast.expr | ast.stmt

    @classmethod
    def of(cls, diagnosis: OverwrittenDiagnosis[Overwritten]) -> Save | None:
        call = diagnosis.saved_by
        if not (call and call.place and call.place.document and call.node):
            return None
        save = cls(diagnosis, call, call.place.document, call.node)
        if save.is_recomputed and not save._write_is_recomputed_too():
            return None
        return save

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

    @property
    def aliasing(self) -> Aliasing | None:
        """Of the line's function, if that was running at the write."""
        scope = self.document.index.scope_of(self.node)
        for write in self.diagnosis.fault.writes:
            for context in write.contexts:
                for each in context.aliasing:
                    if each and each.scope is scope:
                        return each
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
        tensor = self.diagnosis.tensor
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
        """A checkpoint's body runs again in backward, where it would clone the spoiled values."""
        diagnosis, index = self.diagnosis, self.document.index
        outlives = diagnosis.tensor is None or bool(diagnosis.variables.known)
        if outlives or not diagnosis.culprits:
            return False
        body = index.scope_of(self.node)
        return all(call.node and index.is_inside(call.node, body) for call in diagnosis.culprits)
