"""What the entry points need of the code that they run, and the exception that has ended it."""

from __future__ import annotations

import ast
import contextlib
import errno
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, Protocol

from inplace_magic.run.watcher import is_autograd_error
from inplace_magic.source import cells, lookup

IsExplained = Callable[[BaseException], bool]
ExitCode = int | str | None  # what `sys.exit` would be given, or None after an interrupt


class Program(Protocol):
    """Code that is ready to run under a check."""

    boundary: CodeType  # of the frame just outside the program's own
    namespace: dict[str, Any]
    cells: dict[str, int]  # for a notebook, the index of each code cell that ran, by its label

    def run(self, is_explained: IsExplained) -> Failure | None:
        """Run to the end, and show any traceback. That of an explained error is short."""


@dataclass(frozen=True)
class Failure:
    """`line` is the user's innermost: the stripped text of its source, and its number."""

    summary: str
    exit_code: ExitCode
    is_autograd_error: bool
    line: tuple[str, int] | None
    label: str  # of that line's source
    was_refused: bool  # by the system, as a forbidden write or connection is

    @classmethod
    def of(cls, error: BaseException) -> Failure | None:
        """None for a `sys.exit` that means success."""
        summary, message = type(error).__name__, ""
        with contextlib.suppress(Exception):  # the user's `__str__` may be broken
            message = str(error)
        # In torch's errors, shapes and versions follow in brackets.
        if first_line := message.partition("\n")[0].partition(": [")[0]:
            summary += f": {first_line}"
        # Compiled libraries raise errors of their own, with the system's words in them.
        was_refused = isinstance(error, PermissionError) or os.strerror(errno.EACCES) in message
        code: ExitCode = 1
        if isinstance(error, KeyboardInterrupt):
            code = None
        elif isinstance(error, SystemExit):  # a parent cannot read the program's own classes
            code = int(error.code or 0) if isinstance(error.code, int | None) else message
        if code == 0:
            return None
        return cls(summary, code, is_autograd_error(error), *_innermost_line(error), was_refused)

    def __str__(self) -> str:
        return self.summary


def exit_code_of(failure: Failure | None) -> ExitCode:
    return failure.exit_code if failure else 0


def _innermost_line(error: BaseException) -> tuple[tuple[str, int] | None, str]:
    """The line, and its source's label."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if lookup.origin_of(frame.f_code.co_filename) == "user":
            document = lookup.document_of(frame.f_code)
            if document is None or not number:
                break
            line = document.source.text.strip(), document.typed_line(number)
            return line, document.source.label
    return None, ""


def run_body(shell: Any, typed: str) -> object:
    """Run all but the magic's own line, and return the value of a last expression.

    A nested `run_cell` would swallow an exception, and so let a failing cell pass.
    """
    cells.register(shell).remember(typed)
    python = shell.transform_cell(typed)
    name = shell.compile.cache(python, shell.execution_count, raw_code=typed)
    tree = shell.transform_ast(shell.compile.ast_parse(python, filename=name))
    body = tree.body[1:]
    last = None
    if body and isinstance(body[-1], ast.Expr):
        last = body.pop().value
    namespaces = shell.user_global_ns, shell.user_ns
    exec(shell.compile(ast.Module(body, []), name, "exec"), *namespaces)
    if last is None:
        return None
    return eval(shell.compile(ast.Expression(last), name, "eval"), *namespaces)
