"""`%%autograd_check` and `%autograd_check on | off`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import CodeType
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class

from inplace_magic import magic_flags
from inplace_magic.errors import UnsupportedTorch
from inplace_magic.magic_flags import MagicFlags
from inplace_magic.quantities import counted
from inplace_magic.report import Finding, Report
from inplace_magic.reporting.comparison import FailedCells
from inplace_magic.reporting.older_runs import OlderRuns
from inplace_magic.run import terminal
from inplace_magic.run.program import run_body
from inplace_magic.run.tracebacks import ShortTracebacks
from inplace_magic.run.watcher import VerifiableWatcher, is_autograd_error, last_report, remember
from inplace_magic.source import cells
from inplace_magic.source.cell_history import History

if TYPE_CHECKING:
    from inplace_magic.verify.cells.offers import CellVerification

POINTER = "To see which line caused this, put %%autograd_check on top of the cell and run it again."


class CellCheck:
    """One running check, from the start of a cell to its end."""

    def __init__(
        self,
        shell: Any,
        flags: MagicFlags,
        cell: ExecutionInfo | None,
        typed: str,
        failed: FailedCells,
        *,
        is_automatic: bool = False,
        boundary: CodeType = InteractiveShell.run_code.__code__,
    ) -> None:
        """`typed` is empty for the rest of a cell, which cannot be run again by itself."""
        self.shell, self.flags, self.cell, self.is_automatic = shell, flags, cell, is_automatic
        self._typed, self._failed = typed, failed
        self._report_before = last_report()
        self._verifies, announce = bool(flags.verify and typed), None
        if self._verifies:
            self._verification.begin(before_own_run=True)
            announce = functools.partial(terminal.announce_silent_fault, stream=sys.stdout)
        self._cell_id = getattr(cell, "cell_id", None) or cells.running_cell_id(shell)
        baseline = failed.baseline_for(self._cell_id, typed)
        self.watcher = VerifiableWatcher(flags.options, announce, baseline)
        try:
            self.watcher.start(boundary, shell.user_ns)
        except UnsupportedTorch as error:
            raise UsageError(str(error)) from None

    def finish(self, *, show: bool = True, ran_through: bool = False) -> Report:
        judged = self.watcher.compare(ran_through=ran_through, same_program=True)
        report = self.watcher.report
        self._failed.after_run(self._cell_id, self._typed, report, judged=judged)
        if self._verifies:
            with terminal.never_fatal("verify the fixes"):
                unproven = self.watcher.unproven
                report = self._verification.finish(report, unproven, ran_through=ran_through)
                remember(report)
        with terminal.never_fatal("look for older runs of the cells"):
            if older_runs := self._older_runs(report):
                report = remember(older_runs.explained())
        if report.findings and self._typed:
            self._verification.offer(report, self.watcher.report.findings)
        written: list[str] = []
        has_news = report.findings or report.warnings
        if has_news or not self.is_automatic:  # or the next clean cell would replace the files
            self.flags.files.write(report, tell=written.append)
        if show:
            with terminal.never_fatal("show the report"):
                self._show_what_matters(report)
        if has_news or not self.flags.quiet:
            for line in written:
                terminal.say(line, sys.stdout)
        # VS Code runs code of its own between the cells, which is not kept in the history.
        is_hidden = self.is_automatic and self.cell and not self.cell.store_history
        if is_hidden and self._report_before and not (report.backwards or report.findings):
            remember(self._report_before)
        return report

    @functools.cached_property
    def _verification(self) -> CellVerification:
        from inplace_magic.verify.cells.offers import CellVerification

        flags = self.flags
        return CellVerification(self.shell, self._typed, flags.options, flags.allow_effects)

    @functools.cached_property
    def _history(self) -> History:
        return History(cells.register(self.shell).runs())

    def _older_runs(self, report: Report) -> OlderRuns | None:
        """None unless the report is worth reading the history for, and the cell is in it."""
        findings = report.errors if self.is_automatic else report.findings
        if not (findings and self.cell and self.cell.store_history):
            return None
        return OlderRuns(report, self._history, self.shell.user_ns)

    def _show_what_matters(self, report: Report) -> None:
        if not self.is_automatic:
            findings = tuple(finding for finding in report.findings if not _is_old_graph(finding))
            if findings or report.warnings or report.inconclusive or not self.flags.quiet:
                self._show(replace(report, findings=findings))
        elif report.errors or report.warnings:
            self._show(_errors_only(report))

    def _show(self, report: Report) -> None:
        if getattr(self.shell, "kernel", None) is None:
            terminal.print_report(report, sys.stdout)
            return
        from inplace_magic import explorer

        explorer.show(report, static=self.flags.static, older_runs=self._older_runs(report))


def _is_old_graph(finding: Finding) -> bool:
    """One that training has left behind, about which there is nothing to do."""
    return any(cause.name == "old-graph" for cause in finding.causes)


def _errors_only(report: Report) -> Report:
    """For a cell that did not ask to be checked. Most healthy notebooks have latent findings."""
    latent = len(report.findings) - len(report.errors)
    if not latent:
        return report
    note = f"Not shown: {counted(latent, 'latent finding')}. See `inplace_magic.last_report()`."
    return replace(report, findings=report.errors, notes=(*report.notes, note))


@magics_class
class AutogradMagics(Magics):
    """The magic, and the shell's hooks that begin and end the check of a cell."""

    shell: Any

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._checks: list[CellCheck] = []  # outermost first
        self._every_cell: MagicFlags | None = None
        self._report_before_cell = last_report()
        self._failed = FailedCells()
        self._ending: list[CellCheck] = []  # those that an interrupt could leave running

    @line_cell_magic
    def autograd_check(self, line: str, cell: str | None = None) -> object:
        if cell is None:
            self._switch(line)
        elif cell == cells.BEGIN:
            self._begin(magic_flags.parse(line))
        elif cell != cells.END:
            return self._run(line, cell)
        elif self._checks:  # as the cell's value, the report shows itself
            return self._take(self._checks[-1]).finish(show=False, ran_through=True)
        return None

    autograd_check.__doc__ = magic_flags.help_text()

    def _begin(self, flags: MagicFlags) -> None:
        cell = self._running_cell()
        for check in self._take_all(lambda check: check.is_automatic and check.cell is cell):
            check.watcher.stop()  # the cell's own flags win
        # Under `%%timeit`, the line that begins the check runs again and again.
        if not any(check.cell is cell and check.flags == flags for check in self._checks):
            typed = cell.raw_cell if cell else ""
            self._checks.append(CellCheck(self.shell, flags, cell, typed or "", self._failed))

    def _run(self, line: str, body: str) -> object:
        flags, typed = magic_flags.parse(line), f"%%{cells.MAGIC} {line}".rstrip() + f"\n{body}"
        check = CellCheck(self.shell, flags, None, typed, self._failed, boundary=run_body.__code__)
        ran_through = False
        try:
            value = run_body(self.shell, typed)
            ran_through = True
        except Exception as error:
            check.watcher.explains(error)
            raise
        finally:
            self._ending.append(check)
            report = check.finish(ran_through=ran_through)
        return report if flags.output else value

    def _switch(self, line: str) -> None:
        word, _, rest = line.strip().partition(" ")
        if word not in ("on", "off") or (word == "off" and rest.partition("#")[0].strip()):
            raise UsageError(
                "use `%autograd_check on [flags]` or `%autograd_check off`, "
                "or `%%autograd_check [flags]` as the first line of a cell"
            )
        flags = magic_flags.parse(rest) if word == "on" else None
        if flags and flags.output:
            raise UsageError("-o is for one cell: use inplace_magic.last_report() instead")
        for check in self._take_all(lambda check: check.is_automatic):
            check.finish()
        cell = self._running_cell()
        if flags and cell and not self._checks:
            rest_of_cell = CellCheck(self.shell, flags, cell, "", FailedCells(), is_automatic=True)
            self._checks.append(rest_of_cell)
        self._every_cell = flags

    def _running_cell(self) -> ExecutionInfo | None:
        return getattr(self.shell.displayhook.exec_result, "info", None)

    def _take(self, check: CellCheck) -> CellCheck:
        self._ending.append(check)
        self._checks.remove(check)
        return check

    def _take_all(self, is_wanted: Callable[[CellCheck], bool]) -> Iterator[CellCheck]:
        """Innermost first."""
        return map(self._take, filter(is_wanted, self._checks[::-1]))

    def transform(self, lines: list[str]) -> list[str]:
        python = "".join(lines)
        unwrapped = cells.unwrap(python, self.shell.transform_cell)
        if unwrapped == python:
            return lines
        return unwrapped.splitlines(keepends=True)

    def pre_run_cell(self, info: ExecutionInfo) -> None:
        cells.remember_cell(self.shell, info)
        self._report_before_cell = last_report()
        typed = info.raw_cell or ""
        has_own_check = typed.lstrip().startswith(f"%%{cells.MAGIC}")
        flags = self._every_cell
        if flags and not (self._checks or has_own_check):
            check = CellCheck(self.shell, flags, info, typed, self._failed, is_automatic=True)
            self._checks.append(check)

    def post_execute(self) -> None:
        """A silent cell gets no `post_run_cell`."""
        for check in self._take_all(lambda check: check.cell is None or bool(check.cell.silent)):
            check.finish()

    def post_run_cell(self, result: ExecutionResult | None) -> None:
        was_checked = bool(self._checks)
        for check in self._take_all(_ended_with(result)):
            check.finish(ran_through=bool(result and result.success))
        if was_checked or result is None:
            return
        error = result.error_in_exec
        if error and is_autograd_error(error) and not self._was_diagnosed():
            terminal.write(POINTER, sys.stdout)

    def withdraw_leftovers(self, result: ExecutionResult | None) -> None:
        """IPython calls this after `post_run_cell`, also when an interrupt has cut that short."""
        for check in filter(_ended_with(result), self._checks[::-1]):
            self._take(check)
        while self._ending:
            self._ending.pop().watcher.withdraw()

    def _explains(self, error: BaseException) -> bool:
        """For the error that has ended the running cell, just before IPython shows it."""
        cell, explained = self._running_cell(), False
        with terminal.never_fatal("shorten the traceback"):
            for check in reversed(self._checks):
                if check.cell is cell and check.watcher.explains(error):
                    check.watcher.stop()  # before any debugger starts
                    explained = True
        return explained

    def _was_diagnosed(self) -> bool:
        """By a `check()` inside the cell, or by the command line around it."""
        report = last_report()
        inside = report is not None and report is not self._report_before_cell and report.errors
        return bool(inside or getattr(self.shell, "is_checked", False))

    def attach(self) -> None:
        cells.register(self.shell)
        self.shell.register_magics(self)
        self.shell.input_transformers_post.append(self.transform)
        self._tracebacks = ShortTracebacks(self.shell, self._explains)
        self._callbacks = (
            ("pre_run_cell", self.pre_run_cell),
            ("post_execute", self.post_execute),
            ("post_run_cell", self.post_run_cell),
            ("post_run_cell", self.withdraw_leftovers),
        )
        for event, callback in self._callbacks:
            self.shell.events.register(event, callback)

    def detach(self) -> None:
        while self._checks:
            self._take(self._checks[-1]).finish()
        for event, callback in self._callbacks:
            self.shell.events.unregister(event, callback)
        self._tracebacks.remove()
        self.shell.input_transformers_post.remove(self.transform)
        self.shell.configurables.remove(self)
        del self.shell.magics_manager.registry[type(self).__name__]
        for table in self.shell.magics_manager.magics.values():
            table.pop(cells.MAGIC, None)
        cells.unregister()


def _ended_with(result: ExecutionResult | None) -> Callable[[CellCheck], bool]:
    """`post_run_cell` fires for nested and for empty cells too.

    After an interrupt in an `await`, there is no result, or one with a new `info`.
    """
    typed = result.info.raw_cell if result and result.info else None
    return lambda check: not check.cell or typed in (None, check.cell.raw_cell)


def _loaded(shell: Any) -> AutogradMagics | None:
    magics: AutogradMagics | None = shell.magics_manager.registry.get(AutogradMagics.__name__)
    return magics


def load_ipython_extension(shell: InteractiveShell) -> None:
    if not _loaded(shell):
        AutogradMagics(shell).attach()


def unload_ipython_extension(shell: InteractiveShell) -> None:
    if magics := _loaded(shell):
        magics.detach()
