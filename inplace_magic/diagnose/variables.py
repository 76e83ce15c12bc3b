"""What the user calls the tensor where it was saved and written to, and how those names are tied.

Links follow the nearest assignments, since the run has shown which names share memory and the
source only has to say how.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.diagnose.target import written_expression
from inplace_magic.source import flow, handling, syntax
from inplace_magic.source.lookup import Document, Place
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import Saving, TensorFacts, TorchCall, UnsavedWrite, Write

MAX_NAME = 48

MAX_LINKS = 6


@dataclass(frozen=True)
class Variables:
    """The names of one fault's tensor."""

    name: str | None  # the one to lead with
    written: str | None = None
    links: tuple[Link, ...] = ()  # how that came to share memory with the saved name
    known: tuple[AccessPath, ...] = ()  # all that gave its memory when the fault was met
    notes: tuple[str, ...] = ()  # on that sharing


def variables_of(
    writes: Sequence[Write], tensor: TensorFacts | None, saving: Saving | None = None
) -> Variables:
    """Leads with the name under which the tensor was saved, if it was."""
    known, member = _known(tensor), _member(tensor)
    written = _written(writes, known)
    saved = _saved(saving, (*known, written or "")) if saving else None
    if member and (saved is None or saved.startswith("self.")):
        saved = member
        if written and written.startswith("self."):
            written = member
    elif saving and saving.call is None and tensor and tensor.names:
        saved = written if written in tensor.names else tensor.names[0]
    way = _links(writes, written, saved, saving.call if saving else None, known)
    # An argument that keeps its name needs no explaining.
    links = tuple(x for x in way if x.name != x.origin or isinstance(x.node, ast.Assign))
    notes = []
    if links:
        chain = "; ".join(link.text for link in links)
        notes.append(f"{chain[0].upper()}{chain[1:]}.")
    elif saved != written and {saved, written} <= set(known).union(*map(held_at, writes)):
        notes.append(f"`{written}` and `{saved}` share the same memory.")
    name = _lead((saved or written) if saving else written, known, writes)
    return Variables(name, written, links, known, tuple(notes))


def of_unsaved(fault: UnsavedWrite) -> Variables:
    """Leads with a weight's path, or else with the name that was written to."""
    known = _known(fault.tensor)
    preferred = _member(fault.tensor) or _written([fault.write], known)
    if fault.receiver is not None:
        preferred = fault.receiver[1]
    if fault.harm == "collective":
        preferred = _given_to(fault.write.call)
    return Variables(_lead(preferred, known, ()))


def held_at(write: Write) -> list[str]:
    """The names that the memory had at the write, whose functions may have returned by now."""
    return [holder.name for context in write.contexts for holder in context.holders]


def spelled_at(write: Write) -> list[str]:
    """The names that the source gives to the one thing that the write's statement writes to."""
    place = write.call.place
    if place is None or place.statement is None:
        return []
    written = list(syntax.written_in(place.statement))
    if len(written) != 1:
        return []
    return [name for name, _ in scoped_spellings(written[0], write.call)]


def _given_to(call: TorchCall) -> str | None:
    """The first argument of a line that itself calls the op, as in `dist.all_reduce(x)`."""
    match call.node:
        case ast.Call(args=[first, *_]) if not isinstance(first, ast.Starred):
            if syntax.called(call.node) == call.op:
                return ast.unparse(first)
    return None


def _known(tensor: TensorFacts | None) -> tuple[AccessPath, ...]:
    if tensor is None:
        return ()
    return (*tensor.names, *tensor.aliases)


def _member(tensor: TensorFacts | None) -> str | None:
    """The path of a module's parameter or buffer, such as `model.norm.weight`."""
    if tensor is None or not tensor.owner:
        return None
    return next((name for name in _known(tensor) if name.has_attribute), None)


def _lead(preferred: str | None, known: tuple[str, ...], writes: Sequence[Write]) -> str | None:
    names = list(known)
    for write in writes[:1]:
        for context in write.contexts:
            names += [holder.name for holder in context.holders if holder.same]
    name = preferred or next(iter(names), None)
    if name is None or len(name) > MAX_NAME:
        return None
    return str(name)


def _written(writes: Sequence[Write], known: tuple[str, ...]) -> str | None:
    if not writes:
        return None
    expression = written_expression(writes[0].call)
    if expression is None:
        return None
    parts = syntax.chain(expression)
    variable = next((part for part in parts if ast.unparse(part) in known), parts[-1])
    if not syntax.is_variable(variable):
        return None
    return ast.unparse(variable)


