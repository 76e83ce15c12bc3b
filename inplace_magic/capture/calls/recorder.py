"""The one way in which a call gets its site, its time and its nodes, and which backwards ran."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.graph import TIDY_EVERY, Journal
from inplace_magic.capture.calls.loops import Counts, Move
from inplace_magic.capture.calls.sites import MAX_FRAMES, Call, Site, calling_frame, tick
from inplace_magic.capture.safety import guarded, note_own_fault
from inplace_magic.capture.torch_api import nodes
from inplace_magic.capture.torch_api.frames import MODULE_CALL
from inplace_magic.capture.torch_api.nodes import (
    Node,
    next_node_number,
    node_number,
    node_or_anchor,
)
from inplace_magic.capture.torch_api.tensors import is_wrapped
from inplace_magic.source.handling import DRAWING

MAX_SITES = 20_000

# Shared by all checks, so that each reads a stack only once. A site says where, and nothing of
# what happened there.
_sites: dict[tuple[Any, ...], Site] = {}
_NOWHERE = Site("", None, None)

MAX_BACKWARDS = 1024  # remembered, to tell which one freed or retained a graph


class CallRecorder:
    """Records the calls of one thread, and answers which of them made a node."""

    def __init__(self, boundary: CodeType | None, thread: int = 0) -> None:
        self.thread = thread
        self.boundary = boundary  # the code of the outermost frame that a stack includes
        self.tracker = Tracker(boundary)
        self.journal = Journal()
        self.first_node = next_node_number()  # older nodes were made before recording began
        self.operations = 0  # calls that made nodes
        # Hears of a call on the quick path whose result is not one tensor.
        self.on_several: Callable[[str, Any], None] = lambda op, result: None

    def place(self, call: Call, op: str, caller: FrameType | None = None) -> None:
        """Give the running call its site, its loops' counts and its time."""
        self._stamp(call, self.tracker.advance(op, caller or calling_frame()))

    def place_failed(self, failed: Call, op: str) -> Call:
        """Place the call that has just raised, which may have been placed once already."""
        tracker = self.tracker
        latest, counts = tracker.site, tracker.counts
        site = tracker.advance(op, calling_frame())
        if hasattr(failed, "site") and site is latest:
            tracker.counts = counts  # or it would count as one more iteration
        call = Call(next_node_number())
        self._stamp(call, site)
        return call

    def glimpse(self, op: str) -> Call:
        """Place the running call without counting it, since it may yet be placed in earnest."""
        tracker = self.tracker
        counting = tracker.counting
        call = Call(next_node_number())
        try:
            tracker.counting = False
            self.place(call, op)
        finally:
            tracker.counting = counting
        return call

    def imagine(self, op: str, frames: list[tuple[CodeType, int]]) -> Call:
        """A call that these frames would make, if the user's running line went on into them."""
        site = Site(op, calling_frame(), self.boundary)
        site.go_on_into(frames)
        call = Call(next_node_number())
        self._stamp(call, site)
        return call

    def tag(
        self, call: Call, result: Any, written: Any = (), *, hooked: bool = False
    ) -> list[Tensor]:
        """Mark the nodes that a placed call made, and return the tensors that hold them.

        Unless its saved tensors are `hooked`, they must be found again when a write nears them.
        """
        if not issubclass(type(result), Tensor):
            call.site.gave_several = True
        tagged = graph.tag([result, written] if written else result, call)
        if not hooked or self.journal.outputs:  # it may lead to others that have no hooks
            self.journal.remember(tagged)
        return tagged

    def record(self, op: str, first_node: int, made: int, result: Any, caller: Any) -> None:
        """Place and tag a call that made `made` nodes, by way of the journal where that can be.

        This runs for nearly every op, so it does without the cost of `guarded`.
        """
        try:
            self.operations += 1
            tracker = self.tracker
            site = tracker.advance(op, caller)
            if made != site.node_count or type(result) is not Tensor:
                self._tag_and_learn(site, first_node, made, result)
                return
            journal = self.journal
            journal.entries += first_node, site, tracker.counts, tick()
            journal.outputs.append(ref(result))
            if not len(journal.entries) % TIDY_EVERY:
                journal.prune()
                if journal.is_full:
                    self.settle()
        except Exception as error:
            note_own_fault(error)

    def call_of(self, node: Node) -> Call | None:
        return graph.call_of(node, self.journal)

    def walk(
        self,
        roots: Iterable[Node | None],
        *,
        limit: int = graph.MAX_NODES,
        enter: Callable[[Node, Call | None], bool] | None = None,
    ) -> graph.NodeCalls:
        return graph.walk(roots, self.journal, limit=limit, enter=enter)

    @guarded
    def settle(self) -> None:
        """Tag those of the journal's nodes that are still alive, and empty it."""
        if self.journal.entries:
            first_node, _, _, time = self.journal.entries[:4]
            roots = map(node_or_anchor, self.journal.every_output())
            self.walk(roots, enter=lambda node, call: graph.is_since(node, call, first_node, time))
        self.journal.clear()

    def _stamp(self, call: Call, site: Site) -> None:
        call.site = site
        call.thread = self.thread
        call.time = tick()
        call.counts = self.tracker.counts if self.tracker.counting else ()

    @guarded
    def _tag_and_learn(self, site: Site, first_node: int, made: int, result: Any) -> None:
        call = Call(first_node)
        self._stamp(call, site)
        self.tag(call, result)
        if isinstance(result, tuple):
            self.on_several(site.op, result)
        if site.lessons_left and type(result) is Tensor and not is_wrapped(result):
            numbers = range(first_node, first_node + made)
            nodes = self.walk([result.grad_fn], enter=lambda node, _: node_number(node) in numbers)
            types = {node_number(node): type(node) for node in nodes}
            site.learn(tuple(map(types.get, numbers)))


