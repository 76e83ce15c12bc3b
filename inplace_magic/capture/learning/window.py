"""What is kept while values without a graph are followed: the cuts, their marks and the graphs.

That is too dear for every step, so it is done around a line's first runs, within a budget.
"""

from __future__ import annotations

import functools
import graphlib
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from inplace_magic.capture.calls import graph, sites
from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.calls.sites import Call, Instruction, Site
from inplace_magic.capture.evidence import outline
from inplace_magic.capture.evidence.names import parameters_in
from inplace_magic.capture.evidence.outline import Mark, ParameterIndex, Strand
from inplace_magic.capture.learning.culprits import Culprit, Origin, Switch
from inplace_magic.capture.torch_api import cuts, nodes
from inplace_magic.capture.torch_api.frames import members_of, part_of, passes_call_on
from inplace_magic.capture.torch_api.modes import has_override
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.tensors import base_of
from inplace_magic.source import lookup
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import Way

BACKWARDS = 2  # after the newest call stack was first seen
MAX_CALLS = 50_000  # in one window
EVALUATION_WEIGHT = 10  # a long stretch with grad mode off is no forward pass of training
MAX_CALLS_IN_ALL = 200_000
MAX_BACKWARDS_IN_ALL = 64  # a program that makes a module in each step never stops being new

MAX_ORIGINS = 4000
MAX_RUNS = 1000  # of one cut with no backward between, which is then a part of some evaluation
MAX_STRANDS = 8  # that are kept for one origin, to draw what lies behind it

_KEY = "inplace_magic_strand"  # in a node's metadata

MAX_PARAMETERS = 10_000


class Window:
    """A stretch of the run in which cuts are listened for."""

    def __init__(self, on_close: Callable[[], None]) -> None:
        self.is_open = False
        self.began = 0  # the time at which the marks and the cuts were last dropped
        self.always = False  # one window follows another, as under --deep
        # It stays open for these, and every result is followed. Each has its way to read it.
        self.holders: dict[object, Callable[[], None]] = {}
        self._on_close = on_close
        self._backwards_left = 0
        self._calls = 0
        self._calls_in_all = 0
        self._backwards_in_all = 0

    def renew(self) -> None:
        """A check begins, with a budget of its own."""
        self._calls = self._calls_in_all = self._backwards_in_all = 0
        self.open()

    def open(self) -> None:
        """Or keep it open for longer."""
        if self._calls_in_all < MAX_CALLS_IN_ALL and self._backwards_in_all < MAX_BACKWARDS_IN_ALL:
            self.is_open = True
            self._backwards_left = BACKWARDS

    def hold(self, holder: object, read: Callable[[], None] = lambda: None) -> None:
        """`read` is called when the holder lets go, or before the window has to close."""
        if self._calls_in_all < MAX_CALLS_IN_ALL:
            self.is_open = True
            self.holders[holder] = read

    def release(self, holder: object) -> None:
        if holder in self.holders:
            self.holders.pop(holder)()

    def count_calls(self, count: int, *, evaluates: bool = False) -> None:
        self._calls += count * EVALUATION_WEIGHT if evaluates else count
        self._calls_in_all += count

    def spend(self) -> None:
        self._calls = MAX_CALLS

    @property
    def is_spent(self) -> bool:
        return self._calls >= MAX_CALLS

    def after_backward(self) -> None:
        self._backwards_in_all += 1
        self._backwards_left -= 1
        if self._backwards_left <= 0 and not self.holders:
            self.close()

    def close(self) -> None:
        for holder in list(self.holders):
            self.release(holder)
        self._on_close()
        self.began = sites.tick()
        self._calls = 0
        self._backwards_left = BACKWARDS
        self.is_open = self.always


class GradMode:
    """The switch that is in force."""

    def __init__(self) -> None:
        self.switch: Switch | None = None
        self.is_for_a_step = False  # an optimizer has switched it off, to update its parameters

    def went_off(self, frame: FrameType) -> None:
        if frame.f_code.co_name == "__exit__":
            return  # of an `enable_grad` block, after which the earlier switch holds again
        callee = None
        self.is_for_a_step = False
        for each in sites.outward_from(frame):
            code = each.f_code
            if part_of(code) == "optimizer":
                self.switch, self.is_for_a_step = None, True
                return
            if lookup.origin_of(code.co_filename) != "torch" and not passes_call_on(code):
                self.switch = Switch(code, each.f_lasti, callee)
                return
            callee = code

    def went_on(self, frame: FrameType) -> None:
        if frame.f_code.co_name != "__enter__":
            self.switch, self.is_for_a_step = None, False

    def culprit_at(self, call: Call) -> Culprit:
        """For the running call, if grad mode is off."""
        if torch.is_inference_mode_enabled():
            return Culprit("inference", call)
        return Culprit("grad-mode", call, switch=self.switch)


