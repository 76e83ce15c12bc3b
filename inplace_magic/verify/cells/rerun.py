"""Runs a cell again, on a copy of its starting state and out of IPython's sight."""

from __future__ import annotations

import ast
import contextlib
import gc
import inspect
import linecache
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import CodeType, FunctionType
from typing import cast

from IPython.utils.capture import capture_output

from inplace_magic.capture import is_checking
from inplace_magic.options import Options
from inplace_magic.render.diff import apply_edits
from inplace_magic.report import Edit, Report, Source
from inplace_magic.run.program import Failure
from inplace_magic.run.watcher import last_report, remember
from inplace_magic.source import lookup
from inplace_magic.source.cells import MAGIC, line_map, magic_call
from inplace_magic.source.lookup import Document, codes_in
from inplace_magic.verify import side_values
from inplace_magic.verify.cells.sealed import RunControl, call_sealed
from inplace_magic.verify.cells.snapshot import StartingState
from inplace_magic.verify.observed import ObservedRun
from inplace_magic.verify.origins import Edits
from inplace_magic.verify.rerunner import Rerunner
from inplace_magic.verify.runs import Order, RunResult, StopRule, Unverifiable
from inplace_magic.verify.sandbox import landlock
from inplace_magic.verify.sandbox.confining import Gates, confined_in_kernel
from inplace_magic.verify.sandbox.workspace import Workspace

FILENAME = "<inplace-magic verification>"
# Most cells end within this many backwards of their fault, and then their end is compared too.
AFTER_FAULT = 200


class _Stopped(BaseException):
    """Ends a run of the cell that has shown enough."""


def stop_rule_for(report: Report, ran_through: bool) -> StopRule:
    """For the reference run. It goes as far as the cell did, unless the user lost patience."""
    latest = 2 * report.backwards + AFTER_FAULT
    if ran_through or any(error.traits.raises for error in report.errors):
        return StopRule(latest, 1, earliest=report.backwards + 1, after=AFTER_FAULT)
    return StopRule(latest, max(len(report.errors), 1), after=AFTER_FAULT)


