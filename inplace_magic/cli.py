"""`autograd-check`: a script, a module or a notebook under the check."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.metadata
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from inplace_magic.errors import BadFile, Unpatchable, UnsupportedTorch
from inplace_magic.options import Options, add_flags
from inplace_magic.report import Report
from inplace_magic.run import script, terminal, termination
from inplace_magic.run.files import ReportFiles, add_file_flags, read_baseline
from inplace_magic.run.late_start import LateStart
from inplace_magic.run.patch import Overlay, patch_for, print_changes, write_changes
from inplace_magic.run.program import ExitCode, exit_code_of
from inplace_magic.run.script import Command
from inplace_magic.run.spawned import ChildChecks, ChildReports
from inplace_magic.run.terminal import Announcer
from inplace_magic.run.watcher import Watcher

FOUND_ERROR, WRONG_CALL = 1, 2
KILLED = 128  # plus the signal's number, as a shell has it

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


def main(argv: Sequence[str] | None = None) -> int:
    flags, command = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        flags.files = ReportFiles.checked(flags.html, flags.json, flags.against)
        code = _verify(command, flags) if flags.verify else _check(command, flags)
    except (BadFile, UnsupportedTorch) as error:
        terminal.say(str(error))
        return WRONG_CALL
    if code is None:
        # Python then ends by the signal, which is how a calling shell knows to stop as well.
        sys.excepthook = lambda *shown_already: None
        raise KeyboardInterrupt
    if isinstance(code, str):
        terminal.write(code, sys.stderr)  # as for `sys.exit("message")`
        return 1
    return code


def _check(command: Command, flags: argparse.Namespace) -> ExitCode:
    target = command.open()
    announcer, folder, process = Announcer(), Path.cwd(), os.getpid()
    options = Options.from_flags(flags)
    baseline = read_baseline(flags.against) if flags.against is not None else None
    watcher = Watcher(options, announcer.early, baseline)
    child_checks, undo = ChildChecks.prepared(options, flags.files), contextlib.ExitStack()

    def start() -> None:
        watcher.start(target.boundary, target.namespace)
        undo.enter_context(child_checks.applied())

    late = LateStart(start)
    undo.callback(child_checks.collect)  # which removes its folder

    def conclude(own_code: ExitCode, *notes: str) -> ExitCode:
        late.ensure()
        was_compared = watcher.compare(ran_through=own_code == 0)
        report = replace(watcher.report, notes=(*watcher.report.notes, *notes))
        children = child_checks.collect()
        code = _publish(report, children, own_code, announcer, flags)
        if flags.against and not was_compared:
            why = _why_not(report, children, own_code)
            terminal.say(f"cannot compare with {flags.against}: {why}")
            if code == 0:
                code = WRONG_CALL
        to_patch = children.first_with_error(report)
        as_written = Overlay(folder / command.name, target.cells)
        _patch(functools.partial(patch_for, to_patch, as_written), report, flags, folder)
        return code

    with undo, termination.before_termination(lambda: conclude(None, termination.NOTE)):
        own_code = exit_code_of(late.run(target, watcher.explains))
        if os.getpid() != process:  # a child that the program forked has reached the end
            return own_code
        with termination.signals_handled(termination.ignore, "SIGTERM"):
            return conclude(own_code)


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


def _why_not(report: Report, children: ChildReports, own_code: ExitCode) -> str:
    if report.errors:
        return "this run has an error too"
    if own_code != 0:
        return "this run did not come to its end"
    if report.flows.backwards:
        return "it comes from another program"
    if children.reports or children.missing:
        return "the processes that a program spawns are not compared"
    return "this run called no backward"


def _verify(command: Command, flags: argparse.Namespace) -> ExitCode:
    from inplace_magic.verify.processes import launch, program
    from inplace_magic.verify.sandbox.workspace import OwnRun, Workspace

    if obstacle := program.obstacle_to(command):
        program.say_cannot_verify(obstacle)
        return _check(command, flags)
    options = Options.from_flags(flags)
    with Workspace.made(flags.allow_effects, OwnRun()) as workspace:
        child_checks = ChildChecks.prepared(options, flags.files)
        try:
            first = launch.run_in_front(command, child_checks, workspace)
        finally:
            children = child_checks.collect()
        if isinstance(first, int):  # it was killed, and left no report
            return first if first >= 0 else KILLED - first
        if any(child.errors for child in children.reports):
            program.say_cannot_verify("its errors are in processes that it spawns")
        verification = program.ProgramVerification(command, options, workspace, first)
        report = verification.judged()
        code = _publish(report, children, exit_code_of(first.result.failure), Announcer(), flags)
        _patch(functools.partial(verification.patch, report), report, flags, Path())
    if first.terminated:
        termination.die()
    return code


def _publish(
    report: Report,
    children: ChildReports,
    own_code: ExitCode,
    announcer: Announcer,
    flags: argparse.Namespace,
) -> ExitCode:
    """Show and write the report. Gives what takes the place of the program's own exit code."""
    report = children.added_to(report)
    if not children.say_it_all(report):
        announcer.final(report)
    all_written = flags.files.write(report, report.rank) and children.all_written
    reports = (report, *children.reports)
    found = any(error.traits.fails_when_caught for each in reports for error in each.errors)
    if flags.fail_on_warning:
        found = any(each.errors or each.warnings for each in reports)
    if found and not isinstance(own_code, str):  # a message is still to be shown, and fails too
        return FOUND_ERROR
    if own_code == 0 and not all_written:
        return WRONG_CALL
    return own_code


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
