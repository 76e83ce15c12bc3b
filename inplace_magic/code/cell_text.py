"""From a cell as typed to the Python that IPython compiles, and from its lines back again."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Callable

from inplace_magic.code.source import split_lines

MAGIC = "autograd_check"
# Bodies that tell the magic that IPython is running the cell itself.
BEGIN = "the lines below"
END = "the lines above"

Transform = Callable[[str], str]

_CALL = re.compile(r"get_ipython\(\)\.run_(?:cell|line)_magic(\(.*\))\s*$")
_RETURNS_REPORT = re.compile(r"(^|\s)(-q?oq?|--output)(\s|$)")


def magic_call(line: str) -> tuple[str, ...]:
    """The name, the arguments and any body of the magic that this compiled line calls."""
    found = _CALL.search(line)
    if found is None:
        return ()
    try:
        parts = ast.literal_eval(found[1])
    except (SyntaxError, ValueError):
        return ()
    if isinstance(parts, tuple) and all(type(part) is str for part in parts):
        return parts
    return ()


def unwrap(compiled: str, transform: Transform) -> str:
    """Put the body of a `%%autograd_check` cell after the call, for IPython to run as any other.

    That keeps `await`, the last expression, tracebacks and `%debug`. Each line keeps its number.
    """
    if not compiled.startswith("get_ipython().run_cell_magic("):
        return compiled
    call = magic_call(compiled)
    if len(call) != 3 or call[0] != MAGIC or call[2] in (BEGIN, END):
        return compiled
    _, flags, body = call
    unwrapped = _call(flags, BEGIN)
    if body.strip() and (python := transform(body)):
        padding = "\n" * (_leading_blanks(body) - _leading_blanks(python))
        unwrapped += padding + python
    if _RETURNS_REPORT.search(flags):
        unwrapped += _call(flags, END)
    return unwrapped


def line_map(typed: str, compiled: str) -> tuple[int, ...]:
    """For each compiled line, the number of the typed line that it came from."""
    lines, numbers = split_lines(typed), []
    index = max(_leading_blanks(typed) - _leading_blanks(compiled), 0)
    for text in split_lines(compiled):
        numbers.append(min(index + 1, len(lines)))
        # IPython joins a `!command` or a `%magic` that is continued with a backslash.
        rewritten = "get_ipython()" in text and not text.endswith("\\")
        while rewritten and index < len(lines) and lines[index].rstrip().endswith("\\"):
            index += 1
        index += 1
    return tuple(numbers)


def _call(flags: str, body: str) -> str:
    return f"get_ipython().run_cell_magic({MAGIC!r}, {flags!r}, {body!r})\n"


def _leading_blanks(text: str) -> int:
    return len(list(itertools.takewhile(lambda line: not line.strip(), split_lines(text))))
