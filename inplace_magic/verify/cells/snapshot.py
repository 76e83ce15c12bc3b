"""The state that a cell starts from. Extra runs get copies of it, and never the user's objects.

Putting values back into the user's tensors would move their version counters, and could not
undo a write that autograd has recorded.
"""

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from inplace_magic.capture import kept_iterator, memory_of
from inplace_magic.verify.cells import copying, settings
from inplace_magic.verify.cells.copying import Copier, disarm
from inplace_magic.verify.cells.reachable import (
    MISSING,
    Reachable,
    SharedVariable,
    Values,
    attributes_of,
    globals_in,
)
from inplace_magic.verify.cells.stand_ins import StandIn
from inplace_magic.verify.runs import Unverifiable
from inplace_magic.verify.sandbox.confining import reset
from inplace_magic.verify.sandbox.members import Stopped

# Each object that cannot be copied costs a fresh start. After this many, whole variables give way.
MOST_SINGLE_STAND_INS = 16

_EARLIER_GRAPH = "backward goes into a graph that was built before this cell"


class StartingState:
    """A copy of all that a cell can reach, with the random generators and torch's switches."""

    def __init__(self, shell: Any, typed: str) -> None:
        self.shell, self.typed = shell, typed
        self.namespace: dict[str, Any] = shell.user_ns
        self.doubts: list[str] = []  # why the latest staged copy was not good enough
        self._named = globals_in(self.namespace, re.findall(r"[^\W\d]\w*", typed))
        self._apply_settings = settings.of_process()
        self._values: Values = {}
        self._cut: list[Tensor] = []  # stand for tensors whose graph cannot be copied
        self._entangled: list[Any] = []  # shared their memory with an array, and no longer do
        self._tensors: list[Tensor] = []  # the copies that `Copier` made itself
        self._spilled: list[Tensor] = []  # they stay, empty, for their places in the objects
        self._file: Path | None = None  # of their values
        self._finalized: list[object] = []  # the copies that have a `__del__`
        reachable = self._reachable_now()
        self.functions, self._classes = reachable.functions, reachable.classes
        self._keep(reachable.variables)

    def add_what_the_cell_made(self) -> None:
        """Cover its functions, the modules that it imported and the attributes that it added."""
        for kind in self._classes:
            for variable in attributes_of(kind):
                self._values.setdefault(variable, MISSING)
        reachable, fresh = self._reachable_now(), {}
        for variable, value in reachable.variables.items():
            if variable not in self._values and self._is_in_other_module(variable):
                fresh[variable] = value
        self._keep(fresh)
        self._classes += reachable.classes
        self.functions = reachable.functions + self.functions

    def move_to_disk(self, path: Path) -> None:
        """Call this once the snapshot is complete. Only the first call counts."""
        if self._file:
            return
        gradients = [tensor.grad for tensor in self._tensors if tensor.grad is not None]
        entangled = set(map(id, self._entangled))  # their values are compared after each run
        wanted = [tensor for tensor in self._tensors + gradients if id(tensor) not in entangled]
        others = Reachable.of(self._values, through_variables=False).of_type(Tensor)
        tensors = _spillable(wanted, others)
        try:
            torch.save([tensor.detach() for tensor in tensors], path)
        except (OSError, RuntimeError) as error:
            raise Unverifiable(f"there is no room to keep the starting state: {error}") from None
        self._spilled, self._file = tensors, path
        for tensor in tensors:
            tensor.data = tensor.new_empty(0)

    def close(self) -> None:
        disarm(self._finalized)

    def present_values(self) -> dict[str, Any]:
        """What the cell names or can reach, as it is now, by the name that the user would write."""
        found = {}
        for variable in (*self._named, *self._values):
            if variable.written and variable.get() is not MISSING:
                found[variable.written] = variable.get()
        return found

    @contextlib.contextmanager
    def staged(self) -> Iterator[Callable[[], None]]:
        """Put a copy of the starting state in place of the present one.

        It gives a function that lets another thread see that state as this one does.
        """
        self.doubts.clear()
        with contextlib.ExitStack() as undo:
            undo.enter_context(settings.figures_set_aside())
            reachable = Reachable.of(self._values, through_variables=False)
            copier = Copier(reachable, {}, self._loaded())
            undo.callback(lambda: disarm(copier.finalized()))
            values = copier.copies()
            for tensor in self._cut:
                _EarlierGraph.attach(copier.twin_of(tensor), self.doubts)
            undo.callback(settings.of_process())
            undo.callback(reset, self.namespace, dict(self.namespace))
            for kind in self._classes:
                undo.callback(_drop_new_attributes, kind, set(vars(kind)))
            for variable, value in values.items():
                undo.callback(variable.set, variable.get())
                variable.set(value)
            self._apply_settings()
            yield settings.of_thread(list(map(copier.twin_of, reachable.of_type(threading.local))))
        if not all(_equal(each, copier.twin_of(each)) for each in self._entangled):
            self.doubts.append("the cell writes to memory that a NumPy array shared before it")

    def _loaded(self) -> dict[int, Tensor]:
        """A new copy of the values, by the ids of the empty tensors. Views share one storage."""
        assert self._file is not None
        values = torch.load(self._file, map_location=_resizable, weights_only=True)
        return dict(zip(map(id, self._spilled), values, strict=True))

    def _reachable_now(self) -> Reachable:
        return Reachable.of({variable: variable.get() for variable in self._named})

    def _is_in_other_module(self, variable: SharedVariable) -> bool:
        """What the cell itself defines, it defines again in each run."""
        owner = variable.owner
        if isinstance(owner, dict):
            return owner is not self.namespace
        return getattr(owner, "__module__", "__main__") != "__main__"

    def _keep(self, values: Values) -> None:
        reachable = Reachable.of(values, through_variables=False)
        # The copy of an open figure would open too.
        with settings.figures_set_aside(), copying.confined_if_needed(reachable):
            copier, copied = self._copy(reachable)
        self._values |= copied
        kept = Reachable.of(copied, through_variables=False).objects
        twins = ((x, copier.twin_of(x)) for x in reachable.of_type(Tensor) + reachable.arrays)
        pairs = [(x, twin) for x, twin in twins if id(twin) in kept and type(twin) is not StandIn]
        self._cut += [twin for each, twin in pairs if isinstance(each, Tensor) and not each.is_leaf]
        self._entangled += _entangled(pairs)
        self._tensors += [twin for each, twin in pairs if type(each) in copying.PLAIN]

    def _copy(self, reachable: Reachable) -> tuple[Copier, Values]:
        # A copy of a loader starts workers of its own.
        workers = map(kept_iterator, reachable.of_type(DataLoader))
        stand_ins: dict[int, object] = {id(kept): None for kept in workers if kept is not None}
        for method in reachable.bound_methods:  # it would act on the original
            stand_ins[id(method)] = self._stand_in(*reachable.objects[id(method)])
        while True:
            copier = Copier(reachable, stand_ins, {})  # a failed one has half-built objects
            try:
                copied = copier.copies()
                self._finalized += copier.finalized()
                return copier, copied
            except (Exception, Stopped) as error:
                disarm(copier.finalized())
                open_now = map(id, copying.objects_in_copy_at(error))
                suspects = [key for key in open_now if key in reachable.objects]
                if not suspects:
                    raise Unverifiable(f"the starting state cannot be copied: {error}") from None
                culprit = suspects[-1 if len(stand_ins) < MOST_SINGLE_STAND_INS else 0]
                stand_ins[culprit] = self._stand_in(*reachable.objects[culprit])

    def _stand_in(self, original: object, variable: SharedVariable) -> StandIn:
        name = f"`{variable.written}`" if variable.written else "a variable of a closure"
        if variable.get() is not original:
            name = f"a `{type(original).__name__}` in {name}"
        reason = f"the cell needs {name}, which cannot be copied. Make it in the checked cell"
        return StandIn(type(original), reason, self.doubts)


