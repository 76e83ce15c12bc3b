"""`autograd-check`: a script, a module or a notebook under the check."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from inplace_magic.bad_file import BadFile
from inplace_magic.options import Options, add_flags
from inplace_magic.output import terminal
from inplace_magic.output.announcer import Announcer
from inplace_magic.output.baseline import read_baseline
from inplace_magic.output.diff import print_patch
from inplace_magic.output.files import ReportFiles, add_file_flags
from inplace_magic.own_faults import UnsupportedTorch
from inplace_magic.programs import loading
from inplace_magic.programs.loading import Command
from inplace_magic.programs.program import Program
from inplace_magic.report import Report
from inplace_magic.watcher import Watcher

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
  autograd-check --verify --diff train.py | git apply
  autograd-check --against failing.json --fail-on-warning train.py
  torchrun --nproc-per-node 2 -m inplace_magic --json report.json train.py

exit status: 1 with an error finding, 2 for a wrong call, otherwise the program's own
limits: {loading.LARGEST_SCRIPT // loading.MEGABYTE} MB for a script, \
{loading.LARGEST_NOTEBOOK // loading.MEGABYTE} MB for a notebook"""


def main(argv: Sequence[str] | None = None) -> int:
    flags, target = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        files = ReportFiles.checked(flags.html, flags.json)
        if flags.module:
            command = Command(flags.module, tuple(target), is_module=True)
        else:
            command = Command(target[0], tuple(target[1:]))
        if flags.verify:
            return _verify(command, flags, files)
        return _check(command.open(), flags, files)
    except BadFile as error:
        terminal.say(str(error))
        return WRONG_CALL


def _check(target: Program, flags: argparse.Namespace, files: ReportFiles) -> int:
    announcer, folder, process = Announcer(), Path.cwd(), os.getpid()
    watcher = Watcher(
        Options.from_flags(flags),
        boundary=target.boundary,
        namespace=target.namespace,
        on_finding=announcer.early,
        against=read_baseline(flags.against) if flags.against is not None else None,
    )
    try:
        watcher.start()
    except UnsupportedTorch as error:
        terminal.say(str(error))
        return WRONG_CALL
    try:
        outcome = target.run(watcher.explains)
    except KeyboardInterrupt:
        outcome = _INTERRUPTED
    if os.getpid() != process:  # a child that the program forked has reached the end
        return _exit_status(outcome, found_error=False)
    with _termination_ignored():
        was_compared = watcher.compare(ran_through=outcome in (None, 0))
        report = watcher.report
        announcer.final(report)
        is_complete = was_compared or not flags.against
        if not is_complete:
            terminal.say(f"cannot compare with {flags.against}: {_why_not(report, outcome)}")
        written = files.write(report, report.rank)
        if flags.diff:
            with terminal.never_fatal("make the patch"):
                print_patch(report, target.edit_cells, folder, structural=flags.structural)
    return _final_status(outcome, report, flags, written and is_complete)


def _why_not(report: Report, outcome: object) -> str:
    if report.errors:
        return "this run has an error too"
    if outcome not in (None, 0):
        return "this run did not come to its end"
    if not report.flows.backwards:
        return "this run called no backward"
    return "it comes from another program"


def _verify(command: Command, flags: argparse.Namespace, files: ReportFiles) -> int:
    from inplace_magic.verify.processes import program

    if obstacle := program.obstacle_to(command):
        program.say_cannot_verify(obstacle)
        return _check(command.open(), flags, files)
    with tempfile.TemporaryDirectory(prefix="autograd-check-") as folder:
        verification = program.ProgramVerification(command, Options.from_flags(flags), Path(folder))
        first = verification.run_first()
        if isinstance(first, int):  # it was killed, and left no report
            return first if first >= 0 else KILLED - first
        report = verification.judged()
        Announcer().final(report)
        written = files.write(report)
        if flags.diff:
            with terminal.never_fatal("make the patch"):
                verification.print_patch(report, structural=flags.structural)
    outcome = _INTERRUPTED if first.interrupted else first.outcome
    return _final_status(outcome, report, flags, written)


def _final_status(
    outcome: object, report: Report, flags: argparse.Namespace, all_done: bool
) -> int:
    # A `no-gradient` error ends the program by itself, unless the program expects and catches it.
    found = any(each.kind != "no-gradient" for each in report.errors)
    if flags.fail_on_warning:
        found = bool(report.errors or report.warnings)
    status = _exit_status(outcome, found)
    if status == 0 and not all_done:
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


@contextlib.contextmanager
def _termination_ignored() -> Iterator[None]:
    """When one rank fails, torchrun terminates the others, which may be writing their reports."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def _parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our flags, and the rest untouched, where argparse would drop a `--` or take a `--help`."""
    parser, count = _parser(), 0
    with_value = {
        flag for action in parser._actions if action.nargs != 0 for flag in action.option_strings
    }
    while count < len(words) and words[count].startswith("-") and words[count] != "--":
        word = words[count]
        count += 1
        if word in with_value:
            count += 1
        if word.startswith("-m"):
            break
    flags, target = parser.parse_args(words[:count]), words[count:]
    if not flags.module and target[:1] == ["--"]:
        del target[0]
    if not (flags.module or target):
        parser.error("name a script, a notebook or -m MODULE to run")
    if flags.structural and not flags.diff:
        parser.error("--structural says what the patch includes, so it needs --diff")
    if flags.against is not None and flags.verify:
        parser.error("--against judges your own fix and --verify ours: use one at a time")
    return flags, target


def _importable(name: str) -> str:
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"{name!r} is not a module's name, such as package.ema")
    return name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "autograd-check",
        USAGE,
        DESCRIPTION,
        EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="module", type=_importable, help="Run a module, as python -m.")
    add_flags(parser.add_argument)
    add_file_flags(parser)
    parser.add_argument(
        "--verify",
        action="store_true",
        help="Stop the program soon after its fault, run it again with each fix, and compare its "
        "gradients with the true ones. With --diff, go on to the next fault.",
    )
    parser.add_argument(
        "--diff",
        action="store_true",
        help="Print the local fixes to standard output, as a patch for git apply.",
    )
    parser.add_argument(
        "--structural",
        action="store_true",
        help="With --diff, include structural edits too. They can change what is learned.",
    )
    parser.add_argument(
        "--against",
        metavar="REPORT.json",
        help="Compare with the --json report of a run that failed, and warn of each parameter "
        "that has lost its gradient since.",
    )
    parser.add_argument(
        "--fail-on-warning", action="store_true", help="Exit with 1 for a warning too."
    )
    version = importlib.metadata.version("inplace-magic")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    return parser
