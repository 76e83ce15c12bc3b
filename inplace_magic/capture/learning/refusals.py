"""Why PyTorch or Python has raised for a gradient that is missing, and which line is to blame."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.outline import (
    Strand,
    bits_of,
    nearest_first,
    numbers_in,
    optimizers,
    parameters_of,
)
from inplace_magic.capture.learning.blame import Blame, way_of
from inplace_magic.capture.learning.culprits import Culprit, Explanation, Loss
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.learning.shortfall import Shortfall
from inplace_magic.capture.learning.table import Table
from inplace_magic.capture.learning.window import node_behind
from inplace_magic.source import syntax
from inplace_magic.trace import Symptom, Way

MAX_CULPRITS = 4


def without_graph(table: Table, outputs: Sequence[Tensor], call: Call) -> Shortfall:
    """For "element 0 of tensors does not require grad"."""
    follower = table.follower
    loose = [output for output in outputs if not output.requires_grad]
    loss = follower.loss_of(loose, call)
    follower.losses.append(loss)
    verdict = _cuts_before(follower, loss)
    found = Shortfall("no-graph", verdict, call)
    if verdict.culprits:
        return found
    if not torch.is_grad_enabled():
        # What relies on the mode in which a backward itself was called is not known.
        verdict.culprits = [replace(follower.grad_mode.culprit_at(call), relied_on=True)]
    elif follower.window.is_open:
        _without_a_cut(table, loose, found)
    return found


def _cuts_before(follower: Follower, loss: Loss) -> Explanation:
    verdict = Blame(follower, [loss]).of_loss()
    for culprit in verdict.culprits:
        if culprit.way != "grad-mode" or culprit.strands:
            continue
        # The result has taken the place of the very leaves that it was computed from.
        if all(follower.parameters.get(x) is None for x in numbers_in(culprit.parameters)):
            culprit.way, culprit.later = "rebound", []
    return verdict


def _without_a_cut(table: Table, outputs: list[Tensor], found: Shortfall) -> None:
    """The loss never had a graph."""
    follower, verdict, uses = table.follower, found.verdict, table.forwards.uses
    makers = follower.makers.of(outputs)
    latest = follower.latest_backward.time if follower.latest_backward else follower.window.began
    ran = {account: x.recorded for account, x in uses.items() if x.recorded_at > latest}
    has_model = any(x.recorded or x.unrecorded for x in uses.values())
    if has_model and makers and all(maker.way == "constant" for maker in makers):
        verdict.culprits = list(makers[:MAX_CULPRITS])
    elif ran:
        parameters = bits_of(account.number for account in ran)
        models = {call and call.site.call_of_module(0): call for call in ran.values()}
        is_cut = any(origin.parameters & parameters for origin in follower.origins.every)
        if len(models) == 1 and None not in models and not is_cut:
            (call,) = filter(None, models.values())
            verdict.parameters, verdict.culprits = parameters, [Culprit("dropped", call, module=0)]
    elif uses and not has_model:
        verdict.parameters, found.is_frozen = bits_of(account.number for account in uses), True
    elif not uses:
        _unflagged(follower, outputs, verdict)


def _unflagged(follower: Follower, tensors: list[Tensor], verdict: Explanation) -> None:
    """Of the lines that made their ingredients, an optimizer tells which is meant to be trained."""
    makers = follower.makers.of(tensors)
    if len(makers) > 1:
        held = follower.makers.of(leaf for each in optimizers() for leaf in parameters_of(each))
        makers = [maker for maker in makers if maker in held] or makers
    culprits = [Culprit("unflagged", maker.call) for maker in makers[:MAX_CULPRITS]]
    if len(culprits) == 1:
        verdict.culprits = culprits
    else:
        verdict.suspects = culprits


def of_non_leaf(follower: Follower, tensor: Tensor) -> Explanation:
    """The line that made it. Its author took it for a leaf, unless they still have the leaves."""
    node = node_behind(tensor)
    call = node and follower.calls.call_of(node)
    if call is None:
        return Explanation(0)
    names = Names(follower.parameters.namespaces())
    leaves = graph.leaves_behind([node])
    way: Way = "intermediate"
    if len(leaves) == 1 and names.of(leaves[0]) is None and not call.site.modules:
        account = follower.ledger.account_of(leaves[0])
        way = "rebound" if 0 < account.first_fed < call.time else "computed"
    if way == "rebound":
        call = _first_rebinding(call, follower.calls.walk([node]).values())
    return Explanation(0, [Culprit(way, call)])


def _first_rebinding(last: Call, behind: Iterable[Call | None]) -> Call:
    """In `x = x + step` and then `x = x.clamp(0, 1)`, the first line has lost the leaf."""
    names = _assigned_by(last)
    by_line = {}
    for call in sorted(filter(None, behind), key=lambda call: call.time):
        place = lines.own_place(call.site)
        if place and names and _assigned_by(call) == names:
            by_line[place.statement] = call  # the last op of each
    return next(iter(by_line.values()), last)


def _assigned_by(call: Call) -> list[str]:
    place = lines.own_place(call.site)
    return syntax.assigned_names(place.statement) if place else []


def of_leaf_without_gradient(follower: Follower, leaf: Tensor, read: Call) -> Explanation:
    """Why the `.grad` that this call has read is `None`."""
    if leaf.requires_grad:
        account = follower.ledger.account_of(leaf)
        is_missed = follower.ledger.backwards and account.fed is None
        culprit = Culprit("unreached" if is_missed else "early", read)
        return Explanation(1 << account.number, [culprit])
    verdict = _cuts_before(follower, follower.loss_of([leaf], read))
    if any(culprit.way in ("rebound", "frozen") for culprit in verdict.culprits):
        return verdict
    return Explanation(0, [Culprit("flagless", read)])


def of_call(follower: Follower, symptom: Symptom, arguments: list[Tensor], call: Call) -> Shortfall:
    """For "Can't call numpy() on Tensor that …", and "Inference tensors cannot be saved …"."""
    if symptom == "numpy":
        _, parameters = follower.strands.behind(arguments)
        return Shortfall(symptom, Explanation(parameters, [Culprit("refused", call)]))
    makers = follower.makers.of(tensor for tensor in arguments if tensor.is_inference())
    culprits: list[Culprit] = [maker for maker in makers if maker.way == "inference-tensor"]
    return Shortfall(symptom, Explanation(0, culprits[-1:]), call)


def unused_inputs(
    follower: Follower, outputs: Sequence[Tensor], inputs: Sequence[Tensor], call: Call
) -> list[Shortfall]:
    """For "appears to not have been used in the graph"."""
    loss = follower.loss_of(outputs, call)
    in_loss = set(nearest_first(loss.strands))
    leaves = 0
    verdicts = []
    for tensor in inputs:
        node = tensor.grad_fn
        if node is None:
            leaves |= follower.strands.bit(tensor) & ~loss.parameters
        elif follower.strands.of(node) not in in_loss:
            verdicts.append(_of_result(follower, follower.strands.of(node), loss, in_loss))
    for verdict in Blame(follower, [loss]).of_parameters(leaves, certain=True):
        if not verdict.culprits:
            verdict.culprits = _making(follower, verdict.parameters, inputs)
        verdicts.append(verdict)
    for verdict in verdicts:
        verdict.loss = loss
    explained = [verdict for verdict in verdicts if verdict.culprits] or verdicts[:1]
    return [Shortfall("unused", each, call) for each in explained]


def unreduced(follower: Follower, parameters: Iterable[Tensor], call: Call) -> list[Shortfall]:
    """For DistributedDataParallel's error, which comes in the forward after the backward."""
    wanted = bits_of(map(follower.parameters.number, parameters))
    verdicts = Blame(follower, follower.losses).of_parameters(wanted, certain=True)
    return [Shortfall("unreduced", each, call) for each in verdicts or [Explanation(0)]]


def _of_result(follower: Follower, strand: Strand, loss: Loss, in_loss: set[Strand]) -> Explanation:
    """The gradient was asked for with respect to the result of an op."""
    verdict = Blame(follower, [loss]).of_result(strand)
    if verdict.culprits or strand.call is None:
        return verdict
    original_is_used = bits_of(strand.leaves) & loss.parameters or in_loss & set(strand.inputs)
    if strand.is_copying and original_is_used:
        verdict.culprits = [Culprit("sibling", strand.call, strands=[strand])]
    return verdict


def _making(follower: Follower, parameters: int, inputs: Sequence[Tensor]) -> list[Culprit]:
    """The line that made an unused input a leaf, if it did so after the loss was computed."""
    leaves = [given for given in inputs if node_behind(given) is None]
    unused = [leaf for leaf in leaves if follower.strands.bit(leaf) & parameters]
    origins = follower.origins.among(follower.marks.of(unused).origins)
    made = [each for each in origins if way_of(each) in ("forced", "leaf")]
    return [replace(each, way="unconnected") for each in made[-1:]]
