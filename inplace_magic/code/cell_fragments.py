"""Code that another magic compiles from part of a cell, such as the body of `%%time`.

All of it shares a few file names, like `<timed exec>`, and none of it is in `linecache`. So a
code object is traced to its cell by compiling the candidates again and comparing.
"""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from inplace_magic.code.cell_text import Transform, line_map, magic_call
from inplace_magic.code.running_code import codes_in
from inplace_magic.code.source import split_lines

FILENAMES = {
    "time": ("<timed exec>", "<timed eval>"),
    "timeit": ("<magic-timeit>",),
    "prun": ("<string>",),
    "capture": (),  # it runs its body as a cell of its own, outside the history
}
_TIMEIT_OPTIONS = re.compile(r"^(\s*-[nrp]\s*\d+|\s*-[tcqo]+\b)*\s*")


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
