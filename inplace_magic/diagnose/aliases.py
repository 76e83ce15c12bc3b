"""Where a variable's tensor came from. There are three questions, each with its own certainty.

- `between`: the run has shown that two names share memory, and the source only has to say how.
  The nearest assignments are followed, and offered only if they lead from one name to the other.
- `spellings`: the other names of an operand, through the bindings that are sure to have run.
- `sources`: all that a variable is assigned from without a copy, in any branch.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.code import flow, sharing, syntax
from inplace_magic.code.source import Document, Place
from inplace_magic.trace import TorchCall

MAX_LINKS = 6


@dataclass(frozen=True)
class Link:
    """An assignment, a loop or a call through which `name` got the memory of `origin`."""

    name: str
    origin: str
    text: str
    document: Document
    node: ast.expr | ast.stmt


def between(
    written: str, write: TorchCall, saved: str | None, save: TorchCall | None, known: Sequence[str]
) -> tuple[Link, ...]:
    """The links from the written name to the saved one, or else to the furthest `known` name."""
    from_write = list(_links_from(written, write))
    if saved is None:
        while from_write and from_write[-1].origin not in known:
            from_write.pop()
        return tuple(from_write)
    from_save = []
    if save:
        from_save = list(_links_from(saved, save))
    saved_names = [saved, *(link.origin for link in from_save)]
    for index, name in enumerate([written, *(link.origin for link in from_write)]):
        if name in saved_names:
            return (*from_write[:index], *from_save[: saved_names.index(name)])
    return ()


def spellings(node: ast.expr, frames: Sequence[Place]) -> Iterator[str]:
    """The variables that this operand can share memory with, here and in the callers."""
    return (name for name, _ in scoped_spellings(node, frames))


def scoped_spellings(
    node: ast.expr, frames: Sequence[Place], links: int = MAX_LINKS
) -> Iterator[tuple[str, Place]]:
    """Each with the frame whose variable it is."""
    for part in syntax.chain(node):
        if syntax.is_variable(part):
            yield ast.unparse(part), frames[-1]
    document = frames[-1].document
    if document is None or links == 0:
        return
    for origin in sharing.origins(node):
        name = ast.unparse(origin)
        born = flow.birth(document, node, name)
        value = born and syntax.value_of(born, name)
        if value:
            for each in sharing.origins(value):
                yield from scoped_spellings(each, frames, links - 1)
        elif len(frames) > 1:
            given = syntax.argument_for(document.index.scope_of(node), frames[-2].node, name)
            if given:
                yield from scoped_spellings(given, frames[:-1], links - 1)


def sources(document: Document, node: ast.AST, name: str) -> tuple[str, ...]:
    """The variables that this one can be another name for, or a view of, at `node`."""
    found: list[str] = []
    for binding in flow.live_bindings(document, node, name):
        value = syntax.value_of(binding, name)
        if value:
            found += map(ast.unparse, sharing.origins(value))
    return tuple(found)


def _links_from(name: str, call: TorchCall) -> Iterator[Link]:
    frames = call.source_frames
    at = call.node
    for _ in range(MAX_LINKS):
        document = frames[-1].document if frames else None
        if at is None or document is None:
            return
        binding = document.index.last_binding(at, name)
        if isinstance(binding, ast.Assign):
            link = _from_assignment(name, binding, document)
        elif isinstance(binding, ast.For):
            link = _from_loop(name, binding, document)
        elif len(frames) > 1:
            frames.pop()
            link = _from_argument(name, document.index.function_of(at), frames[-1])
        else:
            return
        if link is None:
            return
        if link.origin != name or binding is not None:
            yield link
        name, at = link.origin, link.node


def _from_assignment(name: str, binding: ast.Assign, document: Document) -> Link | None:
    target, value = binding.targets[0], binding.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        value = _paired_with(name, target.elts, value.elts) or value
    origin = _viewed_variable(value)
    if origin is None:
        return None
    how = "is another name for" if syntax.viewed(value) is None else "shares its memory with"
    text = f"`{name} = {ast.unparse(value)}` makes no copy, so `{name}` {how} `{origin}`"
    return Link(name, origin, text, document, binding)


def _from_loop(name: str, loop: ast.For, document: Document) -> Link | None:
    origin = _viewed_variable(_looped_over(name, loop.target, loop.iter))
    if origin is None:
        return None
    text = f"the loop hands out `{name}` as a part of `{origin}`, without copying it"
    return Link(name, origin, text, document, loop.iter)


def _from_argument(name: str, function: ast.AST, caller: Place) -> Link | None:
    call = caller.node
    origin = _viewed_variable(syntax.argument_for(function, call, name))
    if not (origin and call and caller.document):
        return None
    callee = syntax.called(call) or "it"
    text = f"`{origin}` is passed to `{callee}` as `{name}`, which makes no copy"
    return Link(name, origin, text, caller.document, call)


def _looped_over(name: str, target: ast.expr, values: ast.expr) -> ast.expr | None:
    if not (isinstance(values, ast.Call) and isinstance(target, ast.Tuple)):
        return values
    offset = {"zip": 0, "enumerate": 1}.get(ast.unparse(values.func))
    if offset is None:
        return None
    return _paired_with(name, target.elts[offset:], values.args)


def _paired_with(name: str, targets: list[ast.expr], values: list[ast.expr]) -> ast.expr | None:
    for target, value in zip(targets, values, strict=False):
        if ast.unparse(target) == name:
            return value
    return None


def _viewed_variable(node: ast.expr | None) -> str | None:
    if node is None:
        return None
    inner = syntax.viewed(node)
    if inner is not None:
        return _viewed_variable(inner)
    if not syntax.is_variable(node):
        return None
    return ast.unparse(node)
