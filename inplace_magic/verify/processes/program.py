"""`autograd-check --verify`: the verdicts on the fixes of a program's first run, and one patch."""

import os
import signal
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from inplace_magic.errors import Unpatchable
from inplace_magic.options import Options
from inplace_magic.quantities import counted
from inplace_magic.render import diff, learning
from inplace_magic.report import Fix, Report
from inplace_magic.run import terminal, termination
from inplace_magic.run.patch import Overlay, edits_for_patch, patch_for
from inplace_magic.run.script import Command
from inplace_magic.source.lookup import split_lines
from inplace_magic.verify.matching import verdict_on
from inplace_magic.verify.processes.jobs import ONE_RANK, Reply
from inplace_magic.verify.processes.rerun import Children, ProcessRerunner
from inplace_magic.verify.runs import Order, RunResult, StopRule, Unverifiable
from inplace_magic.verify.sandbox.workspace import Workspace
from inplace_magic.verify.verdicts import INTERRUPTED, FixJudge, not_run, why_no_true_gradient

MOST_ROUNDS = 20
LOOKING_AHEAD = 100  # backwards beyond the last fault, in which another is looked for
LOOKING_SECONDS = 10  # or for this long, in which a small program reaches its end
_NEXT_FAULT = "with the edits so far, and their line numbers, the program has this fault:"


def obstacle_to(command: Command) -> str | None:
    """Why this program cannot be run a second time, where that is known before the first."""
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE"):
        return ONE_RANK
    path = Path(command.name)
    if not command.is_module and path.exists() and not (path.is_file() or path.is_dir()):
        return f"{command.name} is a pipe or a device, which can be read only once"
    return None


def say_cannot_verify(obstacle: str) -> None:
    terminal.say(f"cannot verify this program, so it is only checked: {obstacle}")


class ProgramVerification:
    """Call `judged`, and then `patch` if a patch is wanted.

    A run ends at its first exception, and not even `--keep-going` gets past a refused write or a
    freed graph. So each round runs the program with the edits so far, to see what is next.
    """

    def __init__(
        self, command: Command, options: Options, workspace: Workspace, first: Reply
    ) -> None:
        self._children = Children(command, options, workspace, Path.cwd(), terminal.say, first)
        self._overlay = Overlay(Path(command.path), first.cells)
        self._rerunner: ProcessRerunner | None = None  # of the latest round
        self._last_error = 0
        self._fixes: list[Fix] = []
        # The earliest round since which every edit is one that keeps the values.
        self._baseline: ProcessRerunner | None = None
        self._was_interrupted = False

    def judged(self) -> Report:
        """The first run's report, with verdicts."""
        first = self._children.first
        report = first.result.report
        if first.terminated:
            report = replace(report, notes=(*report.notes, termination.NOTE))
            return not_run(report, "the run was interrupted")
        if report.errors and first.obstacle:
            say_cannot_verify(first.obstacle)
            return not_run(report, f"the program cannot be run again: {first.obstacle}")
        with _ended_as_by_ctrl_c(), terminal.never_fatal("verify the fixes"):
            report = self._judged(first.result)
        return replace(report, notes=(*report.notes, *self._children.workspace.notes("program")))

    def patch(self, report: Report, *, structural: bool) -> Overlay:
        """`report` is what `judged` gave. Raises `Unpatchable`."""
        if self._was_interrupted:
            raise Unpatchable(INTERRUPTED)
        if self._rerunner is None or not edits_for_patch(report, structural):
            return patch_for(report, self._overlay, structural=structural)
        try:
            with _ended_as_by_ctrl_c():
                terminal.say(self._make_patch(report, structural))
        except (Unverifiable, KeyboardInterrupt) as reason:
            raise Unpatchable(str(reason) or INTERRUPTED) from None
        return self._overlay

    def _judged(self, met: RunResult) -> Report:
        """The report of a run with the edits so far, with verdicts."""
        if self._rerunner and self._rerunner is not self._baseline:
            self._rerunner.discard_values()
        self._last_error = max(self._last_error, met.last_error)
        stop = _stop_rule(met.errors, met.last_error)
        self._rerunner = ProcessRerunner(self._children, self._overlay, stop)
        judge = FixJudge(met.report, met.unproven, self._rerunner)
        report = judge.judged()
        self._was_interrupted = judge.interrupted
        return report

    def _make_patch(self, report: Report, structural: bool) -> str:
        """Gives what is known of it. Raises `Unverifiable` where there must be none."""
        self._take_fixes(report, structural)
        try:
            last = self._go_on(report, structural)
        except (Unverifiable, Unpatchable) as reason:
            return f"{self._contents()}. They were not run together: {reason}"
        together = self._together(last)
        ending = last.ending
        if not (last.report.errors or last.failure):
            # As when it resumes from what an earlier run has saved.
            if not last.stopped and last.backwards < self._last_error:
                ran = counted(last.backwards, "backward")
                ending = f"ends after {ran}, and it took {self._last_error:,} to meet the fault"
            ending = learning.with_caveats(ending, last.report)
        return f"{self._contents()}. With it the program {ending}. {together}"

    def _go_on(self, report: Report, structural: bool) -> RunResult:
        """Gives the checked run of the whole patch."""
        for number in range(1, MOST_ROUNDS + 1):
            stop = StopRule(self._last_error + LOOKING_AHEAD, 1, least_seconds=LOOKING_SECONDS)
            order = Order(self._children.options, stop)
            result = self._children.run(order, self._overlay)
            is_stuck = _faults_in(result.report) == _faults_in(report)
            if not result.report.errors or is_stuck or number == MOST_ROUNDS:
                break
            report = self._judged(result)
            if self._was_interrupted:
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


def _ended_as_by_ctrl_c() -> AbstractContextManager[None]:
    """So that a `kill` too ends the rerun, removes its files, and leaves the report."""
    return termination.signals_handled(signal.default_int_handler, "SIGTERM", "SIGHUP")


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
