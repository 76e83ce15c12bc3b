"""Finds the linear layers in a graph that was built outside a check, and so has no calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from inplace_magic.capture.evidence.outline import Piece, Strand

_PRODUCTS = {"addmm", "mm"}
_RESHAPES = {"view", "unsafeview", "unsafe_view", "_unsafe_view", "reshapealias", "reshape_alias"}


def joined(pieces: list[Piece], parameters: Mapping[int, str]) -> list[Piece]:
    """`F.linear` leaves a transpose and a product, and for a batch of sequences two reshapes."""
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
