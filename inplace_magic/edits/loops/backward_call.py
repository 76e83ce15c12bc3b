"""The user's own call of backward: its arguments, and what becomes of its gradients."""

import ast
from collections.abc import Iterator

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph, Reuse, tensors_in
from inplace_magic.edits import changes
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.loops import schedule
from inplace_magic.edits.loops.schedule import Action
from inplace_magic.edits.repair import Attempts, Declined, Unfit, known, source_of
from inplace_magic.source import flow, syntax
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import OwnerValue, Parameters, TorchCall, Values

MOST_INPUTS = 4


class BackwardCall:
    """`loss.backward(…)`, or a wrapper that takes the loss and passes keywords on."""

    def __init__(self, call: TorchCall) -> None:
        document, statement = source_of(call.user_place)
        node = statement.value if isinstance(statement, ast.Expr) else None
        is_plain = node is known(call.user_place).node and syntax.called(node) in frames.BACKWARDS
        if not (is_plain and isinstance(node, ast.Call)):
            raise Unfit("the backward is not a statement of its own in your code")
        if len(node.args) > 1 or any(keyword.arg is None for keyword in node.keywords):
            raise Declined("the arguments of the backward are not spelled out")
        self.document, self.statement, self.node = document, statement, node
        self.depth = known(frames.innermost_own(call))
        self.has_inputs = syntax.keyword_of(node, "inputs") is not None
        block = flow.block_of(document, statement)
        self.before = block[: block.index(statement)]
        self.after = block[block.index(statement) + 1 :]

    @property
    def loss(self) -> ast.expr:
        """`loss` in a `loss.backward()` that has no argument but `retain_graph`."""
        owner = syntax.receiver(self.node)
        if not owner or self.node.args or any(x.arg != "retain_graph" for x in self.node.keywords):
            raise Declined("the backward takes arguments that a sum of losses could not keep")
        return owner

    def with_inputs(self, wanted: Parameters, barred: Parameters, values: Values) -> Changes:
        """Adds `inputs=`, with all of `wanted` and none of `barred`."""
        keyword = f"inputs={self._inputs_for(wanted, barred, values)}"
        found = changes.with_keyword(self.document, self.node, keyword)
        if self.has_inputs or not found:
            raise Declined("`inputs=` cannot be added to the backward")
        return found

    def without_retain(self) -> Changes:
        keyword = syntax.keyword_of(self.node, "retain_graph")
        if keyword is None or not syntax.is_true(keyword.value):
            return ()
        if not self.node.args and len(self.node.keywords) == 1:
            return (changes.replace(self.document, keyword, ""),)
        return changes.without_keyword(self.document, self.node, "retain_graph")

    def _inputs_for(self, wanted: Parameters, barred: Parameters, values: Values) -> str:
        """A list, in names that this line can use."""
        left = set(wanted)
        modules: list[str] = []
        owners = {name: value for name, value in values.items() if isinstance(value, OwnerValue)}
        for name, value in sorted(owners.items(), key=lambda pair: _looseness(pair[1], wanted)):
            if value.kind != "module" or value.has_frozen or left.isdisjoint(value.parameters):
                continue
            if barred.isdisjoint(value.parameters) and self._is_steady(name):
                modules.append(name)
                left -= value.parameters
        leaves = []
        for name, tensor in tensors_in(values).items():
            if tensor.parameter in left and self._is_steady(name):
                leaves.append(name)
                left.remove(tensor.parameter)
        if left or not 0 < len(modules) + len(leaves) <= MOST_INPUTS:
            raise Declined(
                "no few variables at the backward hold just the parameters that it is to train"
            )
        if len(modules) == 1 and not leaves:
            return f"list({modules[0]}.parameters())"
        return f"[{', '.join([*(f'*{name}.parameters()' for name in modules), *leaves])}]"

    def _is_steady(self, name: AccessPath) -> bool:
        """A loop's variable, such as `p`, holds a parameter only by chance."""
        index = self.document.index
        bindings = index.bindings(index.scope_of(self.node), name.root)
        return not any(isinstance(binding, ast.For) for binding in bindings)