class Tracker:
    """The site of the latest call, and which iteration of each loop around it is running."""

    def __init__(self, boundary: CodeType | None) -> None:
        self.boundary = boundary
        self.counting = True  # off during backward, which runs code in an order of its own
        self.counts: Counts = ()
        self.site = _NOWHERE
        self.on_new_site: Callable[[Site], None] = lambda site: None

    def advance(self, op: str, innermost: FrameType) -> Site:
        """Move on to the site of this call. This runs for every op that autograd records.

        A training loop repeats itself, so the site that followed last time is tried first: to
        compare a stack with it is quicker than to build a key.
        """
        guess = self.site.successor
        if guess is not None and guess[0].op == op and guess[0].stretch.is_at(innermost):
            site, move = guess
        else:
            site, move = self._look_up(op, innermost)
            if site.is_cut_off:
                return site  # its loops are not known, so it leaves the counts alone
        if self.counting:
            self.site = site
            if move is not None:
                last, step, entered = move
                if last < 0:
                    self.counts = entered
                else:
                    self.counts = (*self.counts[:last], self.counts[last] + step, *entered)
        return site

    def _look_up(self, op: str, innermost: FrameType) -> tuple[Site, Move | None]:
        key = _key_of(op, innermost, self.boundary)
        site = _sites.get(key)
        if site is None:
            site = _new_site(key, Site(op, innermost, self.boundary))
            if self.counting:
                self.on_new_site(site)
        elif any(module.reference() is None for module in site.modules):
            site.read(innermost)  # a new module has been given a dead one's id
        if site.is_cut_off:
            return site, None
        earlier = self.site
        if earlier not in site.moves:
            site.moves[earlier] = site.move_from(earlier)
        if self.counting and earlier is not _NOWHERE:
            earlier.successor = site, site.moves[earlier]
        return site, site.moves[earlier]


