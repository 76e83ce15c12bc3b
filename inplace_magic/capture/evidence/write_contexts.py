"""What each line that writes was seen to do, which shows whether an edit of it is safe.

A search of the variables gives the holders that have a name, and torch's use counts show whether
C++ has others. What Python code keeps out of sight, as in a closure, only its source can show.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from inplace_magic import trace
from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Instruction, Site, calling_frame, outward_from
from inplace_magic.capture.evidence import lines, names
from inplace_magic.capture.evidence.callees import Callees
from inplace_magic.capture.evidence.names import MAX_NAMES, Names, Namespace, is_tensor, locals_of
from inplace_magic.capture.safety import is_own
from inplace_magic.capture.saved import records, values
from inplace_magic.capture.saved.reads import PackedRecord
from inplace_magic.capture.saved.write_log import LoggedWrite
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.frames import drops_its_input, part_of, passes_call_on
from inplace_magic.capture.torch_api.modes import mode_stack
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Args, tensors_in
from inplace_magic.source import lookup
from inplace_magic.source.aliasing import Aliasing
from inplace_magic.trace import Fault, Holder, Operands, Overlap, Overwritten, Passes, WriteContext

# A look walks all of the user's variables, so a pass gets one only if its callers are new, or
# the number of tensors on its storage.
MAX_LOOKS = 24  # for one line. Beyond it, the fix is a clone and the write stays
MAX_LINES = 1000  # that write. Later ones are still blamed, but get no edit at the write
ANALYSED_FRAMES = 3  # the function that writes, and its nearest callers
_KEEPING_NOTHING = ("inplace_magic.capture.", "torch.")  # where such function modes are defined
_dtype_of = operator.attrgetter("dtype")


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
    code: CodeType  # which also keeps its id in use
    passes: int = 0
    harmful_passes: int = 0
    operands: set[Operands] = field(default_factory=set)
    signatures: set[Hashable] = field(default_factory=set)
    looks: list[WriteContext] = field(default_factory=list)


class WriteContexts:
    """What one check has seen. Another check may have run the same line with other holders."""

    def __init__(self) -> None:
        self._lines: dict[Instruction, _Line] = {}
        self._callees = Callees()
        self._by_site: dict[int, LoggedWrite] = {}  # the writes that are in faults

    def note(
        self, op: str, target: Tensor, args: Args, arguments: list[Tensor], caller: FrameType
    ) -> None:
        """For every write, since an edit also changes the passes that did no harm."""
        line = self._lines.get((id(caller.f_code), caller.f_lasti)) or self._line_behind(caller, op)
        if line is not None:
            line.passes += 1
            line.operands.add(describe(target, args, arguments))

    def _line_behind(self, caller: FrameType, op: str) -> _Line | None:
        for frame in outward_from(caller):
            code = frame.f_code
            if lookup.origin_of(code.co_filename) != "torch" and not passes_call_on(code):
                break
        instruction = id(code), frame.f_lasti
        if instruction not in self._lines and len(self._lines) < MAX_LINES:
            self._lines[instruction] = _Line(op, code)
        return self._lines.get(instruction)

    def look(self, write: LoggedWrite, running: RunningWrite) -> None:
        """Describe the running write, which has done harm or was refused."""
        site = write.call.site
        line = self._line_behind(calling_frame(), site.op)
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
            context = dataclasses.replace(context, holders=(*context.holders, trace.UNNAMED))
        line.looks.append(context)

    def of(self, write: LoggedWrite) -> tuple[tuple[WriteContext, ...], Passes]:
        """An edit changes the line for all of its callers, so what each one showed counts."""
        site = write.call.site
        self._by_site[id(site)] = write
        line = self._lines.get(site.instruction)
        looks = [] if line is None else line.looks
        # The write may be from an earlier check, whose graph this one has run backward on.
        if write.contexts is not looks:
            looks = [*looks, *write.contexts]
        contexts = tuple(looks)
        kinds = {context.operands for context in contexts}
        if line is None:
            return contexts, Passes(Operands.of_any(kinds), some_harmless=True)
        documents = []
        if site.modules:
            codes = {each.code for each in self._lines.values() if each.op == line.op}
            documents = list(filter(None, map(lookup.document_of, codes)))
        every_kind = Operands.of_any(kinds | line.operands)
        return contexts, Passes(every_kind, line.passes > line.harmful_passes, tuple(documents))

    def brought_up_to_date(self, fault: Fault) -> Fault:
        """The run goes on after a silent fault, and its later passes count for an edit too."""
        if not isinstance(fault, Overwritten):
            return fault
        writes = []
        for write in fault.writes:
            contexts, passes = self.of(self._by_site[write.call.site])
            writes.append(dataclasses.replace(write, contexts=contexts, passes=passes))
        return dataclasses.replace(fault, writes=tuple(writes))

    def _context_of(self, running: RunningWrite, site: Site) -> WriteContext:
        target = running.target
        holders = holders_of(target, site.boundary)
        base = tensors.base_or_self(target)
        others = [tensor for tensor in tensors_in(running.args) if tensor is not target]
        frames = lines.frames_outside_torch(site.boundary)
        is_parameter = isinstance(base, nn.Parameter)
        modules = [module.reference() for module in site.modules]
        model = next(iter(modules), None)
        aliasing: list[Aliasing | None] = []
        cells: list[Aliasing] = []
        is_update = is_parameter and not modules  # which no edit sends to a new tensor
        if running.roots or not is_update:
            aliasing = [self._callees.in_frame(frame, model) for frame in frames[:ANALYSED_FRAMES]]
            held = {holder.name for holder in holders if holder.depth is None}
            cells = self._callees.in_cells_naming(held, frames[-1].f_globals) if frames else []
        innermost_first = reversed(lines.places_of(site).values())
        return WriteContext(
            holders,
            frames=tuple(place for place in innermost_first if place.origin != "torch"),
            aliasing=tuple(aliasing),
            cells=tuple(cells),
            operands=describe(target, running.args, running.arguments),
            gets_new_input=self._callees.gets_new_input(modules),
            leaves=_leaves_in(frames[0]) if running.roots and frames else {},
            nbytes=values.size_in_bytes(target),
            base_bytes=values.size_in_bytes(base),
            requires_grad=target.requires_grad or base.requires_grad,
            is_parameter=is_parameter,
            has_gradient=base.is_leaf and base.grad is not None,
            other_leaves=_depends_on_another_leaf(others, running.roots, base),
            filled_dimension=filled_dimension(target, running.args),
            knows_torch=bool(frames) and frames[0].f_globals.get("torch") is torch,
        )


def _signature(site: Site, target: Tensor) -> Hashable:
    callers = tuple((id(code), offset) for code, offset in site.frames)
    saved = {id(record.tensor) for record in records.all_records_on(target) or ()}
    twins = saved - {id(target), id(None)}
    return callers, tensors.tensors_on_storage(target) - len(twins)


def _leaves_in(frame: FrameType) -> dict[str, bool]:
    found = {}
    for name, tensor in Names([names.visible_in(frame)]).tensors:
        if tensors.is_or_views_leaf(tensor):
            found[name.code] = isinstance(tensor, nn.Parameter)
    return found


def _depends_on_another_leaf(
    others: list[Tensor], roots: Sequence[Node | None], base: Tensor
) -> bool:
    if any(map(tensors.is_or_views_leaf, others)):
        return True
    return any(leaf is not base for leaf in graph.leaves_behind(roots))


def holders_of(target: Tensor, boundary: CodeType | None) -> tuple[Holder, ...]:
    """Who holds a tensor's memory while it is being written to."""
    found, named = _named(target, lines.frames_outside_torch(boundary))
    if len(found) > MAX_NAMES:
        return (*found[:MAX_NAMES], trace.UNNAMED)
    found += _in_torchs_frames(named, boundary)
    if _is_under_a_users_mode() or not _are_all_known(target, named):
        found.append(trace.UNNAMED)
    return tuple(found)


