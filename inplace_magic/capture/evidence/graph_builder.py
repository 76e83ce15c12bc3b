"""A plain picture of autograd's graph: one box for each call that the user made."""

from __future__ import annotations

import ast
import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from inplace_magic.capture.calls import graph
from inplace_magic.capture.calls.graph import Journal
from inplace_magic.capture.calls.sites import Call, Site
from inplace_magic.capture.evidence import lines, outline
from inplace_magic.capture.evidence.names import Names, describe
from inplace_magic.capture.evidence.outline import ParameterIndex, Piece, Strand
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.reads import PackedRecord
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.nodes import Node, is_leaf_node, node_number
from inplace_magic.capture.torch_api.slots import CUSTOM_FUNCTION_SLOT, Slot, slots_of
from inplace_magic.report import Box, Graph, SavedTensor
from inplace_magic.source.lookup import Document, Place

BoxKind = Literal["op", "write", "backward"]
# What a box stands for: a leaf by its id, a call or a backward by its time, a node by its number.
_Key = tuple[Literal["leaf", "call", "backward", "node"], int]

_OPERATORS = {"__getitem__": "index", "__setitem__": "assign", "data": ".data ="}
_LONGEST_CALLEE = 40
_PRODUCTS = {"addmm", "mm"}
_RESHAPES = {"view", "unsafeview", "unsafe_view", "_unsafe_view", "reshapealias", "reshape_alias"}


class GraphBuilder:
    """Gathers the graphs of several faults into one. It keeps numbers, and never a node."""

    def __init__(self) -> None:
        self.documents: dict[str, Document] = {}  # those that the boxes cite
        self._boxes: list[Box] = []
        self._truncated = False
        self._ids: dict[_Key, int] = {}
        self._ids_by_node: dict[int | None, int] = {}
        self._captions: dict[Site, tuple[Box, list[int]]] = {}
        self._storage_numbers: dict[int, int] = {}  # by id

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
            strand.saved = self._saved_by(node)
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
        for piece in _with_layers_joined(outline.by_call(strands), parameters):
            key: _Key = (
                ("call", piece.call.time) if piece.call else ("node", piece.strands[0].number)
            )
            if key not in self._ids:
                self._ids[key] = len(self._boxes) + len(new)
                new.append(piece)
            self._ids_by_node.update((strand.number, self._ids[key]) for strand in piece.strands)
        for piece in new:
            last = piece.strands[-1]
            box = Box(len(self._boxes), "op", piece.op or last.op, module=piece.module)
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

    def amend(self, box: int, inputs: Iterable[int] = (), **fields: Any) -> None:
        """The box keeps the inputs that it has, since several faults can share a backward."""
        old = self._boxes[box]
        inputs = _distinct([*old.inputs, *inputs])
        self._boxes[box] = dataclasses.replace(old, inputs=inputs, **fields)

    def of_call(self, call: Call) -> int | None:
        return self._ids.get(("call", call.time))

    def of_op(self, call: Call | None, node: int | None) -> int | None:
        """By its call if it has one, since two threads can give their nodes the same number."""
        return self.of_call(call) if call else self._ids_by_node.get(node)

    def of_strand(self, strand: Strand) -> int | None:
        return self.of_op(strand.call, strand.number)

    def _of_root(self, node: Node) -> int | None:
        if is_leaf_node(node):
            return self._ids.get(("leaf", id(node.variable)))
        return self._ids_by_node.get(node_number(node))

    def _add_input(self, leaf: Tensor, names: Names) -> int:
        box = self._ids.setdefault(("leaf", id(leaf)), len(self._boxes))
        if box == len(self._boxes):
            name = names.of(leaf)
            self._boxes.append(Box(box, "input", "input", (), name and str(name), describe(leaf)))
        return box

    def _append(self, box: Box) -> None:
        """Of the ops behind `y = model(x)`, only the last one yields `y`."""
        taken = [self._boxes[at] for at in box.inputs if at < box.id]
        for earlier in self._boxes[-1:] + taken:
            if earlier.variable and _where(earlier) == _where(box):
                self.amend(earlier.id, variable=None)
        self._boxes.append(box)

    def _box_at(self, call: Call, box_id: int, kind: BoxKind, names: Names) -> Box:
        """A box with all that the call's place tells."""
        if call.site not in self._captions:
            self._captions[call.site] = self._caption(call.site, names)
        box, loops = self._captions[call.site]
        iteration: tuple[int, ...] = ()
        if call.counts:  # a call during backward has none
            iteration = tuple(call.counts[index] for index in loops)
        return dataclasses.replace(box, id=box_id, kind=kind, iteration=iteration)

    def _caption(self, site: Site, names: Names) -> tuple[Box, list[int]]:
        """A box with what each run of a site has, and which of its loops lie in the cited lines."""
        places, cited = {}, []
        for depth, place in lines.places_of(site).items():
            if place.document:
                self.documents[place.document.key] = place.document
                places[depth] = place
                cited.append((place.document.key, place.line))
        source, line = cited.pop() if cited else (None, None)
        modules = lines.modules_of(site, names)
        box = Box(
            0,
            "op",
            _op_text(site.op),
            variable=_assigned_name(places[max(places)]) if places else None,
            module=str(modules[-1].path) if modules else "",
            source=source,
            line=line,
            callers=tuple(cited),
        )
        return box, [index for index, loop in enumerate(site.loops) if loop.depth in places]

    def _saved_by(self, node: Node) -> list[SavedTensor]:
        slots = slots_of(node)
        if slots is None:
            return [SavedTensor(CUSTOM_FUNCTION_SLOT, "freed")]
        filled = [slot for slot in slots if slot.content is not None]
        if slots and not filled:
            return [SavedTensor(slots[0].name, "freed")]
        found = []
        for slot in filled:
            tensor, spoiled = _tensor_in(slot)
            if tensor is None:
                found.append(SavedTensor(slot.name, "offloaded"))
            elif not tensors.is_number(tensor):
                found.append(self._describe(slot.name, tensor, spoiled))
        return found

    def _describe(self, name: str, tensor: Tensor, spoiled: bool) -> SavedTensor:
        """Tensors that share memory get the same number."""
        storage = tensors.storage_of(tensor)
        if storage is None:
            number = None
            size = values.size_in_bytes(tensor)
        else:
            number = self._storage_numbers.setdefault(id(storage), len(self._storage_numbers))
            size = storage.nbytes()
        extent = values.extent_of(tensor)
        is_frozen = isinstance(tensors.base_or_self(tensor), nn.Parameter)
        return SavedTensor(
            name,
            "overwritten" if spoiled else "intact",
            describe(tensor),
            number,
            size,
            parameter=tensors.is_or_views_leaf(tensor) or is_frozen,
            extent=(extent.start, extent.stop) if extent else None,
            keeps_storage=tensor.requires_grad or name.startswith("result"),
        )


