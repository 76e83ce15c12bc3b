"""Starts a child for one job, waits for its reply, and leaves no process behind."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from inplace_magic.errors import BadFile
from inplace_magic.run.script import Command
from inplace_magic.run.spawned import ChildChecks
from inplace_magic.run.termination import signals_handled
from inplace_magic.verify.processes import jobs
from inplace_magic.verify.processes.jobs import Job, Reply
from inplace_magic.verify.runs import Order, Unverifiable
from inplace_magic.verify.sandbox.workspace import SECONDS_TO_END, SWITCHES, Scratch, Workspace
from inplace_magic.verify.side_values import MOST_PRINTED

GRACE_SECONDS = 10  # for a rerun that has replied to clean up after itself

_OUTPUT, _ERRORS = "output", "errors"
_BOOT = """\
import pathlib, sys
sys.path[:] = sys.argv[2:]
from inplace_magic.verify.processes.child import main
main(pathlib.Path(sys.argv[1]))
"""


def run_in_front(command: Command, checks: ChildChecks, workspace: Workspace) -> Reply | int:
    """The user's own run, with our input, output and signals. Gives its status if it is killed."""
    folder, began = workspace.new_folder(), time.monotonic()
    jobs.save(Job(command, Order(checks.options), child_checks=checks), folder / jobs.JOB)
    # A shell's `<(…)` among the program's arguments is a descriptor of ours.
    process = subprocess.Popen(_command(folder), close_fds=False)

    def pass_on(number: int, _frame: object) -> None:
        if not (number == signal.SIGINT and _has_the_terminal()):  # or it would get two
            process.send_signal(number)

    with signals_handled(pass_on, "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        status = process.wait()
    reply: Reply | None = jobs.load(folder / jobs.REPLY)
    if reply is None:
        return status
    if reply.refusal:
        raise BadFile(reply.refusal)
    return replace(reply, seconds=time.monotonic() - began)


class Unseen:
    """A child with no input and no output. It imports torch, and then waits for its one job."""

    def __init__(self, workspace: Workspace, cwd: Path, at_import: Mapping[str, str]) -> None:
        """`at_import` has the variables that the program sets before it imports torch."""
        ours = {"MPLBACKEND": "agg"}  # or `plt.show()` would wait on a window
        ours["PYTHONIOENCODING"] = "utf-8:backslashreplace"  # a file gets Windows' code page
        if not os.environ.get("PYTHONHASHSEED", "").isdigit():
            ours["PYTHONHASHSEED"] = "0"
        if not workspace.allows_effects:
            ours |= Scratch(workspace.folder).temporary_folders | SWITCHES
        self._folder = folder = workspace.new_folder()
        self._undo = workspace.undo.enter_context(contextlib.ExitStack())
        self._undo.callback(shutil.rmtree, folder, ignore_errors=True)
        theirs = {name: value for name, value in at_import.items() if name not in ours}
        jobs.save(theirs, folder / jobs.AT_IMPORT)
        with (folder / _OUTPUT).open("wb") as output, (folder / _ERRORS).open("wb") as errors:
            self._process = subprocess.Popen(
                _command(folder),
                cwd=cwd,
                env=os.environ | ours,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
                start_new_session=True,  # so that whatever it starts can be ended with it
            )
        self._undo.enter_context(self._process)
        self._undo.callback(self._kill)

    def run(self, job: Job, seconds: float) -> Reply:
        """Raises `Unverifiable`."""
        folder, scratch = self._folder, job.order.scratch
        with self._undo:
            jobs.save(job, folder / jobs.JOB)
            assert self._process.stdin is not None
            self._process.stdin.close()  # on which it reads its job
            status = self._wait(scratch, seconds)
            reply: Reply | None = jobs.load(folder / jobs.REPLY)
            if reply:
                with (folder / _OUTPUT).open("rb") as output:
                    reply.printed = output.read(MOST_PRINTED).decode(errors="replace")
                return reply
            last = _last_line(folder / _ERRORS) or _last_line(folder / _OUTPUT)
        if scratch and scratch.effect():
            raise Unverifiable.at_effect(scratch.effect())
        if status is None:
            raise Unverifiable(f"a run was given up after {seconds:.0f} seconds")
        raise Unverifiable(f"a run ended early, with the exit status {status}: {last}".rstrip(": "))

    def _wait(self, scratch: Scratch | None, seconds: float) -> int | None:
        """The exit status, or None if time ran out."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.wait(1)
            if (self._folder / jobs.REPLY).exists():
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            elif scratch and scratch.effect():
                deadline = min(deadline, time.monotonic() + SECONDS_TO_END)
        return None

    def _kill(self) -> None:
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()


def _command(folder: Path) -> list[str]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-c", _BOOT, str(folder), *map(str, sys.path)]


def _last_line(path: Path) -> str:
    with path.open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - 1000, 0))
        return log.read().decode(errors="replace").strip().rpartition("\n")[2].strip("= ")


def _has_the_terminal() -> bool:
    """Whether Ctrl-C goes to our process group, and so to the child as well."""
    if os.name == "nt":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
