"""Builds traces by hand from a program's text. Nothing is run, and torch is not needed."""

import ast
import functools
import itertools
import textwrap

from inplace_magic import kinds
from inplace_magic.diagnose.write_causes import Story
from inplace_magic.report import Source, TensorInfo
from inplace_magic.reporting import report_from
from inplace_magic.source import syntax
from inplace_magic.source.aliasing import Aliasing
from inplace_magic.source.handling import of_torch
from inplace_magic.source.lookup import Document, Place
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import (
    Holder,
    Iteration,
    TensorFacts,
    TorchCall,
    Trace,
    Write,
    WriteContext,
)


class Program:
    """A cell, whose expressions can be turned into the calls of a trace."""

    def __init__(self, text):
        self.document = Document("cell", Source("In[1]", textwrap.dedent(text).lstrip("\n")))
        self._clock = itertools.count(1)

    def place(self, code):
        """`code` is an expression as typed, or that and its line if it stands on several."""
        code, line = code if isinstance(code, tuple) else (code, None)
        document = self.document
        (node,) = [
            node
            for node in document.parents
            if isinstance(node, ast.expr | ast.AugAssign)
            if document.text_of(node) == code and line in (None, node.lineno)
        ]
        function = getattr(document.index.function_of(node), "name", "<module>")
        return Place("cell", function, "user", node.lineno, document, node)

    def call(self, op, *codes, iteration=None, modules=(), below=()):
        """`codes` are the user's frames, outermost first, and `below` torch's, with their parts."""
        stack, parts = [self.place(code) for code in codes], []
        for function, part in below:
            if part:
                parts.append((len(stack), part))
            stack.append(Place("torch.py", function, "torch", 1))
        iterations = (Iteration(1, 0, iteration),) if iteration else ()
        return TorchCall(op, tuple(stack), modules, iterations, next(self._clock), None, (*parts,))


def write(call, holder=None, recorded=True, **evidence):
    """With a `holder`, the run showed that this global alone held the tensor."""
    holders = (Holder(path(holder), None, True),) if holder else ()
    frames = tuple(reversed(call.source_frames))
    aliasing = tuple(map(_aliasing, frames))
    facts = {"nbytes": 12, "base_bytes": 12, "knows_torch": True, **evidence}
    context = WriteContext(holders, frames, aliasing, **facts)
    return Write(call, 1, recorded, contexts=(context,))


def _aliasing(frame):
    """Every method that is called is taken to be a tensor's."""
    index = frame.document.index
    scope = index.scope_of(frame.node)
    methods = filter(syntax.receiver, index.calls_in(scope))
    handlings = {each: of_torch(syntax.called(each), each, is_method=True) for each in methods}
    return Aliasing(frame.document, scope, handlings)


def tensor(*names, aliases=(), **facts):
    names, aliases = tuple(map(path, names)), tuple(map(path, aliases))
    return TensorFacts(TensorInfo((3,), "float32", "cpu"), 12, names, aliases, **facts)


def path(dotted):
    root, *attributes = dotted.split(".")
    return functools.reduce(AccessPath.attribute, attributes, AccessPath(root))


def causes_of(fault):
    """The type of each, or its name if it has no type of its own."""
    causes = kinds.examine(fault, Trace()).causes
    return [cause.name if type(cause) is Story else type(cause) for cause in causes]


def finding_of(fault):
    (finding,) = report_from(Trace(faults=[fault])).findings
    return finding


def labels_of(finding):
    return [(label.role, label.line, label.message) for label in finding.labels]
