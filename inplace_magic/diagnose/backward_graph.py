"""The graph of the backward that went wrong: who learns through which part, and what is old."""

import ast
import functools
from collections.abc import Collection, Iterable, Set

from inplace_magic.diagnose import frames, wording
from inplace_magic.search import reachable
from inplace_magic.source import flow, syntax
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import GeneratorValue, Parameters, Snapshot, TensorValue, TorchCall, Values

Ops = Set[int]  # indices into the snapshot's ops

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
        self.consumers: list[list[int]] = [[] for _ in self.ops]
        for index, op in enumerate(self.ops):
            for given in op.inputs:
                self.consumers[given].append(index)
        self.roots = frozenset(index for index, users in enumerate(self.consumers) if not users)
        self.reached = self.parameters_behind(self.roots)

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

    def made_in(self, statements: Iterable[ast.stmt], depth: int) -> set[int]:
        """The ops that these statements made, in the frame at `depth` or below it."""
        inside = {node for statement in statements for node in ast.walk(statement)}
        makers = (frames.statement_at(op.call, depth) for op in self.ops)
        return {index for index, maker in enumerate(makers) if maker in inside}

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
        return set(reachable(starts, self.consumers.__getitem__))

    def upstream(self, starts: Iterable[int], without: Ops = frozenset()) -> set[int]:
        """These ops, and all that they were computed from, by any way that avoids `without`."""
        return set(reachable(set(starts) - without, lambda index: self.ops[index].inputs, without))

    def parameters_behind(self, starts: Iterable[int], without: Ops = frozenset()) -> Parameters:
        behind = self.upstream(starts, without)
        return frozenset(parameter for index in behind for parameter in self.ops[index].parameters)

    def entries(self, part: Ops) -> set[int]:
        """The ops through which backward enters this part."""
        return {index for index, _ in self.joins(part)}.union(self.roots & part)

    def joins(self, part: Ops) -> list[tuple[int, int]]:
        """Each op of this part, with each op outside it that took its result."""
        pairs = ((index, user) for index in sorted(part) for user in self.consumers[index])
        return [(index, user) for index, user in pairs if user not in part]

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
        wanted = (self.reached & self.stepped_from(self.backward)) or self.trained
        if still_reached.isdisjoint(wanted):
            return self.reached & wanted
        return (self.reached & self.trained) - still_reached - self.fed_by_others()

    def stepped_from(self, backward: TorchCall) -> Parameters:
        """Those that a step has updated after a run of this backward, with its gradients."""
        steps = (step for step in self.snapshot.flows.steps if backward.site in step.uses)
        return frozenset().union(*(step.updates for step in steps))

    def describe(self, parameters: Collection[int]) -> str:
        """For a sentence. Empty if there are none."""
        return wording.by_module(self.snapshot.flows, parameters)

    def _reads_gradients(self) -> bool:
        """Whether the code around the backward may update by hand, or look at a `.grad`."""
        for _, document, statement in frames.own_statements(self.backward):
            if flow.reads_a_gradient(document.index.function_of(statement)):
                return True
        return False


def tensors_in(values: Values) -> dict[AccessPath, TensorValue]:
    return {name: value for name, value in values.items() if isinstance(value, TensorValue)}


class Reuse:
    """A backward that is run again and again, and reaches ops from before its `previous` run."""

    def __init__(self, graph: BackwardGraph, previous: TorchCall) -> None:
        self.graph, self.previous = graph, previous
        backward = graph.backward
        iterations = backward.differing_iterations(previous)
        # Of the loop that repeats it. None for torch's, as in L-BFGS.
        self.iteration = iterations[0] if iterations else None
        self.loop: ast.For | ast.While | None = None  # if it is the user's
        # Of the user's frame that has the loop, or else of the first inside it. A library's frame
        # stands in where the user has none. That has no values, and gets no edit.
        self.depth = frames.innermost_own(backward) or 0
        self.ended = previous.time  # at the last backward or step of the previous iteration
        if self.iteration is not None:
            looping = frames.depth_of(backward, self.iteration)
            inside = frames.own_statements(backward, looping)
            self.depth = min((depth for depth, _, _ in inside), default=looping)
            if self.depth == looping:
                self.loop = frames.loop_statement(backward, self.iteration)
            for event in graph.snapshot.earlier:
                if self.iteration in (backward.differing_iterations(event) or ()):
                    self.ended = max(self.ended, event.time)  # it is of an earlier iteration
        self.since = [event for event in graph.snapshot.earlier if event.time > previous.time]
        self.place = backward.source_frames[self.depth]
        self.values = graph.snapshot.values[self.depth]
        self.older = graph.older_than(self.ended)
        self.entries = graph.entries(self.older)  # those that this iteration took
        self.takers = graph.downstream(self.entries) - self.older  # the newer ops that need them

    def ops_held_by(self, variables: Collection[str]) -> set[int | None]:
        """Those whose results these variables hold, themselves or in a part."""
        tensors = tensors_in(self.values)
        return {value.op for name, value in tensors.items() if flow.any_within([name], variables)}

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
            for value in tensors_in(values).values():
                if value.site == call.site and value.time > self.ended:
                    return True
        return False

    def only_adds_up(self) -> bool:
        """Whether the older graph is a running total, to which this iteration has added."""
        return self.graph.names_of(self.takers) <= _SUMS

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
        again = self.takers & self.graph.made_like(self.graph.calls_of(self.entries))
        return self.graph.upstream(again) & self.takers

    def repeats_a_forward(self) -> bool:
        """Whether the loop runs the very call that made the older graph, on the same names."""
        if self.loop is None:
            return False
        changed = flow.changes(self.loop)
        texts: dict[bool, set[str]] = {True: set(), False: set()}
        for index, op in enumerate(self.graph.ops):
            if op.call and op.parameters and len(op.call.source_frames) > self.depth:
                node = op.call.source_frames[self.depth].node
                if node and not flow.reads_any(node, changed):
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
        return any(flow.reads_any(call, varying) for call in steps)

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
        items = syntax.nodes_in(self.loop, ast.Subscript)
        shares = (item for item in items if flow.reads(item.slice) & counters)
        indexed = set(filter(None, (flow.owner_of(item.value) for item in shares))) - counters
        owners = {item.value for item in items}
        for statement in self.loop.body:
            for node in set(ast.walk(statement)) - owners:
                if flow.dotted(node) in indexed:
                    return False  # it is also read whole
        return self.entries <= self.ops_held_by(counters | indexed)


def reuse_in(graph: BackwardGraph) -> Reuse | None:
    """None unless a broken op is from before the previous run of the same backward."""
    runs = [event for event in graph.snapshot.earlier if frames.is_same_code(event, graph.backward)]
    if not runs or not graph.backward.source_frames:
        return None
    reuse = Reuse(graph, runs[-1])
    if reuse.older.isdisjoint(graph.broken):
        return None
    return reuse