def drop_retain(reuse: Reuse) -> Changes:
    """For a backward whose graph an edit makes new each time, unless a later backward needs it."""
    graph = reuse.graph
    backward = Attempts()(BackwardCall, graph.backward)
    if backward is None:
        return ()
    others_ran = any(event.op == "backward" for event in reuse.since)
    for depth, document, statement in frames.own_statements(graph.backward):
        later = flow.statements_after(document, statement)
        may_be_hidden = others_ran and depth >= reuse.depth  # in a helper that the loop calls
        in_sight = any(schedule.may_run_a_backward(document, each) for each in later)
        if not (may_be_hidden or in_sight):
            continue
        is_direct = not in_sight or any(map(schedule.has_backward, later))
        if depth < backward.depth or not is_direct:
            return ()
        if _uses_the_graph(later, graph.snapshot.values[depth]):
            return ()
    return backward.without_retain()


def _uses_the_graph(statements: list[ast.stmt], values: Values) -> bool:
    """Whether they read any tensor that has a graph by now. It may share a part with this one."""
    tensors = tensors_in(values).items()
    with_graph = [name for name, value in tensors if value.op is not None or value.site is not None]
    read = flow.read_before_bound(statements)
    return flow.any_within(read, with_graph) or flow.any_within(with_graph, read)


def _looseness(value: OwnerValue, wanted: Parameters) -> tuple[int, int]:
    """Modules with nothing unwanted come first, and of those the largest."""
    return len(value.parameters - wanted), -len(value.parameters)


def trained_by(graph: BackwardGraph) -> Parameters:
    """The parameters that the following steps update from this backward.

    Declines unless every other trained parameter that it reaches is known to learn elsewhere.
    """
    live = set(graph.reached)
    wanted: set[int] = set()
    cleared: set[int] = set()
    has_stepped = False
    for action in _actions(graph):
        wanted |= live & action.steps
        cleared |= (live - wanted) & action.clears
        live -= action.clears
        has_stepped |= bool(action.steps)
    if not has_stepped:
        wanted = live - _stepped_from_others(graph)  # its caller is to look at their gradients
    others = (graph.reached & graph.trained) - wanted - cleared - _stepped_from_others(graph)
    if others or not wanted:
        raise Declined(
            "a parameter that this backward reaches may have no other loss to learn from"
        )
    return frozenset(wanted)


def _stepped_from_others(graph: BackwardGraph) -> Parameters:
    """Those that an optimizer has updated, from other backwards alone."""
    steps = graph.snapshot.flows.steps
    from_others = [step for step in steps if step.uses and graph.backward.site not in step.uses]
    updated = frozenset().union(*(step.updates for step in from_others))
    return updated - graph.stepped_from(graph.backward)


def _actions(graph: BackwardGraph) -> Iterator[Action]:
    """From the backward's own frame outward, up to the first loop."""
    for depth, document, running in reversed(frames.own_statements(graph.backward)):
        loops, values = flow.loops_around(document, running), graph.snapshot.values[depth]
        for statement in schedule.following(document, running):
            action = schedule.action_of(statement, values)
            # Another iteration would step another optimizer than the one that the name has now.
            if action.is_unclear or _steps_one_of(statement, flow.counters_of(loops), values):
                raise Declined("a later line steps or clears an optimizer that is not known")
            yield action
        if loops:
            return


def _steps_one_of(statement: ast.stmt, variables: set[AccessPath], values: Values) -> bool:
    """Also as `scaler.step(optimizer)` does, unlike `scheduler.step(epoch)`."""
    owners = [name for name in variables if isinstance(values.get(name), OwnerValue)]
    for call in flow.calls_in(statement):
        picks = [call.func, *(given for given in call.args if isinstance(given, ast.Subscript))]
        is_picked = any(flow.reads_any(pick, variables) for pick in picks)
        if syntax.called(call) == "step" and (is_picked or flow.reads_any(call, owners)):
            return True
    return False
