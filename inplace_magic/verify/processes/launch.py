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
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from inplace_magic.verify.processes import jobs
from inplace_magic.verify.processes.jobs import Job, Reply
from inplace_magic.verify.runs import Unverifiable
from inplace_magic.verify.sandbox.workspace import SECONDS_TO_END, SWITCHES, Scratch, Workspace
from inplace_magic.verify.side_values import MOST_PRINTED

GRACE_SECONDS = 10  # for a rerun that has replied to clean up after itself
MOST_AHEAD = 2  # children that wait for a job, each on a core of its own

_OUTPUT, _ERRORS = "output", "errors"
_BOOT = """\
import json, pathlib, sys
sys.path[:] = json.loads(sys.argv[2])
from inplace_magic.verify.processes.child import main
main(pathlib.Path(sys.argv[1]))
"""


def run_in_front(job: Job, workspace: Workspace) -> Reply | int:
    """With our own input, output and signals. Gives the exit status if there is no reply."""
    with _prepared(workspace) as (command, folder):
        jobs.save(job, folder / jobs.JOB)
        # A shell's `<(…)` among the program's arguments is a descriptor of ours.
        process = subprocess.Popen(command, close_fds=False)

        def pass_on(number: int, _frame: object) -> None:
            if not (number == signal.SIGINT and _has_the_terminal()):  # or it would get two
                process.send_signal(number)

        with signals_handled(pass_on, "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            status = process.wait()
        return _reply_in(folder) or status


class _Started(NamedTuple):
    """A child that waits for the end of its input, and then reads its job."""

    process: subprocess.Popen[bytes]
    folder: Path
    undo: contextlib.ExitStack


class Unseen:
    """Runs jobs with no input and no output.

    Most of a short run goes into importing torch, so children are started before they are needed.
    `at_import` has the variables that the program sets before it imports torch.
    """

    def __init__(self, workspace: Workspace, cwd: Path, at_import: Mapping[str, str]) -> None:
        self._workspace, self._cwd = workspace, cwd
        self._waiting: deque[_Started] = deque()
        ours = {"MPLBACKEND": "agg"}  # or `plt.show()` would wait on a window
        ours["PYTHONIOENCODING"] = "utf-8:backslashreplace"  # a file gets Windows' code page
        if not os.environ.get("PYTHONHASHSEED", "").isdigit():
            ours["PYTHONHASHSEED"] = "0"
        if not workspace.allows_effects:
            ours |= Scratch(workspace.folder).temporary_folders | SWITCHES
        self._environment = os.environ | ours
        self._at_import = {name: value for name, value in at_import.items() if name not in ours}

    def run(self, job: Job, seconds: float) -> Reply:
        """Raises `Unverifiable`."""
        while len(self._waiting) <= min(MOST_AHEAD, (os.cpu_count() or 1) - 1):
            self._waiting.append(self._start())
        process, folder, undo = self._waiting.popleft()
        scratch = job.order.scratch
        with undo:
            jobs.save(job, folder / jobs.JOB)
            assert process.stdin is not None
            process.stdin.close()
            status = _wait(process, folder, scratch, seconds)
            if reply := _reply_in(folder):
                with (folder / _OUTPUT).open("rb") as output:
                    reply.printed = output.read(MOST_PRINTED).decode(errors="replace")
                return reply
            last = _last_line(folder / _ERRORS) or _last_line(folder / _OUTPUT)
        if scratch and scratch.effect():
            raise Unverifiable.at_effect(scratch.effect())
        if status is None:
            raise Unverifiable(f"a run was given up after {seconds:.0f} seconds")
        raise Unverifiable(f"a run ended early, with the exit status {status}: {last}".rstrip(": "))

    def _start(self) -> _Started:
        undo = self._workspace.undo.enter_context(contextlib.ExitStack())
        command, folder = undo.enter_context(_prepared(self._workspace))
        jobs.save(self._at_import, folder / jobs.AT_IMPORT)
        with (folder / _OUTPUT).open("wb") as output, (folder / _ERRORS).open("wb") as errors:
            process = subprocess.Popen(
                command,
                cwd=self._cwd,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
                start_new_session=True,  # so that whatever it starts can be ended with it
            )
        undo.enter_context(process)
        undo.callback(_end_all_of, process)
        return _Started(process, folder, undo)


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
def _prepared(workspace: Workspace) -> Iterator[tuple[list[str], Path]]:
    with tempfile.TemporaryDirectory(dir=workspace.folder, ignore_cleanup_errors=True) as name:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        path = json.dumps(list(map(str, sys.path)))
        yield [sys.executable, *flags, "-c", _BOOT, name, path], Path(name)


def _reply_in(folder: Path) -> Reply | None:
    if not (folder / jobs.REPLY).exists():
        return None
    reply: Reply = jobs.load(folder / jobs.REPLY)
    return reply


def _last_line(path: Path) -> str:
    with path.open("rb") as log:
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
