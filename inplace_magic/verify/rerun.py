"""Runs a cell again, on a copy of its starting state and out of IPython's sight."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from IPython.utils.capture import capture_output

from inplace_magic.capture import is_checking
from inplace_magic.code import source
from inplace_magic.code.cell_text import MAGIC, line_map, magic_call
from inplace_magic.options import Options
from inplace_magic.render.diff import apply_edits
from inplace_magic.report import Report, Source
from inplace_magic.trace import Trace
from inplace_magic.verify.coverage import EditCoverage
from inplace_magic.verify.origins import Edits
from inplace_magic.verify.outcome import Outcome
from inplace_magic.verify.patching import patched
from inplace_magic.verify.reachable import Unverifiable
from inplace_magic.verify.snapshot import Snapshot
from inplace_magic.watcher import Watcher, remember, remembered_report

FILENAME = "<inplace-magic verification>"


@dataclass
class RunResult:
    """What one more run of the cell gave. Only a checked run has a report and a trace."""

    outcome: Outcome
    error: str = ""  # what the cell raised
    report: Report | None = None
    trace: Trace | None = None


class Rerunner:
    """Runs one cell as often as asked, each time from the same snapshot."""

    def __init__(self, shell: Any, typed: str, options: Options, start: Snapshot) -> None:
        if is_checking():
            raise Unverifiable("an enclosing check is running, so no run would be plain PyTorch")
        self._shell, self._typed, self._options, self._start = shell, typed, options, start
        self._functions = start.add_imports().functions + start.functions
        self.runs = 0

    def reference(self) -> RunResult:
        """As written, with each saved tensor cloned."""
        return self._check(self._typed, replace(self._options, deep=True, keep_going=True))

    def plain(self, edits: Edits) -> RunResult:
        with self._edited(edits) as typed:
            return self._run(typed, None)

    def checked(self, edits: Edits) -> RunResult:
        """Under a check that stops where PyTorch would."""
        with self._edited(edits) as typed:
            return self._check(typed, replace(self._options, keep_going=False))

    def unreached(self, edits: Edits) -> str | None:
        """The place of an edit whose new lines the cell does not run, if there is one."""
        coverage = EditCoverage(edits)
        if coverage.missed():
            with self._edited(edits) as typed:
                self._run(typed, None, coverage)
        return coverage.missed()

    def _check(self, typed: str, options: Options) -> RunResult:
        traces: list[Trace] = []
        namespace, latest = self._start.namespace, remembered_report()
        watcher = Watcher(
            options, boundary=_execute.__code__, namespace=namespace, on_trace=traces.append
        )
        try:
            return replace(self._run(typed, watcher), trace=traces[0])
        finally:
            if latest is not None:
                remember(latest)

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

    def _run(
        self, typed: str, watcher: Watcher | None, coverage: EditCoverage | None = None
    ) -> RunResult:
        self.runs += 1
        result, namespace = RunResult(Outcome()), self._start.namespace
        with self._start.staged() as stage, self._compiled(typed) as code, _silence():
            with coverage.tracing() if coverage else result.outcome.recording():
                result.error = self._try(code, watcher)
            if watcher:
                result.report = watcher.report
            names = (name for name in self._start.names if name in namespace)
            result.outcome.add_variables({name: namespace[name] for name in names})
        if stage.doubts:
            raise Unverifiable(stage.doubts[0])
        return result

    def _try(self, code: CodeType, watcher: Watcher | None) -> str:
        if watcher:
            watcher.start()
        try:
            _execute(code, self._start.namespace)
        except (Exception, SystemExit) as error:
            if isinstance(error, NameError) and error.name:
                name, why = error.name, self._start.uncopied.get(error.name)
                if why:
                    raise Unverifiable(f"`{name}` cannot be put back as it was: {why}") from None
            first_line = str(error).partition("\n")[0].partition(": [")[0]
            return f"{type(error).__name__}: {first_line}"
        finally:
            if watcher:
                watcher.stop()
        return ""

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


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    with capture_output(), warnings.catch_warnings(action="ignore"):
        yield
