"""`autograd-check`: a script, a module or a notebook under the check."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.metadata
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from inplace_magic.errors import BadFile, Unpatchable, UnsupportedTorch
from inplace_magic.options import Options, add_flags
from inplace_magic.report import Report
from inplace_magic.run import script, terminal, termination
from inplace_magic.run.files import ReportFiles, add_file_flags, read_baseline
from inplace_magic.run.late_start import LateStart
from inplace_magic.run.patch import Overlay, patch_for, print_changes, write_changes
from inplace_magic.run.script import Command
from inplace_magic.run.spawned import ChildChecks, ChildReports
from inplace_magic.run.terminal import Announcer
from inplace_magic.run.watcher import Watcher

FOUND_ERROR, WRONG_CALL = 1, 2
KILLED = 128  # plus the signal's number, as a shell has it
_INTERRUPTED = object()

USAGE = "%(prog)s [flags] (SCRIPT | NOTEBOOK | -m MODULE) [ARGS]"
DESCRIPTION = """\
Run a PyTorch program, and name the line whose in-place write breaks its backward
pass. Flags go before the program; all that follows it is the program's own.
The report goes to standard error."""
EPILOG = f"""\
examples:
  autograd-check train.py --epochs 1
  autograd-check --html report.html analysis.ipynb
  autograd-check --diff train.py | git apply
  autograd-check --verify --fix train.py
  autograd-check --against failing.json --fail-on-warning train.py
  torchrun --nproc-per-node 2 -m inplace_magic --json report.json train.py

