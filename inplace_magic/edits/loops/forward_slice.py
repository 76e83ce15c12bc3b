"""The statements that must run again for a backward to get a fresh graph, and where they go."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph, Ops, tensors_in
from inplace_magic.edits import changes
from inplace_magic.edits.loops import repeating, schedule
from inplace_magic.edits.loops.repeating import Part
from inplace_magic.edits.repair import Declined, Unfit, known, source_of
from inplace_magic.source import flow, syntax
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import TorchCall

MOST_STATEMENTS = 25


class ForwardSlice:
    """Those that made the `stale` ops, and those without which they would get other inputs."""

    def __init__(self, graph: BackwardGraph, stale: Ops, culprit: TorchCall) -> None:
        if not stale:
            raise Unfit("no part of the forward is older than the write")
        self.graph, self.culprit = graph, culprit
        backward, unseen = graph.backward, "a part of the forward ran outside the check"
        self.calls = {index: known(graph.ops[index].call, unseen) for index in sorted(stale)}
        if any(call.differing_iterations(backward) for call in self.calls.values()):
            raise Declined("the forward ran in an earlier iteration, whose inputs may be gone")
        origins = set()
        self.makers: dict[int, ast.stmt] = {}  # of each stale op, in the frame that ran the forward
        for index, call in self.calls.items():
            fork = known(frames.fork(call, backward))
            document, self.makers[index] = source_of(call.source_frames[fork])
            origins.add((fork, document))
        if len(origins) > 1:
            raise Declined("the forward is spread over several functions or cells")
        self.origin_depth, self.origin = origins.pop()
        self.scope = self.origin.index.scope_of(self.makers[min(stale)])

        depth = frames.fork(culprit, backward)
        if depth is None:
            depth = known(frames.innermost_own(backward))
        self.depth, self.values = depth, graph.snapshot.values[depth]
        self.document, self.last = source_of(backward.source_frames[depth])
        self.users = self._fresh_users(stale)
        self.before = self._find_place()  # they go in front of this, and after `culprit`
        self.changes_scope = self.document.index.scope_of(self.before) is not self.scope

        self._parts: dict[ast.stmt, Part] = {}
        for statement in self.makers.values():
            self._add(statement)
        while missing := next(self._missing(), None):
            if self.part_with(missing):
                raise Declined(f"line {missing.lineno} would not get the inputs that it had")
            self._add(missing)

    def holds_the_place(self, node: ast.AST) -> bool:
        """Whether the new place lies inside this node."""
        return self.origin is self.document and self.document.index.is_inside(self.before, node)

    def changers(self, variable: AccessPath, since: ast.stmt) -> list[ast.stmt]:
        """The statements that can change it, from `since` on and before the parts run again."""
        between = self.between(since)
        return [each for each in between if flow.changes_any(flow.header_of(each), [variable])]

    def between(self, since: ast.stmt) -> list[ast.stmt]:
        """From this statement to the new place, with the whole of each loop that is entered."""
        every = flow.statements_in(self.scope)
        later = [statement for statement in every if syntax.start(statement) >= syntax.start(since)]
        if self.changes_scope:
            return later + list(flow.statements_in(self.document.index.scope_of(self.before)))
        end = syntax.start(self.before)
        for loop in flow.loops_around(self.document, self.before):
            if not syntax.contains(loop, since):
                end = syntax.end(loop)
        return [each for each in later if syntax.start(each) < end]

    def _fresh_users(self, stale: Ops) -> list[ast.stmt]:
        """The statement of each op that took a stale result and will stay where it is."""
        users = []
        for index in sorted(self.graph.downstream(stale).difference(stale)):
            call = known(self.graph.ops[index].call)
            fork = frames.fork(call, self.graph.backward)
            if fork is not None and fork < self.depth:
                raise Declined(
                    "a result of the forward is used in an outer function before the backward"
                )
            users.append(known(frames.statement_at(call, self.depth)))
        return users

    def _find_place(self) -> ast.stmt:
        """Before the first statement that takes a stale result, on the way to the backward."""
        first = min([self.last, *self.users], key=syntax.start)
        index, spoiling = self.document.index, frames.statement_at(self.culprit, self.depth)
        for around in index.ancestors(self.last):
            found = schedule.sibling(self.document, first, flow.block_of(self.document, around))
            if found is None:
                continue
            if found is not self.last and spoiling and index.is_inside(spoiling, found):
                raise Declined("one statement both uses the forward and spoils it")
            return found
        raise Declined("the forward's result is used in another block than the backward's")

    @property
    def parts(self) -> list[Part]:
        return sorted(self._parts.values(), key=lambda part: syntax.start(part.statement))

    @property
    def runs_more_often(self) -> bool:
        """Whether the new place is in a loop or a function that the statements were outside of."""
        first = self.parts[0].statement
        loops = flow.loops_around(self.document, self.before)
        return self.changes_scope or not all(syntax.contains(loop, first) for loop in loops)

    @property
    def renewed(self) -> set[AccessPath]:
        """The variables that the parts change."""
        return set().union(*(part.changes for part in self.parts))

    def wanted(self, besides: Part | None = None) -> set[AccessPath]:
        """What the parts read, and the statements that stay where they are and take a result."""
        users = map(flow.header_of, (self.last, *self.users))
        parts = (part for part in self.parts if part is not besides)
        return set().union(*map(flow.reads, users), *(part.reads for part in parts))

    def spare_lines(self, part: Part) -> set[int]:
        """Those of an `if` that assign what the loss does not need, such as another forward."""
        whole = part.statement
        inner = list(flow.statements_in(whole))
        if not isinstance(whole, ast.If) or any(isinstance(each, flow.Loop) for each in inner):
            return set()
        needed = self.wanted(besides=part)
        needed.update(*map(flow.changes, set(self.makers.values()).intersection(inner)))
        spare: set[ast.stmt] = set()
        for statement in reversed(inner):
            bound = flow.changes(statement)
            is_spare = isinstance(statement, ast.Assign) and not any(x.owner for x in bound)
            is_last = set(flow.block_of(self.origin, statement)) - spare == {statement}
            has_own_line = changes.indent_if_alone(self.origin, statement, statement) is not None
            if is_spare and has_own_line and not (is_last or flow.any_within(needed, bound)):
                spare.add(statement)
            else:
                needed |= flow.reads(flow.header_of(statement))
        return {line for x in spare for line in range(x.lineno, syntax.end(x)[0] + 1)}

    def clashes(self, part: Part) -> set[str]:
        """The counters of a loop that is copied into another, which uses the same names."""
        if not isinstance(part.statement, ast.For):
            return set()
        others = set().union(*(other.reads for other in self.parts if other is not part))
        found = set()
        for name in flow.binds(part.statement.target):
            is_reused = not all(map(self.part_with, self.changers(name, part.statement)))
            if is_reused and not name.owner and not flow.any_within(others, [name]):
                found.add(str(name))
        return found

    def part_with(self, statement: ast.stmt) -> Part | None:
        for around in self.origin.index.ancestors(statement):
            if isinstance(around, ast.stmt) and around in self._parts:
                return self._parts[around]
        return None

    def _add(self, statement: ast.stmt) -> None:
        if self.part_with(statement):
            return
        if self.origin.index.scope_of(statement) is not self.scope:
            raise Declined("the forward is spread over several functions")
        statement, contexts = self._with_its_blocks(statement)
        part = repeating.part_of(self.graph, self.origin, statement, self.origin_depth, self.values)
        self._parts[statement] = replace(part, contexts=contexts)
        if len(self._parts) > MOST_STATEMENTS:
            raise Declined(f"more than {MOST_STATEMENTS} statements would have to run again")

    def _with_its_blocks(self, statement: ast.stmt) -> tuple[ast.stmt, tuple[ast.With, ...]]:
        """What to copy for a statement in an `if`, a loop or a `with` that the new place lacks."""
        around = []
        for each in list(self.origin.index.ancestors(statement))[1:]:
            if each is self.scope or self.holds_the_place(each):
                break
            if isinstance(each, ast.stmt):
                around.append(each)
        branching = [each for each in around if not isinstance(each, ast.With)]
        if branching and not schedule.may_train(self.origin, branching[-1]):
            statement = branching[-1]
            around = around[around.index(statement) + 1 :]
        elif not all(self._gets_the_same_inputs(statement, loop) for loop in branching):
            raise Declined("the forward runs in a block that trains too")
        contexts = [each for each in reversed(around) if isinstance(each, ast.With)]
        if any(item.optional_vars for context in contexts for item in context.items):
            raise Declined("the forward runs in a `with … as` block")
        return statement, tuple(contexts)

    def _gets_the_same_inputs(self, statement: ast.stmt, around: ast.stmt) -> bool:
        """Whether it can run after a loop around it, as it did in the last iteration."""
        if not isinstance(around, ast.For):
            return False
        reads = flow.reads(statement)
        if not flow.changes_any(around, reads):
            return True
        if syntax.has_node(around, ast.Break, ast.Continue) or statement not in around.body:
            return False
        made = [self.calls[index] for index, maker in self.makers.items() if maker is statement]
        if any(call.differing_iterations(made[0]) for call in made):
            return False
        rest = around.body[around.body.index(statement) :]
        return not any(flow.changes_any(later, reads) for later in rest)

    def _missing(self) -> Iterator[ast.stmt]:
        """Further statements without which a part would not get the inputs that it had."""
        for part in self.parts:
            for variable in sorted(part.reads):
                yield from self._missing_for(part, variable)
        wanted, renewed = self.wanted(), self.renewed
        stored = set().union(*(part.stores for part in self.parts))
        for name, value in tensors_in(self.values).items():
            if value.op not in self.makers:
                continue
            root = name.root  # another name for a stale result, or a tuple of them
            is_covered = flow.any_within([name], renewed) or name.last_name in stored
            if not name.has_attribute and not is_covered and flow.any_within(wanted, [root]):
                yield from self.changers(root, self.parts[0].statement)[-1:]
        for statement in self.between(self.parts[0].statement):
            if self._wraps(statement, renewed):
                yield statement

    def _wraps(self, statement: ast.stmt, renewed: set[AccessPath]) -> bool:
        """Whether it puts a stale result into a distribution, which makes no op."""
        if not isinstance(statement, ast.Assign) or self.part_with(statement):
            return False
        is_above = syntax.start(statement) < syntax.start(self.before)
        is_earlier = is_above or self.changes_scope
        takes_it = flow.reads_any(statement, renewed)
        return is_earlier and takes_it and repeating.is_a_distribution(statement.value)

    def _missing_for(self, part: Part, variable: AccessPath) -> Iterator[ast.stmt]:
        start = syntax.start(part.statement)
        providers = [
            each
            for each in self.parts
            if syntax.start(each.statement) < start and flow.any_within([variable], each.changes)
        ]
        if providers:
            for changer in self.changers(variable, providers[0].statement):
                if syntax.start(changer) < start and not self.part_with(changer):
                    yield changer
        elif self._is_changed_since(part, variable):
            yield self._definition(part.statement, variable)

    def _is_changed_since(self, part: Part, variable: AccessPath) -> bool:
        changers = self.changers(variable, part.statement)
        inner = [part.statement, *flow.statements_in(part.statement)]
        if variable not in flow.read_before_bound(inner):
            return False  # a block has no use for the value from before it
        if schedule.parameters_named({variable}, self.values):  # an update is what was wanted
            return any(_rebinds(changer, variable) for changer in changers)
        return bool(changers)

    def _definition(self, statement: ast.stmt, variable: AccessPath) -> ast.stmt:
        for earlier in flow.earlier(self.origin, statement):
            if flow.changes_any(earlier, [variable]):
                if syntax.contains(earlier, statement):
                    break  # it comes from the loop, or from an earlier iteration
                return earlier
        raise Declined(f"`{variable}` has changed since the forward used it")


def _rebinds(statement: ast.stmt, variable: AccessPath) -> bool:
    if isinstance(statement, ast.AugAssign):
        return False
    bound = {path for path in flow.binds(flow.header_of(statement)) if path != f"{variable}.data"}
    return flow.any_within([variable], bound)
