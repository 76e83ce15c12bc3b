"""What each line that writes was seen to do, which shows whether an edit of it is safe."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Instruction, Site
from inplace_magic.capture.calls.stack import outward_from
from inplace_magic.capture.evidence import lines, operands, variables
from inplace_magic.capture.evidence.callees import Callees
from inplace_magic.capture.evidence.holders import holders_of
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.saved import records, values
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.frames import passes_call_on
from inplace_magic.capture.torch_api.nodes import Node, is_leaf_node
from inplace_magic.capture.torch_api.ops import Args, tensors_in
from inplace_magic.code import source
from inplace_magic.code.aliasing import Aliasing
from inplace_magic.trace import UNNAMED, Operands, Passes, Write, WriteContext

# A look walks all of the user's variables, so a pass gets one only if its callers are new, or
# the number of tensors on its storage.
MAX_LOOKS = 24  # for one line
MAX_LINES = 1000
ANALYSED_FRAMES = 3  # the function that writes, and its nearest callers


class RunningWrite(NamedTuple):
    """A write whose call has not yet returned to the user's code."""

    target: Tensor
    args: Args
    arguments: list[Tensor]  # the tensors among `args` and the keywords
    roots: Sequence[Node | None] = ()  # of the operands' graphs, for a write that was refused


@dataclass
class _Line:
    """One instruction that writes."""

    op: str
    code: CodeType | None = None
    passes: int = 0
    harmful_passes: int = 0
    operands: set[Operands] = field(default_factory=set)
    signatures: set[Hashable] = field(default_factory=set)
    looks: list[tuple[Site, WriteContext]] = field(default_factory=list)


class WriteContexts:
    """What one check has seen. Another check may have run the same line with other holders."""

    def __init__(self) -> None:
        self._lines: dict[Instruction, _Line] = {}
        self._callees = Callees()
        self._by_site: dict[int, LoggedWrite] = {}  # the writes that are in faults

    def note(self, op: str, target: Tensor, args: Args, arguments: list[Tensor]) -> None:
        """For every write, since an edit also changes the passes that did no harm."""
        for frame in outward_from(sys._getframe(1)):
            code = frame.f_code
            if source.origin_of(code.co_filename) != "torch" and not passes_call_on(code):
                break
        line = self._line((id(code), frame.f_lasti), op)
        if line is not None:
            line.code = code
            line.passes += 1
            line.operands.add(operands.describe(target, args, arguments))

    def look(self, write: LoggedWrite, running: RunningWrite) -> None:
        """Describe the running write, which has done harm or was refused."""
        site = write.call.site
        line = self._line(site.instruction, site.op)
        if line is None:
            return
        line.harmful_passes += 1
        write.contexts = line.looks
        signature = _signature(site, running.target)
        if signature in line.signatures or len(line.looks) > MAX_LOOKS:
            return
        line.signatures.add(signature)
        context = self._context_of(running, site)
        if len(line.looks) == MAX_LOOKS:  # it stands for all that will get no look
            context = dataclasses.replace(context, holders=(*context.holders, UNNAMED))
        line.looks.append((site, context))

    def of(self, write: LoggedWrite) -> tuple[tuple[WriteContext, ...], Passes]:
        """An edit changes the line for all of its callers, so what each one showed counts."""
        site = write.call.site
        self._by_site[id(site)] = write
        line = self._lines.get(site.instruction)
        looks = [] if line is None else line.looks
        # The write may be from an earlier check, whose graph this one has run backward on.
        if write.contexts is not looks:
            looks = [*looks, *write.contexts]
        contexts = tuple(_with_frames(context, site) for site, context in looks)
        kinds = {context.operands for context in contexts}
        if line is None:
            return contexts, Passes(Operands.of_any(kinds), some_harmless=True)
        documents = []
        if site.modules:
            codes = {each.code for each in self._lines.values() if each.op == line.op}
            documents = list(filter(None, map(source.document_of, filter(None, codes))))
        every_kind = Operands.of_any(kinds | line.operands)
        return contexts, Passes(every_kind, line.passes > line.harmful_passes, tuple(documents))

    def brought_up_to_date(self, write: Write) -> Write:
        """With the passes that came after the fault was first met."""
        contexts, passes = self.of(self._by_site[write.call.site])
        return dataclasses.replace(write, contexts=contexts, passes=passes)

    def _line(self, instruction: Instruction, op: str) -> _Line | None:
        line = self._lines.get(instruction)
        if line is None and len(self._lines) < MAX_LINES:
            line = self._lines[instruction] = _Line(op)
        return line

    def _context_of(self, running: RunningWrite, site: Site) -> WriteContext:
        target = running.target
        holders = holders_of(target, site.boundary)
        base = tensors.base_or_self(target)
        others = [each for each in tensors_in(running.args) if each is not target]
        frames = lines.frames_outside_torch(site.boundary)
        is_parameter = isinstance(base, nn.Parameter)
        modules = [each.reference() for each in site.modules]
        model = next(iter(modules), None)
        aliasing: list[Aliasing | None] = []
        cells: list[Aliasing] = []
        is_update = is_parameter and not modules  # which no edit sends to a new tensor
        if running.roots or not is_update:
            aliasing = [self._callees.in_frame(each, model) for each in frames[:ANALYSED_FRAMES]]
            names = {holder.name for holder in holders if holder.depth is None}
            cells = self._callees.in_cells_naming(names, frames[-1].f_globals) if frames else []
        return WriteContext(
            holders,
            aliasing=tuple(aliasing),
            cells=tuple(cells),
            operands=operands.describe(target, running.args, running.arguments),
            gets_new_input=self._callees.gets_new_input(modules),
            leaves=_leaves_in(frames[0]) if running.roots and frames else {},
            nbytes=values.size_in_bytes(target),
            base_bytes=values.size_in_bytes(base),
            requires_grad=target.requires_grad or base.requires_grad,
            is_parameter=is_parameter,
            has_gradient=base.is_leaf and base.grad is not None,
            other_leaves=_depends_on_another_leaf(others, running.roots, base),
            filled_dimension=operands.filled_dimension(target, running.args),
            knows_torch=bool(frames) and frames[0].f_globals.get("torch") is torch,
        )


def _signature(site: Site, target: Tensor) -> Hashable:
    callers = tuple((id(code), offset) for code, offset in site.frames)
    saved = {id(record.tensor) for record in records.all_records_on(target) or ()}
    twins = saved - {id(target), id(None)}
    return callers, tensors.tensors_on_storage(target) - len(twins)


def _leaves_in(frame: FrameType) -> dict[str, bool]:
    found = {}
    for name, tensor in Names([variables.visible_in(frame)]).tensors:
        if tensors.is_or_views_leaf(tensor):
            found[name.code] = isinstance(tensor, nn.Parameter)
    return found


def _with_frames(context: WriteContext, site: Site) -> WriteContext:
    innermost_first = reversed(lines.places_of(site).values())
    frames = tuple(place for place in innermost_first if place.origin != "torch")
    return dataclasses.replace(context, frames=frames)


def _depends_on_another_leaf(
    others: list[Tensor], roots: Sequence[Node | None], base: Tensor
) -> bool:
    if any(map(tensors.is_or_views_leaf, others)):
        return True
    behind = graph.walk(roots, journal=None)
    return any(is_leaf_node(node) and node.variable is not base for node in behind)