class _EarlierGraph(torch.autograd.Function):
    """Stands for the graph behind a tensor from an earlier cell.

    Without it the tensor's copy would be a leaf, to which PyTorch refuses any write.
    """

    @classmethod
    def attach(cls, twin: Tensor, doubts: list[str]) -> None:
        with torch.enable_grad():
            anchor = torch.zeros((), requires_grad=True)
            cls.apply(twin.requires_grad_(False), anchor, doubts)  # type: ignore[no-untyped-call]

    @staticmethod
    def forward(ctx: Any, twin: Tensor, _anchor: Tensor, doubts: list[str]) -> Tensor:
        ctx.mark_dirty(twin)  # so that the very same tensor comes back
        ctx.doubts = doubts
        return twin

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> tuple[None, None, None]:
        ctx.doubts.append(_EARLIER_GRAPH)
        return None, None, None


def _drop_new_attributes(kind: type, before: set[str]) -> None:
    for name in vars(kind).keys() - before:
        delattr(kind, name)


def _entangled(pairs: list[tuple[Any, Any]]) -> list[Any]:
    spans = [(span, each, twin) for each, twin in pairs if (span := _addresses(each))]
    arrays = [entry for entry in spans if not isinstance(entry[1], Tensor)]
    found = []
    for (one, _, first), (other, _, second) in itertools.product(arrays, spans):
        if first is not second and one.start < other.stop and other.start < one.stop:
            found += [first, second]
    return found


def _addresses(value: Any) -> range | None:
    memory = memory_of(value)
    if memory is None or isinstance(value, Tensor):
        return memory
    extents = [(size - 1) * step for size, step in zip(value.shape, value.strides, strict=True)]
    low, high = sum(min(extent, 0) for extent in extents), sum(max(extent, 0) for extent in extents)
    return range(memory.start + low, memory.start + high + value.itemsize)


def _equal(one: Any, other: Any) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())


def _resizable(loaded: Any, device: str) -> Any:
    """A loaded storage is not, which would fail `resize_` and pass for one that NumPy shares."""
    storage = torch.UntypedStorage(loaded.nbytes(), device=device)
    storage.copy_(loaded)
    return storage


def _spillable(wanted: Iterable[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
    """Those whose storage is all theirs, and is read as one dtype, as `torch.save` demands."""
    plain = {id(tensor): tensor for tensor in wanted if _is_plain(tensor)}
    dtypes: dict[int, set[torch.dtype | None]] = {}
    for tensor in plain.values():
        dtypes.setdefault(id(tensor.untyped_storage()), set()).add(tensor.dtype)
    for tensor in others:
        if id(tensor) not in plain and tensor.layout is torch.strided:
            dtypes.get(id(tensor.untyped_storage()), set()).add(None)
    return [tensor for tensor in plain.values() if len(dtypes[id(tensor.untyped_storage())]) == 1]


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in copying.PLAIN or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
