"""What the user calls the tensor, at the line that saved it and at the line that wrote to it."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from inplace_magic.code import syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.diagnose import aliases
from inplace_magic.diagnose.target import written_expression
from inplace_magic.trace import Overwritten, Saving, TensorFacts, TorchCall, UnsavedWrite, Write

MAX_NAME = 48


@dataclass(frozen=True)
class Variables:
    """The names of one fault's tensor."""

    name: str | None  # the one to lead with
    saved: str | None = None
    written: str | None = None
    links: tuple[aliases.Link, ...] = ()  # how the two came to share memory
    known: tuple[AccessPath, ...] = ()  # all that gave its memory when the fault was met
    held: tuple[str, ...] = ()  # and all that did at the write

    @property
    def both_were_seen(self) -> bool:
        """Whether the run showed the memory under both the saved name and the written one."""
        return {self.saved, self.written} <= {*self.known, *self.held}


def of_overwritten(fault: Overwritten) -> Variables:
    """Leads with the name under which the tensor was saved."""
    known = _known(fault.tensor)
    written = _written(fault.writes, known)
    saved = _saved(fault.saving, (*known, written or ""))
    member = _member(fault.tensor)
    if member and (saved is None or _is_selfs(saved)):
        saved, written = member, _from_outside(written, member)
    elif fault.saving.call is None and fault.tensor and fault.tensor.names:
        saved = fault.tensor.names[0]
        if written in fault.tensor.names:
            saved = written
    links = _links(fault.writes, written, saved, fault.saving.call, known)
    name = _lead(saved or written, known, fault.writes)
    return Variables(name, saved, written, links, known, _held(fault.writes))


def of_refused(writes: Sequence[Write], tensor: TensorFacts | None) -> Variables:
    """Leads with the name that was written to."""
    known = _known(tensor)
    written, member = _written(writes, known), _member(tensor)
    if member:
        written = _from_outside(written, member)
    links = _links(writes, written, member, None, known)
    return Variables(_lead(written, known, writes), member, written, links, known, _held(writes))


def of_unsaved(fault: UnsavedWrite) -> Variables:
    """Leads with a weight's path, or else with the name that was written to."""
    known = _known(fault.tensor)
    written = _written([fault.write], known)
    preferred = _member(fault.tensor) or written
    if fault.receiver is not None:
        preferred = fault.receiver[1]
    if fault.harm == "collective":
        preferred = _given_to(fault.write.call)
    return Variables(_lead(preferred, known, ()), written=written, known=known)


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
    return list(aliases.spellings(written[0], write.call.source_frames))


def _given_to(call: TorchCall) -> str | None:
    """The first argument of a line that itself calls the op, as in `dist.all_reduce(x)`."""
    match call.node:
        case ast.Call(args=[first, *_]) if not isinstance(first, ast.Starred):
            if syntax.called(call.node) == call.op:
                return ast.unparse(first)
    return None


def _held(writes: Sequence[Write]) -> tuple[str, ...]:
    return tuple(name for write in writes for name in held_at(write))


def _known(tensor: TensorFacts | None) -> tuple[AccessPath, ...]:
    if tensor is None:
        return ()
    return (*tensor.names, *tensor.aliases)


def _member(tensor: TensorFacts | None) -> str | None:
    """The path of a module's parameter or buffer, such as `model.norm.weight`."""
    if tensor is None or not tensor.owner:
        return None
    return next((name for name in _known(tensor) if name.has_attribute), None)


def _is_selfs(spelled: str) -> bool:
    return spelled.startswith("self.")


def _from_outside(written: str | None, member: str) -> str | None:
    if written and _is_selfs(written):
        return member
    return written


def _links(
    writes: Sequence[Write],
    written: str | None,
    saved: str | None,
    save: TorchCall | None,
    known: tuple[str, ...],
) -> tuple[aliases.Link, ...]:
    if written is None or written == saved:
        return ()
    return aliases.between(written, writes[0].call, saved, save, known)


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
