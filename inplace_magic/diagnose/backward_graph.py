"""The graph of the backward that went wrong: who learns through which part, and what is old."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from inplace_magic.diagnose import frames
from inplace_magic.quantities import listed
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Place
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import (
    GeneratorValue,
    Iteration,
    OwnerValue,
    Parameters,
    Snapshot,
    TensorValue,
    TorchCall,
    Values,
)

Ops = Set[int]  # indices into the snapshot's ops

MOST_NAMES = 3

# The ops that fit a learned first state to a batch.
_COPYING = {
    *("clone", "contiguous", "expand", "expand_as", "getitem", "repeat", "reshape", "tile", "to"),
    *("unsqueeze", "view"),
}
_JOINING = {"cat", "concat", "concatenate", "stack", "vstack"}
_SUMS = {"add", "iadd", "radd"}


class BackwardGraph:
    """A snapshot, with the backward that it was taken at."""

    def __init__(self, snapshot: Snapshot, backward: TorchCall) -> None:
        self.snapshot = snapshot
        self.backward = backward
        self.ops = snapshot.ops
        self.broken = frozenset(index for index, op in enumerate(self.ops) if op.broken)
        self.calls = self.calls_of(range(len(self.ops)))
        self._inputs = [op.inputs for op in self.ops]
        self.consumers: list[list[int]] = [[] for _ in self.ops]
        for index, op in enumerate(self.ops):
            for given in op.inputs:
                self.consumers[given].append(index)
        self.roots = frozenset(index for index, users in enumerate(self.consumers) if not users)

    def name_of(self, index: int) -> str:
        """The same for an op, its operator and its in-place form. Empty outside a check."""
        call = self.ops[index].call
        return call.op.strip("_") if call else ""

    def names_of(self, ops: Iterable[int]) -> set[str]:
        return set(map(self.name_of, ops))

    def calls_of(self, ops: Iterable[int]) -> list[TorchCall]:
        """Those that were made inside a check."""
        return list(filter(None, (self.ops[index].call for index in ops)))

    def made_like(self, calls: Iterable[TorchCall]) -> set[int]:
        """The ops that were made under the same call stack as one of these calls."""
        sites = {call.site for call in calls}
        return {index for index, op in enumerate(self.ops) if op.call and op.call.site in sites}

    def older_than(self, time: int) -> frozenset[int]:
        """An op without a call, as `create_graph=True` makes, is as old as the one before it."""
        found = set()
        latest = 0
        for index, op in enumerate(self.ops):
            if op.call is not None:
                latest = op.call.time
            if latest < time:
                found.add(index)
        return frozenset(found)

    def downstream(self, starts: Iterable[int]) -> set[int]:
        """These ops, and all that were computed from them."""
        return _reachable(starts, self.consumers)

    def upstream(self, starts: Iterable[int], without: Ops = frozenset()) -> set[int]:
        """These ops, and all that they were computed from, by any way that avoids `without`."""
        return _reachable(starts, self._inputs, without)

    def parameters_behind(self, starts: Iterable[int], without: Ops = frozenset()) -> Parameters:
        behind = self.upstream(starts, without)
        return frozenset(parameter for index in behind for parameter in self.ops[index].parameters)

    def entries(self, part: Ops) -> set[int]:
        """The ops through which backward enters this part."""
        return {
            index
            for index in part
            if index in self.roots or any(user not in part for user in self.consumers[index])
        }

    @functools.cached_property
    def reached(self) -> Parameters:
        return self.parameters_behind(self.roots)

    @functools.cached_property
    def trained(self) -> Parameters:
        """The parameters that may be meant to learn. Where in doubt, a parameter is."""
        held = frozenset().union(*self.snapshot.optimizers)
        if self.reached.isdisjoint(held) or self._reads_gradients():
            return held.union(
                self.reached, *(backward.reaches for backward in self.snapshot.flows.backwards)
            )
        return held

    @functools.cached_property
    def generators(self) -> set[str]:
        """The last names of the variables that hold Python's or NumPy's."""
        every = (pair for values in self.snapshot.values for pair in values.items())
        return {name.last_name for name, value in every if isinstance(value, GeneratorValue)}

    def fed_by_others(self) -> Parameters:
        """Those to which another backward has given a gradient that was not thrown away."""
        fed: set[int] = set()
        own = self.backward.user_place
        for other in self.snapshot.flows.backwards:
            if not (other.place and own and other.place.node is own.node):
                fed |= other.reaches - other.discarded
        return frozenset(fed)

    def starved_without(self, part: Ops) -> Parameters:
        """The trained parameters that no backward would reach, if this one left that part out.

        If this one would then train nothing, it is all of its own: no loss is meant for nothing.
        """
        still_reached = self.parameters_behind(self.roots, without=part)
        wanted = self._stepped_from_it() or self.trained
        if still_reached.isdisjoint(wanted):
            return self.reached & wanted
        return (self.reached & self.trained) - still_reached - self.fed_by_others()

    def _stepped_from_it(self) -> Parameters:
        """Those that a step has updated from an earlier run of this backward."""
        steps = (step for step in self.snapshot.flows.steps if self.backward.site in step.uses)
        return self.reached & frozenset().union(*(step.updates for step in steps))

    def describe(self, parameters: Parameters) -> str:
        """In a sentence, by the modules that have them."""
        names = []
        left = set(parameters)
        for name, value in self._modules():
            if value.parameters <= parameters and not left.isdisjoint(value.parameters):
                names.append(f"`{name}`")
                left -= value.parameters
        known = self.snapshot.flows.names
        names += sorted({f"`{known[each]}`" for each in left if each in known})
        if not names:
            return "the parameters behind it"
        if len(names) > MOST_NAMES or not left <= known.keys():
            names = [*names[:MOST_NAMES], "other parameters"]
        return listed(names)

    def _modules(self) -> list[tuple[str, OwnerValue]]:
        """The largest first, and under the innermost frame's name."""
        found = []
        for values in reversed(self.snapshot.values):
            for name, value in values.items():
                if isinstance(value, OwnerValue) and value.kind == "module":
                    found.append((name, value))
        return sorted(found, key=lambda each: (-len(each[1].parameters), each[0] == "self"))

    def _reads_gradients(self) -> bool:
        """Whether the code around the backward may update by hand, or look at a `.grad`."""
        for place in self.backward.source_frames:
            if place.origin != "user" or place.document is None or place.node is None:
                continue
            if flow.reads_a_gradient(place.document.index.function_of(place.node)):
                return True
        return False