def _saved(saving: Saving, known: tuple[str, ...]) -> str | None:
    call = saving.call
    if call is None or call.place is None or call.node is None:
        return None
    statement = call.place.statement
    if isinstance(statement, ast.Assign) and statement.value is call.node:
        assigned = syntax.assigned_names(statement)
        if saving.is_result and len(assigned) == 1:
            return assigned[0]
        if saving.is_result or saving.slot == "indices":
            return next((name for name in assigned if name in known), None)
    if saving.is_result and not call.op.endswith("_"):
        return None
    for part in ast.walk(call.node):
        if isinstance(part, ast.expr) and ast.unparse(part) in known:
            return ast.unparse(part)
    return None


@dataclass(frozen=True)
class Link:
    """An assignment, a loop or a call through which `name` got the memory of `origin`."""

    name: str
    origin: str
    text: str
    frame: Place  # whose variable `origin` is
    document: Document
    node: ast.expr | ast.stmt


def _links(
    writes: Sequence[Write],
    written: str | None,
    saved: str | None,
    save: TorchCall | None,
    known: Sequence[str],
) -> tuple[Link, ...]:
    """The links from the written name to the saved one, or else to the furthest `known` name."""
    if written is None or written == saved:
        return ()
    from_write = list(_links_from(written, writes[0].call))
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


def scoped_spellings(node: ast.expr, call: TorchCall) -> Iterator[tuple[str, Place]]:
    """The variables that this operand of the call can share memory with, each with its frame."""
    for part in filter(syntax.is_variable, syntax.chain(node)):
        yield ast.unparse(part), call.source_frames[-1]
    for origin in syntax.origins(node):
        for link in _links_from(ast.unparse(origin), call, past_updates=True):
            yield link.origin, link.frame


def _links_from(name: str, call: TorchCall, *, past_updates: bool = False) -> Iterator[Link]:
    """With `past_updates`, it takes the likes of `x = x.cuda()` to have handed the tensor on."""
    frames = call.source_frames
    at = call.node
    for _ in range(MAX_LINKS):
        document = frames[-1].document if frames else None
        if at is None or document is None:
            return
        binding = document.index.last_binding(at, name)
        sure = list(flow.earlier(document, at))  # a binding in a branch may not have run
        while past_updates and binding:
            if binding in sure and flow.renews(document, binding, name):
                break
            value = syntax.value_of(binding, name)
            is_passed_on = isinstance(value, ast.Call) and handling.by_name(value).returns_argument
            if binding in sure and not (is_passed_on or (value and syntax.origins(value))):
                return
            binding = document.index.last_binding(binding, name)
        if binding is not None:
            link = _from_binding(name, binding, frames[-1])
        elif len(frames) > 1:
            frames.pop()
            link = _from_argument(name, document.index.function_of(at), frames[-1])
        else:
            return
        if link is None:
            return
        yield link
        name, at = link.origin, link.node


def _from_binding(name: str, binding: ast.Assign | ast.For, frame: Place) -> Link | None:
    value = syntax.value_of(binding, name)
    if isinstance(binding, ast.For):
        value = syntax.iterated(binding.target, binding.iter, name) or value
    origin = _viewed_variable(value)
    if not (value and origin and frame.document):
        return None
    if isinstance(binding, ast.For):
        text = f"the loop hands out `{name}` as a part of `{origin}`, without copying it"
        return Link(name, origin, text, frame, frame.document, binding.iter)
    how = "is another name for" if syntax.viewed(value) is None else "shares its memory with"
    text = f"`{name} = {ast.unparse(value)}` makes no copy, so `{name}` {how} `{origin}`"
    return Link(name, origin, text, frame, frame.document, binding)


def _from_argument(name: str, function: ast.AST, caller: Place) -> Link | None:
    call = caller.node
    origin = _viewed_variable(syntax.argument_for(function, call, name))
    if not (origin and call and caller.document):
        return None
    callee = syntax.called(call) or "it"
    text = f"`{origin}` is passed to `{callee}` as `{name}`, which makes no copy"
    return Link(name, origin, text, caller, caller.document, call)


def _viewed_variable(node: ast.expr | None) -> str | None:
    if node is None or not syntax.is_variable(syntax.chain(node)[-1]):
        return None
    return syntax.base_name(node)
