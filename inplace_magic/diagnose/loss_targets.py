"""Tells a target, which a loss should treat as a constant, from a result that it should train.

Detaching the wrong one runs without an error, and stops a network from learning what it should.
So only the well-known forms count: the other side of a comparison, an advantage, the old
probability in a ratio of two, and a reference that the loop's own result is set against.
"""

import ast

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph, Ops

_DIFFERENCES = {"sub", "rsub"}
BATCHING = {"cat", "stack"}
_QUOTIENTS = {"div", "truediv"}
_PROBABILITIES = {"softmax", "exp"}
_MAGNITUDES = {"pow", "square", "abs", "norm"}


def constant_part(graph: BackwardGraph, older: Ops) -> frozenset[int]:
    """The ops that only work out a target, if that is all that the broken ones are there for.

    `older` are those from before the loop, if the backward is in one.
    """
    behind = graph.upstream(graph.broken) | older
    part = set(graph.broken)
    for index in sorted(graph.downstream(graph.broken) - part):
        op = graph.ops[index]
        if op.parameters and index not in older:
            return frozenset()  # it feeds a network
        is_batch = graph.name_of(index) in BATCHING  # of targets, some of which may be new
        if is_batch or all(given in part or given in behind for given in op.inputs):
            part.add(index)
    if not part.isdisjoint(graph.roots) or graph.starved_without(part):
        return frozenset()
    for entry, join in graph.joins(part):
        is_constant = (
            _compares(graph, join)
            or _weighs_a_log_probability(graph, join, entry, part)
            or (entry in older and _divides_probabilities(graph, join, entry))
            or (entry in older and _meets_its_own_repeat(graph, join, entry))
        )
        if not is_constant:
            return frozenset()
    return frozenset(part)


def is_only_compared(graph: BackwardGraph, part: Ops) -> bool:
    """Then it could as well follow the weights. An advantage or an old probability could not."""
    return all(_compares(graph, join) for _, join in graph.joins(part))


def _compares(graph: BackwardGraph, join: int) -> bool:
    """As `mse_loss(q, target)` or `(q - target) ** 2`."""
    name = graph.name_of(join)
    if name.endswith("_loss") or name == "kl_div":
        return True
    return name in _DIFFERENCES and bool(graph.names_of(graph.consumers[join]) & _MAGNITUDES)


def _divides_probabilities(graph: BackwardGraph, join: int, entry: int) -> bool:
    """As `(new - old).exp()` or `new / old`, of one policy. Computed again, that is always 1."""
    others = set(graph.ops[join].inputs) - {entry}
    if graph.parameters_behind(others) != graph.parameters_behind([entry]):
        return False
    if graph.name_of(join) in _DIFFERENCES:
        return "exp" in graph.names_of(graph.consumers[join])
    sides = (graph.upstream(others), graph.upstream([entry]))
    are_probabilities = all(graph.names_of(side) & _PROBABILITIES for side in sides)
    return graph.name_of(join) in _QUOTIENTS and are_probabilities


def _meets_its_own_repeat(graph: BackwardGraph, join: int, entry: int) -> bool:
    """The other side is the same code on the same names. Computed again, the two would cancel."""
    old = graph.ops[entry].call
    if old is None or graph.name_of(join) not in _DIFFERENCES | _QUOTIENTS:
        return False
    for new in graph.calls_of(set(graph.ops[join].inputs) - {entry}):
        depth = frames.fork(old, new)
        if depth is not None:
            one, two = old.source_frames[depth].node, new.source_frames[depth].node
            if one and two and one is not two and ast.unparse(one) == ast.unparse(two):
                return True
    return False


def _weighs_a_log_probability(graph: BackwardGraph, join: int, entry: int, part: Ops) -> bool:
    """As `log_prob * (returns - values)`, or with PPO's ratio."""
    if graph.name_of(join) != "mul":
        return False
    factor = graph.upstream(graph.ops[join].inputs, without=part)
    has_logarithm = any("log" in graph.name_of(each) for each in factor)
    has_baseline = not _DIFFERENCES.isdisjoint(graph.names_of(graph.upstream([entry])))
    return has_logarithm and has_baseline
