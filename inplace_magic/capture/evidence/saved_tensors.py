"""What a node keeps for backward, as plain data for the report's graph."""

from __future__ import annotations

from torch import Tensor

from inplace_magic.capture.evidence.tensor_info import describe
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.packed import PackedRecord
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.slots import CUSTOM_FUNCTION_SLOT, Slot, slots_of
from inplace_magic.report import SavedTensor


class SavedTensors:
    """Describes the nodes of one graph, and gives tensors that share memory the same number."""

    def __init__(self) -> None:
        self._storage_numbers: dict[int, int] = {}

    def of(self, node: Node) -> list[SavedTensor]:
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
        storage = tensors.storage_of(tensor)
        if storage is None:
            number = None
            size = values.size_in_bytes(tensor)
        else:
            number = self._storage_numbers.setdefault(id(storage), len(self._storage_numbers))
            size = storage.nbytes()
        return SavedTensor(
            name,
            "overwritten" if spoiled else "intact",
            describe(tensor),
            number,
            size,
            parameter=tensors.is_or_views_leaf(tensor),
        )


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