def _reachable(
    starts: Iterable[int], neighbours: Sequence[Iterable[int]], without: Ops = frozenset()
) -> set[int]:
    found = set(starts) - without
    waiting = list(found)
    while waiting:
        fresh = {index for index in neighbours[waiting.pop()] if index not in without} - found
        found |= fresh
        waiting += fresh
    return found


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
        for other in self.graph.calls:
            if other.time > self.ended and frames.is_same_line(other, call):
                return True
        for values in self.graph.snapshot.values:
            for value in values.values():
                if not isinstance(value, TensorValue):
                    continue
                if value.site == call.site and value.time > self.ended:
                    return True
        return False

    def only_adds_up(self) -> bool:
        """Whether the older graph is a running total, to which this iteration has added."""
        return self.graph.names_of(self.takers()) <= _SUMS

    def is_recurrent(self) -> bool:
        """Whether the state is made from its own earlier value and from parameters."""
        updates = self.graph.upstream(self._updates(), without=self.older)
        return any(self.graph.ops[update].parameters for update in updates)

    def is_a_store(self) -> bool:
        """Whether new results are only put beside the old ones, as in a replay buffer."""
        names = self.graph.names_of(self._updates())
        return not names.isdisjoint(_JOINING) and names <= _JOINING | _COPYING

    def _updates(self) -> set[int]:
        """This iteration's ops between the older state and the line that makes the next."""
        takers = self.takers()
        again = takers & self.graph.made_like(self.graph.calls_of(self.entries))
        return self.graph.upstream(again) & takers

    def repeats_a_forward(self) -> bool:
        """Whether the loop runs the very call that made the older graph, on the same names."""
        if self.loop is None:
            return False
        changed = set().union(*map(flow.changes, (self.loop, *flow.statements_in(self.loop))))
        texts: dict[bool, set[str]] = {True: set(), False: set()}
        for index, op in enumerate(self.graph.ops):
            if op.call and op.parameters and len(op.call.source_frames) > self.depth:
                node = op.call.source_frames[self.depth].node
                if node and not flow.any_within(flow.reads(node), changed):
                    texts[index in self.older].add(ast.unparse(node))
        return bool(texts[True] & texts[False])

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
        varying = flow.binds(self.loop)
        steps = (call for call in flow.calls_in(self.loop) if syntax.called(call) == "step")
        return any(flow.any_within(flow.reads(call), varying) for call in steps)

    def starved_by_detaching(self) -> Parameters:
        """The trained parameters that only the older graph leads to, apart from a first state.

        A learned first state goes straight into a line that each iteration's own loss reaches.
        An encoder is none: it is meant to learn from every iteration.
        """
        fresh = (call for call in self.graph.calls if call.time > self.ended)
        repeated = self.graph.made_like(fresh) & self.older
        copies = {index for index in self.older if self.graph.name_of(index) in _COPYING}
        first_state = self.graph.parameters_behind(repeated, self.older - repeated - copies)
        return self.graph.starved_without(self.older) - first_state

    def is_taken_piece_by_piece(self) -> bool:
        """Whether the loop's own variables hand each iteration its share of the older graph."""
        if not isinstance(self.loop, ast.For):
            return False
        counters = flow.binds(self.loop.target)
        sources = set(counters)
        for node in ast.walk(self.loop):
            if isinstance(node, ast.Subscript) and flow.reads(node.slice) & counters:
                sources.update(filter(None, [flow.owner_of(node.value)]))
        held = set()
        for name, value in self.values.items():
            if isinstance(value, TensorValue) and flow.any_within([name], sources):
                held.add(value.op)
        return self.entries <= held and not self._is_also_read_whole(sources - counters)

    def _is_also_read_whole(self, indexed: set[AccessPath]) -> bool:
        assert self.loop is not None
        owners = {id(node.value) for node in ast.walk(self.loop) if isinstance(node, ast.Subscript)}
        for statement in self.loop.body:
            for node in filter(syntax.is_variable, ast.walk(statement)):
                if flow.dotted(node) in indexed and id(node) not in owners:
                    return True
        return False


