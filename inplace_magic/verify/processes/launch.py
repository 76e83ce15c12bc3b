"""Starts a child for one job, waits for its reply, and leaves no process behind."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from inplace_magic.verify.processes import jobs
from inplace_magic.verify.processes.jobs import Job, Reply
from inplace_magic.verify.runs import Unverifiable
from inplace_magic.verify.sandbox.workspace import SECONDS_TO_END, SWITCHES, Scratch, Workspace
from inplace_magic.verify.side_values import MOST_PRINTED

GRACE_SECONDS = 10  # for a rerun that has replied to clean up after itself

_BOOT = """\
import json, pathlib, sys
sys.path[:] = json.loads(sys.argv[2])
from inplace_magic.verify.processes.child import main
main(pathlib.Path(sys.argv[1]))
"""


def run_in_front(job: Job, workspace: Workspace) -> Reply | int:
    """With our own input, output and signals. Gives the exit status if there is no reply."""
    with _prepared(job, workspace) as (command, folder):
        # A shell's `<(…)` among the program's arguments is a descriptor of ours.
        process = subprocess.Popen(command, close_fds=False)

        def pass_on(number: int, _frame: object) -> None:
            if not (number == signal.SIGINT and _has_the_terminal()):  # or it would get two
                process.send_signal(number)

        with signals_handled(pass_on, "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            status = process.wait()
        return _reply_in(folder) or status


def run_unseen(job: Job, workspace: Workspace, cwd: Path, seconds: float) -> Reply:
    """With no input and no output. Raises `Unverifiable`."""
    environment = os.environ | {"MPLBACKEND": "agg"}  # or `plt.show()` would wait on a window
    if not environment.get("PYTHONHASHSEED", "").isdigit():
        environment["PYTHONHASHSEED"] = "0"
    scratch = job.order.scratch
    if scratch:
        environment |= scratch.temporary_folders | SWITCHES
    with (
        _prepared(job, workspace) as (command, folder),
        (folder / "output").open("w+b") as output,
        (folder / "errors").open("w+b") as errors,
    ):
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,  # so that whatever it starts can be ended with it
        )
        try:
            status = _wait(process, folder, scratch, seconds)
        finally:
            _end_all_of(process)
        if reply := _reply_in(folder):
            output.seek(0)
            reply.printed = output.read(MOST_PRINTED).decode(errors="replace")
            return reply
        if scratch and scratch.effect():
            raise Unverifiable.at_effect(scratch.effect())
        if status is None:
            raise Unverifiable(f"a run was given up after {seconds:.0f} seconds")
        last = _last_line(errors) or _last_line(output)
        raise Unverifiable(f"a run ended early, with the exit status {status}: {last}".rstrip(": "))


@contextlib.contextmanager
def signals_handled(handler: Callable[[int, Any], object], *names: str) -> Iterator[None]:
    """A signal that is being ignored, as under `nohup`, stays so."""
    with contextlib.ExitStack() as undo:
        for name in names:
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) is not signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def _prepared(job: Job, workspace: Workspace) -> Iterator[tuple[list[str], Path]]:
    with tempfile.TemporaryDirectory(dir=workspace.folder, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        jobs.save(job, folder / jobs.JOB)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        path = json.dumps(list(map(str, sys.path)))
        yield [sys.executable, *flags, "-c", _BOOT, name, path], folder


def _reply_in(folder: Path) -> Reply | None:
    if not (folder / jobs.REPLY).exists():
        return None
    reply: Reply = jobs.load(folder / jobs.REPLY)
    return reply


def _last_line(log: IO[bytes]) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - 1000, 0))
    return log.read().decode(errors="replace").strip().rpartition("\n")[2].strip("= ")


def _wait(
    process: subprocess.Popen[bytes], folder: Path, scratch: Scratch | None, seconds: float
) -> int | None:
    """The exit status, or None if time ran out."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(1)
        if (folder / jobs.REPLY).exists():
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        elif scratch and scratch.effect():
            deadline = min(deadline, time.monotonic() + SECONDS_TO_END)
    return None


def _end_all_of(process: subprocess.Popen[bytes]) -> None:
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def _has_the_terminal() -> bool:
    """Whether Ctrl-C goes to our process group, and so to the child as well."""
    if os.name == "nt":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
