"""Let autograd keep a copy of all that one statement saves. It needs to know nothing about it."""

from __future__ import annotations

import ast

from inplace_magic.code import source, syntax
from inplace_magic.code.source import Document, Place
from inplace_magic.fixes import changes
from inplace_magic.fixes.repair import Declined, Rank, Repair, Unfit
from inplace_magic.trace import TorchCall

_BLOCK = "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):"
_TITLE = "let this statement save copies for backward"
_EFFECT = "The write stays, and backward gets a copy of all that the statement saves, weights too."
_ASSUMED = "that the statement never runs in a checkpoint or under `torch.func`"


def repair(call: TorchCall | None) -> Repair:
    """Lets autograd copy all that the statement saves, which needs no knowledge of it."""
    if call is None or call.runs_inside("checkpoint"):
        raise Unfit("the tensor was saved outside the check, or in a checkpoint")
    if call.runs_inside("compiler") or call.runs_inside("tracing"):
        raise Declined("hooks around the statement would break `torch.compile`'s graph")
    for place in reversed(call.stack):
        document, statement = place.document, place.statement
        if place.origin != "user" or document is None or statement is None:
            continue
        if not _runs_within(place, statement):
            continue
        documents = [document] if document.is_file else [document, *source.known_cells()]
        head = _BLOCK if any(map(_knows_torch, documents)) else f"import torch\n{_BLOCK}"
        found = changes.in_block(document, [statement], head)
        if found:
            return Repair("copy-all", Rank.BLUNT, _TITLE, found, None, _EFFECT, _ASSUMED)
    raise Unfit("the statement that saves the tensor cannot be put in a block")


def _runs_within(place: Place, statement: ast.stmt) -> bool:
    """Whether the op runs while the statement does, and nothing else is let into the block."""
    if not syntax.is_simple(statement) or place.function.endswith(("<lambda>", "<genexpr>")):
        return False
    pauses = ast.Yield | ast.YieldFrom | ast.Await
    return not any(isinstance(node, pauses) for node in ast.walk(statement))


def _knows_torch(document: Document) -> bool:
    """An import inside a function would hide a global `torch` from the lines above it."""
    if document.tree is None or document.index.uses(document.tree, "torch"):
        return True
    imports = (node for node in document.tree.body if isinstance(node, ast.Import))
    names = (alias for node in imports for alias in node.names if not alias.asname)
    return any(alias.name.partition(".")[0] == "torch" for alias in names)