def reuse_in(graph: BackwardGraph) -> Reuse | None:
    """None unless a broken op is from before the previous run of the same backward."""
    backward = graph.backward
    earlier = graph.snapshot.earlier
    runs = [event for event in earlier if frames.is_same_code(event, backward)]
    if not runs or not backward.source_frames:
        return None
    previous = runs[-1]
    iteration = frames.differing_loop(previous, backward)
    ended = previous.time
    for event in earlier:
        if iteration is not None and frames.differing_loop(event, backward) == iteration:
            ended = max(ended, event.time)  # it is of an earlier iteration
    older = graph.older_than(ended)
    if older.isdisjoint(graph.broken):
        return None
    depth = _own_depth(backward, iteration)
    loop = None
    if iteration is not None and depth == frames.depth_of(backward, iteration):
        loop = frames.loop_statement(backward, iteration)
    entries = frozenset(graph.entries(older))
    return Reuse(graph, previous, iteration, depth, loop, ended, older, entries)


def _own_depth(backward: TorchCall, iteration: Iteration | None) -> int:
    """A library's frame stands in where the user has none. It has no values, and gets no edit."""
    own = [at for at, place in enumerate(backward.source_frames) if place.origin == "user"]
    if iteration is None:
        return max(own, default=0)
    start = frames.depth_of(backward, iteration)
    return next((depth for depth in own if depth >= start), start)
