"""Tells a target, which a loss should treat as a constant, from a result that it should train.

Detaching the wrong one runs without an error, and stops a network from learning what it should.
So only the two well-known forms count: the other side of a comparison, and an advantage.
"""

from __future__ import annotations

from inplace_magic.diagnose.training.graph import BackwardGraph, Ops

_DIFFERENCES = {"sub", "rsub"}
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
        if all(each in part or each in behind for each in op.inputs):
            part.add(index)
    if not part.isdisjoint(graph.roots) or graph.starved_without(part):
        return frozenset()
    for entry in graph.entries(part):
        for join in set(graph.consumers[entry]) - part:
            if not (_compares(graph, join) or _weighs_a_log_probability(graph, join, entry, part)):
                return frozenset()
    return frozenset(part)


def _name(graph: BackwardGraph, index: int) -> str:
    call = graph.ops[index].call
    return call.op.strip("_") if call else ""


def _compares(graph: BackwardGraph, join: int) -> bool:
    """As `mse_loss(q, target)` or `(q - target) ** 2`."""
    name = _name(graph, join)
    if name.endswith("_loss") or name == "kl_div":
        return True
    measures = (_name(graph, each) for each in graph.consumers[join])
    return name in _DIFFERENCES and any(each in _MAGNITUDES for each in measures)


def _weighs_a_log_probability(graph: BackwardGraph, join: int, entry: int, part: Ops) -> bool:
    """As `log_prob * (returns - values)`, or with PPO's ratio."""
    if _name(graph, join) != "mul":
        return False
    factor = graph.upstream(graph.ops[join].inputs, without=part)
    has_logarithm = any("log" in _name(graph, each) for each in factor)
    has_baseline = any(_name(graph, each) in _DIFFERENCES for each in graph.upstream([entry]))
    return has_logarithm and has_baseline
