"""Runs a cell again, on a copy of its starting state and out of IPython's sight."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from IPython.utils.capture import capture_output

from inplace_magic.capture import is_checking
from inplace_magic.code import source
from inplace_magic.code.cell_text import MAGIC, line_map, magic_call
from inplace_magic.options import Options
from inplace_magic.programs.failure import Failure
from inplace_magic.render.diff import apply_edits
from inplace_magic.report import Source
from inplace_magic.verify.cells.control import RunControl
from inplace_magic.verify.cells.patching import patched
from inplace_magic.verify.cells.snapshot import Snapshot
from inplace_magic.verify.observed import ObservedRun
from inplace_magic.verify.origins import Edits
from inplace_magic.verify.rerunner import Rerunner
from inplace_magic.verify.runs import Order, RunResult, StopRule, Unverifiable
from inplace_magic.verify.values import side_values
from inplace_magic.watcher import remember, remembered_report

FILENAME = "<inplace-magic verification>"
# Most cells end within this many backwards of their fault, and then their end is compared too.
AFTER_FAULT = 200


class _Stopped(BaseException):
    """Ends a run of the cell that has shown enough."""


class CellRerunner(Rerunner):
    """Runs one cell, each time on a fresh copy of the same snapshot."""

    subject = "cell"

    def __init__(
        self,
        shell: Any,
        typed: str,
        options: Options,
        start: Snapshot,
        backwards: int,
        folder: Path,
        control: RunControl,
    ) -> None:
        """`backwards` is how many the cell's own run had."""
        if is_checking():
            raise Unverifiable("an enclosing check is running, so no run would be plain PyTorch")
        stop = StopRule(2 * backwards + AFTER_FAULT, 1, earliest=backwards + 1, after=AFTER_FAULT)
        super().__init__(options, stop, folder)
        self._shell, self._typed, self._start = shell, typed, start
        self._control = control
        self._functions = start.add_what_the_cell_made().functions + start.functions
        self.runs = 0

    def _run(self, order: Order, edits: Edits, purpose: str) -> RunResult:
        with contextlib.ExitStack() as undo:
            if latest := remembered_report():
                undo.callback(remember, latest)
            typed = undo.enter_context(self._edited(edits))
            code = undo.enter_context(self._compiled(typed))
            output = undo.enter_context(capture_output())
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            doubts = undo.enter_context(self._start.staged())
            self.runs += 1
            result = self._observed(order, code, f"run {self.runs}, {purpose}")
        if doubts:
            raise Unverifiable(doubts[0])
        result.side_values |= side_values.printed(output.stdout)
        return result

    def _observed(self, order: Order, code: CodeType, doing: str) -> RunResult:
        namespace = self._start.namespace

        def add_variables() -> None:
            run.add_variables(self._start.present_values())

        def stop() -> None:
            add_variables()
            raise _Stopped

        run, failure = ObservedRun(order, _execute.__code__, namespace, stop), None
        run.start()
        try:
            try:
                with self._control.running(code, doing, run.result):
                    _execute(code, namespace)
            except _Stopped:
                pass
            except (Exception, SystemExit) as error:
                failure = Failure.of(error)
            add_variables()
        finally:
            result = run.finish(failure)
        return result

    @contextlib.contextmanager
    def _edited(self, edits: Edits) -> Iterator[str]:
        """Gives the cell's text. The edits of other sources hold until the block ends."""
        typed = self._typed
        with contextlib.ExitStack() as undo:
            for text, changes in edits.items():
                if text.path is None and text.text.strip() == self._typed.strip():
                    typed = apply_edits(text.text, changes)
                else:
                    functions, to_python = self._functions, self._shell.transform_cell
                    undo.enter_context(patched(text, changes, functions, to_python))
            yield typed

    @contextlib.contextmanager
    def _compiled(self, typed: str) -> Iterator[CodeType]:
        python = self._shell.transform_cell(typed)
        tree = self._shell.transform_ast(ast.parse(python, FILENAME))
        tree.body = [each for each in tree.body if magic_call(ast.unparse(each))[:1] != (MAGIC,)]
        code = compile(tree, FILENAME, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        if code.co_flags & inspect.CO_COROUTINE:
            raise Unverifiable("a cell with a top-level `await` cannot be run again from here")
        cell = source.Document(FILENAME, Source("the cell", typed), python, line_map(typed, python))

        def resolve(each: CodeType) -> source.Document | None:
            if each.co_filename == FILENAME:
                return cell
            return None

        source.resolvers.append(resolve)
        linecache.cache[FILENAME] = len(python), None, python.splitlines(True), FILENAME
        try:
            yield code
        finally:
            source.resolvers.remove(resolve)
            linecache.cache.pop(FILENAME, None)


def _execute(code: CodeType, namespace: dict[str, Any]) -> None:
    exec(code, namespace)
