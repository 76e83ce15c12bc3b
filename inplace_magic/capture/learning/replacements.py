"""The lines that took a parameter out of a module, and put others in its place."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence.variables import parameters_in
from inplace_magic.capture.torch_api.frames import members_of
from inplace_magic.source.names import AccessPath

MAX_PARAMETERS = 10_000


@dataclass(eq=False)
class Replacement:
    """One assignment to an attribute of a module."""

    call: Call
    newcomers: list[weakref.ref[Tensor]]  # those that no optimizer is known to step
    module: weakref.ref[nn.Module]
    name: str
    gets_gradients: bool = False  # unlike a target network that is renewed

    def look_for_gradients(self) -> None:
        module = None if self.gets_gradients else self.module()
        if module is not None:
            occupants = _parameters_of(_member(module, self.name)).values()
            self.gets_gradients = any(x.is_leaf and x.grad is not None for x in occupants)

    @property
    def leaves_one_out(self) -> bool:
        """One that has died was replaced in turn."""
        alive = (reference() for reference in self.newcomers)
        return self.gets_gradients and any(each is None or each.requires_grad for each in alive)

    def note_stepped(self, parameters: Iterable[Tensor]) -> None:
        stepped = set(map(id, parameters))
        self.newcomers = [each for each in self.newcomers if id(each()) not in stepped]


class Replacements:
    """By the parameter that was taken out. It holds every tensor weakly."""

    def __init__(self) -> None:
        self.count = 0
        self._by_id: dict[int, tuple[weakref.ref[Tensor], Replacement]] = {}

    def before_registration(
        self, module: nn.Module, name: str, new: Any, place: Callable[[str], Call]
    ) -> None:
        old = _member(module, name)
        if old is None or len(self._by_id) >= MAX_PARAMETERS:
            return
        before, after = _parameters_of(old), _parameters_of(new)
        gone = before.keys() - after.keys()
        newcomers = [weakref.ref(after[key]) for key in after.keys() - before.keys()]
        if not (gone and newcomers):
            return
        self.count += 1
        for key in after:
            self._by_id.pop(key, None)  # it has been put back
        replacement = Replacement(place("replace"), newcomers, weakref.ref(module), name)
        by_id = self._by_id
        for key in gone:
            reference = weakref.ref(before[key], lambda _, key=key: by_id.pop(key, None))  # type: ignore[misc]
            by_id[key] = reference, replacement

    def of(self, parameter: Tensor | None) -> Replacement | None:
        entry = self._by_id.get(id(parameter))
        return None if entry is None else entry[1]

    def forget(self, *tensors: Tensor) -> None:
        """Drop every weak reference to these tensors."""
        for tensor in tensors:
            self._by_id.pop(id(tensor), None)
        for _, replacement in list(self._by_id.values()):
            kept = [ref for ref in replacement.newcomers if all(ref() is not x for x in tensors)]
            replacement.newcomers[:] = kept

    def clear(self) -> None:
        self._by_id.clear()


def _member(module: nn.Module, name: str) -> Any:
    members = members_of(module)
    return members.modules.get(name, members.parameters.get(name))


def _parameters_of(member: Any) -> dict[int, Tensor]:
    if isinstance(member, Tensor):
        return {id(member): member}
    if not isinstance(member, nn.Module):
        return {}
    return {id(each): each for _, each in parameters_in([(AccessPath(), member)])}
