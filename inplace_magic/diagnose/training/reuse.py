"""The part of a backward's graph that was there already when the same line last ran."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from inplace_magic.code import effects, syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.code.source import Place
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph
from inplace_magic.trace import Iteration, Parameters, TensorValue, TorchCall, Values

# The ops that fit a learned first state to a batch.
_COPYING = {
    *("clone", "contiguous", "expand", "expand_as", "getitem", "repeat", "reshape", "tile", "to"),
    *("unsqueeze", "view"),
}


@dataclass(frozen=True, eq=False)
class Reuse:
    """A backward that is run again and again, and reaches ops from before its last run."""

    graph: BackwardGraph
    previous: TorchCall  # its last run
    iteration: Iteration | None  # of the loop that repeats it. None for torch's, as in L-BFGS
    depth: int  # of the user's frame that has the loop, or else of the first inside it
    loop: ast.For | ast.While | None  # the loop, if it is the user's
    ended: int  # the time of the last backward or step of the previous iteration
    older: frozenset[int]  # the ops from before then
    entries: frozenset[int]  # those of them that this iteration took

    @property
    def place(self) -> Place:
        """The line of the backward, in the frame at `depth`."""
        return self.graph.backward.source_frames[self.depth]

    @property
    def values(self) -> Values:
        return self.graph.snapshot.values[self.depth]

    def takers(self) -> set[int]:
        """The newer ops that were computed from the older graph."""
        return self.graph.downstream(self.entries) - self.older

    def is_from_the_loop(self, index: int) -> bool:
        """Whether an earlier iteration made this op, as opposed to the code before the loop."""
        call = self.graph.ops[index].call
        if call is None:
            return False
        if self.iteration is None:
            return self.is_made_anew(index)
        return self.iteration.loop in call.loops

    def is_made_anew(self, index: int) -> bool:
        """Whether this op's line has run again since."""
        call = self.graph.ops[index].call
        if call is None:
            return False
        for op in self.graph.ops:
            if op.call and op.call.time > self.ended and frames.is_same_line(op.call, call):
                return True
        for values in self.graph.snapshot.values:
            for value in values.values():
                if not isinstance(value, TensorValue):
                    continue
                if value.site == call.site and value.time > self.ended:
                    return True
        return False

    def is_one_forward(self) -> bool:
        """Whether the older graph was made in one go, and not in a loop of forwards."""
        backward = self.graph.backward
        for index in self.older:
            call = self.graph.ops[index].call
            depth = None if call is None else frames.fork(call, backward)
            if call is None or depth is None:
                return False
            for each in call.iterations:
                if each.loop not in backward.loops and frames.depth_of(call, each) <= depth:
                    return False
        return True

    def steps_another_optimizer_each_time(self) -> bool:
        """As in `for optimizer, loss in pairs`, whose losses are not meant to be added."""
        if not isinstance(self.loop, ast.For):
            return False
        varying = effects.binds(self.loop)
        steps = (call for call in effects.calls_in(self.loop) if syntax.called(call) == "step")
        return any(effects.any_within(effects.reads(call), varying) for call in steps)

    def starved_by_detaching(self) -> Parameters:
        """The trained parameters that only the older graph leads to, apart from a first state.

        A learned first state goes straight into a line that each iteration's own loss reaches.
        An encoder is none: it is meant to learn from every iteration.
        """
        ops = self.graph.ops
        fresh = {op.call.site for op in ops if op.call and op.call.time > self.ended}
        repeated = {
            index for index in self.older if (call := ops[index].call) and call.site in fresh
        }
        copies = {index for index in self.older if self.graph.name_of(index) in _COPYING}
        first_state = self.graph.parameters_behind(repeated, self.older - repeated - copies)
        return self.graph.starved_without(self.older) - first_state

    def is_taken_piece_by_piece(self) -> bool:
        """Whether the loop's own variables hand each iteration its share of the older graph."""
        if not isinstance(self.loop, ast.For):
            return False
        counters = effects.binds(self.loop.target)
        sources = set(counters)
        for node in ast.walk(self.loop):
            if isinstance(node, ast.Subscript) and effects.reads(node.slice) & counters:
                sources.update(filter(None, [effects.owner_of(node.value)]))
        held = set()
        for name, value in self.values.items():
            if isinstance(value, TensorValue) and effects.any_within([name], sources):
                held.add(value.op)
        return self.entries <= held and not self._is_also_read_whole(sources - counters)

    def _is_also_read_whole(self, indexed: set[AccessPath]) -> bool:
        assert self.loop is not None
        owners = {id(node.value) for node in ast.walk(self.loop) if isinstance(node, ast.Subscript)}
        for statement in self.loop.body:
            for node in filter(syntax.is_variable, ast.walk(statement)):
                if effects.dotted(node) in indexed and id(node) not in owners:
                    return True
        return False


def find(graph: BackwardGraph) -> Reuse | None:
    """None unless a broken op is from before the previous run of the same backward."""
    backward = graph.backward
    earlier = graph.snapshot.earlier
    runs = [each for each in earlier if frames.is_same_code(each, backward)]
    if not runs or not backward.source_frames:
        return None
    previous = runs[-1]
    iteration = frames.differing_loop(previous, backward)
    ended = previous.time
    for event in earlier:
        if event.time > ended and _is_of_an_earlier_iteration(event, backward, iteration):
            ended = event.time
    older = graph.older_than(ended)
    if older.isdisjoint(graph.broken):
        return None
    depth = _own_depth(backward, iteration)
    loop = None
    if iteration is not None and depth == frames.depth_of(backward, iteration):
        loop = frames.loop_statement(backward, iteration)
    entries = frozenset(graph.entries(older))
    return Reuse(graph, previous, iteration, depth, loop, ended, older, entries)


def _is_of_an_earlier_iteration(
    event: TorchCall, backward: TorchCall, iteration: Iteration | None
) -> bool:
    return iteration is not None and frames.differing_loop(event, backward) == iteration


def _own_depth(backward: TorchCall, iteration: Iteration | None) -> int:
    """A library's frame stands in where the user has none. It has no values, and gets no edit."""
    own = [at for at, place in enumerate(backward.source_frames) if place.origin == "user"]
    if iteration is None:
        return max(own, default=0)
    start = frames.depth_of(backward, iteration)
    return next((depth for depth in own if depth >= start), start)
