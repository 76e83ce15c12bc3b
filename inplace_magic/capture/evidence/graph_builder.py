"""A plain picture of autograd's graph: one box for each call that the user made."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.journal import Journal
from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence.box_captions import Caption, called_name, caption_of
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.saved_tensors import SavedTensors
from inplace_magic.capture.evidence.tensor_info import describe, describe_result
from inplace_magic.capture.torch_api import nodes
from inplace_magic.capture.torch_api.nodes import Node, is_leaf_node, node_number
from inplace_magic.code.source import Document
from inplace_magic.report import Box, Graph

BoxKind = Literal["op", "write", "backward"]
# What a box stands for: a leaf by its id, a call or a backward by its time, a node by its number.
_Key = tuple[Literal["leaf", "call", "backward", "node"], int]


class GraphBuilder:
    """Gathers the graphs of several faults into one. It keeps numbers, and never a node."""

    def __init__(self) -> None:
        self.documents: dict[str, Document] = {}  # those that the boxes cite
        self._boxes: list[Box] = []
        self._truncated = False
        self._ids: dict[_Key, int] = {}
        self._ids_by_node: dict[int, int] = {}
        self._captions: dict[Site, Caption] = {}
        self._saved = SavedTensors()

    def build(self) -> Graph | None:
        return Graph(tuple(self._boxes), self._truncated) if self._boxes else None

    def add_graph(
        self, roots: Sequence[Node | None], journal: Journal | None, names: Names
    ) -> None:
        room = graph.MAX_NODES - len(self._ids_by_node)
        calls = graph.walk(roots, journal, limit=room)
        self._truncated |= len(calls) >= room
        keys = {node: _key(node, call) for node, call in calls.items()}
        groups: dict[_Key, list[Node]] = {}
        for node in sorted(calls, key=_forward_order):
            # A parameter is listed in the box of the op that uses it.
            has_own_box = not _is_parameter(node) or node in roots
            if has_own_box and keys[node] not in self._ids:
                groups.setdefault(keys[node], []).append(node)
        for box_id, key in enumerate(groups, len(self._boxes)):
            self._ids[key] = box_id
        for node in graph.inner_nodes(calls):
            self._ids_by_node[node_number(node)] = self._ids[keys[node]]
        for key, group in groups.items():
            if is_leaf_node(group[0]):
                self._boxes.append(self._input(key, group[0].variable, names))
            else:
                self._append(self._op(key, group, calls[group[-1]], keys, names))

    def add_call(
        self, call: Call, kind: BoxKind, names: Names, roots: Iterable[Node | None] = ()
    ) -> int:
        """The call's box, which is made now if it has no node in the graphs so far."""
        key: _Key = ("backward", call.time) if kind == "backward" else ("call", call.time)
        if key not in self._ids:
            self._ids[key] = len(self._boxes)
            box = self._box_at(call, self._ids[key], kind, names)
            op = box.op if kind == "op" else called_name(call) or box.op
            inputs = _distinct(self._of_root(root) for root in roots if root is not None)
            self._boxes.append(dataclasses.replace(box, op=op, inputs=inputs))
        return self._ids[key]

    def amend(self, box: int, **fields: Any) -> None:
        self._boxes[box] = dataclasses.replace(self._boxes[box], **fields)

    def of_call(self, call: Call) -> int | None:
        return self._ids.get(("call", call.time))

    def of_node(self, number: int) -> int | None:
        return self._ids_by_node.get(number)

    def _of_root(self, node: Node) -> int | None:
        if is_leaf_node(node):
            return self._ids.get(_key(node, None))
        return self.of_node(node_number(node))

    def _append(self, box: Box) -> None:
        """Of the ops behind `y = model(x)`, only the last one yields `y`."""
        if self._boxes and self._boxes[-1].variable and _where(self._boxes[-1]) == _where(box):
            self._boxes[-1] = dataclasses.replace(self._boxes[-1], variable=None)
        self._boxes.append(box)

    def _input(self, key: _Key, leaf: Tensor, names: Names) -> Box:
        return Box(self._ids[key], "input", "input", variable=names.of(leaf), tensor=describe(leaf))

    def _op(
        self, key: _Key, group: list[Node], call: Call | None, keys: dict[Node, _Key], names: Names
    ) -> Box:
        last = group[-1]
        if call is None:
            box = Box(self._ids[key], "op", nodes.op_name(last).lower())
        else:
            box = self._box_at(call, self._ids[key], "op", names)
        inputs = []
        parameters = []
        saved = []
        for node in group:
            saved += self._saved.of(node)
            for child in nodes.children(node):
                if child in keys and keys[child] != key:
                    inputs.append(self._ids.get(keys[child]))
                if _is_parameter(child):
                    parameters.append(names.of(child.variable) or "parameter")
        return dataclasses.replace(
            box,
            inputs=_distinct(inputs),
            tensor=describe_result(last),
            node=nodes.short_name(last),
            parameters=tuple(dict.fromkeys(parameters)),
            saved=tuple(saved),
        )

    def _box_at(self, call: Call, box_id: int, kind: BoxKind, names: Names) -> Box:
        """A box with all that the call's place tells."""
        caption = self._captions.get(call.site)
        if caption is None:
            caption = self._captions[call.site] = caption_of(call.site, names)
            self.documents.update((document.key, document) for document, _ in caption.cited)
        cited = [(document.key, line) for document, line in caption.cited]
        source, line = cited.pop() if cited else (None, None)
        iteration: tuple[int, ...] = ()
        if call.counts:  # a call during backward has none
            iteration = tuple(call.counts[index] for index in caption.loops)
        return Box(
            box_id,
            kind,
            caption.op,
            variable=caption.variable,
            module=caption.module,
            source=source,
            line=line,
            callers=tuple(cited),
            iteration=iteration,
        )


def _key(node: Node, call: Call | None) -> _Key:
    if is_leaf_node(node):
        return "leaf", id(node.variable)
    if call is None:
        return "node", node_number(node)
    return "call", call.time


def _forward_order(node: Node) -> int:
    return -1 if is_leaf_node(node) else node_number(node)


def _is_parameter(node: Node) -> bool:
    return is_leaf_node(node) and isinstance(node.variable, nn.Parameter)


def _where(box: Box) -> tuple[object, ...]:
    return box.source, box.line, box.callers, box.iteration


def _distinct(box_ids: Iterable[int | None]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(each for each in box_ids if each is not None))
