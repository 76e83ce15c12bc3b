"""The user's functions that a statement calls, found by their names in the source."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, source, syntax
from inplace_magic.code.source import Document
from inplace_magic.fixes.training import schedule

MAX_FUNCTIONS = 200


def documents_beside(document: Document) -> list[Document]:
    """Those that share its global names: itself, and for a cell the other cells."""
    if document.source.path is None:
        return [document, *source.known_cells()]
    return [document]


def definitions(document: Document, name: str) -> list[syntax.Function]:
    found = []
    for each in documents_beside(document):
        if f"def {name}" in each.source.text:
            found += each.index.definitions(name)
    return found


def with_helpers(document: Document, functions: list[syntax.Function]) -> list[syntax.Function]:
    """A helper that made no op can still count, draw or append."""
    found = dict.fromkeys(functions)
    waiting = list(found)
    while waiting and len(found) < MAX_FUNCTIONS:
        for call in effects.calls_in(waiting.pop()):
            if isinstance(call.func, ast.Name) or effects.receiver_of(call) == "self":
                fresh = set(definitions(document, syntax.called(call))) - found.keys()
                found.update(dict.fromkeys(fresh))
                waiting += fresh
    return list(found)


def may_run_a_backward(document: Document, statement: ast.stmt) -> bool:
    """Itself or through a helper, also in a branch that has not run yet."""
    return any(map(schedule.has_backward, [statement, *called_by(document, statement)]))


def called_by(document: Document, statement: ast.stmt) -> list[syntax.Function]:
    """The user's functions that it calls, and their helpers, found by their names."""
    called = []
    for call in effects.calls_in(statement):
        # `optimizer.step()` is not the user's `step`, which may hold this very statement.
        for function in definitions(document, syntax.called(call)):
            if statement not in effects.statements_in(function):
                called.append(function)
    return with_helpers(document, called)
