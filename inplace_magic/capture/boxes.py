"""A plain picture of autograd's graph: one box for each call that the user made."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from inplace_magic.capture import hooks, nodes, steps, torch_private, values
from inplace_magic.capture.names import Names
from inplace_magic.capture.sites import Call, Site
from inplace_magic.capture.torch_private import Node, Slot, is_leaf_node, node_number
from inplace_magic.code.source import Document, Place
from inplace_magic.report import Box, Graph, SavedTensor, TensorInfo

Key = tuple[str, int]
_OPERATORS = {"__getitem__": "index", "__setitem__": "assign", "data": ".data ="}


class _SiteFacts(NamedTuple):
    fields: dict[str, Any]
    loops: tuple[int, ...]  # the indices of those outside torch


class GraphBuilder:
    """Gathers the graphs of several faults into one. It keeps numbers, and never a node."""

    def __init__(self) -> None:
        self.boxes: list[Box] = []
        self.documents: dict[str, Document] = {}
        self.truncated = False
        self._ids: dict[Key, int] = {}
        self._by_node: dict[int, int] = {}
        self._sites: dict[Site, _SiteFacts] = {}
        self._storages: dict[int, int] = {}

    def build(self) -> Graph | None:
        return Graph(tuple(self.boxes), self.truncated) if self.boxes else None

    def add_graph(self, roots: Sequence[Node | None], names: Names) -> None:
        graph = nodes.walk(roots, nodes.MAX_NODES - len(self._by_node))
        self.truncated |= len(graph) + len(self._by_node) >= nodes.MAX_NODES
        keys = {node: _key(node, call) for node, call in graph.items()}
        groups: dict[Key, list[Node]] = {}
        for node in sorted(graph, key=lambda node: -1 if is_leaf_node(node) else node_number(node)):
            if keys[node] not in self._ids and not (_is_parameter(node) and node not in roots):
                groups.setdefault(keys[node], []).append(node)
        self._ids.update((key, index) for index, key in enumerate(groups, len(self.boxes)))
        for node in nodes.inner_nodes(graph):
            self._by_node[node_number(node)] = self._ids[keys[node]]
        for key, group in groups.items():
            if is_leaf_node(group[0]):
                self.boxes.append(self._input(key, group[0].variable, names))
            else:
                self._append(self._op(key, group, graph[group[-1]], keys, names))

    def _append(self, box: Box) -> None:
        """Of the ops behind `y = model(x)`, only the last one yields `y`."""
        last = self.boxes[-1] if self.boxes else None
        same_line = last and (last.source, last.line, last.callers) == (
            box.source,
            box.line,
            box.callers,
        )
        if last and same_line and last.variable and last.iteration == box.iteration:
            self.boxes[-1] = dataclasses.replace(last, variable=None)
        self.boxes.append(box)

    def of_node(self, number: int | None) -> int | None:
        return None if number is None else self._by_node.get(number)

    def of_call(self, call: Call) -> int | None:
        return self._ids.get(("call", call.time))

    def add_call(
        self,
        call: Call,
        kind: Literal["op", "write", "backward"],
        names: Names,
        roots: Iterable[Node | None] = (),
    ) -> int:
        """The call's box, which is made now if it has no node in the graphs so far."""
        key = ("backward" if kind == "backward" else "call"), call.time
        if key not in self._ids:
            self._ids[key] = len(self.boxes)
            found = (self._of_root(root) for root in roots if root is not None)
            inputs = tuple(dict.fromkeys(box for box in found if box is not None))
            fields = self._place(call, names)
            if kind != "op" and (called := _called_name(call)):
                fields["op"] = called
            self.boxes.append(Box(self._ids[key], kind, inputs=inputs, **fields))
        return self._ids[key]

    def _of_root(self, node: Node) -> int | None:
        if is_leaf_node(node):
            return self._ids.get(_key(node, None))
        return self.of_node(node_number(node))

    def _input(self, key: Key, leaf: Tensor, names: Names) -> Box:
        name = names.of(leaf)
        return Box(self._ids[key], "input", "input", variable=name, tensor=values.describe(leaf))

    def _op(
        self, key: Key, group: list[Node], call: Call | None, keys: dict[Node, Key], names: Names
    ) -> Box:
        below = [child for node in group for child in nodes.children(node)]
        inputs = (self._ids.get(keys[child]) for child in below if keys.get(child, key) != key)
        parameters = (names.of(c.variable) or "parameter" for c in below if _is_parameter(c))
        name = group[-1].name().rpartition("::")[2]
        fields = self._place(call, names) if call else {"op": name.partition("Backward")[0].lower()}
        return Box(
            self._ids[key],
            "op",
            inputs=tuple(dict.fromkeys(each for each in inputs if each is not None)),
            tensor=_result_of(group[-1]),
            node=name,
            parameters=tuple(dict.fromkeys(parameters)),
            saved=tuple(each for node in group for each in self._saved_by(node)),
            **fields,
        )

    def _place(self, call: Call, names: Names) -> dict[str, Any]:
        facts = self._sites.get(call.site)
        if facts is None:
            facts = self._sites[call.site] = self._describe(call.site, names)
        counts = call.counts
        return {**facts.fields, "iteration": tuple(counts[i] for i in facts.loops if counts)}

    def _describe(self, site: Site, names: Names) -> _SiteFacts:
        places = {depth: place for depth, place in steps.stack_of(site).items() if place.document}
        cited = [(p.document, p.line) for p in places.values() if p.document]
        self.documents.update((document.key, document) for document, _ in cited)
        modules = steps.modules_of(site, names)
        fields: dict[str, Any] = {
            "op": _OPERATORS.get(site.op, site.op.strip("_") if "__" in site.op else site.op),
            "module": modules[-1].path if modules else "",
        }
        if cited:
            fields.update(source=cited[-1][0].key, line=cited[-1][1])
            fields["callers"] = tuple((document.key, line) for document, line in cited[:-1])
            fields["variable"] = _assigned_name(list(places.values())[-1])
        return _SiteFacts(fields, tuple(i for i, lp in enumerate(site.loops) if lp.depth in places))

    def _saved_by(self, node: Node) -> list[SavedTensor]:
        slots = torch_private.slots_of(node)
        if slots is None:
            return [SavedTensor("tensors", "freed")]
        held = [(slot, content) for slot in slots if (content := slot.content) is not None]
        if not held:
            return [SavedTensor(slot.name, "freed") for slot in slots[:1]]
        return [each for slot, content in held if (each := self._saved(slot, content))]

    def _saved(self, slot: Slot, content: object) -> SavedTensor | None:
        if isinstance(content, hooks.Saved):
            tensor, spoiled = content.current(), content.is_stale() or bool(content.writes)
        elif slot.hooked or not isinstance(content, Tensor):
            tensor, spoiled = None, False
        else:
            tensor = content
            spoiled = torch_private.version(tensor) > 0 and slot.failure() is not None
        if tensor is None:
            return SavedTensor(slot.name, "offloaded")
        if torch_private.is_number(tensor):
            return None
        storage = torch_private.storage_of(tensor)
        base = torch_private.base_of(tensor)
        return SavedTensor(
            slot.name,
            "overwritten" if spoiled else "intact",
            values.describe(tensor),
            None
            if storage is None
            else self._storages.setdefault(id(storage), len(self._storages)),
            values.size_in_bytes(tensor) if storage is None else storage.nbytes(),
            tensor.requires_grad and (tensor if base is None else base).grad_fn is None,
        )