def _named(target: Tensor, frames: list[FrameType]) -> tuple[list[Holder], list[Tensor]]:
    """The holders, and the tensors on the target's storage that they give."""
    memory, storage = values.memory_of(target), tensors.storage_of(target)
    found: list[Holder] = []
    named = [target]
    # Each frame's own, by its depth, and then the globals.
    namespaces: list[Namespace] = [locals_of(frame) for frame in frames]
    namespaces += (x.f_globals for x in frames if lookup.origin_of(x.f_code.co_filename) == "user")
    for variable in names.search(namespaces, private=True):
        if variable.value is not target and not values.lies_in(variable.value, memory):
            continue
        depth = variable.scope if variable.scope < len(frames) else None
        overlap: Overlap = "some"
        if is_tensor(variable.value) and tensors.storage_of(variable.value) is storage:
            named.append(variable.value)
            if len(found) < MAX_NAMES:
                overlap = values.shared_elements(target, variable.value)
        is_same = variable.value is target
        found.append(Holder(variable.name, depth, is_same, variable.assignable, overlap))
    return found, named


def _in_torchs_frames(named: list[Tensor], boundary: CodeType | None) -> list[Holder]:
    """A `forward` of torch's can go on with its variable. One that only hands it on does not."""
    found: dict[Holder, None] = {}
    is_innermost = True  # the function that writes, and the layer that has called it
    for frame in outward_from(calling_frame(), boundary):
        code, part = frame.f_code, part_of(frame.f_code)
        is_torchs = lookup.origin_of(code.co_filename) == "torch"
        if part in ("module-call", "module-hooks") or not is_torchs:
            is_innermost = False
        if is_innermost or not is_torchs or is_own(code):
            continue
        if part == "module-call" or drops_its_input(code):
            continue
        held = set(map(id, tensors_in(list(names.variables_of(frame).values()))))
        if not held.isdisjoint(map(id, named)):
            found[trace.MODULE_HOOKS if part == "module-hooks" else trace.UNNAMED] = None
    return list(found)


