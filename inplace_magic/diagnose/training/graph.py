"""The graph of the backward that went wrong, and which parameters learn through which part."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Set

from inplace_magic.code import effects
from inplace_magic.quantities import listed
from inplace_magic.trace import GeneratorValue, OwnerValue, Parameters, Snapshot, TorchCall

Ops = Set[int]  # indices into the snapshot's ops

MOST_NAMES = 3


class BackwardGraph:
    """A snapshot, with the backward that it was taken at."""

    def __init__(self, snapshot: Snapshot, backward: TorchCall) -> None:
        self.snapshot = snapshot
        self.backward = backward
        self.ops = snapshot.ops
        self.broken = frozenset(index for index, op in enumerate(self.ops) if op.broken)
        self.consumers: list[list[int]] = [[] for _ in self.ops]
        for index, op in enumerate(self.ops):
            for each in op.inputs:
                self.consumers[each].append(index)
        self.roots = frozenset(index for index, users in enumerate(self.consumers) if not users)

    def name_of(self, index: int) -> str:
        """The same for an op, its operator and its in-place form. Empty outside a check."""
        call = self.ops[index].call
        return call.op.strip("_") if call else ""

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
        found = set(starts)
        waiting = list(found)
        while waiting:
            fresh = set(self.consumers[waiting.pop()]) - found
            found |= fresh
            waiting += fresh
        return found

    def upstream(self, starts: Iterable[int], without: Ops = frozenset()) -> set[int]:
        """These ops, and all that they were computed from, by any way that avoids `without`."""
        found = set(starts) - without
        waiting = list(found)
        while waiting:
            fresh = {each for each in self.ops[waiting.pop()].inputs if each not in without} - found
            found |= fresh
            waiting += fresh
        return found

    def parameters_behind(self, starts: Iterable[int], without: Ops = frozenset()) -> Parameters:
        behind = self.upstream(starts, without)
        return frozenset(each for index in behind for each in self.ops[index].parameters)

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
                self.reached, *(each.reaches for each in self.snapshot.flows.backwards)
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
        """The trained parameters that no backward would reach, if this one left that part out."""
        still_reached = self.parameters_behind(self.roots, without=part)
        return (self.reached & self.trained) - still_reached - self.fed_by_others()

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
            if effects.reads_a_gradient(place.document.index.function_of(place.node)):
                return True
        return False
