"""The numbers of a run that are in no tensor: those that it prints, and those in its variables.

An edit that removes a write can change a metric and leave every gradient right. Each function
gives digests, by words that can stand in a sentence.
"""

import hashlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MOST_PRINTED = 1_000_000  # characters
MOST_ITEMS = 10_000  # of one variable
MOST_ARRAY_BYTES = 1 << 26
DEPTH = 3
SHOWN = 60  # characters of a printed line

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf\b)")
_NODE_NAME = re.compile(r"grad_fn=<\w+>")  # an edit rightly changes it


def printed(text: str) -> dict[str, str]:
    """One digest for each place in each form of line, so that a time does not hide a loss."""
    columns: dict[tuple[str, int], list[str]] = defaultdict(list)
    for line in _NODE_NAME.sub("", text[:MOST_PRINTED]).splitlines():
        form = " ".join(_NUMBER.sub("#", line).split())[:SHOWN]
        for index, number in enumerate(_NUMBER.findall(line), 1):
            columns[form, index].append(number)
    found = {}
    for (form, index), numbers in columns.items():
        found[f"number {index} in the printed line `{form}`"] = _digest(numbers)
    return found


def in_variables(variables: Mapping[str, Any]) -> dict[str, str]:
    found = {}
    for name, value in variables.items():
        if numbers := list(itertools.islice(_numbers_in(value, DEPTH), MOST_ITEMS)):
            found[f"`{name}`"] = _digest(numbers)
    return found


def is_numbers(value: object) -> bool:
    """Whether it is a float, or a list or a dict of nothing else."""
    if type(value) is dict:
        value = list(value.values())
    if type(value) is list:
        return all(type(each) is float for each in value[:MOST_ITEMS])
    return type(value) is float


def _numbers_in(value: Any, depth: int) -> Iterator[str]:
    """It asks only for types, so that none of the user's code runs."""
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in (bool, float, complex):
        yield repr(value)
    elif kind is int:
        yield hex(value)  # `repr` refuses a long one
    elif numpy and (kind is numpy.ndarray or issubclass(kind, numpy.number)):
        if value.dtype.kind in "biufc" and value.nbytes <= MOST_ARRAY_BYTES:
            yield hashlib.sha256(numpy.ascontiguousarray(value).data).hexdigest()
    elif depth and issubclass(kind, (dict, list, tuple)):
        for part in itertools.islice(_parts_of(value), MOST_ITEMS):
            yield from _numbers_in(part, depth - 1)


def _parts_of(container: Any) -> Iterable[Any]:
    """By the built-in's own method, since a subclass's would be the user's code."""
    if issubclass(type(container), dict):
        return dict.values(container)
    sequence: Any = list if issubclass(type(container), list) else tuple
    return sequence.__iter__(container)  # type: ignore[no-any-return]


def _digest(numbers: list[str]) -> str:
    return hashlib.sha256(" ".join(numbers).encode()).hexdigest()
