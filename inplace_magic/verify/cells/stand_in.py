"""Takes the place of an object that cannot be copied, and notes whether a run needed it."""

from __future__ import annotations

from typing import Any, NoReturn

# Python looks these up on the type, so `__getattribute__` would not see them.
_SPECIAL_METHODS = (
    "call iter next aiter anext len bool contains getitem setitem delitem enter exit "
    "setattr delattr int float index str format add radd sub rsub mul rmul truediv matmul"
)


class StandIn:
    """Any use of it raises, and is added to `uses` in case the cell catches that."""

    __slots__ = ("_kind", "_reason", "_uses")

    def __init__(self, kind: type, reason: str, uses: list[str]) -> None:
        for name, value in (("_kind", kind), ("_reason", reason), ("_uses", uses)):
            object.__setattr__(self, name, value)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # so that `isinstance` answers as it did
            return object.__getattribute__(self, "_kind")
        return _refuse(self)


def _refuse(self: StandIn, *_arguments: object, **_keywords: object) -> NoReturn:
    reason = object.__getattribute__(self, "_reason")
    object.__getattribute__(self, "_uses").append(reason)
    raise RuntimeError(reason)


for _name in _SPECIAL_METHODS.split():
    setattr(StandIn, f"__{_name}__", _refuse)
