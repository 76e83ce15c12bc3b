"""A write as it stands in the source: what it writes to, and through which variable."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from inplace_magic.source import flow, syntax
from inplace_magic.source.bindings import Scope
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import Holder, Refusal, TensorFacts, TorchCall, Write, WriteContext


@dataclass(frozen=True)
class Target:
    """A fault's first write, where its own line makes it and the run showed who held the tensor.

    After the first write a saved tensor is lost, whatever the others do.
    """

    write: Write
    document: Document
    node: ast.expr | ast.stmt  # the call, the assigned subscript or the augmented assignment
    written: ast.expr  # `x[0]` in `x[0] += 1`
    root: ast.expr | None  # the variable that held the tensor: `x`. None for a temporary
    is_only_write: bool
    tensor: TensorFacts | None
    saved_by: TorchCall | None  # the op whose saved tensor it spoiled
    refusal: Refusal | None  # None where PyTorch let it through

    @property
    def statement(self) -> ast.stmt:
        return self.document.index.statement_of(self.node)

    @property
    def scope(self) -> Scope:
        return self.document.index.scope_of(self.node)

    @property
    def contexts(self) -> tuple[WriteContext, ...]:
        return self.write.contexts

    @property
    def key(self) -> str:
        """The variable, spelled as the syntax tree spells it."""
        if self.root is None:
            return ""
        return ast.unparse(self.root)

    @property
    def name(self) -> str:
        """The variable, spelled as the user did."""
        return self.document.text_of(self.root or self.written)

    @property
    def birth(self) -> ast.stmt | None:
        """The binding that is sure to have given the variable a tensor before the write."""
        return flow.birth(self.document, self.node, self.key)

    @property
    def later_reads(self) -> list[ast.expr]:
        """Those of the variable, which can get the new values."""
        return flow.later_reads(self.document, self.node, self.key)

    @property
    def operands(self) -> list[ast.expr]:
        """What the new values are computed from, besides the tensor itself."""
        given: list[ast.expr] = []
        if isinstance(self.node, ast.Call):
            given = [*self.node.args, *(keyword.value for keyword in self.node.keywords)]
        elif isinstance(self.statement, ast.Assign | ast.AugAssign):
            given = [self.statement.value]
        return [operand for operand in given if operand is not self.written]

    @property
    def is_whole(self) -> bool:
        """Whether it writes to the variable's own tensor, and not to a view that it takes."""
        parts = syntax.chain(self.written)
        return all(map(syntax.is_in_place, parts[: parts.index(self.root or parts[-1])]))

    @property
    def is_statement(self) -> bool:
        """Whether the write is all that its statement is there for."""
        statement = self.statement
        if not isinstance(statement, ast.Expr):
            return self.node in (statement, *syntax.bound_or_updated(statement))
        for part in syntax.chain(statement.value):
            if part is self.node:
                return True
            if not syntax.is_in_place(part):
                break
        return False

    @property
    def is_read_in_its_chain(self) -> bool:
        """As in `y.sub_(low).div_(y.max())`, where the second `y` has the new values."""
        uses, end = self.document.index.uses(self.statement, self.key), syntax.end(self.node)
        return self.is_statement and any(syntax.start(use) >= end for use in uses)

    @property
    def assigns_a_slice(self) -> bool:
        return isinstance(self.node, ast.Subscript) and isinstance(self.statement, ast.Assign)

    def is_assignable(self, context: WriteContext) -> bool:
        """Whether the variable can be given another tensor, unlike an item of a tuple."""
        own = self.root and _holder(self.root, context)
        return not own or own.assignable

    def others(self, context: WriteContext) -> list[Holder]:
        """Those who held the tensor's memory, besides the variable."""
        own = self.root and _holder(self.root, context)
        return [holder for holder in context.holders if holder is not own]


def target_of(
    writes: Sequence[Write],
    tensor: TensorFacts | None,
    *,
    saved_by: TorchCall | None = None,
    refusal: Refusal | None = None,
) -> Target | None:
    if not writes or not writes[0].contexts:
        return None
    write = writes[0]
    place, node, written = write.call.place, _node_of(write.call), written_expression(write.call)
    if not (place and place.document and node and written and _line_itself_writes(write.call)):
        return None
    parts = syntax.chain(written)
    held = (part for part in parts if all(_holder(part, context) for context in write.contexts))
    root = next(held, None)
    if root is None and syntax.is_variable(parts[-1]):
        # `layers[i].weight` has another spelling in the run. No edit of a leaf rebinds it.
        if not (refusal in ("leaf", "leaf-view") and isinstance(parts[-1], ast.Attribute)):
            return None
        root = parts[-1]
    is_only = len(writes) == 1
    return Target(write, place.document, node, written, root, is_only, tensor, saved_by, refusal)


def written_expression(call: TorchCall) -> ast.expr | None:
    """The expression that the call's line hands to the write."""
    node = _node_of(call)
    if isinstance(node, ast.Assign):
        return node.targets[0]
    if isinstance(node, ast.Subscript | ast.Attribute):
        return node
    if isinstance(node, ast.Call) and calls_inplace_module(call):
        return next(iter(node.args), None)
    if isinstance(node, ast.Call | ast.AugAssign):
        return next(iter(syntax.written_by(node)), None)
    return None


def writes_a_slice(call: TorchCall) -> bool:
    return _line_itself_writes(call) and syntax.is_slice(written_expression(call))


def calls_inplace_module(call: TorchCall) -> bool:
    """Whether the line itself calls a module with `inplace=True`, and not a container of one."""
    return len(call.forwards_below) == 1 and call.in_inplace_module


def _node_of(call: TorchCall) -> ast.expr | ast.stmt | None:
    node = call.node
    if isinstance(node, ast.Expr):
        return node.value
    return node


def _line_itself_writes(call: TorchCall) -> bool:
    """False where it calls something else that writes, or where only its statement is known."""
    node = _node_of(call)
    if not isinstance(node, ast.Call):
        return not isinstance(node, ast.Assign)
    if syntax.keyword_of(node, "out") or calls_inplace_module(call):
        return True
    return syntax.called(node) == call.op and bool(syntax.written_by(node))


def _holder(part: ast.expr, context: WriteContext) -> Holder | None:
    path = AccessPath.of(part)
    near = [holder for holder in context.holders if holder.depth in (0, None)]
    matches = [holder for holder in near if holder.name == path]
    # `states[i] += …` on a list: the run has shown which item that was.
    if path and isinstance(part, ast.Subscript) and _is_computed_index(part.slice):
        matches = [x for x in near if x.name.is_item and x.name.owner == path.owner]
    return min(matches, key=lambda holder: (holder.depth is None, not holder.same), default=None)


def _is_computed_index(index: ast.expr) -> bool:
    """Such as `-1` or `n - 1`, which gives the same item if it is written twice."""
    if isinstance(index, ast.Constant):
        return False
    allowed = ast.Name | ast.Attribute | ast.Constant | ast.BinOp | ast.UnaryOp
    return all(isinstance(node, allowed) for node in ast.walk(index) if isinstance(node, ast.expr))
