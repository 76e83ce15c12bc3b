"""Custom autograd Functions and hooks: what they keep and write to, and the edits inside them."""

import ast
import dataclasses

from inplace_magic.edits import changes
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.repair import Declined, Rank, Repair, known, source_of
from inplace_magic.source import aliasing, flow, lookup, syntax
from inplace_magic.source.lookup import Document, Place
from inplace_magic.trace import TorchCall


def method_of(call: TorchCall, name: str) -> tuple[Document, ast.FunctionDef] | None:
    """The definition of a Function's `forward` or `backward`."""
    for document in lookup.documents_near(call.stack):
        if f"class {call.op}" not in document.source.text:
            continue
        for node in document.index.nodes(ast.FunctionDef):
            if node.name == name and document.index.class_around(node) == call.op:
                return document, node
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
    document, function = forward
    called = (node.func for node in flow.calls_in(function) if isinstance(node.func, ast.Name))
    helpers = (helper for name in called for helper in document.index.definitions(name.id))
    if any(map(syntax.written_names, helpers)):
        return False
    reads = [
        use for name in syntax.parameters(function) for use in document.index.uses(function, name)
    ]
    given = aliasing.spread(document, function, reads).expressions
    return all(given.isdisjoint(syntax.chain(written)) for written in syntax.written_in(function))


def store_of(forward: ast.FunctionDef, attribute: str | None) -> ast.Assign | None:
    """The assignment to this attribute of `ctx`, if there is only one and it always runs."""
    wanted = [f"{name}.{attribute}" for name in syntax.parameters(forward)[:1]]
    stores = syntax.nodes_in(forward, ast.Assign)
    found = [store for store in stores if list(map(ast.unparse, store.targets)) == wanted]
    if len(found) == 1 and found[0] in forward.body:
        return found[0]
    return None


def kept_argument(call: TorchCall, attribute: str | None) -> ast.expr | None:
    """The argument that forward puts on this attribute of `ctx`."""
    method = method_of(call, "forward")
    if method is None:
        return None
    document, forward = method
    store = store_of(forward, attribute)
    if store is None or document.index.bindings(forward, ast.unparse(store.value)):
        return None
    return syntax.argument_for(forward, call.node, ast.unparse(store.value))


def _is_custom(call: TorchCall) -> bool:
    """A Function's call bears the name of its class."""
    return syntax.called(call.node) == "apply" or call.op[:1].isupper() or call.op[:2].istitle()


def with_save_for_backward(best: Repair, call: TorchCall, attribute: str | None) -> Repair:
    """By itself this would only turn the wrong gradient into an error, so it joins a repair."""
    return dataclasses.replace(
        best,
        way="save-for-backward",
        rank=max(best.rank, Rank.CLUMSY),
        title=f"{best.title}, and use `save_for_backward`",
        changes=(*best.changes, *_saving_changes(call, attribute)),
        explanation=f"{best.explanation} PyTorch will then catch any such write itself.",
    )


def _saving_changes(call: TorchCall, attribute: str | None) -> Changes:
    document, forward = known(method_of(call, "forward"))
    _, backward = known(method_of(call, "backward"))
    store = store_of(forward, attribute)
    if store is None or not isinstance(store.value, ast.Name):
        raise Declined("`forward` does not keep one variable on `ctx`")
    if store.value.id in syntax.written_names(forward):
        raise Declined("`forward` writes to what it keeps")
    context = syntax.parameters(forward)[0]
    found = [changes.replace(document, store, f"{context}.save_for_backward({store.value.id})")]
    for node in syntax.nodes_in(document.parents[forward], ast.Attribute):
        if node in store.targets:
            continue
        if node.attr == "save_for_backward":
            raise Declined("a second `save_for_backward` would replace what the first has saved")
        if node.attr != attribute:
            continue
        if not (syntax.contains(backward, node) and isinstance(node.ctx, ast.Load)):
            raise Declined("the attribute is used outside `backward`")
        found.append(changes.replace(document, node, f"{ast.unparse(node.value)}.saved_tensors[0]"))
    return tuple(found)


def clone_gradient(place: Place, name: str, size: int | None) -> Repair:
    """`place` is in the function whose parameter `name` is the gradient."""
    document, _ = source_of(place)
    function = document.index.scope_of(known(place.node))
    if not isinstance(function, ast.FunctionDef) or name not in syntax.parameters(function):
        raise Declined("the gradient is no parameter of a `def`")
    if not _always_returns_a_value(function):
        raise Declined("the function can return nothing, and so relies on its write")
    # `dy = dy.contiguous()` still stands for the gradient, and `dy = other` does not.
    if any(flow.renews(document, each, name) for each in document.index.bindings(function, name)):
        raise Declined("the function gives the gradient's name to another tensor")
    body = syntax.without_docstring(function)
    copy = f"{name} = {name}.clone()"
    compared = (node.comparators[0] for node in syntax.nodes_in(function, ast.Compare))
    if "None" in map(ast.unparse, compared):
        copy = f"{name} = None if {name} is None else {name}.clone()"
    return Repair(
        "clone-gradient",
        Rank.COPY,
        f"work on a copy of `{name}`",
        changes.before(document, body[0], copy),
        size,
        "This function returns the same values, and the other branch keeps its gradient.",
        f"that `{name}` is a tensor in every call",
    )


def _always_returns_a_value(function: ast.FunctionDef) -> bool:
    returns = syntax.nodes_in(function, ast.Return)
    if function.body[-1] not in returns:
        return False
    return all(node.value is not None and ast.unparse(node.value) != "None" for node in returns)
