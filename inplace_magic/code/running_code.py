"""Tells whether a file still holds the code that was once compiled from it."""

from __future__ import annotations

import dis
import functools
import importlib.machinery
import sys
import warnings
from collections.abc import Hashable, Iterator
from types import CodeType

_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree, dis.opmap["BINARY_OP"]}


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of every function within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def is_outdated(code: CodeType, text: str) -> bool:
    """Whether this code is known not to come from the text that its file has now."""
    return _is_outdated(code, id(code), text)


@functools.lru_cache(maxsize=1024)
def _is_outdated(code: CodeType, identity: int, text: str) -> bool:
    """Code objects can compare equal and stand at other columns, so the identity is in the key."""
    running = _facts(code)
    for candidate in _functions_in(text).get((code.co_name, code.co_firstlineno), ()):
        if running <= _facts(candidate):
            return False
    return not _was_rewritten(code)


def _facts(code: CodeType) -> set[Hashable]:
    """Each name, operator and number, with where it stands."""
    facts: set[Hashable] = set()
    for each in dis.get_instructions(code):
        is_number = each.opname.startswith("LOAD_") and type(each.argval) in (bool, int, float)
        if each.opcode in _NAMING or is_number:
            facts.add((each.positions, repr(each.argval)))
    return facts


@functools.lru_cache(maxsize=64)
def _functions_in(text: str) -> dict[tuple[str, int], list[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):  # the user has seen them once already
            module = compile(text, "<text>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    found: dict[tuple[str, int], list[CodeType]] = {}
    for code in codes_in(module):
        found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return found


def _was_rewritten(code: CodeType) -> bool:
    """pytest, `torch.compile` and type checkers change the code, and keep its positions."""
    for name in (*code.co_names, *code.co_varnames):
        if name.startswith("@") or (name.startswith("__") and not name.endswith("__")):
            return True
    if code.co_name.startswith("torch_dynamo_"):
        return True
    for module in list(sys.modules.values()):
        attributes = getattr(module, "__dict__", {})
        if attributes.get("__file__") == code.co_filename:
            loader = attributes.get("__loader__")
            return loader is not None and type(loader) is not importlib.machinery.SourceFileLoader
    return False
