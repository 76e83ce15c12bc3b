"""How two names came to share memory.

The run has shown that they do. The source only has to say how, and a chain of assignments is
offered only if it leads from the one name to the other.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.code.source import Document, Place
from inplace_magic.code.syntax import Function, argument_for, called, is_variable, viewed
from inplace_magic.trace import Step

MAX_LINKS = 6


@dataclass(frozen=True)
class Link:
    name: str
    origin: str
    text: str
    document: Document
    node: ast.expr | ast.stmt


def between(
    written: str, write: Step, saved: str | None, save: Step | None, known: tuple[str, ...]
) -> tuple[Link, ...]:
    from_write = list(_chain(written, write))
    if saved is None:
        ends = [index for index, link in enumerate(from_write, 1) if link.origin in known]
        return tuple(from_write[: ends[-1]]) if ends else ()
    from_save = list(_chain(saved, save)) if save else []
    saved_names = [saved, *(link.origin for link in from_save)]
    for index, name in enumerate([written, *(link.origin for link in from_write)]):
        if name in saved_names:
            return (*from_write[:index], *from_save[: saved_names.index(name)])
    return ()


def _chain(name: str, step: Step) -> Iterator[Link]:
    callers = [place for place in step.stack if place.document]
    at: ast.AST | None = callers[-1].node if callers else None
    for _ in range(MAX_LINKS):
        document = callers[-1].document if callers else None
        if at is None or document is None:
            return
        scope = next(n for n in document.ancestors(at) if isinstance(n, Function | ast.Module))
        binding = _last_binding(name, scope, at, document)
        if binding is not None:
            link = _from_binding(name, binding, document)
        else:
            callers.pop()
            link = _from_argument(name, scope, callers[-1]) if callers else None
        if link is None:
            return
        if link.origin != name or binding is not None:
            yield link
        name, at = link.origin, link.node


def _last_binding(name: str, scope: ast.AST, at: ast.AST, document: Document) -> ast.stmt | None:
    def owner(node: ast.AST) -> ast.AST:
        return next(n for n in document.ancestors(node) if isinstance(n, Function | ast.Module))

    before = getattr(at, "lineno", 0), getattr(at, "col_offset", 0)
    found = []
    for node in ast.walk(scope):
        if isinstance(node, ast.Assign):
            targets, end = node.targets, node.value
        elif isinstance(node, ast.For):
            targets, end = [node.target], node.iter
        else:
            continue
        names = [ast.unparse(part) for each in targets for part in getattr(each, "elts", [each])]
        done = (end.end_lineno or 0, end.end_col_offset or 0) <= before
        if name in names and done and owner(node) is scope:
            found.append(node)
    return max(found, key=lambda node: (node.lineno, node.col_offset), default=None)


def _from_binding(name: str, binding: ast.stmt, document: Document) -> Link | None:
    if isinstance(binding, ast.For):
        value = _looped_over(name, binding.target, binding.iter)
        origin = _root(value) if value else None
        text = f"the loop hands out `{name}` as a part of `{origin}`, without copying it"
        return Link(name, origin, text, document, binding.iter) if origin else None
    assert isinstance(binding, ast.Assign)
    target, value = binding.targets[0], binding.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        pairs = zip(target.elts, value.elts, strict=False)
        value = next((each for part, each in pairs if ast.unparse(part) == name), value)
    origin = _root(value)
    how = "is another name for" if viewed(value) is None else "shares its memory with"
    text = f"`{name} = {ast.unparse(value)}` makes no copy, so `{name}` {how} `{origin}`"
    return Link(name, origin, text, document, binding) if origin else None


def _looped_over(name: str, target: ast.expr, values: ast.expr) -> ast.expr | None:
    if not (isinstance(values, ast.Call) and isinstance(target, ast.Tuple)):
        return values
    offset = {"zip": 0, "enumerate": 1}.get(ast.unparse(values.func))
    pairs = zip(target.elts[offset:], values.args, strict=False) if offset is not None else ()
    return next((value for part, value in pairs if ast.unparse(part) == name), None)


def _from_argument(name: str, scope: ast.AST, caller: Place) -> Link | None:
    call, given = caller.node, argument_for(scope, caller.node, name)
    origin = _root(given) if given else None
    if not (origin and call and caller.document):
        return None
    text = f"`{origin}` is passed to `{called(call) or 'it'}` as `{name}`, which makes no copy"
    return Link(name, origin, text, caller.document, call)


def _root(node: ast.expr) -> str | None:
    while (inner := viewed(node)) is not None:
        node = inner
    return ast.unparse(node) if is_variable(node) else None