def _with_layers_joined(pieces: list[Piece], parameters: Mapping[int, str]) -> list[Piece]:
    """For a graph that was built outside a check, and so has no calls.

    `F.linear` leaves a transpose and a product, and for a batch of sequences two reshapes.
    """
    loose = [piece.strands[0] for piece in pieces if piece.call is None]
    users = Counter(earlier for piece in pieces for earlier in piece.inputs)
    only_user = {earlier: strand for strand in loose for earlier in strand.inputs}
    only_user = {earlier: user for earlier, user in only_user.items() if users[earlier] == 1}
    layer_of: dict[Strand, Piece] = {}
    for strand in loose:
        if parts := _parts_of_layer(strand, only_user):
            names = (parameters.get(leaf, "") for part in parts for leaf in part.leaves)
            layer = Piece(parts, "linear", max(names).rpartition(".")[0])
            layer_of.update(dict.fromkeys(parts, layer))
    found = []
    for piece in pieces:
        layer = layer_of.get(piece.strands[0], piece)
        if layer.strands[-1] is piece.strands[-1]:
            found.append(layer)
    return found


def _parts_of_layer(transpose: Strand, only_user: Mapping[Strand, Strand]) -> list[Strand]:
    """Oldest first. Empty unless this is the transpose of a weight, which a product takes."""
    product = only_user.get(transpose)
    if transpose.op != "t" or not transpose.leaves or not product or product.op not in _PRODUCTS:
        return []
    parts = [transpose, product]
    after = only_user.get(product)
    if after and _is_its_reshape(after, product) and after.result and len(after.result.shape) > 2:
        before = (given for given in product.inputs if only_user.get(given) is product)
        parts += [after, *(given for given in before if _is_its_reshape(given, product))]
    return sorted(parts, key=lambda strand: strand.number)


def _is_its_reshape(strand: Strand, product: Strand) -> bool:
    """The nodes of one call are numbered in a row."""
    return strand.op in _RESHAPES and -2 <= strand.number - product.number <= 1


def _where(box: Box) -> tuple[object, ...]:
    return box.source, box.line, box.callers, box.iteration


def _distinct(box_ids: Iterable[int | None]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(each for each in box_ids if each is not None))


def called_name(call: Call) -> str | None:
    """`opt.step()` says more than the `addcdiv_` within it."""
    node = lines.locate(call).node
    if not isinstance(node, ast.Call):
        return None
    return f"{ast.unparse(node.func)[-_LONGEST_CALLEE:]}()"


def _op_text(op: str) -> str:
    if op in _OPERATORS:
        return _OPERATORS[op]
    return op.strip("_") if "__" in op else op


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


def has_spoiled_tensor(node: Node) -> bool:
    return any(_tensor_in(slot)[1] for slot in slots_of(node) or ())


def _tensor_in(slot: Slot) -> tuple[Tensor | None, bool]:
    """The tensor, unless the user's hook has taken it away, and whether it is spoiled."""
    content = slot.content
    if isinstance(content, PackedRecord):
        return content.current(), content.is_stale() or bool(content.writes)
    if slot.hooked or not isinstance(content, Tensor):
        return None, False
    return content, tensors.version(content) > 0 and slot.failure() is not None
