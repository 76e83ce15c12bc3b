"""Take the step out of a loop, so that all of its iterations make one update."""

import ast

from inplace_magic.diagnose.backward_graph import Reuse
from inplace_magic.diagnose.graph_causes import CarriedState
from inplace_magic.edits import changes
from inplace_magic.edits.loops import schedule
from inplace_magic.edits.loops.backward_call import BackwardCall
from inplace_magic.edits.repair import Declined, Proposal, known
from inplace_magic.edits.rewrite import Rewrite
from inplace_magic.source import flow, syntax

_ONE_UPDATE = "The loop then makes one update, from the sum of its losses, in place of one for each"


class _Body:
    """The statements of a loop that train, and the edit that takes them out of it."""

    def __init__(self, reuse: Reuse) -> None:
        backward, loop = BackwardCall(reuse.graph.backward), reuse.loop
        if loop is None or loop.orelse or backward.statement not in loop.body:
            raise Declined("the backward is not a line of a plain loop's own body")
        values = reuse.graph.snapshot.values[backward.depth]
        before, later = list(filter(schedule.trains, backward.before)), backward.after
        action_of = {statement: schedule.action_of(statement, values) for statement in loop.body}
        trained = [each for each in later if action_of[each].steps or action_of[each].clears]
        after = later[: later.index(trained[-1]) + 1] if trained else []
        after = [each for each in after if action_of[each].touches]
        staying = [each for each in loop.body if each not in (*before, *after, backward.statement)]
        actions = [action_of[each] for each in (*before, *after)]
        if any(action.has_backward or action.is_unclear for action in actions):
            raise Declined("the loop has another backward, or steps an optimizer that is not known")
        if any(action.steps or not action.clears for action in actions[: len(before)]):
            raise Declined("a step comes before the backward in the loop")
        if any(schedule.may_train(backward.document, statement) for statement in staying):
            raise Declined("other lines of the loop train too")
        if syntax.has_node(loop, ast.Return):
            raise Declined("the function can return from inside the loop")
        varying = set().union(flow.binds(flow.header_of(loop)), *map(flow.changes, staying))
        for statement in (*before, *after):
            if flow.reads_any(statement, varying):
                raise Declined("the step depends on the iteration")
            if any(flow.reads_any(each, flow.binds(statement)) for each in staying):
                raise Declined("other lines of the loop depend on the step")
        moved = {node for statement in after for node in ast.walk(statement)}
        if any(each.source_frames[backward.depth].node not in moved for each in reuse.since):
            raise Declined("a helper in the loop runs a backward or a step of its own")
        self.loop, self.backward, self.document = loop, backward, backward.document
        self.rewrite = Rewrite()
        self.before = before  # they clear the gradients
        self.after = after  # from the backward to the step, and any that clear after it

    def move_out(self, first: list[str], last: list[str]) -> Rewrite:
        """`first` and `last` are new lines, to stand right before and after the loop."""
        rewrite, document = self.rewrite, self.document
        if ahead := rewrite.take(document, *self.before) + first:
            rewrite.insert_before(document, self.loop, ahead)
        rewrite.insert_after(document, self.loop, last + rewrite.take(document, *self.after))
        return rewrite


def for_stored(reuse: Reuse, *, shares_a_graph: bool) -> Proposal:
    """The forwards ran before the loop, and must not be older than an outer loop's iteration."""
    body = _Body(reuse)
    if not _is_all_made_anew(reuse):
        raise Declined("an outer loop would use the stored graphs again")
    if shares_a_graph:
        return _summed(body, f"{_ONE_UPDATE} iteration.")
    if not body.after:
        raise Declined("no step follows the backward in the loop's body")
    return body.move_out([], []).finish(
        "step once, after the loop",
        f"{_ONE_UPDATE} iteration. Each gradient is that of the weights which its forward used.",
    )


def for_state(state: CarriedState) -> Proposal:
    body = _Body(known(state.reuse))
    if not state.variables or not _is_reset_first(state, body):
        raise Declined("the state is not made anew each time before the loop")
    if flow.dotted(body.backward.loss) in [variable.name for variable in state.variables]:
        return _of_the_total(body)
    effect = (
        f"{_ONE_UPDATE} iteration. The gradient flows through `{state.carrier}` across "
        "all of them, and every iteration's graph stays in memory until the end."
    )
    return _summed(body, effect)


def in_words() -> Proposal:
    return Proposal.in_words(
        "add up every iteration's loss, and call backward and step once after the last",
        "That makes one update for them all, from the weights that their forwards used. Every "
        "graph stays in memory until then.",
    )


def _is_all_made_anew(reuse: Reuse) -> bool:
    backward = reuse.graph.backward
    outer = backward.loops - {reuse.iteration.loop} if reuse.iteration else set()
    calls = [reuse.graph.ops[index].call for index in reuse.older]
    return all(
        call and outer <= call.loops and not call.differing_iterations(backward) for call in calls
    )


def _is_reset_first(state: CarriedState, body: _Body) -> bool:
    """Or the next run of the loop would go back into this one's graph."""
    outer = flow.loops_around(body.document, body.loop)[1:]
    if not outer and len(known(state.reuse).graph.backward.loops) == 1:
        return True
    for variable in state.variables:
        born = flow.birth(body.document, body.loop, variable.name)
        if born is None or (outer and not syntax.contains(outer[0], born)):
            return False
    return True


def _of_the_total(body: _Body) -> Proposal:
    """The loss is carried itself. If the loop only adds to it, its last value is the sum."""
    total = ast.unparse(body.backward.loss)
    for statement in flow.statements_in(body.loop):
        if total in flow.changes(flow.header_of(statement)) and not _adds_to(statement, total):
            raise Declined("the loop does more to the loss than add to it")
    body.rewrite.delete(body.document, body.backward.statement)
    rewrite = body.move_out([], [f"{total}.backward()"])
    effect = f"Each iteration's term of `{total}` then counts once, in one backward."
    if body.after:
        effect += f" {_ONE_UPDATE} iteration."
    return rewrite.finish(f"call backward on `{total}` once, after the loop", effect)


def _adds_to(statement: ast.stmt, total: str) -> bool:
    match statement:
        case ast.AugAssign(op=ast.Add() | ast.Sub()):
            return True
        case ast.Assign(value=ast.BinOp(left=left, op=ast.Add() | ast.Sub())):
            return flow.dotted(left) == total
    return False


def _summed(body: _Body, effect: str) -> Proposal:
    total = body.rewrite.unused_name(body.document, "total_loss", "summed")
    adding = f"{total} = {total} + {changes.as_operand(body.document, body.backward.loss)}"
    body.rewrite.change([changes.replace(body.document, body.backward.statement, adding)])
    rewrite = body.move_out([f"{total} = 0"], [f"{total}.backward()"])
    return rewrite.finish("add up the losses, and call backward once after the loop", effect)
