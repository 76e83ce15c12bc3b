"""Looks up what the calls in a running function go to, without running any of the user's code."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from inplace_magic.capture.evidence.names import MAX_ITEMS, is_tensor, locals_of, modules_below
from inplace_magic.capture.torch_api.frames import has_hooks, is_torch_function, members_of
from inplace_magic.source import handling, lookup, syntax
from inplace_magic.source.aliasing import Aliasing
from inplace_magic.source.bindings import Scope
from inplace_magic.source.handling import NEW_RESULT, PASSES_ON, UNKNOWN, Handling
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import AccessPath

MAX_DEPTH = 8  # of functions that call each other

_READING = (print, len, range, float, int, bool, str, repr, format, isinstance, hasattr, abs, sum)
_COLLECTING = (list, tuple, dict, zip, enumerate, reversed, sorted, iter, next, min, max)
_PASSING_LAYERS = (nn.Identity, nn.Flatten, nn.Unflatten)
_MISSING = object()

Objects = list[Any] | None  # all that an expression can give, or None if that is not known


class Callees:
    """The analyses of one check. Each function is read once for each model that it is a part of."""

    def __init__(self) -> None:
        # The code is kept beside each, so that its id stays its own.
        self._analyses: dict[tuple[int, ...], tuple[CodeType, Aliasing | None]] = {}

    def in_frame(self, frame: FrameType, model: nn.Module | None) -> Aliasing | None:
        """`model` is the outermost module that is being called."""
        code, variables = frame.f_code, locals_of(frame)
        closure = {name: variables[name] for name in code.co_freevars if name in variables}
        owner = variables.get("self", _MISSING) if code.co_varnames[:1] == ("self",) else _MISSING
        return self._analyse(code, ChainMap(closure, frame.f_globals), owner, model, 0)

    def in_cells_naming(
        self, names: set[AccessPath], namespace: Mapping[str, Any]
    ) -> list[Aliasing]:
        """The top level of each cell that has any of these globals."""
        found = []
        for cell in lookup.known_cells():
            if any(name.root in cell.source.text for name in names) and cell.tree:
                found.append(self._read(_Lookup(cell, cell.tree, namespace, []), None, 0))
        return found

    def gets_new_input(self, called: list[Any]) -> bool:
        """Whether the last of these modules is in a Sequential, after layers that share nothing."""
        if len(called) < 2 or not issubclass(type(called[-2]), nn.Sequential):
            return False
        layers = list(members_of(called[-2]).modules.values())
        for position, layer in enumerate(layers):
            if layer is called[-1]:
                before = self._of_layers(layers[:position], called[0], 0)
                if before.returns_argument or before.keeps_result:
                    return False
        return any(layer is called[-1] for layer in layers)

    def _of_callee(self, callee: Any, call: ast.Call, model: Any, depth: int) -> Handling:
        kind = type(callee)
        if callee is None or any(callee is each for each in _READING):
            return NEW_RESULT
        if any(callee is each for each in _COLLECTING):
            return PASSES_ON
        if issubclass(kind, nn.Module):
            return self._of_module(callee, model, depth)
        if is_torch_function(callee):
            return handling.of_torch(callee.__name__, call, is_method=False)
        if kind is BuiltinFunctionType and callee.__module__ == "math":
            return NEW_RESULT
        if kind is MethodType:
            return self._of_function(callee.__func__, callee.__self__, model, depth)
        return self._of_function(callee, _MISSING, model, depth)

    def _of_module(self, module: nn.Module, model: Any, depth: int) -> Handling:
        kind = type(module)
        if has_hooks(module) or kind.__call__ is not nn.Module.__call__:
            return UNKNOWN
        if "forward" in vars(module) or depth > MAX_DEPTH:
            return UNKNOWN
        forward = inspect.getattr_static(kind, "forward")
        if forward is nn.Sequential.forward:
            return self._of_layers(members_of(module).modules.values(), model, depth + 1)
        if not str(getattr(forward, "__module__", "")).startswith("torch.nn.modules."):
            return self._of_function(forward, module, model, depth)
        is_dropout = forward.__module__ == nn.Dropout.__module__
        if is_dropout or issubclass(kind, _PASSING_LAYERS) or vars(module).get("inplace"):
            return PASSES_ON
        return NEW_RESULT

    def _of_layers(self, layers: Iterable[Any], model: Any, depth: int) -> Handling:
        return handling.one_after_another(self._of_module(layer, model, depth) for layer in layers)

    def _of_function(self, function: Any, owner: Any, model: Any, depth: int) -> Handling:
        if type(function) is not FunctionType or depth > MAX_DEPTH:
            return UNKNOWN
        code = function.__code__
        if lookup.origin_of(code.co_filename) == "torch":
            return UNKNOWN
        try:
            outer = ChainMap(dict(inspect.getclosurevars(function).nonlocals), function.__globals__)
        except ValueError:  # a variable of its closure is not yet bound
            return UNKNOWN
        found = self._analyse(code, outer, owner, model, depth + 1)
        if found is None:
            return UNKNOWN
        own = None if owner is _MISSING else next(iter(syntax.parameters(found.scope)), None)
        return found.as_callee(own)

    def _analyse(
        self, code: CodeType, outer: ChainMap[str, Any], owner: Any, model: Any, depth: int
    ) -> Aliasing | None:
        """`outer` is the function's closure, and then its globals."""
        owners = _like(owner, model)
        key = (id(code), *map(id, owners), *map(id, outer.maps[0].values()))
        if key not in self._analyses:
            self._analyses[key] = code, None  # what a recursive call finds
            document = lookup.document_of(code)
            scope = document and document.scope_of_code(code)
            if document and scope:
                names = _Lookup(document, scope, outer, owners)
                self._analyses[key] = code, self._read(names, model, depth)
        return self._analyses[key][1]

    def _read(self, names: _Lookup, model: Any, depth: int) -> Aliasing:
        calls = names.document.index.calls_in(names.scope)
        handlings = {call: self._of_call(call, names, model, depth) for call in calls}
        return Aliasing(names.document, names.scope, handlings)

    def _of_call(self, call: ast.Call, names: _Lookup, model: Any, depth: int) -> Handling:
        callees = names.objects(call.func)
        if callees and call.args and all(callee is checkpoint for callee in callees):
            callees = names.objects(call.args[0])  # it keeps the inputs only for backward
            if callees is None:
                return UNKNOWN
        if callees is not None:
            found = [self._of_callee(callee, call, model, depth) for callee in callees]
            if _differs_by_instance(names.document, call):
                found.append(PASSES_ON)
            return handling.either(found)
        if not isinstance(call.func, ast.Attribute) or not hasattr(Tensor, call.func.attr):
            return UNKNOWN
        owners = names.objects(call.func.value)
        if owners is not None and not all(owner is None or is_tensor(owner) for owner in owners):
            return UNKNOWN
        # `log.add(h)` is spelled as a tensor's method is, but nobody would drop that one's result.
        is_dropped = isinstance(names.document.parents[call], ast.Expr)
        if is_dropped and not syntax.is_in_place(call) and call.func.attr != "backward":
            return UNKNOWN
        return handling.of_torch(call.func.attr, call, is_method=True)


