"""Where a variable's tensor came from.

`links_between` follows the nearest assignments, since the run has shown that two names share memory
and the source only has to say how. `spellings` follows only the bindings that are sure to have run.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.code import flow, syntax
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
    for origin in syntax.origins(node):
        name = ast.unparse(origin)
        born = flow.birth(document, node, name)
        value = born and syntax.value_of(born, name)
        if value:
            for each in syntax.origins(value):
                yield from scoped_spellings(each, frames, links - 1)
        elif len(frames) > 1:
            given = syntax.argument_for(document.index.scope_of(node), frames[-2].node, name)
            if given:
                yield from scoped_spellings(given, frames[:-1], links - 1)


def _links_from(name: str, call: TorchCall) -> Iterator[Link]:
    frames = call.source_frames
    at = call.node
    for _ in range(MAX_LINKS):
        document = frames[-1].document if frames else None
        if at is None or document is None:
            return
        binding = document.index.last_binding(at, name)
        if binding is not None:
            link = _from_binding(name, binding, document)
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


def _from_binding(name: str, binding: ast.Assign | ast.For, document: Document) -> Link | None:
    value = syntax.value_of(binding, name)
    if isinstance(binding, ast.For):
        value = syntax.iterated(binding.target, binding.iter, name) or value
    origin = _viewed_variable(value)
    if value is None or origin is None:
        return None
    if isinstance(binding, ast.For):
        text = f"the loop hands out `{name}` as a part of `{origin}`, without copying it"
        return Link(name, origin, text, document, binding.iter)
    how = "is another name for" if syntax.viewed(value) is None else "shares its memory with"
    text = f"`{name} = {ast.unparse(value)}` makes no copy, so `{name}` {how} `{origin}`"
    return Link(name, origin, text, document, binding)


def _from_argument(name: str, function: ast.AST, caller: Place) -> Link | None:
    call = caller.node
    origin = _viewed_variable(syntax.argument_for(function, call, name))
    if not (origin and call and caller.document):
        return None
    callee = syntax.called(call) or "it"
    text = f"`{origin}` is passed to `{callee}` as `{name}`, which makes no copy"
    return Link(name, origin, text, caller.document, call)


def _viewed_variable(node: ast.expr | None) -> str | None:
    if node is None or not syntax.is_variable(syntax.chain(node)[-1]):
        return None
    return syntax.base_name(node)