def _is_under_a_users_mode() -> bool:
    """A function mode is handed every result, and no line of source shows what it keeps."""
    return any(not type(mode).__module__.startswith(_KEEPING_NOTHING) for mode in mode_stack())


def _are_all_known(target: Tensor, named: list[Tensor]) -> bool:
    """Torch's own holders are views, `.grad`s, arrays, and graphs that have no records.

    Backward is to get the old values, so what is saved for it is no holder.
    """
    saved = records.all_records_on(target)
    if saved is None:
        return False
    kept = [record.tensor for record in saved if record.tensor is not None]
    known = {id(x): x for tensor in (*named, *kept) for x in (tensor, tensors.base_or_self(tensor))}
    users = Counter(id(tensors.base_of(tensor)) for tensor in known.values())
    checkpoints = 0  # that have read the memory, and may hold it as their input
    for record in saved:
        if record.tensor is None:
            checkpoints += record.route == "checkpoint"
        elif record.route != "attribute" and not isinstance(record, PackedRecord):
            users[id(record.tensor)] += 1
    for key, tensor in known.items():
        if not tensors.has_only_these_users(tensor, users[key] + checkpoints):
            return False
        if tensor.retains_grad or not tensors.owns_its_memory(tensor):
            return False  # these follow a write, and a new tensor would lack them
    return tensors.tensors_on_storage(target) == len(known)


def describe(target: Tensor, args: Args, arguments: list[Tensor]) -> Operands:
    """`arguments` are the tensors among `args` and the keywords."""
    strided = target.layout is not torch.strided or not target.is_contiguous()
    partial_mask = len(args) < 2 or not _is_full_mask(args[1], target)
    dtypes = map(_dtype_of, arguments)
    return _operands(tensors.is_any_autocast_on(), strided, partial_mask, target.dtype, *dtypes)


@functools.lru_cache(maxsize=256)
def _operands(
    autocast: bool, strided: bool, partial_mask: bool, dtype: torch.dtype, *given: torch.dtype
) -> Operands:
    others = set(given) - {dtype}
    return Operands(
        promotes=any(torch.promote_types(other, dtype) != dtype for other in others),
        mixed=bool(others),
        autocast=autocast,
        integral=not (dtype.is_floating_point or dtype.is_complex),
        strided=strided,
        partial_mask=partial_mask,
    )


def filled_dimension(target: Tensor, args: Args) -> int | None:
    """1 for `x[:, t] = y`, if `y` is just like that slice."""
    if len(args) != 3 or type(args[2]) is not Tensor or args[2].dtype != target.dtype:
        return None
    indices = args[1] if type(args[1]) is tuple else (args[1],)
    taken = [
        at for at, each in enumerate(indices) if not (type(each) is slice and each == slice(None))
    ]
    if len(taken) != 1 or type(indices[taken[0]]) is not int:
        return None
    shape = [size for at, size in enumerate(target.shape) if at != taken[0]]
    return taken[0] if list(args[2].shape) == shape and args[2].device == target.device else None


def _is_full_mask(mask: object, target: Tensor) -> bool:
    if type(mask) is not Tensor or mask.dtype is not torch.bool or target.is_nested:
        return False
    return mask.shape == target.shape and mask.device == target.device