exit status: 1 with an error finding, 2 for a wrong call, otherwise the program's own
limits: {script.LARGEST_SCRIPT // script.MEGABYTE} MB for a script, \
{script.LARGEST_NOTEBOOK // script.MEGABYTE} MB for a notebook"""


@dataclass(frozen=True)
class _Ending:
    """The reports of a run, once they have been shown and written."""

    report: Report
    children: ChildReports
    all_done: bool  # every file was written, and any comparison was made


def main(argv: Sequence[str] | None = None) -> int:
    flags, command = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        files = ReportFiles.checked(flags.html, flags.json, flags.against)
        if flags.verify:
            return _verify(command, flags, files)
        return _check(command, flags, files)
    except (BadFile, UnsupportedTorch) as error:
        terminal.say(str(error))
        return WRONG_CALL


def _check(command: Command, flags: argparse.Namespace, files: ReportFiles) -> int:
    target = command.open()
    announcer, folder, process = Announcer(), Path.cwd(), os.getpid()
    options = Options.from_flags(flags)
    watcher = Watcher(
        options,
        boundary=target.boundary,
        namespace=target.namespace,
        on_finding=announcer.early,
        against=read_baseline(flags.against) if flags.against is not None else None,
    )
    child_checks, undo = ChildChecks.prepared(options, files), contextlib.ExitStack()

    def start() -> None:
        watcher.start()
        undo.enter_context(child_checks.applied())

    late = LateStart(start)
    undo.callback(child_checks.collect)  # which removes its folder

    def conclude(outcome: object, *notes: str) -> _Ending:
        late.ensure()
        was_compared = watcher.compare(ran_through=outcome in (None, 0))
        report = replace(watcher.report, notes=(*watcher.report.notes, *notes))
        ending = _publish(report, child_checks.collect(), announcer, files)
        if flags.against and not was_compared:
            terminal.say(f"cannot compare with {flags.against}: {_why_not(ending, outcome)}")
            ending = replace(ending, all_done=False)
        to_patch = ending.children.first_with_error(report)
        as_written = Overlay(folder / command.name, target.cells)
        _patch(functools.partial(patch_for, to_patch, as_written), report, flags, folder)
        return ending

    with undo, termination.before_termination(lambda: conclude(_INTERRUPTED, termination.NOTE)):
        try:
            with late.awaited():
                outcome = target.run(watcher.explains)
        except KeyboardInterrupt:
            outcome = _INTERRUPTED
        if os.getpid() != process:  # a child that the program forked has reached the end
            return _exit_status(outcome, found_error=False)
        with termination.signals_ignored(signal.SIGTERM):
            ending = conclude(outcome)
    return _final_status(outcome, ending, flags)


def _patch(
    make: Callable[..., Overlay], report: Report, flags: argparse.Namespace, folder: Path
) -> None:
    # Ranks share their files and standard output, and a patch that is given twice does not apply.
    if not (flags.diff or flags.fix) or report.rank:
        return
    with terminal.never_fatal("make the patch"):
        try:
            changes = make(structural=flags.structural).changes
            if flags.diff:
                print_changes(changes, folder)
            if flags.fix:
                write_changes(changes)
        except Unpatchable as reason:
            terminal.say(f"no patch: {reason}")


def _why_not(ending: _Ending, outcome: object) -> str:
    if ending.report.errors:
        return "this run has an error too"
    if outcome not in (None, 0):
        return "this run did not come to its end"
    if ending.report.flows.backwards:
        return "it comes from another program"
    if ending.children.started:
        return "the processes that a program spawns are not compared"
    return "this run called no backward"


def _verify(command: Command, flags: argparse.Namespace, files: ReportFiles) -> int:
    from inplace_magic.verify.processes import program
    from inplace_magic.verify.sandbox.workspace import OwnRun, Workspace

    if obstacle := program.obstacle_to(command):
        program.say_cannot_verify(obstacle)
        return _check(command, flags, files)
    options = Options.from_flags(flags)
    with Workspace.made(flags.allow_effects, OwnRun(os.getcwd(), time.time())) as workspace:
        verification = program.ProgramVerification(command, options, workspace)
        child_checks = ChildChecks.prepared(options, files)
        try:
            first = verification.run_first(child_checks)
        finally:
            children = child_checks.collect()
        if isinstance(first, int):  # it was killed, and left no report
            return first if first >= 0 else KILLED - first
        if any(child.errors for child in children.reports):
            program.say_cannot_verify("its errors are in processes that it spawns")
        ending = _publish(verification.judged(), children, Announcer(), files)
        _patch(functools.partial(verification.patch, ending.report), ending.report, flags, Path())
    if first.terminated:
        termination.die()
    return _final_status(_INTERRUPTED if first.interrupted else first.outcome, ending, flags)


def _publish(
    report: Report, children: ChildReports, announcer: Announcer, files: ReportFiles
) -> _Ending:
    report = children.added_to(report)
    if not children.say_it_all(report):
        announcer.final(report)
    written = files.write(report, report.rank)
    return _Ending(report, children, written and children.all_written)


def _final_status(outcome: object, ending: _Ending, flags: argparse.Namespace) -> int:
    reports = (ending.report, *ending.children.reports)
    found = any(error.traits.fails_when_caught for report in reports for error in report.errors)
    if flags.fail_on_warning:
        found = any(report.errors or report.warnings for report in reports)
    status = _exit_status(outcome, found)
    if status == 0 and not ending.all_done:
        return WRONG_CALL
    return status


def _exit_status(outcome: object, found_error: bool) -> int:
    if outcome is _INTERRUPTED and not found_error:
        # Python then ends by the signal, which is how a calling shell knows to stop as well.
        sys.excepthook = lambda *shown_already: None
        raise KeyboardInterrupt
    if not (outcome is None or outcome is _INTERRUPTED or isinstance(outcome, int)):
        terminal.write(str(outcome), sys.stderr)  # as for `sys.exit("message")`
        return 1
    if found_error:
        return FOUND_ERROR
    if isinstance(outcome, int):
        return outcome
    return 0


def _parse(words: list[str]) -> tuple[argparse.Namespace, Command]:
    parser = _parser()
    flags, ranks = parser.parse_known_args(words)
    # DeepSpeed and `torch.distributed.launch` put this in front of the program that it is for.
    if unknown := [word for word in ranks if not re.fullmatch(r"--local[-_]rank=\d+", word)]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if flags.program[:1] == ["--"]:
        del flags.program[0]
    if not flags.program:
        parser.error("name a script, a notebook or -m MODULE to run")
    name, *arguments = flags.program
    if flags.is_module and not _is_importable(name):
        parser.error(f"{name!r} is not a module's name, such as package.ema")
    if flags.structural and not (flags.diff or flags.fix):
        parser.error("--structural says what the patch includes, so it needs --diff or --fix")
    if flags.allow_effects and not flags.verify:
        parser.error("--allow-effects is about the extra runs of --verify, so it needs that")
    if flags.against is not None and flags.verify:
        parser.error("--against judges your own fix and --verify ours: use one at a time")
    return flags, Command(name, (*ranks, *arguments), flags.is_module)


def _is_importable(name: str) -> bool:
    return not name.endswith(".py") and all(part.isidentifier() for part in name.split("."))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "autograd-check",
        USAGE,
        DESCRIPTION,
        EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add_switch = functools.partial(parser.add_argument, action="store_true")
    add_switch("-m", dest="is_module", help="Run a module, as python -m.")
    add_flags(parser.add_argument)
    add_file_flags(parser)
    add_switch(
        "--diff",
        help="Print the local fixes to standard output, as a patch for git apply. With --verify, "
        "go on from fault to fault.",
    )
    add_switch("--fix", help="Make the edits that --diff would print, in the files.")
    add_switch(
        "--structural",
        help="With --diff or --fix, include structural edits, and the first of a choice. They can "
        "change what is learned.",
    )
    parser.add_argument(
        "--against",
        metavar="REPORT.json",
        help="Compare with the --json report of a run that failed, and warn of each parameter "
        "that has lost its gradient since.",
    )
    add_switch("--fail-on-warning", help="Exit with 1 for a warning too.")
    version = importlib.metadata.version("inplace-magic")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    return parser
