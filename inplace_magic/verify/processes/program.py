"""`autograd-check --verify`: the program's first run, and then the verdicts on its fixes."""

from __future__ import annotations

import os
import signal
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from inplace_magic.bad_file import BadFile
from inplace_magic.options import Options
from inplace_magic.output import terminal
from inplace_magic.output.diff import print_changes, say_why_no_patch
from inplace_magic.programs import termination
from inplace_magic.programs.loading import Command
from inplace_magic.programs.spawned import ChildChecks
from inplace_magic.report import Report
from inplace_magic.verify.processes import launch
from inplace_magic.verify.processes.jobs import READS_INPUT, Job, Reply
from inplace_magic.verify.processes.overlay import NotebookCells, Overlay
from inplace_magic.verify.processes.rerun import Children, ProcessRerunner
from inplace_magic.verify.processes.rounds import Rounds, edits_for_patch, stop_rule_after
from inplace_magic.verify.runs import Order, Unverifiable
from inplace_magic.verify.sandbox.workspace import Workspace
from inplace_magic.verify.verdicts import INTERRUPTED, FixJudge, not_run


def obstacle_to(command: Command) -> str | None:
    """Why this program cannot be run a second time, where that is known before the first."""
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE"):
        return "it is one rank of a distributed run, which cannot be run again by itself"
    path = Path(command.name)
    if not command.is_module and path.exists() and not (path.is_file() or path.is_dir()):
        return f"{command.name} is a pipe or a device, which can be read only once"
    return None


def say_cannot_verify(obstacle: str) -> None:
    terminal.say(f"cannot verify this program, so it is only checked: {obstacle}")


class ProgramVerification:
    """Call `run_first`, then `judged`, and then `print_patch` if a patch is wanted."""

    def __init__(self, command: Command, options: Options, workspace: Workspace) -> None:
        self._command, self._options, self._workspace = command, options, workspace
        self._first, self._seconds = Reply(), 0.0
        self._rounds: Rounds | None = None
        self._interrupted = False

    def run_first(self, child_checks: ChildChecks) -> Reply | int:
        """The ordinary checked run. Gives its exit status if it was killed. Raises `BadFile`."""
        began = time.monotonic()
        job = Job(self._command, Order(self._options), child_checks=child_checks)
        reply = launch.run_in_front(job, self._workspace)
        self._seconds = time.monotonic() - began
        if isinstance(reply, Reply):
            if reply.refusal:
                raise BadFile(reply.refusal)
            self._first = reply
        return reply

    def judged(self) -> Report:
        """The first run's report, with verdicts."""
        first, report = self._first, self._first.result.report
        assert report is not None
        if first.terminated:
            report = replace(report, notes=(*report.notes, termination.NOTE))
            return not_run(report, "the run was interrupted")
        if first.reads_input and report.errors:
            say_cannot_verify(READS_INPUT)
            return not_run(report, f"the program cannot be run again: {READS_INPUT}")
        children = Children(
            self._command,
            self._options,
            first.seeds,
            Path.cwd(),
            self._workspace,
            terminal.say,
            self._seconds,
        )
        rerunner = ProcessRerunner(children, self._as_written(), stop_rule_after(first.result))
        judge = FixJudge(report, first.result.unproven, rerunner)
        with _ended_as_by_ctrl_c(), terminal.never_fatal("verify the fixes"):
            report = judge.judged()
        self._interrupted = judge.interrupted
        self._rounds = Rounds(children, rerunner, first.result.last_error)
        return replace(report, notes=(*report.notes, *self._workspace.notes("program")))

    def print_patch(self, report: Report, *, structural: bool) -> None:
        """`report` is what `judged` gave."""
        edits = edits_for_patch(report, structural)
        if not edits:
            say_why_no_patch(report, structural)
            return
        try:
            if self._interrupted:
                raise Unverifiable(INTERRUPTED)
            if self._rounds is None:
                overlay = self._as_written().with_edits(edits)
            else:
                with _ended_as_by_ctrl_c():
                    overlay = self._rounds.patch_for(report, structural)
        except (Unverifiable, KeyboardInterrupt) as reason:
            terminal.say(f"no patch: {str(reason) or INTERRUPTED}")
        else:
            print_changes(overlay.changes.values(), Path.cwd())

    def _as_written(self) -> Overlay:
        if not self._first.cells:
            return Overlay()
        return Overlay(NotebookCells(Path(self._command.name).resolve(), self._first.cells))


def _ended_as_by_ctrl_c() -> AbstractContextManager[None]:
    """So that a `kill` too ends the rerun, removes its files, and leaves the report."""
    return launch.signals_handled(signal.default_int_handler, "SIGTERM", "SIGHUP")
