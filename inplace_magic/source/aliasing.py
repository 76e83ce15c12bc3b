"""Which variables of one function can hold the same tensor, on any pass and in any branch.

It runs through the syntax tree with a token in place of each value. Both arms of a branch are
taken, a loop is repeated until nothing changes, and a container has the tokens of its items.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from inplace_magic.source import flow, handling, syntax
from inplace_magic.source.bindings import Scope
from inplace_magic.source.handling import Handling
from inplace_magic.source.lookup import Document

_DISPLAYS = ast.List | ast.Tuple | ast.Set | ast.Dict | flow.Comprehension


class Token(NamedTuple):
    """Stands for the values that one place in the code gives."""

    origin: ast.AST | str  # a name, for what a variable held when the code began
    is_old: bool = False  # from an earlier iteration of a loop around that place


Tokens = frozenset[Token]
State = Mapping[str, Tokens]  # what each variable can hold at one point
_NONE: Tokens = frozenset()
_ESCAPED = "<escaped>"  # a variable that stands for all holders out of sight, and never lets go


class Sharing(NamedTuple):
    """Who else can hold a value."""

    names: frozenset[str]  # variables of this scope, the one that was asked about too
    given: frozenset[str]  # the parameters, or a cell's globals, that it can have come in by
    escaped: bool  # something else can have kept it, or it can be an attribute or an outer variable


class Spread(NamedTuple):
    """Where a tensor goes from some reads of it."""

    expressions: set[ast.expr]  # those that can give it, a view of it, or a container that has it
    escaped: bool


def spread(document: Document, scope: Scope, reads: Collection[ast.expr]) -> Spread:
    """By what the code spells out: a call is trusted to keep nothing, unless its name says so."""
    handlings = {call: handling.by_name(call) for call in document.index.calls_in(scope)}
    walk, token = _Walk(Aliasing(document, scope, handlings), reads), Token(scope)
    reached = {node for node, tokens in walk.values.items() if token in tokens}.union(reads)
    # The walk keeps no state for attributes, and after `ctx.x = x` that is a name for it too.
    stored = []
    for store in syntax.nodes_in(scope, ast.Assign):
        for target, value in syntax.paired(store.targets, store.value):
            if isinstance(target, ast.Attribute) and value in reached:
                stored += document.index.uses(scope, ast.unparse(target))
    if not reached.issuperset(stored):
        return spread(document, scope, [*reads, *stored])
    is_unseen = any(read not in walk.values for read in reads)  # as in a nested function
    return Spread(reached, is_unseen or token in walk.state[_ESCAPED])


@dataclass(eq=False)
class Aliasing:
    """The analysis of one scope. A call that is not in `handlings` is judged by its spelling."""

    document: Document
    scope: Scope
    handlings: Mapping[ast.Call, Handling] = field(default_factory=dict)

    def sharing(self, at: ast.AST, value: ast.expr) -> Sharing | None:
        """For an operand of a call or an assignment, just as that runs. None if it is not here."""
        walk = self._walk
        if at not in walk.states or value not in walk.values:
            return None
        state, tokens = walk.states[at], walk.values[value]
        names = {name for name, held in state.items() if not held.isdisjoint(tokens)}
        origins = {token.origin for token in tokens}
        given = frozenset(origin for origin in origins if isinstance(origin, str))
        escaped = _ESCAPED in names or not origins.isdisjoint(walk.outer)
        return Sharing(frozenset(names - {_ESCAPED}), given, escaped)

    def lets_out(self, name: str) -> bool:
        """Whether what this variable holds ever comes from outside the scope, or is kept there."""
        walk, index = self._walk, self.document.index
        bound = (syntax.value_of(binding, name) for binding in index.bindings(self.scope, name))
        values = filter(None, (*bound, *index.uses(self.scope, name)))
        origins = {token.origin for value in values for token in walk.values.get(value, _NONE)}
        return not origins.isdisjoint(walk.kept | walk.outer)

    def made_anew(self) -> set[str]:
        """The variables that are sure to end with nothing of what any variable held at first."""
        ended = self._walk.state
        return {x for x in ended if not any(isinstance(token.origin, str) for token in ended[x])}

    def as_callee(self, own: str | None = None) -> Handling:
        """What the function does with its arguments. `own` is a method's `self`."""
        walk = self._walk
        parameters = set(syntax.every_parameter(self.scope)) - {own}
        returned = {token.origin for token in walk.returned}
        return Handling(
            keeps_argument=bool(parameters & walk.kept),
            returns_argument=bool(parameters & returned),
            keeps_result=bool(returned & (walk.kept | walk.outer | {own})),
        )

    @functools.cached_property
    def _walk(self) -> _Walk:
        return _Walk(self)