def _key_of(op: str, frame: FrameType | None, boundary: CodeType | None) -> tuple[Any, ...]:
    """Of ids, because code objects hash slowly, and equal ones can come from different files."""
    parts: list[Any] = [op, id(boundary)]
    for _ in range(MAX_FRAMES):
        if frame is None:
            break
        code = frame.f_code
        callee = frame.f_locals["self"] if code is MODULE_CALL else code
        parts += id(callee), frame.f_lasti
        if code is boundary:
            break
        frame = frame.f_back
    return tuple(parts)


def _new_site(key: tuple[Any, ...], site: Site) -> Site:
    if len(_sites) >= MAX_SITES:
        for old in _sites.values():
            old.moves.clear()
            old.successor = None
        _sites.clear()
    _sites[key] = site
    return site


def drawing_sites() -> list[Site]:
    """Those at which any check has seen random numbers drawn."""
    return [site for site in list(_sites.values()) if site.op.strip("_") in DRAWING]


class Backward(NamedTuple):
    """One run of autograd's engine."""

    call: Call
    keeps_graph: bool
    accumulates: bool  # it adds to `.grad`s, which `autograd.grad` does not
    hidden_from: frozenset[int]  # the checks of other tasks, which its own threads cannot tell


@dataclass
class EngineRun:
    """A backward with its graph. It holds nodes, so drop it when the backward has ended."""

    backward: Backward
    outermost: Call  # itself, unless it ran inside another backward
    roots: list[Node]
    inputs: Sequence[Any]  # the tensors whose gradients were asked for. Empty for all
    calls: CallRecorder
    outputs: Sequence[Any] = ()  # the tensors that it starts from
    hook_removals: list[Callable[[], object]] = field(default_factory=list)  # for its end

    def after_node(self, node: Node, hook: Callable[[Any, Any], object]) -> None:
        self.hook_removals.append(nodes.after_node(node, hook))

    @functools.cached_property
    def graph(self) -> graph.NodeCalls:
        """The nodes that it has to run."""
        behind = self.calls.walk(self.roots)
        if not self.inputs:
            return behind
        wanted = {nodes.node_of(given) for given in self.inputs} - {None}
        leaves = {id(given) for given in self.inputs}
        for node in behind:
            if nodes.is_leaf_node(node) and id(node.variable) in leaves:
                wanted.add(node)
        needed = graph.leading_to(behind, wanted)
        return {node: call for node, call in behind.items() if node in needed}

    @functools.cached_property
    def arrivals(self) -> dict[tuple[Node, int], list[Node]]:
        """For each node and each result of its op, the nodes that send that result a gradient."""
        found: dict[tuple[Node, int], list[Node]] = {}
        for node in self.graph:
            for edge in node.next_functions:
                found.setdefault(edge, []).append(node)
        return found

    def nodes_of(self, call: Call | None, node_number: int | None) -> list[Node]:
        """Those that this call made, and the one with this number."""
        return [*self._by_maker.get(call, ()), *self._by_maker.get(node_number, ())]

    @functools.cached_property
    def _by_maker(self) -> dict[Call | int | None, list[Node]]:
        found: dict[Call | int | None, list[Node]] = {}
        for node in graph.inner_nodes(self.graph):
            for key in (self.graph[node], nodes.node_number(node)):
                if key is not None:
                    found.setdefault(key, []).append(node)
        return found


class BackwardLog:
    """The outermost backwards. One that runs inside another, as a checkpoint's, is part of it."""

    def __init__(self) -> None:
        self.count = 0
        self.running: Backward | None = None
        self.runs: list[EngineRun] = []  # the running one's, then those inside it
        self.ended: deque[Backward] = deque(maxlen=MAX_BACKWARDS)
        # Raises the running backward's error again, where the graph shows no way to do that.
        self.retry: Callable[[], object] | None = None

    def since(self, node_number: int) -> list[Backward]:
        """Those that began after this node was made, oldest first."""
        return [each for each in self.ended if each.call.first_node > node_number]
