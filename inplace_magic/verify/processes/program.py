"""`autograd-check --verify`: the program's first run, and then the verdicts on its fixes."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from inplace_magic.errors import BadFile, Unpatchable
from inplace_magic.options import Options
from inplace_magic.quantities import counted
from inplace_magic.render import diff, learning
from inplace_magic.report import Fix, Report
from inplace_magic.run import terminal, termination
from inplace_magic.run.patch import Overlay, edits_for_patch, patch_for
from inplace_magic.run.script import Command
from inplace_magic.run.spawned import ChildChecks
from inplace_magic.source.lookup import split_lines
from inplace_magic.verify.matching import verdict_on
from inplace_magic.verify.processes import launch
from inplace_magic.verify.processes.jobs import READS_INPUT, Job, Reply
from inplace_magic.verify.processes.rerun import Children, ProcessRerunner
from inplace_magic.verify.runs import Order, RunResult, StopRule, Unverifiable
from inplace_magic.verify.sandbox.workspace import Workspace
from inplace_magic.verify.verdicts import INTERRUPTED, FixJudge, not_run, why_no_true_gradient

MOST_ROUNDS = 20
LOOKING_AHEAD = 100  # backwards beyond the last fault, in which another is looked for
LOOKING_SECONDS = 10  # or for this long, in which a small program reaches its end
_NEXT_FAULT = "with the edits so far, and their line numbers, the program has this fault:"
_ONE_RANK = "it is one rank of a distributed run, which cannot be run again by itself"


def obstacle_to(command: Command) -> str | None:
    """Why this program cannot be run a second time, where that is known before the first."""
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE"):
        return _ONE_RANK
    path = Path(command.name)
    if not command.is_module and path.exists() and not (path.is_file() or path.is_dir()):
        return f"{command.name} is a pipe or a device, which can be read only once"
    return None


def say_cannot_verify(obstacle: str) -> None:
    terminal.say(f"cannot verify this program, so it is only checked: {obstacle}")


class ProgramVerification:
    """Call `run_first`, then `judged`, and then `patch` if a patch is wanted."""

    def __init__(self, command: Command, options: Options, workspace: Workspace) -> None:
        self._command, self._options, self._workspace = command, options, workspace
        self._first, self._seconds = Reply(), 0.0
        self._rounds: Rounds | None = None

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
        if first.terminated:
            report = replace(report, notes=(*report.notes, termination.NOTE))
            return not_run(report, "the run was interrupted")
        if report.errors and (first.reads_input or first.has_peers):
            obstacle = READS_INPUT if first.reads_input else _ONE_RANK
            say_cannot_verify(obstacle)
            return not_run(report, f"the program cannot be run again: {obstacle}")
        children = Children(
            self._command,
            self._options,
            self._workspace,
            Path.cwd(),
            terminal.say,
            self._seconds,
            first.seeds,
            first.at_import,
        )
        self._rounds = Rounds(children, self._as_written())
        with _ended_as_by_ctrl_c(), terminal.never_fatal("verify the fixes"):
            report = self._rounds.judged(first.result)
        return replace(report, notes=(*report.notes, *self._workspace.notes("program")))

    def patch(self, report: Report, *, structural: bool) -> Overlay:
        """`report` is what `judged` gave. Raises `Unpatchable`."""
        if self._rounds and self._rounds.interrupted:
            raise Unpatchable(INTERRUPTED)
        if self._rounds is None or not edits_for_patch(report, structural):
            return patch_for(report, self._as_written(), structural=structural)
        try:
            with _ended_as_by_ctrl_c():
                return self._rounds.patch_for(report, structural)
        except (Unverifiable, KeyboardInterrupt) as reason:
            raise Unpatchable(str(reason) or INTERRUPTED) from None

    def _as_written(self) -> Overlay:
        return Overlay(Path(self._command.name).absolute(), self._first.cells)


def _ended_as_by_ctrl_c() -> AbstractContextManager[None]:
    """So that a `kill` too ends the rerun, removes its files, and leaves the report."""
    return launch.signals_handled(signal.default_int_handler, "SIGTERM", "SIGHUP")


class Rounds:
    """Judges the fixes of a program's first run, and can go on from there.

    A run ends at its first exception, and not even `--keep-going` gets past a refused write or a
    freed graph. So each round runs the program with the edits so far, to see what is next.
    """

    def __init__(self, children: Children, overlay: Overlay) -> None:
        self._children, self._overlay = children, overlay
        self._rerunner: ProcessRerunner | None = None
        self._last_error = 0
        self._fixes: list[Fix] = []
        # The earliest round since which every edit is one that keeps the values.
        self._baseline: ProcessRerunner | None = None
        self.interrupted = False

    def judged(self, met: RunResult) -> Report:
        """The report of a run with the edits so far, with verdicts."""
        if self._rerunner and self._rerunner is not self._baseline:
            self._rerunner.discard_values()
        self._last_error = max(self._last_error, met.last_error)
        stop = _stop_rule(met.errors, met.last_error)
        self._rerunner = ProcessRerunner(self._children, self._overlay, stop)
        judge = FixJudge(met.report, met.unproven, self._rerunner)
        report = judge.judged()
        self.interrupted = judge.interrupted
        return report

    def patch_for(self, report: Report, structural: bool) -> Overlay:
        """Says what is known of the patch. Raises `Unverifiable` where there must be none."""
        self._take_fixes(report, structural)
        try:
            last = self._go_on(report, structural)
        except (Unverifiable, Unpatchable) as reason:
            terminal.say(f"{self._contents()}. They were not run together: {reason}")
            return self._overlay
        together = self._together(last)
        ending = last.ending
        if not (last.report.errors or last.failure):
            # As when it resumes from what an earlier run has saved.
            if not last.stopped and last.backwards < self._last_error:
                ran = counted(last.backwards, "backward")
                ending = f"ends after {ran}, and it took {self._last_error:,} to meet the fault"
            ending = learning.with_caveats(ending, last.report)
        terminal.say(f"{self._contents()}. With it the program {ending}. {together}".strip())
        return self._overlay

    def _go_on(self, report: Report, structural: bool) -> RunResult:
        """Gives the checked run of the whole patch."""
        for number in range(1, MOST_ROUNDS + 1):
            stop = StopRule(self._last_error + LOOKING_AHEAD, 1, least_seconds=LOOKING_SECONDS)
            order = Order(self._children.options, stop)
            result = self._children.run(order, self._overlay)
            is_stuck = _faults_in(result.report) == _faults_in(report)
            if not result.report.errors or is_stuck or number == MOST_ROUNDS:
                break
            report = self.judged(result)
            if self.interrupted:
                raise KeyboardInterrupt
            terminal.say(_NEXT_FAULT)
            terminal.print_report(replace(report, accepted=()), sys.stderr)
            if not edits_for_patch(report, structural):
                break
            self._take_fixes(report, structural)
        return result

    def _take_fixes(self, report: Report, structural: bool) -> None:
        self._overlay = self._overlay.with_edits(edits_for_patch(report, structural))
        fixes = diff.chosen_fixes(report, structural=structural)
        if any(fix.largest_difference is None for fix in fixes):  # not verified by its values
            self._baseline = None
        elif self._baseline is None:
            self._baseline = self._rerunner
        self._fixes += fixes

    def _contents(self) -> str:
        verified = sum(fix.verdict == "verified" for fix in self._fixes)
        fixes = "1 fix" if len(self._fixes) == 1 else f"{len(self._fixes)} fixes"
        return f"the patch has {fixes}, {verified} verified"

    def _together(self, last: RunResult) -> str:
        """Compares the whole patch with the true gradients, as far back as there are any."""
        baseline = self._baseline
        if baseline is None:
            return "Its values were not compared as a whole."
        try:
            if baseline.reference.stopped and baseline.reference.backwards < self._last_error:
                stop = _stop_rule(1, self._last_error)
                baseline = ProcessRerunner(self._children, baseline.overlay, stop)
            if why := why_no_true_gradient(baseline.reference):
                raise Unverifiable(why)
            writes_remain = bool(last.report.errors or last.report.accepted)
            result = self._children.run(baseline.comparing(writes_remain), self._overlay)
            verdict = verdict_on(result, baseline, "the patch")
        except Unverifiable as reason:
            return f"Its values were not compared as a whole: {reason}."
        if verdict.answer == "failed":
            raise Unverifiable(f"each edit is right alone, but together {verdict.reason}")
        if baseline.overlay.changes:
            return f"Against the program with only the earlier edits, {verdict.reason}."
        return f"Verified together: {verdict.reason}."


def _stop_rule(errors: int, last_error: int) -> StopRule:
    """For a reference run, which has to meet the errors that another run met."""
    return StopRule(2 * last_error + LOOKING_AHEAD, errors, earliest=last_error)


def _faults_in(report: Report) -> set[tuple[str, str]]:
    """In a form that stays the same when an edit only moves their lines."""
    found: set[tuple[str, str]] = set()
    for finding in report.errors:
        for label in finding.labels:
            lines = split_lines(report.sources[label.source].text)
            found.add((finding.kind, lines[label.line - 1].strip()))
    return found
