"""Counts the references to a tensor's memory, to tell whether all of its holders are known.

A search misses what it does not open, such as a class attribute or a closure. A count does not.
"""

from __future__ import annotations

import dis
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor

from inplace_magic.capture.calls.stack import outward_from
from inplace_magic.capture.evidence import variables
from inplace_magic.capture.evidence.variables import is_tensor
from inplace_magic.capture.safety import is_own
from inplace_magic.capture.saved.packed import PackedRecord
from inplace_magic.capture.saved.records import SavedRecord
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.frames import DISPATCH, MODULE_CALL

# From Python 3.14, an operand on the interpreter's stack may be left out of the count.
CAN_COUNT = sys.version_info < (3, 14)

_INTERCEPTION = "inplace_magic.capture.intercept."


class Census:
    """The tensors on one storage that are known, and the references to each that are."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._in_python: Counter[int] = Counter()
        self._in_autograd: Counter[int] = Counter()
        self._checkpoints = 0  # that have read the memory, and may hold it as their input
        self._opened: set[int] = set()  # several frames can have the same tuple of arguments

    def include(self, tensor: Tensor, references: int = 0) -> None:
        self._tensors[id(tensor)] = tensor
        self._in_python[id(tensor)] += references
        base = tensors.base_of(tensor)
        if base is not None:
            self._tensors[id(base)] = base

    def include_records(self, records: Iterable[SavedRecord]) -> None:
        """Backward is to get the old values, so what is saved for it is no holder."""
        for record in records:
            if isinstance(record, PackedRecord) and is_tensor(record.user_packed):
                self._in_python[id(record.user_packed)] += 1
            if record.tensor is None:
                self._checkpoints += record.route == "checkpoint"
                continue
            self.include(record.tensor, references=1)
            if record.route == "attribute":
                self._in_python[id(record.tensor)] += not record.is_result
            elif not isinstance(record, PackedRecord):
                self._in_autograd[id(record.tensor)] += 1

    def is_visible_in(self, frame: FrameType) -> bool:
        values = variables.locals_of(frame).values()
        return any(id(each) in self._tensors for each in _reached(values, set()))

    def allow_frame(self, frame: FrameType) -> None:
        """Allow for a frame that only passes the tensor on."""
        found = [id(each) for each in _reached(_own_values(frame), self._opened)]
        found = [each for each in found if each in self._tensors]
        self._in_python.update(found)
        if frame.f_code is MODULE_CALL:
            # `module(x)` has `x` on its caller's stack, and in a tuple that Python has made.
            self._in_python.update(found * 2)
        self.allow_snapshot(frame)

    def allow_snapshot(self, frame: FrameType) -> None:
        if variables.keeps_snapshot(frame):
            self._in_python.update(map(id, frame.f_locals.values()))

    def allow_operands(self, operands: Iterable[Any]) -> None:
        self._in_python.update(map(id, operands))

    def is_complete(self, spare: int) -> bool:
        """Whether nothing else holds the memory, but for `spare` references to any of these."""
        for frame in _own_frames():
            self.allow_frame(frame)
        surpluses = list(map(self._surplus, self._tensors))
        if min(surpluses) < 0 or sum(surpluses) != spare:
            return False
        return self._torch_has_no_more() and not any(map(_has_ties, self._tensors.values()))

    def _surplus(self, key: int) -> int:
        return tensors.python_references(self._tensors, key) - self._in_python[key]

    def _torch_has_no_more(self) -> bool:
        """Its own holders are views, `.grad`s, arrays, and graphs that have no records."""
        known = list(self._tensors.values())
        views = Counter(id(tensors.base_of(tensor)) for tensor in known)
        for tensor in known:
            expected = views[id(tensor)] + self._in_autograd[id(tensor)] + self._checkpoints
            if not tensors.has_only_these_users(tensor, expected):
                return False
        return tensors.tensors_on_storage(known[0]) == len(known)


def operands_on_stack(caller: FrameType, arguments: list[Tensor]) -> list[Tensor]:
    """Those that the interpreter holds while the call into torch runs.

    A function that is written in Python takes them off its caller's stack, and a builtin does not.
    """
    if caller.f_code is not DISPATCH:
        return arguments
    wrapper = caller.f_back
    if wrapper and wrapper.f_back and is_operator(wrapper.f_back):
        return arguments
    return []


def _has_ties(tensor: Tensor) -> bool:
    """Whether it has something that follows a write, and that a new tensor would lack."""
    return tensor.retains_grad or not tensors.owns_its_memory(tensor)


def is_operator(frame: FrameType) -> bool:
    """Whether the frame is running something like `+=`, as opposed to a call."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "BINARY_OP"


def _own_frames() -> list[FrameType]:
    """Those of the call that is being looked at, with any that its error has ended."""
    found = []
    for frame in outward_from(sys._getframe(2)):
        if not is_own(frame.f_code):
            break
        found.append(frame)
    error = sys.exception()
    entry = error.__traceback__ if error else None
    if entry and entry.tb_frame in found:
        while entry:
            if entry.tb_frame not in found:
                found.append(entry.tb_frame)
            entry = entry.tb_next
    return found


def _own_values(frame: FrameType) -> list[Any]:
    """Without the variables that belong to a function around it."""
    shared = frame.f_code.co_freevars
    return [value for name, value in variables.locals_of(frame).items() if name not in shared]


def _reached(values: Iterable[Any], opened: set[int]) -> Iterator[Tensor]:
    """A tensor for each reference in these values, through what arguments are passed in."""
    for value in values:
        kind = type(value)
        if is_tensor(value):
            yield value
        elif id(value) in opened:
            continue
        elif kind is dict:
            opened.add(id(value))
            yield from _reached(value.values(), opened)
        elif issubclass(kind, list | tuple):
            opened.add(id(value))
            yield from _reached(value, opened)
        elif kind.__module__.startswith(_INTERCEPTION):
            opened.add(id(value))
            yield from _reached(variables.attributes_of(value).values(), opened)