class Origins:
    """Those of one window, each with its bit."""

    def __init__(self) -> None:
        self.every: list[Origin] = []
        self.as_target = 0  # their values were given to a loss function as its target
        self.as_input = 0
        self.subtracted = 0  # their values met a tensor with a graph, in a difference
        self.multiplied = 0  # or in a product
        self.written = 0  # their values were written to in place
        self._current: dict[tuple[Site, Way, bool], Origin] = {}

    def at(self, call: Call, way: Way, *, is_entry: bool = False) -> Origin:
        key = call.site, way, is_entry
        if key not in self._current:
            self._current[key] = Origin(way, call, bit=1 << len(self.every), is_entry=is_entry)
            self.every.append(self._current[key])
        return self._current[key]

    @property
    def is_full(self) -> bool:
        return len(self.every) >= MAX_ORIGINS

    def among(self, bits: int) -> list[Origin]:
        """Oldest first."""
        return [self.every[number] for number in outline.numbers_in(bits)]

    def after_backward(self) -> None:
        self._current.clear()


class Marks:
    """The marks of the tensors that have no node. It holds them weakly."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Tensor], Mark]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def of(self, tensors: Iterable[Tensor | None]) -> Mark:
        mark = outline.UNMARKED
        for tensor in tensors:
            entry = self._by_id.get(id(tensor))
            if entry is not None:
                mark = mark.joined(entry[1])
        return mark

    def may_be_on(self, argument: object) -> bool:
        """A quick look, which says yes for any list."""
        if id(argument) in self._by_id or isinstance(argument, list | tuple):
            return True
        if type(argument) is not Tensor or has_override(argument):
            return False
        return id(base_of(argument)) in self._by_id

    def add(self, mark: Mark, *tensors: Tensor) -> None:
        for tensor in tensors:
            # The callback is handed the reference, which `pop` takes as its default.
            reference = weakref.ref(tensor, functools.partial(self._by_id.pop, id(tensor)))
            self._by_id[id(tensor)] = reference, self.of([tensor]).joined(mark)

    def forget(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._by_id.pop(id(tensor), None)

    def clear(self) -> None:
        self._by_id.clear()


class Makers:
    """Follows the tensors that never had a graph, from the lines that made them from no other.

    That needs only the calls that make no node, so their marks are kept apart from those of cuts.
    """

    def __init__(self, place: Callable[[str], Call]) -> None:
        self.met: set[Instruction] = set()  # in any window
        self.marks = Marks()
        self.every: dict[Instruction, Origin] = {}
        self._place = place

    def after_call(self, name: str, inputs: list[Tensor], result: Any) -> None:
        if type(result) is not Tensor or result.requires_grad:
            return
        mark = self.marks.of(inputs)
        if torch.is_inference_mode_enabled():
            mark = mark.joined(self._own_mark(name, "inference-tensor"))
        elif not inputs and name in cuts.CONSTANTS and result.numel() == 1:
            mark = self._own_mark(name, "constant")
        elif not inputs and (result.is_floating_point() or name in cuts.CONSTANTS):
            mark = self._own_mark(name, "unflagged")
        if mark.origins:
            self.marks.add(mark, result)

    def of(self, tensors: Iterable[Tensor]) -> list[Origin]:
        """Oldest first."""
        bits = self.marks.of(tensors).origins
        return [maker for maker in self.every.values() if maker.bit & bits]

    def _own_mark(self, name: str, way: Way) -> Mark:
        frame = sites.calling_frame()
        instruction = id(frame.f_code), frame.f_lasti
        if instruction not in self.every:
            if len(self.every) >= MAX_ORIGINS:
                return outline.UNMARKED
            self.met.add(instruction)
            self.every[instruction] = Origin(way, self._place(name), bit=1 << len(self.every))
        return Mark(self.every[instruction].bit)


class Strands:
    """Makes each node's strand once, so that many cuts of one graph cost one walk."""

    def __init__(
        self, calls: CallRecorder, parameters: ParameterIndex, marks: Marks, window: Window
    ) -> None:
        self._calls = calls
        self._parameters = parameters
        self._marks = marks
        self._window = window
        self._token = object()  # marks mean nothing in another window

    def bit(self, leaf: Tensor) -> int:
        return 1 << self._parameters.number(leaf)

    def behind(self, tensors: Iterable[Tensor], first_node: int = 0) -> tuple[list[Strand], int]:
        """Their strands, and the parameters behind them.

        A node from before `first_node` gives only its parameters, which is much quicker.
        """
        strands, parameters = [], 0
        for tensor in tensors:
            if not tensor.requires_grad:
                continue
            node = node_behind(tensor)
            if node is None:
                base = base_of(tensor)  # a view that was taken with grad mode off has no node
                parameters |= self.bit(base if base is not None and base.requires_grad else tensor)
            elif nodes.node_number(node) < first_node:
                parameters |= outline.bits_of(
                    map(self._parameters.number, graph.leaves_behind([node]))
                )
            else:
                strands.append(self.of(node))
                parameters |= strands[-1].parameters
        return strands, parameters

    def of(self, root: Node) -> Strand:
        if strand := self._known(root):
            return strand
        behind = self._calls.walk([root], enter=lambda node, _: self._known(node) is None)
        made = outline.copy_of(behind, self._parameters, self._known)
        self._window.count_calls(len(made))
        for node, strand in made.items():
            node.metadata[_KEY] = self._token, strand
            if strand.number % graph.BRAKE_EVERY == 0:
                nodes.add_brake(node)
        new = {strand: strand.inputs for strand in made.values()}
        # By their numbers, the nodes of two threads would be out of order.
        for strand in graphlib.TopologicalSorter(new).static_order():
            if strand in new:
                self._take_in_inputs(strand)
        return made[root]

    def _known(self, node: Node) -> Strand | None:
        token, strand = node.metadata.get(_KEY, (None, None))
        return strand if token is self._token else None

    def _take_in_inputs(self, strand: Strand) -> None:
        strand.parameters = outline.bits_of(strand.leaves)
        strand.take_in(self._marks.of(map(self._parameters.get, strand.leaves)))
        for earlier in strand.inputs:
            earlier.is_used = True
            strand.parameters |= earlier.parameters
            strand.mark = strand.mark.joined(earlier.mark)
            strand.meets_data |= earlier.meets_data


