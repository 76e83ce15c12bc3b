"""What takes the place of an object that cannot be copied as others are.

`deepcopy` gives a function with an `lru_cache` back as it is, so a cached tensor
would be the user's own.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any, NoReturn

# Python looks these up on the type, so `__getattribute__` would not see them.
_SPECIAL_METHODS = (
    "call iter next aiter anext len bool contains getitem setitem delitem enter exit "
    "setattr delattr int float index str format add radd sub rsub mul rmul truediv matmul"
)

CACHED_FUNCTION: type = type(functools.cache(len))
CacheEntry = tuple[tuple[Any, ...], dict[str, Any], Any]  # a call's arguments, keywords and result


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


class CacheTwin:
    """It starts empty, because an entry can lead back to the function itself."""

    def __init__(self, cached: Any) -> None:
        self._next_result: list[Any] = []
        original: Callable[..., Any] = cached.__wrapped__

        def recall_or_call(*arguments: Any, **keywords: Any) -> Any:
            if self._next_result:
                return self._next_result[0]
            return original(*arguments, **keywords)

        self.function: Any = functools.lru_cache(**cached.cache_parameters())(recall_or_call)
        functools.update_wrapper(self.function, original)

    def fill(self, entries: list[CacheEntry]) -> None:
        for arguments, keywords, result in entries:
            self._next_result = [result]
            self.function(*arguments, **keywords)
        self._next_result = []


def entries_of(cached: Any) -> list[CacheEntry]:
    """Oldest first. Only the garbage collector is shown them."""
    # It is shown each key and result of a bounded cache, then the cache's dict, the function, and
    # the bare object that marks keywords in a key.
    parts = gc.get_referents(cached)
    end = max(index for index, part in enumerate(parts) if type(part) is object) - 2
    parameters = cached.cache_parameters()
    pairs = list(parts[end].items())
    if parameters["maxsize"] is not None:
        links = {CACHED_FUNCTION, *map(type, parts[end].values())}
        listed = [part for part in parts[:end] if not any(part is link for link in links)]
        pairs = list(zip(listed[::2], listed[1::2], strict=True))
    return [(*_call_of(key, parameters["typed"]), result) for key, result in pairs]


def _call_of(key: Any, typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key is the arguments, a mark, each keyword's name and value, and then perhaps the types."""
    if type(key) is not tuple:
        return (key,), {}
    mark = next((index for index, part in enumerate(key) if type(part) is object), None)
    if mark is None:
        return key[: len(key) // (1 + typed)], {}
    keywords = (len(key) - 1 - mark * (1 + typed)) // (2 + typed)
    named = key[mark + 1 : mark + 1 + 2 * keywords]
    return key[:mark], dict(zip(named[::2], named[1::2], strict=True))