class _Walk:
    """One run through a scope, and what it has noted on the way."""

    def __init__(self, aliasing: Aliasing, followed: Collection[ast.expr] = ()) -> None:
        """The reads that are `followed` also give a token whose origin is the scope."""
        self._followed = set(followed)
        self._scope = aliasing.scope
        self._index = aliasing.document.index
        self._handlings = aliasing.handlings
        self.states: dict[ast.AST, State] = {}  # as a call or an assignment takes effect
        self.values: dict[ast.expr, Tokens] = {}
        self.outer: set[ast.AST] = set()  # reads of what lives outside the scope
        self.returned: set[Token] = set()
        self._jumps: list[State] = []  # at each `break` and `continue` of the running loop

        given = syntax.every_parameter(self._scope)
        if isinstance(self._scope, ast.Module):
            given = list({node.id for node in syntax.nodes_in(self._scope, ast.Name)})
        self._captured = self._index.captured_in(self._scope)
        self.state: State = {_ESCAPED: _NONE}
        for name in given:
            self._bind(name, frozenset({Token(name)}))
        if isinstance(self._scope, ast.Lambda):
            self.returned |= self._value(self._scope.body)
        else:
            self._block(self._scope.body)
        self.kept = {token.origin for token in self.state[_ESCAPED]}

    def _block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                self._value(value)
                for target, part in syntax.paired(targets, value):
                    self._assign(target, self.values[part])
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign():
                self._update(node)
            case ast.Return(value=ast.expr() as value):
                self.returned |= self._value(value)
            case ast.If():
                self._value(node.test)
                self._branches([node.body, node.orelse])
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.Break() | ast.Continue():
                self._jumps.append(self.state)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    tokens = self._value(item.context_expr)
                    if item.optional_vars:
                        self._assign(item.optional_vars, tokens)
                self._block(node.body)
            case ast.Try() | ast.TryStar():
                self._attempt(node)
            case ast.Match():
                self._escape(self._value(node.subject))  # into the patterns' names
                self._branches([[], *(case.body for case in node.cases)])
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._escape(self._parts(node.args))
            case ast.ClassDef():
                pass
            case _:
                self._parts(node)

    def _branches(self, blocks: list[list[ast.stmt]]) -> None:
        before, ends = self.state, []
        for block in blocks:
            self.state = before
            self._block(block)
            ends.append(self.state)
        self.state = _joined(*ends)

    def _attempt(self, node: ast.Try | ast.TryStar) -> None:
        """The body can stop after any statement."""
        for statement in node.body:
            self._branches([[statement], []])
        self._branches([node.orelse, *(handler.body for handler in node.handlers)])
        self._block(node.finalbody)

    def _loop(self, node: flow.Loop) -> None:
        items = _NONE if isinstance(node, ast.While) else self._value(node.iter)
        inside = {each for statement in node.body for each in ast.walk(statement)}
        outer_jumps, head = self._jumps, self.state
        while True:
            self.state, self._jumps = head, []
            if isinstance(node, ast.While):
                self._value(node.test)
            else:
                self._assign(node.target, items)
            self._block(node.body)
            following = _joined(head, _aged(_joined(self.state, *self._jumps), inside))
            if following == head:
                break
            head = following
        self.state, self._jumps = head, outer_jumps
        self._branches([node.orelse, []])

    def _update(self, node: ast.AugAssign) -> None:
        tokens, added = self._value(node.target), self._value(node.value)
        self._note_state(node)
        self._note_state(node.target)
        if isinstance(node.value, _DISPLAYS) or self._is_container(tokens, node.target):
            self._add_items(tokens, added)
        elif isinstance(node.target, ast.Name) and not tokens:  # a number so far
            self._bind(node.target.id, frozenset({Token(node)}))

    def _assign(self, target: ast.expr, tokens: Tokens) -> None:
        match target:
            case ast.Name():
                self._bind(target.id, tokens)
            case ast.Tuple() | ast.List():
                for item in target.elts:
                    self._assign(item, tokens)
            case ast.Starred():
                self._assign(target.value, tokens)
            case ast.Subscript():
                whole = self._value(target.value)
                self._value(target.slice)
                self._note_state(target)
                if not syntax.has_slice(target):  # or it is a tensor, which takes a copy
                    self._add_items(whole, tokens)
            case ast.Attribute():
                self._value(target.value)
                self._note_state(target)
                self._escape(tokens)

    def _bind(self, name: str, tokens: Tokens) -> None:
        self.state = {**self.state, name: tokens}
        if name in self._captured or self._index.is_declared(self._scope, name):
            self._escape(tokens)

    def _is_container(self, tokens: Tokens, node: ast.expr) -> bool:
        """Whether this is a variable that can hold a list or a dict that was made here."""
        return isinstance(node, ast.Name) and any(isinstance(t.origin, _DISPLAYS) for t in tokens)

    def _add_items(self, whole: Tokens, items: Tokens) -> None:
        containers = {token for token in whole if isinstance(token.origin, _DISPLAYS)}
        is_given = any(isinstance(t.origin, str) or t.origin in self.outer for t in whole)
        if not containers or is_given:
            self._escape(items)
        holders = [name for name, held in self.state.items() if not held.isdisjoint(containers)]
        self.state = _joined(self.state, dict.fromkeys(holders, items))

    def _escape(self, tokens: Tokens) -> None:
        self.state = {**self.state, _ESCAPED: self.state[_ESCAPED] | tokens}

    def _note_state(self, node: ast.AST) -> None:
        earlier = self.states.get(node)
        self.states[node] = self.state if earlier is None else _joined(earlier, self.state)

    def _value(self, node: ast.expr) -> Tokens:
        tokens = self._evaluate(node)
        if node in self._followed:
            tokens |= {Token(self._scope)}
        self.values[node] = self.values.get(node, _NONE) | tokens
        return tokens

    def _parts(self, node: ast.AST) -> Tokens:
        found = _NONE
        for child in ast.iter_child_nodes(node):
            found |= self._value(child) if isinstance(child, ast.expr) else self._parts(child)
        return found

    def _evaluate(self, node: ast.expr) -> Tokens:
        own = frozenset({Token(node)})
        match node:
            case ast.Name():
                if self._index.is_local(self._scope, node.id):
                    return self.state.get(node.id, _NONE)
                self.outer.add(node)
                return own
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript():
                self._value(node.slice)
                return self._value(node.value)
            case ast.Call():
                return self._call(node)
            case ast.NamedExpr():
                self._assign(node.target, self._value(node.value))
                return self.values[node.value]
            case ast.IfExp():
                self._value(node.test)
                return self._value(node.body) | self._value(node.orelse)
            case ast.BinOp(left=left, right=right):
                tokens = self._value(left) | self._value(right)
                joins = any(
                    isinstance(side, _DISPLAYS) or self._is_container(self.values[side], side)
                    for side in (left, right)
                )
                return own | tokens if joins else own
            case (
                ast.UnaryOp(op=ast.USub() | ast.Invert() | ast.Not())
                | ast.Compare()
                | ast.JoinedStr()
            ):
                self._parts(node)
                return own
            case ast.Lambda():
                self._escape(self._parts(node.args))
                return _NONE
            case ast.Yield() | ast.YieldFrom() | ast.Await():
                self._escape(own | self._parts(node))
                self.returned |= own
                return own
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return own | self._comprehension(node)
        if isinstance(node, _DISPLAYS):
            return own | self._parts(node)
        return self._parts(node)

    def _attribute(self, node: ast.Attribute) -> Tokens:
        owner = self._value(node.value)
        if node.attr in flow.METADATA:
            return _NONE
        if syntax.viewed(node):
            return owner
        # A field of a result that was made here, such as `.values`, goes where that goes.
        made_here = {t for t in owner if isinstance(t.origin, ast.Call | _DISPLAYS)}
        if owner and made_here == owner:
            return owner
        self.outer.add(node)
        return frozenset({Token(node), *made_here})

    def _comprehension(self, node: flow.Comprehension) -> Tokens:
        before = self.state
        for loop in node.generators:
            self._assign(loop.target, self._value(loop.iter))
            for condition in loop.ifs:
                self._value(condition)
        items = self._value(node.value if isinstance(node, ast.DictComp) else node.elt)
        for name in (name for loop in node.generators for name in syntax.target_names(loop)):
            self.state = {**self.state, name: before.get(name, _NONE)}
        return items

    def _call(self, node: ast.Call) -> Tokens:
        receiver = _NONE
        if isinstance(node.func, ast.Attribute):
            receiver = self._value(node.func.value)
        else:
            self._value(node.func)
        arguments = _NONE
        for each in (*node.args, *(keyword.value for keyword in node.keywords)):
            arguments |= self._value(each)
        self._note_state(node)

        owner = syntax.receiver(node)
        if owner and syntax.called(node) in syntax.GROWING and self._is_container(receiver, owner):
            self._add_items(receiver, arguments)
            return _NONE
        does = self._handlings.get(node) or handling.by_spelling(node)
        if does.is_method:
            arguments = receiver
        elif does == handling.UNKNOWN and owner:
            arguments |= receiver
        result = frozenset({Token(node)})
        if does.keeps_argument:
            self._escape(arguments)
        if does.keeps_result:
            self._escape(result)
        if out := syntax.keyword_of(node, "out"):
            result |= self.values[out.value]
        return result | arguments if does.returns_argument else result


def _joined(first: State, *others: State) -> State:
    joined = dict(first)
    for state in others:
        for name, tokens in state.items():
            joined[name] = joined.get(name, _NONE) | tokens
    return joined


def _aged(state: State, inside: set[ast.AST]) -> State:
    """At the end of an iteration, so that the next one's values are told from this one's."""

    def age(tokens: Tokens) -> Tokens:
        return frozenset(Token(t.origin, True) if t.origin in inside else t for t in tokens)

    return {name: age(tokens) for name, tokens in state.items()}
