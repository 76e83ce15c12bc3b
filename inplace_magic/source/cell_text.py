"""From a cell as typed to the Python that IPython compiles, and from its lines back again.

All of it shares a few file names, like `<timed exec>`, and none of it is in `linecache`. So a
code object is traced to its cell by compiling the candidates again and comparing.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType

from inplace_magic.source.lookup import codes_in, split_lines

MAGIC = "autograd_check"
# Bodies that tell the magic that IPython is running the cell itself.
BEGIN = "the lines below"
END = "the lines above"

Transform = Callable[[str], str]

_CALL = re.compile(r"get_ipython\(\)\.run_(?:cell|line)_magic(\(.*\))\s*$")
_RETURNS_REPORT = re.compile(r"(^|\s)(-q?oq?|--output)(\s|$)")

FILENAMES = {
    "time": ("<timed exec>", "<timed eval>"),
    "timeit": ("<magic-timeit>",),
    "prun": ("<string>",),
    "capture": (),  # it runs its body as a cell of its own, outside the history
}
_TIMEIT_OPTIONS = re.compile(r"^(\s*-[nrp]\s*\d+|\s*-[tcqo]+\b)*\s*")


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


@dataclass(frozen=True)
class Fragment:
    """The Python that a magic compiles, and the line of the cell behind each of its lines."""

    magic: str
    compiled: str
    typed_lines: tuple[int, ...]

    def made(self, code: CodeType, flags: int) -> bool:
        if code.co_filename not in FILENAMES.get(self.magic, ()):
            return False
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            tree = ast.parse(self.compiled)
            if self.magic == "timeit" and code.co_qualname == "inner":
                return _is_pasted_into(tree, code)
            return any(code in codes_in(whole) for whole in _compilations(tree, flags))
        return False


def fragments(
    compiled: str, typed_lines: tuple[int, ...], transform: Transform
) -> Iterator[Fragment]:
    """The parts of a compiled cell that are handed to magics as text."""
    for text, line in zip(split_lines(compiled), typed_lines, strict=True):
        call = magic_call(text)
        if not call or call[0] not in FILENAMES:
            continue
        magic, statement = call[:2]
        if magic == "timeit":
            statement = _TIMEIT_OPTIONS.sub("", statement)
        if len(call) == 2:
            python = transform(statement)
            yield Fragment(magic, python, (line,) * len(split_lines(python)))
        # The set-up statement of `%%timeit` and its body both count their lines from 1.
        elif magic != "timeit" or not statement:
            python = transform(call[2])
            lines = tuple(line + number for number in line_map(call[2], python))
            yield Fragment(magic, python, lines)
            yield from fragments(python, lines, transform)


def _compilations(tree: ast.Module, flags: int) -> Iterator[CodeType]:
    """`%%time` compiles a last expression apart from the statements before it."""
    yield compile(tree, "", "exec", flags, dont_inherit=True)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        yield compile(ast.Module(tree.body[:-1], []), "", "exec", flags, dont_inherit=True)
        yield compile(ast.Expression(last.value), "", "eval", flags, dont_inherit=True)


def _is_pasted_into(tree: ast.Module, code: CodeType) -> bool:
    """`%timeit` pastes the statements into a function of its own, and they keep their positions."""
    positions = {position for inner in codes_in(code) for position in inner.co_positions()}
    names = {
        name
        for inner in codes_in(code)
        for name in (*inner.co_names, *inner.co_varnames, *inner.co_cellvars)
    }
    return all(
        node.id in names
        and (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) in positions
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    )
