"""The statements that must run again for a backward to get a fresh graph."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.diagnose.training import frames
from inplace_magic.fixes.repair import Declined, known
from inplace_magic.fixes.training import repeating, schedule
from inplace_magic.fixes.training.repeating import Behaviour
from inplace_magic.fixes.training.rerun_place import RerunPlace
from inplace_magic.trace import TensorValue

MOST_STATEMENTS = 25


@dataclass(frozen=True, eq=False)
class Part:
    """One statement to run again."""

    statement: ast.stmt
    contexts: tuple[ast.With, ...]  # that it ran in, and the new place lacks. Outermost first
    behaviour: Behaviour

    @functools.cached_property
    def reads(self) -> set[AccessPath]:
        return effects.reads(self.statement)

    @functools.cached_property
    def changes(self) -> set[AccessPath]:
        return effects.changes(self.statement)


class ForwardSlice:
    """Those that made the stale ops, and those without which they would get other inputs."""

    def __init__(self, place: RerunPlace) -> None:
        self.place = place
        self._parts: dict[ast.stmt, Part] = {}
        for call in place.calls.values():
            self._add(known(frames.statement_at(call, place.origin_depth)))
        while missing := next(self._missing(), None):
            self._add(missing, must_be_new=True)

    @property
    def parts(self) -> list[Part]:
        return sorted(self._parts.values(), key=lambda part: syntax.start(part.statement))

    @property
    def runs_more_often(self) -> bool:
        """Whether the new place is in a loop or a function that the statements were outside of."""
        first = self.parts[0].statement
        loops = flow.loops_around(self.place.document, self.place.before)
        return self.place.changes_scope or not all(syntax.contains(loop, first) for loop in loops)

    def part_with(self, statement: ast.stmt) -> Part | None:
        for around in self.place.origin.ancestors(statement):
            if isinstance(around, ast.stmt) and around in self._parts:
                return self._parts[around]
        return None

    def _add(self, statement: ast.stmt, *, must_be_new: bool = False) -> None:
        if self.part_with(statement):
            if must_be_new:
                raise Declined(f"line {statement.lineno} would not get the inputs that it had")
            return
        if self.place.origin.index.scope_of(statement) is not self.place.scope:
            raise Declined("the forward is spread over several functions")
        statement, contexts = self._with_its_blocks(statement)
        inside = set(ast.walk(statement))
        calls = [
            op.call
            for op in self.place.graph.ops
            if op.call and frames.statement_at(op.call, self.place.origin_depth) in inside
        ]
        behaviour = repeating.behaviour_of(
            self.place.graph,
            self.place.origin,
            statement,
            calls,
            self.place.origin_depth,
            self.place.values,
        )
        self._parts[statement] = Part(statement, contexts, behaviour)
        if len(self._parts) > MOST_STATEMENTS:
            raise Declined(f"more than {MOST_STATEMENTS} statements would have to run again")

    def _with_its_blocks(self, statement: ast.stmt) -> tuple[ast.stmt, tuple[ast.With, ...]]:
        """What to copy for a statement in an `if`, a loop or a `with` that the new place lacks."""
        around = []
        for each in list(self.place.origin.ancestors(statement))[1:]:
            if each is self.place.scope or self.place.holds_the_place(each):
                break
            if isinstance(each, ast.stmt):
                around.append(each)
        branching = [each for each in around if not isinstance(each, ast.With)]
        if branching and not schedule.trains(branching[-1]):
            statement = branching[-1]
            around = around[around.index(statement) + 1 :]
        elif not all(_is_the_same_each_time(statement, loop) for loop in branching):
            raise Declined("the forward runs in a block that trains too")
        contexts = [each for each in reversed(around) if isinstance(each, ast.With)]
        if any(item.optional_vars for each in contexts for item in each.items):
            raise Declined("the forward runs in a `with … as` block")
        return statement, tuple(contexts)

    def _missing(self) -> Iterator[ast.stmt]:
        """Further statements without which a part would not get the inputs that it had."""
        for part in self.parts:
            for variable in sorted(part.reads):
                yield from self._missing_for(part, variable)
        wanted = set().union(*(part.reads for part in self.parts), *self.place.reads_of_users())
        renewed = set().union(*(part.changes for part in self.parts))
        stored = set().union(*(part.behaviour.stores for part in self.parts))
        for name, value in self.place.values.items():
            if not (isinstance(value, TensorValue) and value.op in self.place.stale):
                continue
            root = name.root  # another name for a stale result, or a tuple of them
            is_covered = effects.any_within([name], renewed) or name.last_name in stored
            if not name.has_attribute and not is_covered and effects.any_within(wanted, [root]):
                yield from self.place.changers(root, self.parts[0].statement)[-1:]
        for statement in self.place.between(self.parts[0].statement):
            if self._wraps(statement, renewed):
                yield statement

    def _wraps(self, statement: ast.stmt, renewed: set[AccessPath]) -> bool:
        """Whether it puts a stale result into a distribution, which makes no op."""
        if not isinstance(statement, ast.Assign) or self.part_with(statement):
            return False
        is_earlier = self.place.changes_scope or syntax.start(statement) < syntax.start(
            self.place.before
        )
        takes_it = effects.any_within(effects.reads(statement), renewed)
        return is_earlier and takes_it and repeating.is_a_distribution(statement.value)

    def _missing_for(self, part: Part, variable: AccessPath) -> Iterator[ast.stmt]:
        start = syntax.start(part.statement)
        providers = [
            each
            for each in self.parts
            if syntax.start(each.statement) < start and effects.any_within([variable], each.changes)
        ]
        if providers:
            for changer in self.place.changers(variable, providers[0].statement):
                if syntax.start(changer) < start and not self.part_with(changer):
                    yield changer
        elif self._is_changed_since(part, variable):
            yield self._definition(part.statement, variable)

    def _is_changed_since(self, part: Part, variable: AccessPath) -> bool:
        changers = self.place.changers(variable, part.statement)
        if not syntax.is_simple(part.statement) and _is_set_first(part.statement, variable):
            return False
        if schedule.parameters_named({variable}, self.place.values):  # an update is what was wanted
            return any(_rebinds(each, variable) for each in changers)
        return bool(changers)

    def _definition(self, statement: ast.stmt, variable: AccessPath) -> ast.stmt:
        for earlier in flow.earlier(self.place.origin, statement):
            if syntax.contains(earlier, statement):
                if effects.any_within([variable], effects.changes(earlier)):
                    break  # it comes from the loop, or from an earlier iteration
            elif effects.any_within([variable], effects.changes(earlier)):
                return earlier
        raise Declined(f"`{variable}` has changed since the forward used it")


def _rebinds(statement: ast.stmt, variable: AccessPath) -> bool:
    if isinstance(statement, ast.AugAssign):
        return False
    bound = {
        each for each in effects.binds(effects.header_of(statement)) if each != f"{variable}.data"
    }
    return effects.any_within([variable], bound)


def _is_the_same_each_time(statement: ast.stmt, around: ast.stmt) -> bool:
    """Whether a loop around it gives it the same inputs in every iteration."""
    if not isinstance(around, ast.For):
        return False
    return not effects.any_within(effects.reads(statement), effects.changes(around))


def _is_set_first(compound: ast.stmt, variable: AccessPath) -> bool:
    """Whether the block has no use for the value that the variable had before it."""
    for statement in (compound, *effects.statements_in(compound)):
        header = effects.header_of(statement)
        if effects.any_within(effects.reads(header), [variable.root]):
            return False
        if effects.any_within([variable], effects.binds(header)):
            return True
    return False
