"""Custom autograd Functions, whose source says what they keep and what they write to."""

from __future__ import annotations

import ast
from dataclasses import replace

from inplace_magic.code import source, syntax
from inplace_magic.code.source import Document
from inplace_magic.fixes import changes, flow
from inplace_magic.fixes.repair import Rank, Repair
from inplace_magic.trace import Fault, Step


def only_reads(step: Step, node: ast.AST) -> bool:
    """False for a call into code that may write to an argument, as far as can be seen."""
    if syntax.called(node) == "checkpoint":
        return True  # a body that wrote to its input could not be run again
    if not _is_custom(step):
        return True
    forward = _method(step, "forward")
    if forward is None:
        return False
    written = {ast.unparse(syntax.chain(each)[-1]) for each in syntax.written_in(forward[1])}
    given = set(syntax.parameters(forward[1]))
    for statement in ast.walk(forward[1]):
        if isinstance(statement, ast.Assign):
            origins = {ast.unparse(each) for each in flow.origins(statement.value)}
            given |= {ast.unparse(t) for t in syntax.targets_of(statement) if origins & given}
    return not written & given


def saved_arguments(fault: Fault, step: Step, call: ast.AST) -> list[ast.expr]:
    """The argument that forward puts on the spoiled attribute of `ctx`."""
    found = _method(step, "forward") if fault.route == "attribute" else None
    store = _store(found[1], fault) if found else None
    if not (found and store) or flow.bindings(*found, ast.unparse(store.value)):
        return []
    argument = syntax.argument_for(found[1], call, ast.unparse(store.value))
    return [argument] if argument else []


def with_save_for_backward(fault: Fault, best: Repair) -> Repair | None:
    """By itself this would only turn the wrong gradient into an error, so it joins a repair."""
    step = fault.saved if fault.route == "attribute" else None
    forward, backward = (_method(step, name) if step else None for name in ("forward", "backward"))
    store = _store(forward[1], fault) if forward else None
    if not (forward and backward and store):
        return None
    document, owner = forward[0], forward[0].parents[forward[1]]
    attributes = [each for each in ast.walk(owner) if isinstance(each, ast.Attribute)]
    reads = [each for each in attributes if each.attr == fault.slot and each not in store.targets]
    in_backward = all(flow.contains(backward[1], e) and isinstance(e.ctx, ast.Load) for e in reads)
    taken = any(each.attr == "save_for_backward" for each in attributes)
    if taken or not in_backward or not isinstance(store.value, ast.Name):
        return None
    if any(
        store.value.id == ast.unparse(syntax.chain(e)[-1]) for e in syntax.written_in(forward[1])
    ):
        return None
    saving = f"{syntax.parameters(forward[1])[0]}.save_for_backward({store.value.id})"
    found = [changes.replace(document, store, saving)]
    found += [
        changes.replace(document, e, f"{ast.unparse(e.value)}.saved_tensors[0]") for e in reads
    ]
    return replace(
        best,
        way="save-for-backward",
        rank=max(best.rank, Rank.CLUMSY),
        title=f"{best.title}, and use `save_for_backward`",
        changes=(*best.changes, *found),
        explanation=f"{best.explanation} PyTorch will then catch any such write itself.",
    )


def _is_custom(step: Step) -> bool:
    """A Function's step bears the name of its class."""
    return syntax.called(step.node) == "apply" or step.op[:1].isupper() or step.op[:2].istitle()


def _method(step: Step, name: str) -> tuple[Document, ast.FunctionDef] | None:
    near = [place.document for place in reversed(step.stack) if place.document]
    for document in (*near, *source.known_cells()):
        for node in document.parents if f"class {step.op}" in document.source.text else ():
            if isinstance(node, ast.ClassDef) and node.name == step.op:
                methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
                return next(((document, each) for each in methods if each.name == name), None)
    return None


def _store(forward: ast.FunctionDef, fault: Fault) -> ast.Assign | None:
    wanted = [f"{name}.{fault.slot}" for name in syntax.parameters(forward)[:1]]
    assignments = (each for each in ast.walk(forward) if isinstance(each, ast.Assign))
    found = [each for each in assignments if list(map(ast.unparse, each.targets)) == wanted]
    return found[0] if len(found) == 1 and found[0] in forward.body else None
