"""A write to the input of a checkpoint's own body, which then cannot be run again."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.code import flow, source, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import other_passes
from inplace_magic.trace import TorchCall


def writes_to_its_input(target: Target) -> bool:
    """Whether a checkpoint has called the function, and the tensor is one that it was given."""
    call = target.write.call
    depths = call.depths_of("checkpoint")
    if not depths or call.place is None:
        return False
    below = call.stack[depths[-1] + 1 :]
    if [place for place in below if place.origin != "torch"] != [call.place]:
        return False
    return other_passes.is_callers(target)


def inputs_are_unread(write: TorchCall, target: Target | None = None) -> bool:
    """Whether no known checkpoint's caller goes on with the input that the body writes to.

    In a recomputation, the line that called the checkpoint is no longer on the stack.
    """
    if not write.runs_inside("checkpoint"):
        return False
    position = 0
    if target is not None:
        parameters = [name for name in syntax.parameters(target.scope) if name != "self"]
        if target.key not in parameters:
            return False
        position = parameters.index(target.key)
    found = False
    for document in source.documents_near(write.stack):
        for call, first in _checkpoints_in(document):
            found = True
            for argument in call.args[first + position : first + position + 1]:
                if isinstance(argument, ast.Starred):
                    return False
                given = syntax.origins(argument)
                if any(flow.later_reads(document, call, ast.unparse(each)) for each in given):
                    return False
    return found


def _checkpoints_in(document: Document) -> Iterator[tuple[ast.Call, int]]:
    """Each with the position of its first input."""
    for name, first in (("checkpoint", 1), ("checkpoint_sequential", 2)):
        for call in document.index.calls_of(name):
            yield call, first
