"""For a loop that fills a tensor: keep its slices in a list, and stack them afterwards."""

import ast

from inplace_magic.diagnose.target import Target
from inplace_magic.edits import changes
from inplace_magic.edits.repair import Attempts, Declined, Proposal, Rank
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.edits.writes import other_passes
from inplace_magic.source import flow, syntax
from inplace_magic.source.names import AccessPath

_EXACT = "Nothing is overwritten, so the gradient is exact and the loop needs no copies."


def proposal(target: Target, attempt: Attempts) -> Proposal:
    title = f"collect the parts of `{target.name}` in a list, and stack them"
    words = f"{_EXACT} Inside the loop, read earlier parts from the list."
    return attempt(_rewritten, target, title) or Proposal.in_words(title, words)


def _rewritten(target: Target, title: str) -> Proposal:
    document, name = target.document, target.key
    dimensions = {context.filled_dimension for context in target.contexts}
    dimension = dimensions.pop()
    if dimensions or dimension is None or not isinstance(target.root, ast.Name):
        raise Declined("the loop does not fill a variable with whole slices along one dimension")
    is_shared = any(map(target.others, target.contexts))
    if is_shared or other_passes.rank_of(target, set()) is not Rank.NATURAL:
        raise Declined(f"something besides `{name}` may hold the tensor")
    loop = _filling_loop(target)
    parts = f"{name}_parts"
    if parts in document.source.text or not all(context.knows_torch for context in target.contexts):
        raise Declined(f"the edit needs the name `torch`, and `{parts}` to be free")
    rewrite = Rewrite()
    for use in document.index.uses(target.scope, name):
        if document.index.scope_of(use) is not target.scope:
            raise Declined(f"another function reads `{name}`")
        if not syntax.contains(loop, use) or syntax.contains(loop.iter, use):
            continue
        item = document.parents[use]
        # Only the write that was seen is known to put in a value of the slice's own shape.
        is_another_write = item is not target.node and flow.is_written_to(document, use)
        if not isinstance(item, ast.Subscript) or is_another_write:
            raise Declined(f"the loop uses `{name}` whole, or writes to it twice")
        index = _index_of(item, dimension, flow.binds(loop.target))
        rewrite.change([changes.replace(document, item, f"{parts}[{document.text_of(index)}]")])
    along = f", {dimension}" if dimension else ""
    rewrite.insert_before(document, loop, [f"{parts} = list(torch.unbind({name}{along}))"])
    rewrite.insert_after(document, loop, [f"{name} = torch.stack({parts}{along})"])
    return rewrite.finish(title, _EXACT)


def _filling_loop(target: Target) -> ast.For:
    document, name = target.document, target.key
    loop = next(iter(flow.loops_around(document, target.node)), None)
    if not (isinstance(loop, ast.For) and syntax.called(loop.iter) == "range") or loop.orelse:
        raise Declined("the loop is no plain `for` over a `range`")
    is_made_before = target.birth in flow.block_of(document, loop)
    if not is_made_before or name in flow.binds(loop):
        raise Declined(f"`{name}` is not made once, just before the loop")
    if syntax.has_node(loop, ast.Return):
        raise Declined("the function can return from inside the loop")
    return loop


def _index_of(item: ast.Subscript, dimension: int, counters: set[AccessPath]) -> ast.expr:
    """`t - 1` in `x[:, t - 1]`, if that takes one whole slice along this dimension."""
    indices = item.slice.elts if isinstance(item.slice, ast.Tuple) else [item.slice]
    others = {ast.unparse(index) for at, index in enumerate(indices) if at != dimension}
    if len(indices) > dimension and others <= {":"}:
        index = indices[dimension]
        parts = syntax.nodes_in(index, ast.expr)
        arithmetic = ast.Name | ast.Constant | ast.BinOp | ast.UnaryOp
        if all(isinstance(part, arithmetic) for part in parts) and flow.reads(index) <= counters:
            return index
    raise Declined(f"`{ast.unparse(item)}` is not one whole slice")
