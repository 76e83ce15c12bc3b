"""The losses and gradients of one backward, and the tensors in a run's variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from inplace_magic.capture import EndedBackward, leaves_behind, named_tensors, plain_values


class Item(NamedTuple):
    """One dense tensor to keep or to compare."""

    name: str
    tensor: Tensor
    is_gradient: bool
    leaf: Tensor | None = None  # whose gradient it is, where only that tells it from the others


@dataclass
class Items:
    """What one moment of a run has to show."""

    found: list[Item] = field(default_factory=list)
    unread: bool = False  # there was a gradient whose values cannot be read

    @property
    def has_all_gradients(self) -> bool:
        return not self.unread and any(item.is_gradient for item in self.found)

    def add(self, name: str, tensor: object, is_gradient: bool, leaf: Tensor | None = None) -> None:
        if not isinstance(tensor, Tensor):
            return
        values = plain_values(tensor)
        if values is None:
            self.unread |= is_gradient
            return
        if leaf is not None:
            leaf = plain_values(leaf)
        self.found.append(Item(name, values, is_gradient, leaf))


def receivers_of(ended: EndedBackward) -> list[Tensor]:
    """The tensors to whose `.grad` this backward added."""
    request = ended.request
    if not request.accumulates:
        return []
    if request.inputs:
        return [each for each in request.inputs if isinstance(each, Tensor)]
    return leaves_behind(request.outputs)


def of_backward(ended: EndedBackward, number: int, nested: list[Tensor]) -> Items:
    """`nested` are the receivers of the backwards inside it, which its own graph does not show."""
    items = Items()
    if ended.returned is None:
        return items
    outputs = ended.request.outputs
    for index, loss in enumerate(outputs, 1):
        name = "the loss" if len(outputs) == 1 else f"loss {index}"
        items.add(f"{name} of backward {number}", loss, False)
    for index, gradient in enumerate(ended.returned, 1):
        items.add(f"gradient {index} of backward {number}", gradient, True)
    receivers = {id(each): each for each in (*receivers_of(ended), *nested)}
    for index, leaf in enumerate(receivers.values(), 1):
        items.add(f"gradient {index} of backward {number}", leaf.grad, True, leaf)
    return items


def of_variables(variables: Mapping[str, Any]) -> Items:
    """A name can be private, or dotted, as that of another module's global is."""
    items, names = Items(), list(variables)
    # The search starts only from public identifiers.
    numbered = {f"v{index}": variables[name] for index, name in enumerate(names)}
    for path, tensor in named_tensors(numbered):
        name = re.sub(r"^v(\d+)", lambda match: names[int(match[1])], path)
        items.add(f"`{name}`", tensor, False)
        if tensor.is_leaf:
            items.add(f"the gradient of `{name}`", tensor.grad, True)
    return items