def node_behind(tensor: Tensor) -> Node | None:
    return nodes.node_or_anchor(tensor) or nodes.anchor(tensor)


class Replacement(NamedTuple):
    """One assignment to an attribute of a module."""

    call: Call
    module: weakref.ref[nn.Module]
    name: str

    def occupants(self) -> list[Tensor]:
        """The parameters that are in that attribute now."""
        module = self.module()
        return [] if module is None else _parameters_of(_member(module, self.name))


class Replacements:
    """The assignments that have taken a parameter out of a module."""

    def __init__(self) -> None:
        self.count = 0
        self.of: MutableMapping[Tensor, Replacement] = WeakIdKeyDictionary()

    def before_registration(
        self, module: nn.Module, name: str, new: Any, place: Callable[[str], Call]
    ) -> None:
        old = _parameters_of(_member(module, name))
        if not old or len(self.of) >= MAX_PARAMETERS:
            return
        if set(map(id, _parameters_of(new))) <= set(map(id, old)):
            return  # no parameter comes in, as when a layer is unwrapped
        self.count += 1
        replacement = Replacement(place("replace"), weakref.ref(module), name)
        for parameter in old:
            self.of[parameter] = replacement
        for parameter in _parameters_of(new):
            self.of.pop(parameter, None)  # it stays, or has been put back


def _member(module: nn.Module, name: str) -> Any:
    members = members_of(module)
    return members.modules.get(name, members.parameters.get(name))


def _parameters_of(member: Any) -> list[Tensor]:
    if isinstance(member, nn.Module):
        return [parameter for _, parameter in parameters_in([(AccessPath(), member)])]
    return [member] if isinstance(member, Tensor) else []