class CellRerunner(Rerunner):
    """Runs one cell, each time on a fresh copy of the same snapshot."""

    subject = "cell"

    def __init__(
        self,
        start: StartingState,
        options: Options,
        stop: StopRule,
        workspace: Workspace,
        control: RunControl,
    ) -> None:
        if is_checking():
            raise Unverifiable("an enclosing check is running, so no run would be plain PyTorch")
        super().__init__(options, stop, workspace)
        self._shell, self._typed, self._start = start.shell, start.typed, start
        self._control = control
        start.add_what_the_cell_made()

    def _run(self, order: Order, edits: Edits) -> RunResult:
        with contextlib.ExitStack() as undo:
            if latest := last_report():
                undo.callback(remember, latest)
            code = self._compiled(self._edited(edits, undo), undo)
            output = undo.enter_context(capture_output())
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            self._start.move_to_disk(self._workspace.folder / "start")
            order = replace(order, scratch=self._workspace.for_next_run())
            gates = {}
            if order.scratch:  # around the copies too, whose finalizers run when they are dropped
                gates = undo.enter_context(confined_in_kernel(order.scratch))
            else:
                undo.callback(gc.collect)  # or these copies would last into the next run
            result = self._observed(order, code, f"run {self._workspace.runs}, {edits}", gates)
        if doubts := self._start.doubts:
            raise Unverifiable(doubts[0])
        if result.doubt:
            raise Unverifiable(result.doubt)
        result.side_values |= side_values.printed(output.stdout)
        return result

    def _observed(self, order: Order, code: CodeType, doing: str, gates: Gates) -> RunResult:
        namespace = self._start.namespace

        def stop() -> None:
            run.add_variables(self._start.present_values())
            raise _Stopped

        def run_through() -> None:
            enter_thread()
            failure = None
            run.start(run_through.__code__, namespace)
            try:
                try:
                    with self._control.running(code, doing, run.result):
                        exec(code, namespace)
                except _Stopped:
                    pass
                except (Exception, SystemExit) as error:
                    failure = Failure.of(error)
                run.add_variables(self._start.present_values())
            finally:
                run.finish(failure)

        run = ObservedRun(order, stop)
        with self._start.staged() as enter_thread:
            for name, value in namespace.items():  # such as `remove`, from `os`
                namespace[name] = gates.get(id(value), value)
            try:
                if order.scratch and landlock.is_available():
                    call_sealed(run_through, order.scratch, self._control)
                else:
                    run_through()
            finally:
                run.abandon()
        return run.result

    def _edited(self, edits: Edits, undo: contextlib.ExitStack) -> str:
        """Gives the cell's text. The edits of other sources hold until they are undone."""
        typed = self._typed
        for text, changes in edits.by_source.items():
            if text.path is None and text.text.strip() == self._typed.strip():
                typed = apply_edits(text.text, changes)
            else:
                self._patch(text, changes, undo)
        return typed

    def _compiled(self, typed: str, undo: contextlib.ExitStack) -> CodeType:
        python = self._shell.transform_cell(typed)
        tree = self._shell.transform_ast(ast.parse(python, FILENAME))
        tree.body = [each for each in tree.body if magic_call(ast.unparse(each))[:1] != (MAGIC,)]
        code = _compile(tree, FILENAME)
        if code.co_flags & inspect.CO_COROUTINE:
            raise Unverifiable("a cell with a top-level `await` cannot be run again from here")
        cell = Document(FILENAME, Source("the cell", typed), python, line_map(typed, python))
        _show_as(cell, lambda running: running.co_filename == FILENAME, undo)
        linecache.cache[FILENAME] = len(python), None, python.splitlines(True), FILENAME
        undo.callback(linecache.cache.pop, FILENAME, None)
        return code

    def _patch(self, text: Source, edits: Sequence[Edit], undo: contextlib.ExitStack) -> None:
        """Give the functions that were compiled from this text the code of its edited form."""
        own: dict[FunctionType, Document] = {}
        for function in self._start.functions:
            document = lookup.document_of(function.__code__)
            if document and document.source.text.strip() == text.text.strip():
                own[function] = document
        if not own or not all(_can_be_patched(next(iter(own.values())), edit) for edit in edits):
            raise Unverifiable(
                f"the edit is to code in {text.label} that has already run: apply it and run that"
            )
        edited = replace(text, text=apply_edits(text.text, edits))
        before, after = text.text, edited.text
        shown = Document(f"{text.label}, edited", edited)
        if not text.path:  # a cell, which may have magics
            before, after = map(self._shell.transform_cell, (before, after))
            shown = replace(shown, compiled=after, typed_lines=line_map(edited.text, after))
        filename = next(iter(own)).__code__.co_filename
        old, new = (list(codes_in(_compile(python, filename))) for python in (before, after))
        added = {each.co_qualname for each in new} - {each.co_qualname for each in old}
        if any("<" not in name for name in added):
            raise Unverifiable(f"the edit adds a method in {text.label}: apply it and run that")
        new_ids = set(map(id, new))
        _show_as(shown, lambda running: id(running) in new_ids, undo)
        for function in own:
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _counterpart(function.__code__, old, new)


def _show_as(
    document: Document, is_its_code: Callable[[CodeType], bool], undo: contextlib.ExitStack
) -> None:
    def resolve(code: CodeType) -> Document | None:
        return document if is_its_code(code) else None

    lookup.resolvers.append(resolve)
    undo.callback(lookup.resolvers.remove, resolve)


def _can_be_patched(document: Document, edit: Edit) -> bool:
    """A constructor has done its work, like a line outside any function."""
    around = [
        node.name
        for node in document.parents
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        if node.lineno < edit.line <= (node.end_lineno or 0)
    ]
    return bool(around) and not ("__init__" in around and "inplace" in edit.text.casefold())


def _compile(python: str | ast.Module, filename: str) -> CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return cast(CodeType, compile(python, filename, "exec", flags, dont_inherit=True))


def _counterpart(code: CodeType, old: list[CodeType], new: list[CodeType]) -> CodeType:
    before = [each for each in old if each.co_qualname == code.co_qualname]
    after = [each for each in new if each.co_qualname == code.co_qualname]
    for one, other in zip(before, after, strict=False):
        if (one.co_firstlineno, other.co_freevars) == (code.co_firstlineno, code.co_freevars):
            return other
    raise Unverifiable(f"`{code.co_qualname}` cannot be given the edited code while it is in use")
