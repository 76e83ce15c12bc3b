"""The statements that must run again for a backward to get a fresh graph, and where they go."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from inplace_magic.code import effects, flow, source, syntax
from inplace_magic.code.source import Document
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph, Ops
from inplace_magic.fixes.training import repeating, schedule
from inplace_magic.fixes.training.repeating import Behaviour
from inplace_magic.trace import TensorValue, TorchCall

MOST_STATEMENTS = 25

_T = TypeVar("_T")


class CannotRerun(Exception):
    """It cannot be shown that the statements would compute the same thing again."""


@dataclass(frozen=True, eq=False)
class Part:
    """One statement to run again."""

    statement: ast.stmt
    contexts: tuple[ast.With, ...]  # that it ran in, and the new place lacks. Outermost first
    behaviour: Behaviour

    @functools.cached_property
    def reads(self) -> set[str]:
        return effects.reads(self.statement)

    @functools.cached_property
    def changes(self) -> set[str]:
        return effects.changes(self.statement)


class ForwardSlice:
    """Raises `CannotRerun`. `stale` are the ops to make anew, after the call `culprit`."""

    def __init__(self, graph: BackwardGraph, stale: Ops, culprit: TorchCall) -> None:
        self._graph = graph
        self._stale = stale
        backward = graph.backward
        self._calls = {index: _known(graph.ops[index].call) for index in sorted(stale)}
        origins = {frames.fork(call, backward) for call in self._calls.values()}
        depth = frames.fork(culprit, backward)
        if depth is None:
            depth = frames.innermost_own(backward)
        if len(origins) != 1 or any(
            each.differing_iterations(backward) for each in self._calls.values()
        ):
            raise CannotRerun
        self._origin_depth = _known(origins.pop())
        self._depth = _known(depth)
        self._values = graph.snapshot.values[self._depth]

        documents = {
            call.source_frames[self._origin_depth].document for call in self._calls.values()
        }
        if len(documents) != 1:
            raise CannotRerun
        self.origin: Document = _known(documents.pop())
        self.document: Document = _known(backward.source_frames[self._depth].document)
        self._users = self._fresh_users()
        self.before = self._find_place(culprit)  # the statement in front of which they go
        first = _known(frames.statement_at(self._calls[min(stale)], self._origin_depth))
        self._scope = self.origin.index.scope_of(first)
        self._parts: dict[ast.stmt, Part] = {}
        self._gather()

    @property
    def parts(self) -> list[Part]:
        return sorted(self._parts.values(), key=lambda part: syntax.start(part.statement))

    @property
    def changes_scope(self) -> bool:
        return self.document.index.scope_of(self.before) is not self._scope

    @property
    def runs_more_often(self) -> bool:
        """Whether the new place is in a loop or a function that the statements were outside of."""
        first = self.parts[0].statement
        loops = flow.loops_around(self.document, self.before)
        return self.changes_scope or not all(syntax.contains(loop, first) for loop in loops)

    def movable(self) -> set[ast.stmt]:
        """Those whose results nothing reads where they stand now."""
        if self.origin is not self.document:
            return set()
        moved = {part.statement for part in self.parts if self._stands_alone(part)}
        block = flow.block_of(self.document, self.before)
        served = block[block.index(self.before) :]
        while True:
            staying = {each for each in moved if self._is_read_elsewhere(each, [*moved, *served])}
            if not staying:
                return moved
            moved -= staying

    def _fresh_users(self) -> dict[int, ast.stmt]:
        """The statement of each op that took a stale result and will stay where it is."""
        users = {}
        for index in sorted(self._graph.downstream(self._stale) - set(self._stale)):
            call = _known(self._graph.ops[index].call)
            fork = frames.fork(call, self._graph.backward)
            if fork is not None and fork < self._depth:
                raise CannotRerun
            users[index] = _known(frames.statement_at(call, self._depth))
        return users

    def _find_place(self, culprit: TorchCall) -> ast.stmt:
        """Before the first statement that takes a stale result, on the way to the backward."""
        last = _known(frames.statement_at(self._graph.backward, self._depth))
        first = min([last, *self._users.values()], key=syntax.start)
        for around in self.document.ancestors(last):
            found = schedule.sibling(self.document, first, flow.block_of(self.document, around))
            if found is None:
                continue
            spoiling = frames.statement_at(culprit, self._depth)
            if found is not last and spoiling and self.document.index.is_inside(spoiling, found):
                raise CannotRerun
            return found
        raise CannotRerun

    def _gather(self) -> None:
        for call in self._calls.values():
            self._add(_known(frames.statement_at(call, self._origin_depth)))
        while missing := next(self._missing(), None):
            self._add(missing, must_be_new=True)
        self._check_visible()
        self._check_results_arrive()
        self._check_nothing_is_overwritten()
        self._check_draws_stay_paired()

    def _add(self, statement: ast.stmt, *, must_be_new: bool = False) -> None:
        if self._part_with(statement):
            if must_be_new:
                raise CannotRerun
            return
        if self.origin.index.scope_of(statement) is not self._scope:
            raise CannotRerun
        statement, contexts = self._with_its_blocks(statement)
        inside = set(ast.walk(statement))
        calls = [
            op.call
            for op in self._graph.ops
            if op.call and frames.statement_at(op.call, self._origin_depth) in inside
        ]
        behaviour = repeating.behaviour_of(
            self.origin, statement, calls, self._origin_depth, self._values
        )
        self._parts[statement] = Part(statement, contexts, _known(behaviour))
        if len(self._parts) > MOST_STATEMENTS:
            raise CannotRerun

    def _with_its_blocks(self, statement: ast.stmt) -> tuple[ast.stmt, tuple[ast.With, ...]]:
        """What to copy for a statement in an `if`, a loop or a `with` that the new place lacks."""
        around = []
        for each in list(self.origin.ancestors(statement))[1:]:
            if each is self._scope or self._holds_the_place(each):
                break
            if isinstance(each, ast.stmt):
                around.append(each)
        branching = [each for each in around if not isinstance(each, ast.With)]
        if branching and not schedule.trains(branching[-1]):
            statement = branching[-1]
            around = around[around.index(statement) + 1 :]
        elif not all(_is_the_same_each_time(statement, loop) for loop in branching):
            raise CannotRerun
        contexts = [each for each in reversed(around) if isinstance(each, ast.With)]
        if any(item.optional_vars for each in contexts for item in each.items):
            raise CannotRerun
        return statement, tuple(contexts)

    def _holds_the_place(self, node: ast.AST) -> bool:
        return self.origin is self.document and self.document.index.is_inside(self.before, node)

    def _part_with(self, statement: ast.stmt) -> Part | None:
        for around in self.origin.ancestors(statement):
            if isinstance(around, ast.stmt) and around in self._parts:
                return self._parts[around]
        return None

    def _missing(self) -> Iterator[ast.stmt]:
        """Further statements without which a part would not get the inputs that it had."""
        for part in self.parts:
            for variable in sorted(part.reads):
                yield from self._missing_for(part, variable)
        wanted = set().union(*(part.reads for part in self.parts), *self._reads_of_users())
        renewed = set().union(*(part.changes for part in self.parts))
        stored = set().union(*(part.behaviour.stores for part in self.parts))
        for name, value in self._values.items():
            if not (isinstance(value, TensorValue) and value.op in self._stale):
                continue
            root = effects.root_of(name)  # another name for a stale result, or a tuple of them
            is_covered = effects.any_within([name], renewed) or name.rpartition(".")[2] in stored
            if "." not in name and not is_covered and effects.any_within(wanted, [root]):
                yield from self._changers(root, self.parts[0].statement)[-1:]
        for statement in self._between(self.parts[0].statement):
            if self._wraps(statement, renewed):
                yield statement

    def _wraps(self, statement: ast.stmt, renewed: set[str]) -> bool:
        """Whether it puts a stale result into a distribution, which makes no op."""
        if not isinstance(statement, ast.Assign) or self._part_with(statement):
            return False
        is_earlier = self.changes_scope or syntax.start(statement) < syntax.start(self.before)
        takes_it = effects.any_within(effects.reads(statement), renewed)
        return is_earlier and takes_it and repeating.is_a_distribution(self.origin, statement.value)

    def _missing_for(self, part: Part, variable: str) -> Iterator[ast.stmt]:
        start = syntax.start(part.statement)
        providers = [
            each
            for each in self.parts
            if syntax.start(each.statement) < start and effects.any_within([variable], each.changes)
        ]
        if providers:
            for changer in self._changers(variable, providers[0].statement):
                if syntax.start(changer) < start and not self._part_with(changer):
                    yield changer
        elif self._is_changed_since(part, variable):
            yield self._definition(part.statement, variable)

    def _is_changed_since(self, part: Part, variable: str) -> bool:
        changers = self._changers(variable, part.statement)
        if not syntax.is_simple(part.statement) and _is_set_first(part.statement, variable):
            return False
        if schedule.parameters_named({variable}, self._values):  # an update is what was wanted
            return any(_rebinds(each, variable) for each in changers)
        return bool(changers)

    def _definition(self, statement: ast.stmt, variable: str) -> ast.stmt:
        for earlier in flow.earlier(self.origin, statement):
            if syntax.contains(earlier, statement):
                if effects.any_within([variable], effects.changes(earlier)):
                    break  # it comes from the loop, or from an earlier iteration
            elif effects.any_within([variable], effects.changes(earlier)):
                return earlier
        raise CannotRerun

    def _changers(self, variable: str, since: ast.stmt) -> list[ast.stmt]:
        """The statements that can change it, from `since` on and before the parts run again."""
        return [
            statement
            for statement in self._between(since)
            if effects.any_within([variable], effects.changes(effects.header_of(statement)))
        ]

    def _between(self, since: ast.stmt) -> list[ast.stmt]:
        """From this statement to the new place, with the whole of each loop that is entered."""
        every = [
            each
            for each in effects.statements_in(self._scope)
            if syntax.start(each) >= syntax.start(since)
        ]
        if self.changes_scope:
            return every + list(effects.statements_in(self.document.index.scope_of(self.before)))
        end = syntax.start(self.before)
        for loop in flow.loops_around(self.document, self.before):
            if not syntax.contains(loop, since):
                end = syntax.end(loop)
        return [each for each in every if syntax.start(each) < end]

    def _reads_of_users(self) -> list[set[str]]:
        last = _known(frames.statement_at(self._graph.backward, self._depth))
        return [effects.reads(effects.header_of(each)) for each in {last, *self._users.values()}]

    def _check_visible(self) -> None:
        """In a function or in another cell, each name must still mean the same variable."""
        if not self.changes_scope:
            return
        names = {effects.root_of(each) for part in self.parts for each in part.reads | part.changes}
        index = self.document.index
        scope = index.scope_of(self.before)
        in_cells = self.origin.source.path is None and self.document.source.path is None
        if not (
            self._holds_the_place(self._scope) or (in_cells and self._scope is self.origin.tree)
        ):
            raise CannotRerun
        while scope is not self._scope and not isinstance(scope, ast.Module):
            if any(index.is_own(scope, name) or index.is_declared(scope, name) for name in names):
                raise CannotRerun
            scope = index.scope_of(scope)
        for cell in source.known_cells() if self.origin is not self.document else []:
            is_later = cell.key != self.origin.key and cell.number >= self.origin.number
            if is_later and cell.tree and not names.isdisjoint(effects.changes(cell.tree)):
                raise CannotRerun

    def _check_results_arrive(self) -> None:
        """Whoever took a stale result must get the new one, through a variable that is set anew."""
        for index, call in self._calls.items():
            maker = _known(self._part_with(_known(frames.statement_at(call, self._origin_depth))))
            later = self.parts[self.parts.index(maker) :]
            renewed = set().union(
                *(each.changes for each in later if each is maker or not self._made_ops(each))
            )
            takers = [self._graph.ops[each].call for each in self._graph.consumers[index]]
            for taker in takers or [self._graph.backward]:
                self._check_taker(_known(taker), maker, renewed)

    def _made_ops(self, part: Part) -> bool:
        statements = (
            frames.statement_at(call, self._origin_depth) for call in self._calls.values()
        )
        return any(each and self._part_with(each) is part for each in statements)

    def _check_taker(self, taker: TorchCall, maker: Part, renewed: set[str]) -> None:
        depth = self._origin_depth if taker in self._calls.values() else self._depth
        statement = _known(frames.statement_at(taker, depth))
        if depth == self._origin_depth and self._part_with(statement) is maker:
            return
        if effects.any_within(effects.reads(effects.header_of(statement)), renewed):
            return
        attributes = maker.behaviour.stores | {
            each.rpartition(".")[2] for each in renewed if "." in each
        }
        trees = [statement, *repeating.callees_of([taker], depth)]
        if not any(attributes & effects.attributes_read(tree) for tree in trees):
            raise CannotRerun

    def _check_nothing_is_overwritten(self) -> None:
        """A name that has been given another meaning since must keep it."""
        for part in self.parts:
            for variable in part.changes:
                later = self._changers(variable, part.statement)
                if not all(map(self._part_with, later)):
                    raise CannotRerun

    def _check_draws_stay_paired(self) -> None:
        """A new sample must not meet what came of the old one, as an action meets its reward."""
        random = [part for part in self.parts if part.behaviour.is_random]
        if not random:
            return
        drawn = set().union(*(part.changes for part in random))
        of_the_old_draw: set[str] = set()
        for statement in self._between(random[0].statement):
            header = effects.header_of(statement)
            if not effects.any_within(effects.reads(header), drawn | of_the_old_draw):
                continue
            if self._part_with(statement):
                drawn |= effects.changes(header)
            elif statement not in self._users.values() and not schedule.has_backward(header):
                of_the_old_draw |= effects.changes(header)
        for reads in [*(part.reads for part in self.parts), *self._reads_of_users()]:
            if effects.any_within(reads, of_the_old_draw):
                raise CannotRerun

    def _stands_alone(self, part: Part) -> bool:
        """Whether it only sets plain names, and stands outside any block that would miss it."""
        if part.contexts or part.behaviour.stores or any("." in each for each in part.changes):
            return False
        parent = self.origin.parents[part.statement]
        return parent is self._scope or self._holds_the_place(parent)

    def _is_read_elsewhere(self, statement: ast.stmt, served: list[ast.stmt]) -> bool:
        index = self.document.index
        for name in effects.changes(statement):
            for use in index.uses(self._scope, name):
                if not any(index.is_inside(use, each) for each in served):
                    return True
            if self._scope is self.origin.tree and self._other_cells_read(name):
                return True
        return False

    def _other_cells_read(self, name: str) -> bool:
        text = self.origin.source.text.strip()
        others = (cell for cell in source.known_cells() if cell.source.text.strip() != text)
        return any(flow.reads_global(cell, name) for cell in others)


def _known(value: _T | None) -> _T:
    if value is None:
        raise CannotRerun
    return value


def _rebinds(statement: ast.stmt, variable: str) -> bool:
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


def _is_set_first(compound: ast.stmt, variable: str) -> bool:
    """Whether the block has no use for the value that the variable had before it."""
    for statement in (compound, *effects.statements_in(compound)):
        header = effects.header_of(statement)
        if effects.any_within(effects.reads(header), [effects.root_of(variable)]):
            return False
        if effects.any_within([variable], effects.binds(header)):
            return True
    return False
