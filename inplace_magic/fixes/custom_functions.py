"""Custom autograd Functions, whose source says what they keep and what they write to."""

from __future__ import annotations

import ast
from typing import NamedTuple

from inplace_magic.code import source, syntax
from inplace_magic.code.source import Document
from inplace_magic.trace import TorchCall


class Method(NamedTuple):
    """The definition of a Function's `forward` or `backward`."""

    document: Document
    node: ast.FunctionDef


def method_of(call: TorchCall, name: str) -> Method | None:
    for document in source.documents_near(call.stack):
        if f"class {call.op}" not in document.source.text:
            continue
        for node in document.parents:
            if isinstance(node, ast.ClassDef) and node.name == call.op:
                for member in node.body:
                    if isinstance(member, ast.FunctionDef) and member.name == name:
                        return Method(document, member)
                return None
    return None


def only_reads(call: TorchCall) -> bool:
    """False for a call into code that may write to an argument, as far as can be seen."""
    if syntax.called(call.node) == "checkpoint":
        return True  # a body that wrote to its input could not be run again
    if not _is_custom(call):
        return True
    forward = method_of(call, "forward")
    if forward is None:
        return False
    given = set(syntax.parameters(forward.node))
    for statement in ast.walk(forward.node):
        if not isinstance(statement, ast.Assign):
            continue
        if any(ast.unparse(each) in given for each in syntax.origins(statement.value)):
            given.update(syntax.target_names(statement))
    return not syntax.written_names(forward.node) & given


def store_of(forward: Method, attribute: str | None) -> ast.Assign | None:
    """The assignment to this attribute of `ctx`, if there is only one and it always runs."""
    wanted = [f"{name}.{attribute}" for name in syntax.parameters(forward.node)[:1]]
    found = []
    for node in ast.walk(forward.node):
        if isinstance(node, ast.Assign) and list(map(ast.unparse, node.targets)) == wanted:
            found.append(node)
    if len(found) == 1 and found[0] in forward.node.body:
        return found[0]
    return None


def kept_argument(call: TorchCall, attribute: str | None) -> ast.expr | None:
    """The argument that forward puts on this attribute of `ctx`."""
    forward = method_of(call, "forward")
    if forward is None:
        return None
    store = store_of(forward, attribute)
    if store is None:
        return None
    name = ast.unparse(store.value)
    if forward.document.index.bindings(forward.node, name):
        return None
    return syntax.argument_for(forward.node, call.node, name)


def _is_custom(call: TorchCall) -> bool:
    """A Function's call bears the name of its class."""
    return syntax.called(call.node) == "apply" or call.op[:1].isupper() or call.op[:2].istitle()