@dataclass
class _Lookup:
    """Evaluates the names, attributes and items in one scope, for all passes at once."""

    document: Document
    scope: Scope
    outer: Mapping[str, Any]  # what the names stand for that it does not bind
    owners: list[Any]  # all that a method's `self` can be
    _open: set[str] = field(default_factory=set)

    def objects(self, node: ast.expr) -> Objects:
        match node:
            case ast.Name(id=name) if name not in self._open:
                self._open.add(name)
                found = self._variable(name)
                self._open.remove(name)
                return found
            case ast.Attribute(value=owner, attr=name):
                owners = self.objects(owner)
                if owners is None:
                    return None
                found = [_attribute(owner, name) for owner in owners if owner is not None]
                return None if any(each is _MISSING for each in found) else found
            case ast.Subscript(value=whole, slice=index):
                wholes = self.objects(whole)
                return wholes if isinstance(index, ast.Slice) else _items(wholes)
        return None

    def _variable(self, name: str) -> Objects:
        index, scope = self.document.index, self.scope
        bindings = index.bindings(scope, name)
        parameters = syntax.every_parameter(scope)
        if name in parameters:
            is_self = name == parameters[0] and bool(self.owners) and not bindings
            return self.owners if is_self else None
        is_set_once = len(bindings) == 1 and index.runs_once(bindings[0])
        if not bindings or (isinstance(scope, ast.Module) and is_set_once):
            for namespace in (self.outer, vars(builtins)):
                if name in namespace:
                    return [namespace[name]]
            return None
        found = []
        for binding in bindings:
            objects = self._bound_by(binding, name)
            if objects is None:
                return None
            found += objects
        return found

    def _bound_by(self, binding: ast.AST, name: str) -> Objects:
        if isinstance(binding, ast.For | ast.comprehension):
            values = syntax.iterated(binding.target, binding.iter, name)
            return _items(self.objects(values)) if values else None
        value = syntax.value_of(binding, name)
        if value is None or len(syntax.targets_of(binding)) > 1:
            return None
        return self.objects(value)


def _differs_by_instance(document: Document, call: ast.Call) -> bool:
    """Whether the constructor has a choice of layers, so another model may have an Identity."""
    name = ast.unparse(call.func)
    if not name.startswith("self."):
        return False
    owner = next((n for n in document.index.ancestors(call) if isinstance(n, ast.ClassDef)), None)
    values: list[ast.expr | None] = []
    for method in getattr(owner, "body", ()):
        values += (syntax.value_of(each, name) for each in document.index.bindings(method, name))
    return len(values) > 1 or not all(isinstance(value, ast.Call) for value in values)


def _like(owner: Any, model: nn.Module | None) -> list[Any]:
    """An edit of a method holds for each module of its class, and their layers can differ."""
    if owner is _MISSING:
        return []
    members = () if model is None else modules_below([(AccessPath(), model)])
    alike = [member for _, member in members if type(member) is type(owner)]
    return alike if any(each is owner for each in alike) else [owner]


def _attribute(owner: Any, name: str) -> Any:
    if type(owner) is ModuleType or owner is torch:
        return vars(owner).get(name, _MISSING)
    if is_tensor(owner):
        return _MISSING
    if issubclass(type(owner), nn.Module):
        for members in members_of(owner):
            if name in members:
                return members[name]
    found = inspect.getattr_static(owner, name, _MISSING)
    if type(found) is staticmethod:
        return found.__func__
    is_of_class = found is inspect.getattr_static(type(owner), name, _MISSING)
    if is_of_class and type(found) is FunctionType:
        return MethodType(found, owner)
    if is_of_class and hasattr(type(found), "__get__"):
        return _MISSING  # a property, or a method that is not written in Python
    return found


def _items(containers: Objects) -> Objects:
    if containers is None:
        return None
    found: list[Any] = []
    for container in containers:
        kind = type(container)
        if issubclass(kind, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            found += members_of(container).modules.values()
        elif kind in (list, tuple, dict) and 0 < len(container) <= MAX_ITEMS:
            found += container.values() if kind is dict else container
        else:
            return None
    return found
