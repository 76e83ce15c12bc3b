"""A plain picture of autograd's graph: one box for each call that the user made."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.journal import Journal
from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence import outline
from inplace_magic.capture.evidence.box_captions import Caption, called_name, caption_of
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.outline import Piece, Strand
from inplace_magic.capture.evidence.parameters import ParameterIndex
from inplace_magic.capture.evidence.saved_tensors import SavedTensors
from inplace_magic.capture.evidence.tensor_info import describe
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
        behind = graph.walk(roots, journal, limit=room)
        self._truncated |= len(behind) >= room
        leaves, parameters, inputs = ParameterIndex(), {}, {}
        for node in filter(is_leaf_node, behind):
            leaf = node.variable
            # A parameter is listed in the box of the op that uses it.
            if isinstance(leaf, nn.Parameter):
                parameters[leaves.number(leaf)] = str(names.of(leaf) or "parameter")
            if not isinstance(leaf, nn.Parameter) or node in roots:
                inputs[leaves.number(leaf)] = self._add_input(leaf, names)
        strands = outline.copy_of(behind, leaves)
        for node, strand in strands.items():
            strand.saved = self._saved.of(node)
        self.add_strands(strands.values(), names, parameters, inputs)

    def add_strands(
        self,
        strands: Iterable[Strand],
        names: Names,
        parameters: Mapping[int, str],
        inputs: Mapping[int, int],
    ) -> None:
        """A box for each call that has none. A leaf is a named parameter, or has an input box."""
        new: list[Piece] = []
        for piece in outline.by_call(strands):
            key: _Key = (
                ("call", piece.call.time) if piece.call else ("node", piece.strands[0].number)
            )
            if key not in self._ids:
                self._ids[key] = len(self._boxes) + len(new)
                new.append(piece)
            self._ids_by_node.update((strand.number, self._ids[key]) for strand in piece.strands)
        for piece in new:
            last = piece.strands[-1]
            box = Box(len(self._boxes), "op", last.op)
            if piece.call:
                box = self._box_at(piece.call, box.id, "op", names)
            taken = [self.of_strand(strand) for strand in piece.inputs]
            box = dataclasses.replace(
                box,
                inputs=_distinct([*taken, *map(inputs.get, piece.leaves)]),
                tensor=last.result,
                node=last.node,
                parameters=tuple(dict.fromkeys(filter(None, map(parameters.get, piece.leaves)))),
                saved=tuple(tensor for strand in piece.strands for tensor in strand.saved),
            )
            self._append(box)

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

    def join(self, earlier: int, later: int) -> None:
        self.amend(later, inputs=(*self._boxes[later].inputs, earlier))

    def of_call(self, call: Call) -> int | None:
        return self._ids.get(("call", call.time))

    def of_node(self, number: int) -> int | None:
        return self._ids_by_node.get(number)

    def of_strand(self, strand: Strand) -> int | None:
        """By its call if it has one, since two threads can give their nodes the same number."""
        return self.of_call(strand.call) if strand.call else self.of_node(strand.number)

    def _of_root(self, node: Node) -> int | None:
        if is_leaf_node(node):
            return self._ids.get(("leaf", id(node.variable)))
        return self.of_node(node_number(node))

    def _add_input(self, leaf: Tensor, names: Names) -> int:
        box = self._ids.setdefault(("leaf", id(leaf)), len(self._boxes))
        if box == len(self._boxes):
            name = names.of(leaf)
            self._boxes.append(Box(box, "input", "input", (), name and str(name), describe(leaf)))
        return box

    def _append(self, box: Box) -> None:
        """Of the ops behind `y = model(x)`, only the last one yields `y`."""
        if self._boxes and self._boxes[-1].variable and _where(self._boxes[-1]) == _where(box):
            self._boxes[-1] = dataclasses.replace(self._boxes[-1], variable=None)
        self._boxes.append(box)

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


def _where(box: Box) -> tuple[object, ...]:
    return box.source, box.line, box.callers, box.iteration


def _distinct(box_ids: Iterable[int | None]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(each for each in box_ids if each is not None))
