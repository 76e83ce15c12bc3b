"""Where the stale forward stands, where it would run again, and what lies between the two."""

from __future__ import annotations

import ast

from inplace_magic.code import effects, flow, syntax
from inplace_magic.code.paths import AccessPath
from inplace_magic.code.source import Document
from inplace_magic.diagnose.training import frames
from inplace_magic.diagnose.training.graph import BackwardGraph, Ops
from inplace_magic.fixes.repair import Declined, known
from inplace_magic.fixes.training import schedule
from inplace_magic.trace import TorchCall


class RerunPlace:
    """`stale` are the ops to make anew, after the call `culprit`."""

    def __init__(self, graph: BackwardGraph, stale: Ops, culprit: TorchCall) -> None:
        self.graph = graph
        self.stale = stale
        self.culprit = culprit
        backward, unseen = graph.backward, "a part of the forward ran outside the check"
        self.calls = {index: known(graph.ops[index].call, unseen) for index in sorted(stale)}
        origins = {frames.fork(call, backward) for call in self.calls.values()}
        depth = frames.fork(culprit, backward)
        if depth is None:
            depth = frames.innermost_own(backward)
        if any(call.differing_iterations(backward) for call in self.calls.values()):
            raise Declined("the forward ran in an earlier iteration, whose inputs may be gone")
        self.origin_depth = known(origins.pop())
        self.depth = known(depth)
        self.values = graph.snapshot.values[self.depth]

        documents = {call.source_frames[self.origin_depth].document for call in self.calls.values()}
        if origins or len(documents) != 1:
            raise Declined(
                "the forward that would run again is spread over several functions or cells"
            )
        self.origin: Document = known(documents.pop())
        self.document: Document = known(backward.source_frames[self.depth].document)
        self.users = self._fresh_users()
        self.before = self._find_place(culprit)  # the statement in front of which they go
        first = known(frames.statement_at(self.calls[min(stale)], self.origin_depth))
        self.scope = self.origin.index.scope_of(first)

    @property
    def changes_scope(self) -> bool:
        return self.document.index.scope_of(self.before) is not self.scope

    def holds_the_place(self, node: ast.AST) -> bool:
        """Whether the new place lies inside this node."""
        return self.origin is self.document and self.document.index.is_inside(self.before, node)

    def changers(self, variable: AccessPath, since: ast.stmt) -> list[ast.stmt]:
        """The statements that can change it, from `since` on and before the parts run again."""
        return [
            statement
            for statement in self.between(since)
            if effects.any_within([variable], effects.changes(effects.header_of(statement)))
        ]

    def between(self, since: ast.stmt) -> list[ast.stmt]:
        """From this statement to the new place, with the whole of each loop that is entered."""
        every = [
            each
            for each in effects.statements_in(self.scope)
            if syntax.start(each) >= syntax.start(since)
        ]
        if self.changes_scope:
            return every + list(effects.statements_in(self.document.index.scope_of(self.before)))
        end = syntax.start(self.before)
        for loop in flow.loops_around(self.document, self.before):
            if not syntax.contains(loop, since):
                end = syntax.end(loop)
        return [each for each in every if syntax.start(each) < end]

    def reads_of_users(self) -> list[set[AccessPath]]:
        """What each statement reads that stays where it is, and takes a stale result."""
        last = known(frames.statement_at(self.graph.backward, self.depth))
        return [effects.reads(effects.header_of(each)) for each in {last, *self.users.values()}]

    def _fresh_users(self) -> dict[int, ast.stmt]:
        """The statement of each op that took a stale result and will stay where it is."""
        users = {}
        for index in sorted(self.graph.downstream(self.stale) - set(self.stale)):
            call = known(self.graph.ops[index].call)
            fork = frames.fork(call, self.graph.backward)
            if fork is not None and fork < self.depth:
                raise Declined(
                    "a result of the forward is used in an outer function before the backward"
                )
            users[index] = known(frames.statement_at(call, self.depth))
        return users

    def _find_place(self, culprit: TorchCall) -> ast.stmt:
        """Before the first statement that takes a stale result, on the way to the backward."""
        last = known(frames.statement_at(self.graph.backward, self.depth))
        first = min([last, *self.users.values()], key=syntax.start)
        for around in self.document.ancestors(last):
            found = schedule.sibling(self.document, first, flow.block_of(self.document, around))
            if found is None:
                continue
            spoiling = frames.statement_at(culprit, self.depth)
            if found is not last and spoiling and self.document.index.is_inside(spoiling, found):
                raise Declined("one statement both uses the forward and spoils it")
            return found
        raise Declined("the forward's result is used in another block than the backward's")
