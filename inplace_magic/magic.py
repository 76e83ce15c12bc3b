"""`%%autograd_check` and `%autograd_check on | off`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class

from inplace_magic import magic_flags
from inplace_magic.errors import UnsupportedTorch
from inplace_magic.magic_flags import MagicFlags
from inplace_magic.report import Report
from inplace_magic.reporting.comparison import FailedCells
from inplace_magic.reporting.older_runs import OlderRuns
from inplace_magic.run import terminal
from inplace_magic.run.program import run_body
from inplace_magic.run.terminal import announce_silent_fault
from inplace_magic.run.tracebacks import ShortTracebacks
from inplace_magic.run.watcher import (
    VerifiableWatcher,
    is_autograd_error,
    remember,
    remembered_report,
)
from inplace_magic.source import cells
from inplace_magic.source.cell_history import History
from inplace_magic.source.cells import BEGIN, END, MAGIC, unwrap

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
        boundary: CodeType = InteractiveShell.run_code.__code__,
    ) -> None:
        self.shell, self.flags, self.cell = shell, flags, cell
        self._typed, self._pending = typed, None
        self._history: History | None = None
        if flags.verify and typed:
            from inplace_magic.verify import cells as verify

            self._pending = verify.prepare(shell, typed, flags.options, flags.allow_effects)
        self._failed = failed
        self._cell_id = getattr(cell, "cell_id", None) or cells.running_cell_id(shell)
        self.watcher = VerifiableWatcher(
            flags.options,
            boundary=boundary,
            namespace=shell.user_ns,
            on_finding=_announce if self._pending else None,
            against=failed.baseline_for(self._cell_id, typed),
        )
        try:
            self.watcher.start()
        except UnsupportedTorch as error:
            raise UsageError(str(error)) from None

    def raised_for_a_finding(self, error: BaseException) -> bool:
        """Whether the report explains an error that PyTorch raises. This ends the recording."""
        self.watcher.explains(error)
        if not is_autograd_error(error):
            return False
        return any(finding.traits.raises for finding in self.watcher.stop().errors)

    def finish(
        self, *, automatic: bool = False, show: bool = True, ran_through: bool = False
    ) -> Report:
        judged = self.watcher.compare(ran_through=ran_through, same_program=True)
        report = self.watcher.report
        self._failed.after_run(self._cell_id, self._typed, report, judged=judged)
        if self._pending:
            with terminal.never_fatal("verify the fixes"):
                report = self._pending.finish(
                    report, self.watcher.unproven, ran_through=ran_through
                )
                remember(report)
        with terminal.never_fatal("look for older runs of the cells"):
            if older_runs := self._older_runs(report, automatic):
                report = remember(older_runs.explained())
        if report.findings and self._typed:
            from inplace_magic.verify import cells as verify

            options, allows_effects = self.flags.options, self.flags.allow_effects
            verify.offer(self.shell, self._typed, options, allows_effects, report, self.watcher)
        written: list[str] = []
        # Or the next clean cell would replace the files.
        if report.findings or report.warnings or not automatic:
            self.flags.files.write(report, tell=written.append)
        if show:
            with terminal.never_fatal("show the report"):
                self._show_what_matters(report, automatic)
        if report.findings or report.warnings or not self.flags.quiet:
            for line in written:
                terminal.say(line, sys.stdout)
        return report

    def _older_runs(self, report: Report, automatic: bool = False) -> OlderRuns | None:
        """None unless the report is worth reading the history for, and the cell is in it."""
        findings = report.errors if automatic else report.findings
        if not (findings and self.cell and self.cell.store_history):
            return None
        if self._history is None:
            self._history = History(cells.register(self.shell).runs())
        return OlderRuns(report, self._history, self.shell.user_ns)

    def _show_what_matters(self, report: Report, automatic: bool) -> None:
        if automatic:
            if report.errors or report.warnings:
                self._show(terminal.errors_only(report))
            return
        report = terminal.without_old_graphs(report)
        if report.findings or report.warnings or report.inconclusive or not self.flags.quiet:
            self._show(report)

    def _show(self, report: Report) -> None:
        if getattr(self.shell, "kernel", None) is None:
            terminal.print_report(report, sys.stdout)
            return
        from inplace_magic import explorer

        if report.findings or report.warnings:
            explorer.show(report, static=self.flags.static, older_runs=self._older_runs(report))
        else:
            terminal.write(str(report), sys.stdout)
            explorer.show_learning(report)


@magics_class
class AutogradMagics(Magics):
    """The magic, and the shell's hooks that begin and end the check of a cell."""

    shell: Any

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._checks: list[CellCheck] = []  # outermost first
        self._every_cell: MagicFlags | None = None
        self._automatic: CellCheck | None = None
        self._report_before_cell = remembered_report()
        self._failed = FailedCells()
        self._ending: list[CellCheck] = []  # those that an interrupt could leave running

    @line_cell_magic
    def autograd_check(self, line: str, cell: str | None = None) -> object:
        if cell is None:
            self._switch(line)
        elif cell == BEGIN:
            self._begin(magic_flags.parse(line))
        elif cell != END:
            return self._run(line, cell)
        elif self._checks:  # as the cell's value, the report shows itself
            return self._take_innermost().finish(show=False, ran_through=True)
        return None

    autograd_check.__doc__ = magic_flags.help_text()

    def _begin(self, flags: MagicFlags) -> None:
        cell = self._running_cell()
        if self._automatic and self._automatic.cell is cell:  # the cell's own flags win
            self._automatic.watcher.stop()
            self._automatic = None
        # Under `%%timeit`, the line that begins the check runs again and again.
        if not any(check.cell is cell and check.flags == flags for check in self._checks):
            typed = cell.raw_cell if cell else ""
            self._checks.append(CellCheck(self.shell, flags, cell, typed or "", self._failed))

    def _run(self, line: str, body: str) -> object:
        flags, typed = magic_flags.parse(line), f"%%{MAGIC} {line}".rstrip() + f"\n{body}"
        check = CellCheck(self.shell, flags, None, typed, self._failed, run_body.__code__)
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
        if word == "off":
            self._finish_automatic()
            self._every_cell = None
            return
        flags = magic_flags.parse(rest)
        if flags.output:
            raise UsageError("-o is for one cell: use inplace_magic.last_report() instead")
        self._finish_automatic()
        cell = self._running_cell()
        if cell and not self._checks:
            # The rest of this cell is checked too, but cannot be run again by itself.
            unverified = replace(flags, verify=False)
            self._automatic = CellCheck(self.shell, unverified, cell, "", FailedCells())
        self._every_cell = flags

    def _running_cell(self) -> ExecutionInfo | None:
        return getattr(self.shell.displayhook.exec_result, "info", None)

    def _finish_automatic(self, *, ran_through: bool = False) -> None:
        check = self._automatic
        if check:
            self._ending.append(check)
            self._automatic = None
            report = check.finish(automatic=True, ran_through=ran_through)
            # VS Code runs code of its own between the cells, which is not kept in the history.
            is_hidden = check.cell is not None and not check.cell.store_history
            if is_hidden and self._report_before_cell and not (report.backwards or report.findings):
                remember(self._report_before_cell)

    def _take_innermost(self) -> CellCheck:
        self._ending.append(self._checks[-1])
        return self._checks.pop()

    def _finish(
        self, has_ended: Callable[[ExecutionInfo | None], bool], *, ran_through: bool = False
    ) -> bool:
        """End the checks of the cells that have ended, and say whether any check was running."""
        running = bool(self._checks or self._automatic)
        while self._checks and has_ended(self._checks[-1].cell):
            self._take_innermost().finish(ran_through=ran_through)
        if self._automatic and has_ended(self._automatic.cell):
            self._finish_automatic(ran_through=ran_through)
        return running

    def transform(self, lines: list[str]) -> list[str]:
        python = "".join(lines)
        unwrapped = unwrap(python, self.shell.transform_cell)
        if unwrapped == python:
            return lines
        return unwrapped.splitlines(keepends=True)

    def pre_run_cell(self, info: ExecutionInfo) -> None:
        cells.remember_cell(self.shell, info)
        self._report_before_cell = remembered_report()
        typed = info.raw_cell or ""
        has_own_check = typed.lstrip().startswith(f"%%{MAGIC}")
        if self._every_cell and not (self._automatic or self._checks or has_own_check):
            self._automatic = CellCheck(self.shell, self._every_cell, info, typed, self._failed)

    def post_execute(self) -> None:
        """A silent cell gets no `post_run_cell`."""
        self._finish(lambda cell: cell is None or bool(cell.silent))

    def post_run_cell(self, result: ExecutionResult | None) -> None:
        checked = self._finish(_ended_with(result), ran_through=bool(result and result.success))
        if checked or result is None:
            return
        error = result.error_in_exec
        if error and is_autograd_error(error) and not self._was_diagnosed():
            terminal.write(POINTER, sys.stdout)

    def withdraw_leftovers(self, result: ExecutionResult | None) -> None:
        """IPython calls this after `post_run_cell`, also when an interrupt has cut that short."""
        has_ended = _ended_with(result)
        while self._checks and has_ended(self._checks[-1].cell):
            self._take_innermost()
        if self._automatic and has_ended(self._automatic.cell):
            self._ending.append(self._automatic)
            self._automatic = None
        while self._ending:
            self._ending.pop().watcher.withdraw()

    def _explains(self, error: BaseException) -> bool:
        """For the error that has ended the running cell, just before IPython shows it."""
        cell, explained = self._running_cell(), False
        with terminal.never_fatal("shorten the traceback"):
            for check in (*reversed(self._checks), self._automatic):
                if check is None or check.cell is not cell:
                    break
                explained |= check.raised_for_a_finding(error)
        return explained

    def _was_diagnosed(self) -> bool:
        """By a `check()` inside the cell, or by the command line around it."""
        report = remembered_report()
        inside = report is not None and report is not self._report_before_cell and report.errors
        return bool(inside or getattr(self.shell, "is_checked", False))

    def attach(self) -> None:
        cells.register(self.shell)
        self.shell.register_magics(self)
        self.shell.input_transformers_post.append(self.transform)
        self._tracebacks = ShortTracebacks(self.shell, self._explains)
        for event, method in _CALLBACKS:
            self.shell.events.register(event, getattr(self, method))

    def detach(self) -> None:
        self._finish(lambda cell: True)
        for event, method in _CALLBACKS:
            self.shell.events.unregister(event, getattr(self, method))
        self._tracebacks.remove()
        self.shell.input_transformers_post.remove(self.transform)
        self.shell.configurables.remove(self)
        del self.shell.magics_manager.registry[type(self).__name__]
        for table in self.shell.magics_manager.magics.values():
            table.pop(MAGIC, None)
        cells.unregister()


_CALLBACKS = (
    ("pre_run_cell", "pre_run_cell"),
    ("post_execute", "post_execute"),
    ("post_run_cell", "post_run_cell"),
    ("post_run_cell", "withdraw_leftovers"),
)


def _ended_with(result: ExecutionResult | None) -> Callable[[ExecutionInfo | None], bool]:
    """`post_run_cell` fires for nested and for empty cells too.

    After an interrupt in an `await`, there is no result, or one with a new `info`.
    """
    typed = result.info.raw_cell if result and result.info else None
    return lambda cell: not cell or typed in (None, cell.raw_cell)


def _announce(report: Report) -> None:
    announce_silent_fault(report, sys.stdout)


def _loaded(shell: Any) -> AutogradMagics | None:
    magics: AutogradMagics | None = shell.magics_manager.registry.get(AutogradMagics.__name__)
    return magics


def load_ipython_extension(shell: InteractiveShell) -> None:
    if not _loaded(shell):
        AutogradMagics(shell).attach()


def unload_ipython_extension(shell: InteractiveShell) -> None:
    if magics := _loaded(shell):
        magics.detach()