def _key(node: Node, call: Call | None) -> Key:
    if is_leaf_node(node):
        return "leaf", id(node.variable)
    return ("node", node_number(node)) if call is None else ("call", call.time)


def _is_parameter(node: Node) -> bool:
    return is_leaf_node(node) and isinstance(node.variable, nn.Parameter)


def _result_of(node: Node) -> TensorInfo | None:
    outputs = torch_private.outputs_of(node)
    return _info(tuple(outputs[0][0]), *outputs[0][1:]) if outputs else None


_info = functools.lru_cache(maxsize=1024)(values.info)


def _assigned_name(place: Place) -> str | None:
    """The variable that gets this very expression's value, or that the statement updates."""
    statement, node = place.statement, place.node
    if isinstance(statement, ast.AugAssign) and node is statement:
        return ast.unparse(statement.target)
    if isinstance(statement, ast.Assign):
        if node is statement.value and not isinstance(statement.targets[0], ast.Tuple):
            return ast.unparse(statement.targets[0])
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            return ast.unparse(node.value)
    return None


def _called_name(call: Call) -> str | None:
    """`opt.step()` says more than the `addcdiv_` within it."""
    node = steps.step_of(call).node
    return f"{ast.unparse(node.func)[-40:]}()" if isinstance(node, ast.Call) else None
